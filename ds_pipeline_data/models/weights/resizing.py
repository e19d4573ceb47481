"""Resizing an embedding or a head to another size of vocabulary."""

import torch

# So that the float64 copy stays small beside the weight itself.
_ROWS_AT_ONCE = 4096


def with_rows(stored: torch.Tensor, rows: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy of `stored` with `rows` rows: its last ones are dropped, or each new one is the mean of the old.

    A new token's logit is then the mean of the others', so the model's predictions hardly change. transformers' mean
    resizing adds noise of 3e-5 standard deviations, which isn't needed: each token gets gradients of its own.
    """
    if rows <= len(stored):
        return stored[:rows].to(dtype, copy=True, memory_format=torch.contiguous_format)
    # In float64, so that the order of the additions, which depends on the host, doesn't show in the result.
    total = torch.zeros(stored.shape[1:], dtype=torch.float64, device=stored.device)
    for block in stored.split(_ROWS_AT_ONCE):
        total += block.double().sum(0)
    resized = stored.new_empty((rows, *stored.shape[1:]), dtype=dtype)
    resized[: len(stored)] = stored
    resized[len(stored) :] = total / len(stored)
    return resized
