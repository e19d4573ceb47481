"""A copy of one rank's files in host memory, to be written while training goes on."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import serialization
from .writing import FileWriter


class HostBuffers:
    """The tensors that snapshots are copied into. They are kept for the next, since fresh memory is slow to fill."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._used = 0

    def begin(self) -> None:
        """Begin a new snapshot. The last one must have been written, since its tensors are filled again."""
        self._used = 0

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the tensor's own elements, without the rest of the storage that it is a view of."""
        if tensor.is_quantized or tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        if self._used < len(self._tensors):
            kept = self._tensors[self._used]
            if kept.shape != tensor.shape or kept.dtype != tensor.dtype:
                # This save differs from the last. The old memory goes first, so that there is never more than one copy.
                del self._tensors[self._used :]
            del kept
        if self._used == len(self._tensors):
            self._tensors.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        buffer = self._tensors[self._used]
        self._used += 1
        return buffer.copy_(tensor.detach())

    def clear(self) -> None:
        """Give the memory back."""
        self._tensors = []
        self._used = 0


class Snapshot:
    """A `FileWriter` that writes nothing until `write_to`. Whatever changes after it was given a file isn't in it."""

    copies_tensors = True

    def __init__(self, buffers: HostBuffers) -> None:
        buffers.begin()
        self._buffers = buffers
        self._writes: list[Callable[[FileWriter], None]] = []

    def write_state(self, name: str, state: Any) -> None:
        copies: list[torch.Tensor] = []
        # By id, with the tensor itself, so that no other can get its id meanwhile.
        seen: dict[int, tuple[torch.Tensor, int]] = {}

        def copy(tensor: torch.Tensor) -> int:
            if id(tensor) not in seen:
                seen[id(tensor)] = (tensor, len(copies))
                copies.append(self._buffers.copy_of(tensor))
            _, index = seen[id(tensor)]
            return index

        skeleton = serialization.dump(state, copy)
        self._writes.append(functools.partial(_write_state, name, skeleton, copies))

    def write_bytes(self, name: str, data: bytes) -> None:
        self._writes.append(lambda writer: writer.write_bytes(name, data))

    def write_to(self, writer: FileWriter) -> None:
        """Write all its files."""
        for write in self._writes:
            write(writer)


def _write_state(name: str, skeleton: bytes, tensors: list[torch.Tensor], writer: FileWriter) -> None:
    writer.write_state(name, serialization.load(skeleton, tensors.__getitem__))
