"""`loss_terms=` for an engine whose batch function, from `set_batch_fn`, makes the pair of a whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import DataError
from ..structure import kind_of

BatchFn = Callable[[Any], Any]


class ScaledBatch(NamedTuple):
    """A loader's whole batch, and the loss scale that is to follow the labels which the batch function makes of it."""

    batch: Any
    scale: torch.Tensor


class ScalingBatchFn:
    """Stands in for the user's batch function, and adds the scale of a `ScaledBatch` to the labels that it returns."""

    def __init__(self, users_own: BatchFn) -> None:
        self.users_own = users_own

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, ScaledBatch):
            return self.users_own(batch)
        inputs, labels = self.users_own(batch.batch)
        return inputs, (*(labels if isinstance(labels, tuple | list) else [labels]), batch.scale)


def labels_in(pair: Any) -> Any:
    """Return the labels among what a batch function has returned: one tensor, or a tuple."""
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[1] is None:
        found = "no labels" if isinstance(pair, tuple | list) and len(pair) == 2 else kind_of(pair)
        raise DataError(
            f"loss_terms= counts in the labels that the engine's batch function returns on the first stage, and that "
            f"returned {found}. Have it return (inputs, labels) on every stage."
        )
    return tuple(pair[1]) if isinstance(pair[1], list) else pair[1]
