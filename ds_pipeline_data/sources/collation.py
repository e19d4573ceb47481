"""Collating samples, and saying which one is to blame when that fails."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import upstream
from ..errors import DataError
from ..packing import LARGE_BYTES
from ..structure import Ragged, kind_of, leaves
from .protocol import explain


class DefaultCollate:
    """Torch's default collation, except that it can leave uneven rows for `pad=`.

    In a worker it also keeps small batches out of shared memory, where each would cost a file descriptor.
    """

    def __init__(self, ragged: bool) -> None:
        self._ragged = ragged
        self._collate = upstream.collator(self._stack)

    def __reduce__(self) -> tuple[Any, ...]:
        return DefaultCollate, (self._ragged,)

    def __call__(self, samples: Any) -> Any:
        # The two usual kinds of sample, without the cost of finding out what they are.
        if type(first := samples[0]) is tuple:
            return [self._field(values) for values in zip(*samples, strict=True)]
        if type(first) is dict:
            return {name: self._field([sample[name] for sample in samples]) for name in first}
        return self._collate(samples)

    def _field(self, values: Sequence[Any]) -> Any:
        return self._stack(values) if type(values[0]) is torch.Tensor else self._collate(values)

    def _stack(self, rows: Sequence[torch.Tensor], **_: Any) -> Any:
        first = rows[0]
        if self._ragged and all(isinstance(row, torch.Tensor) for row in rows):
            shapes = {row.shape for row in rows}
            if len(shapes) > 1 and len({(len(shape), shape[:-1]) for shape in shapes}) == 1:
                return Ragged(row.clone() for row in rows)
        if first.layout is not torch.strided or first.nbytes * len(rows) >= LARGE_BYTES:
            return torch.utils.data.default_collate(list(rows))
        return torch.stack(tuple(rows))


def collated(collate: Callable[[Any], Any], samples: Any, rows: Sequence[Any] | None = None) -> Any:
    """`collate(samples)`. A stream has no `rows`, so its samples are blamed by their place in the batch."""
    try:
        return collate(samples)
    except Exception as error:
        culprit = _odd_one_out(samples, rows or range(len(samples))) if isinstance(samples, list) else ""
        raise DataError(f"collation failed. {culprit}{explain(error)}") from error


def _odd_one_out(samples: list[Any], rows: Sequence[Any]) -> str:
    """A sentence on the first field in which samples differ in kind, or nothing."""
    if len(samples) != len(rows):
        return ""
    if missing := [row for row, sample in zip(rows, samples, strict=True) if sample is None]:
        return f'Row {missing[0]} is None; on_error="skip" would replace it. '
    fields = [{path: kind_of(leaf) for path, leaf in leaves(sample)} for sample in samples]
    for path in dict.fromkeys(path for sample in fields for path in sample):
        kinds = [sample.get(path, "missing") for sample in fields]
        if "None" in kinds:
            return f"Field {path!r} of row {rows[kinds.index('None')]} is None. "
        usual = Counter(kinds).most_common(1)[0][0]
        for row, kind in zip(rows, kinds, strict=True):
            if kind != usual:
                hint = "For tensors of uneven length, use pad=. " if "[" in kind and "[" in usual else ""
                return f"Field {path!r} is {kind} in row {row} but {usual} in row {rows[kinds.index(usual)]}. {hint}"
    return ""
