"""Pinned memory, and copying the next micro-batch to the accelerator while the engine computes."""

from typing import Any, Protocol

import torch


class Batches(Protocol):
    def __len__(self) -> int: ...
    def popleft(self) -> Any: ...
    def clear(self) -> None: ...


def accelerator_with_streams() -> Any:
    """DeepSpeed's accelerator, or None where there is nothing to pin for."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    return None if accelerator.is_synchronized_device() or accelerator.Stream is None else accelerator


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


class SideStream:
    """Pairs whose tensors are on the device by the time they are taken, so that the engine's `.to()` does nothing."""

    def __init__(self, accelerator: Any, device: torch.device, halves: tuple[bool, bool]) -> None:
        self._accelerator, self._device, self._halves = accelerator, device, halves
        self._stream = accelerator.Stream()
        self._copied: list[tuple[Any, list[torch.Tensor]]] = []

    def over(self, pairs: Batches) -> "SideStream":
        self._pairs, self._copied = pairs, []
        self._copy_next()
        return self

    def _copy_next(self) -> None:
        if not len(self._pairs):
            return
        pair, copies = self._pairs.popleft(), []

        def copied(half: Any) -> Any:
            if not isinstance(half, torch.Tensor):
                return half and tuple(map(copied, half))
            copies.append((half if half.is_pinned() else pinned_copy(half)).to(self._device, non_blocking=True))
            return copies[-1]

        with self._accelerator.stream(self._stream):
            moved = tuple(copied(half) if used else half for half, used in zip(pair, self._halves, strict=True))
        self._copied.append((moved, copies))

    def __len__(self) -> int:
        return len(self._copied) + len(self._pairs)

    def popleft(self) -> Any:
        pair, copies = self._copied.pop()
        # The device waits for the copy; the host doesn't.
        compute = self._accelerator.current_stream()
        compute.wait_stream(self._stream)
        for tensor in copies:
            tensor.record_stream(compute)
        self._copy_next()
        return pair

    def clear(self) -> None:
        self._copied = []
        self._pairs.clear()
