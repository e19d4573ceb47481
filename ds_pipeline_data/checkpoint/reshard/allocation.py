"""Memory for the optimizer's state that a load fills."""

import contextlib
import mmap

import torch

# Two huge pages. Below that, there is little to gain.
_LEAST_BYTES_FOR_HUGE_PAGES = 4 * 2**20


def empty_state(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`. On the host, where an offloaded optimizer keeps its state, large tensors get huge pages.

    Filling new host memory costs a fault for each page, which with small pages takes longer than the copy itself.
    """
    size = shape.numel() * dtype.itemsize
    if device.type != "cpu" or size < _LEAST_BYTES_FOR_HUGE_PAGES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A kernel without huge pages refuses the advice, and the memory is as good without.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()
