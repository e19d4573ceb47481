"""Counting the bytes of the tensors that some code makes, for as long as they live."""

import weakref
from typing import Any

import torch

from ... import upstream
from ..split.dataflow import tensors_in


class Allocations(upstream.TorchDispatchMode):
    """While it is entered, it notes each new storage that an operator returns. The tensors may be fake.

    It doesn't see what a kernel allocates and frees inside itself.

    Attributes:
        live: The bytes of those storages that still exist.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self._peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def take_peak(self) -> int:
        """Return the most bytes that have been live since the last call."""
        peak, self._peak = self._peak, self.live
        return peak

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        # A view of an older tensor, or a change in place, returns memory that isn't new.
        self._seen.update(tensor.untyped_storage() for tensor in tensors_in((arguments, keywords)))
        result = operator(*arguments, **(keywords or {}))
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if storage not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self._peak = max(self._peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size
