"""Padding one dimension of the fields that `pad=` names, to the longest row of the step or of a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import DataError
from ..structure import Ragged, kind_of
from .micro_batch import MicroBatch

# The length of each padded field, by its index among a micro-batch's tensors.
Lengths = dict[int, int]


def require_paddable(batch: MicroBatch) -> None:
    """Raise `DataError` if `pad_dim` names a dimension that a field lacks, or its rows differ in another one."""
    for index in _fills(batch):
        field, name = batch.tensors[index], batch.form.names[index]
        is_ragged = isinstance(field, Ragged)
        row_dims = field[0].ndim if is_ragged else field.ndim - 1
        dim = batch.form.pad_dims.get(index)
        if dim is not None and not -row_dims <= dim < row_dims:
            raise DataError(
                f"pad_dim= gives {name!r} the dimension {dim}, but its rows have {row_dims}. Count within one row, "
                "from 0 and without the batch's own dimension."
            )
        if not is_ragged or row_dims == 1:
            continue
        padded = batch.length_axis(index) + row_dims
        for other in range(row_dims):
            if other != padded and len({row.shape[other] for row in field}) > 1:
                raise DataError(
                    f"the rows of {name!r} differ in their dimension {other}, but {padded} is the one that is padded. "
                    f"Pass pad_dim={{{name!r}: {other}}}."
                )


def other_dimensions(row: torch.Tensor, axis: int) -> tuple[int, ...]:
    """Return a row's shape without the dimension that is padded."""
    return tuple(size for dim, size in enumerate(row.shape, -row.ndim) if dim != axis)


def longest(batches: Sequence[MicroBatch]) -> Lengths:
    """Return the greatest length of each padded field."""
    lengths: Lengths = {}
    for batch in batches:
        own = {index: _length(batch, index) for index in _fills(batch)}
        lengths = longer(lengths, own)
    return lengths


def count_positions(batches: Sequence[MicroBatch]) -> int:
    """Return the total length of all rows, in each micro-batch's first padded field."""
    count = 0
    for batch in batches:
        for index in sorted(_fills(batch))[:1]:
            field, axis = batch.tensors[index], batch.length_axis(index)
            is_ragged = isinstance(field, Ragged)
            count += sum(row.shape[axis] for row in field) if is_ragged else len(field) * field.shape[axis]
    return count


def _fills(batch: MicroBatch) -> dict[int, Any]:
    """Return the fill value of each padded field that the batch has, by index."""
    return {index: fill for index, fill in batch.form.fills.items() if not batch.is_absent(index)}


def longer(one: Lengths, other: Lengths) -> Lengths:
    """Return the greater of two lengths, field by field."""
    return {index: max(one.get(index, 0), other.get(index, 0)) for index in one.keys() | other.keys()}


def _length(batch: MicroBatch, index: int) -> int:
    field, name, axis = batch.tensors[index], batch.form.names[index], batch.length_axis(index)
    if isinstance(field, Ragged):
        return int(max(row.shape[axis] for row in field))
    if field.ndim < 2:
        raise DataError(
            f"pad= names {name!r}, which is {kind_of(field)}: its last dimension is its rows. Pad only fields that "
            "have a length in each row."
        )
    return int(field.shape[axis])


@dataclass(frozen=True)
class Padding:
    """The options `pad_side` and `pad_multiple`."""

    on_left: bool
    multiple: int

    def apply(self, batch: MicroBatch, lengths: Lengths) -> MicroBatch:
        """Return the batch with its padded fields at these lengths, rounded up. `batch` itself is unchanged."""
        tensors = list(batch.tensors)
        for index, fill in _fills(batch).items():
            tensors[index] = self._padded(batch, index, self.rounded(lengths[index]), fill)
        return batch.with_tensors(tensors)

    def rounded(self, length: int) -> int:
        """Return the length that a row of `length` is padded to, if it is the longest."""
        return length + -length % self.multiple

    def unpadded(self, padded: torch.Tensor, length: int, axis: int) -> torch.Tensor:
        """Return a view of the `length` positions of `padded` that aren't padding."""
        start = padded.shape[axis] - length if self.on_left else 0
        return padded.narrow(axis, start, length)

    def _padded(self, batch: MicroBatch, index: int, length: int, fill: Any) -> Any:
        field, name, axis = batch.tensors[index], batch.form.names[index], batch.length_axis(index)
        is_ragged = isinstance(field, Ragged)
        if not is_ragged and field.shape[axis] == length:
            return field
        first_row = field[0]
        if not _can_hold(first_row.dtype, fill):
            raise DataError(
                f"pad= fills {name!r} with {fill!r}, which {first_row.dtype} can't hold. Change one of them."
            )
        shape = [len(field), *first_row.shape]
        shape[axis] = length
        padded = torch.full(shape, fill, dtype=first_row.dtype, device="cpu", pin_memory=first_row.is_pinned())
        if is_ragged:
            for target, row in zip(padded, field, strict=True):
                self.unpadded(target, row.shape[axis], axis).copy_(row)
        else:
            self.unpadded(padded, field.shape[axis], axis).copy_(field)
        return padded


def _can_hold(dtype: torch.dtype, fill: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    if dtype is torch.bool:
        return fill in (0, 1)
    limits = torch.iinfo(dtype)
    return bool(limits.min <= fill <= limits.max and fill == int(fill))
