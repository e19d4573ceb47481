"""Collating samples, and saying which one is to blame when that fails."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from ... import upstream
from ...errors import DataError, explain
from ...serialization import LARGE_BYTES
from ...structure import Ragged, kind_of, leaves

Collate = Callable[[Any], Any]


class DefaultCollate:
    """Torch's default collation, except that with `allow_ragged` it leaves rows of uneven length for `pad=`.

    In a worker it also keeps small batches out of shared memory, where each would cost a file descriptor.
    """

    def __init__(self, allow_ragged: bool) -> None:
        self._allow_ragged = allow_ragged
        self._collate = upstream.collator(self._stack)

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers that are spawned get it pickled, and the collator is a closure.
        return DefaultCollate, (self._allow_ragged,)

    def __call__(self, samples: Any) -> Any:
        return self._collate(samples)

    def _stack(self, rows: Sequence[torch.Tensor], **_: Any) -> Any:
        if self._allow_ragged and _differ_only_in_length(rows):
            return Ragged(row.clone() for row in rows)
        first = rows[0]
        if first.layout is not torch.strided or first.nbytes * len(rows) >= LARGE_BYTES:
            return default_collate(list(rows))
        return torch.stack(tuple(rows))


def _differ_only_in_length(rows: Sequence[Any]) -> bool:
    if not all(isinstance(row, torch.Tensor) for row in rows):
        return False
    shapes = {row.shape for row in rows}
    other_dimensions = {(len(shape), shape[:-1]) for shape in shapes}
    return len(shapes) > 1 and len(other_dimensions) == 1


def collate_for(users_own: Collate, allow_ragged: bool) -> Collate:
    """A loader's `collate_fn`, with ours in the place of torch's default."""
    return DefaultCollate(allow_ragged) if users_own is default_collate else users_own


def collated(collate: Collate, samples: Any, rows: Sequence[Any] | None = None) -> Any:
    """`collate(samples)`. A stream has no `rows`, so its samples are blamed by their place in the batch."""
    try:
        return collate(samples)
    except Exception as error:
        culprit = ""
        if isinstance(samples, list):
            culprit = _odd_one_out(samples, rows or range(len(samples)))
        raise DataError(f"collation failed. {culprit}{explain(error)}") from error


def _odd_one_out(samples: list[Any], rows: Sequence[Any]) -> str:
    """A sentence on the first field in which samples differ in kind, or nothing."""
    if len(samples) != len(rows):
        return ""
    for row, sample in zip(rows, samples, strict=True):
        if sample is None:
            return f'Row {row} is None; on_error="skip" would replace it. '
    fields = [{path: kind_of(leaf) for path, leaf in leaves(sample)} for sample in samples]
    all_paths = dict.fromkeys(path for sample in fields for path in sample)
    for path in all_paths:
        kinds = [sample.get(path, "missing") for sample in fields]
        if "None" in kinds:
            return f"Field {path!r} of row {rows[kinds.index('None')]} is None. "
        ((usual, _),) = Counter(kinds).most_common(1)
        for row, kind in zip(rows, kinds, strict=True):
            if kind != usual:
                are_tensors = "[" in kind and "[" in usual
                hint = "For tensors of uneven length, use pad=. " if are_tensors else ""
                return f"Field {path!r} is {kind} in row {row} but {usual} in row {rows[kinds.index(usual)]}. {hint}"
    return ""
