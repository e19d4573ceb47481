"""Which decoder layers are under activation checkpointing: none, all, or a share of each stage's."""

import math
import numbers
import statistics
from collections.abc import Sequence

from ..errors import DataError

# So that a share such as 0.3 of 10 layers, or 1/3 of 9, isn't rounded up for its last bit.
_ROUNDING = 1e-9


def stage_shares(activation_checkpointing: bool | Sequence[float], stages: int) -> list[float]:
    """Return the share of its layers that each stage recomputes. Raises `DataError` for a wrong setting."""
    if activation_checkpointing in (True, False):
        return [float(bool(activation_checkpointing))] * stages
    shares = activation_checkpointing if isinstance(activation_checkpointing, Sequence) else []
    if len(shares) != stages or not all(isinstance(share, numbers.Real) and 0 <= share <= 1 for share in shares):
        raise DataError(
            f"model.activation_checkpointing is {activation_checkpointing!r}. Give true, false, or a list with a share "
            f"from 0 to 1 for each of the {stages} stages."
        )
    return list(shares)


def mean_share(activation_checkpointing: bool | Sequence[float], stages: int) -> float:
    """Return the share of a usual layer's forward pass that runs twice, for balancing the stages."""
    return statistics.fmean(stage_shares(activation_checkpointing, stages))


def recomputed_counts(activation_checkpointing: bool | Sequence[float], layers: Sequence[int]) -> tuple[int, ...]:
    """Return how many layers each stage recomputes, given how many it has. A share is rounded up to whole layers.

    They are its first ones. The backward pass comes to them last, when the others have freed their activations.

    Example:
        >>> recomputed_counts([0.5, 0], layers=[5, 4])
        (3, 0)
    """
    shares = stage_shares(activation_checkpointing, len(layers))
    return tuple(math.ceil(share * count - _ROUNDING) for share, count in zip(shares, layers, strict=True))


def shares_for(counts: Sequence[int], layers: Sequence[int]) -> list[float]:
    """Return short decimal shares for which `recomputed_counts` gives `counts`."""
    return [1000 * count // total / 1000 for count, total in zip(counts, layers, strict=True)]
