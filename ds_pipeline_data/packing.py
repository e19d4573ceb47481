"""Objects that hold tensors, as a small pickle plus raw memory, for crossing between processes."""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Below this, a message of its own costs more than a copy.
LARGE_BYTES = 256 * 1024
_ALIGNMENT = 16


def dump(value: Any, on_tensor: Callable[[Any], Any], also: type | None = None) -> bytes:
    """Pickle `value`, with each tensor (and each object of type `also`) replaced by what `on_tensor` returns."""
    file = io.BytesIO()
    _Dumper(file, on_tensor, also).dump(value)
    return file.getvalue()


def load(skeleton: bytes, on_reference: Callable[[Any], torch.Tensor]) -> Any:
    return _Loader(io.BytesIO(skeleton), on_reference).load()


class _Dumper(pickle.Pickler):
    def __init__(self, file: io.BytesIO, on_tensor: Callable[[Any], Any], also: type | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._on_tensor, self._also = on_tensor, also

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is self._also or (kind is torch.Tensor and value.layout is torch.strided and not value.is_nested):
            return self._on_tensor(value)
        return None


class _Loader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, on_reference: Callable[[Any], torch.Tensor]) -> None:
        super().__init__(file)
        self._on_reference = on_reference

    def persistent_load(self, reference: Any) -> torch.Tensor:
        return self._on_reference(reference)


def raw_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """A tensor's memory in row-major order; a view where it is laid out so already."""
    try:
        return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
    except (TypeError, RuntimeError):  # a dtype that numpy lacks, a gradient, another device
        return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


class Parcel:
    """Several objects: their skeletons, their small tensors copied into one buffer, and their large ones."""

    def __init__(self) -> None:
        self.skeletons: list[bytes] = []
        self.small = bytearray()
        self.large: list[torch.Tensor] = []

    def add(self, value: Any) -> None:
        self.skeletons.append(dump(value, self._stow))

    def _stow(self, tensor: torch.Tensor) -> Any:
        if tensor.nbytes >= LARGE_BYTES:
            self.large.append(tensor)
            return len(self.large) - 1
        self.small += bytes(-len(self.small) % _ALIGNMENT)
        offset = len(self.small)
        self.small += raw_bytes(tensor).data
        return offset, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def unpack(skeleton: bytes, small: Any, large: Sequence[torch.Tensor]) -> Any:
    """One object of a parcel. Its small tensors share `small`'s memory, but not a version counter."""

    def tensor(reference: Any) -> torch.Tensor:
        if isinstance(reference, int):
            return large[reference]
        offset, dtype, shape = reference
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=getattr(torch, dtype))
        return torch.frombuffer(small, dtype=getattr(torch, dtype), count=count, offset=offset).view(shape)

    return load(skeleton, tensor)
