"""The values of an export's tensors: finite as they were saved, and within the range of the export's dtype."""

from collections.abc import Container, Mapping

import torch

from ...checkpoint.folder import Checkpoint
from ...errors import DataError


def require_finite(checkpoint: Checkpoint, tensors: Mapping[str, torch.Tensor], masks: Container[str]) -> None:
    """Raise `DataError` if one of a checkpoint's tensors holds NaN, or an infinity without being among `masks`."""
    # Only in a manifest with this key does the flag cover every tensor, allowing for what each was built with.
    # Without the key it covers at most the trainable weights.
    if checkpoint.is_finite and "model_settings" in checkpoint.manifest:
        return
    not_finite = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    # NaN is named first, since an infinity may be that of a mask which the caller doesn't know of.
    spoilt = [name for name in not_finite if tensors[name].isnan().any()]
    spoilt += [name for name in not_finite if name not in masks]
    if spoilt:
        raise DataError(
            f"{checkpoint.path} has weights that aren't finite, in {spoilt[0]}. Export a checkpoint from before the "
            "run diverged."
        )


def converted(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Return a tensor in the dtype of the export. Raise `DataError` if one of its finite values overflows there."""
    if dtype is None or dtype == tensor.dtype or not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype)
    # The extremes first, since finding them takes no memory.
    if (
        result.numel()
        and not torch.stack(result.aminmax()).isfinite().all()
        and (result.isinf() & tensor.isfinite()).any()
    ):
        raise DataError(f"{name} has values beyond the range of {dtype}. Export in bfloat16 or float32.")
    return result
