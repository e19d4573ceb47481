"""`regroup=True`: taking a step's micro-batches apart into rows, and putting those together by length."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import DataError
from ..order.regrouping import Pool, cut, share_out
from ..structure import Ragged
from .chunked_loss import IGNORED
from .micro_batch import MicroBatch
from .padding import Padding, longest, other_dimensions


class Outline(NamedTuple):
    """All that regrouping needs to know of a micro-batch. It is small enough to send to other readers.

    Attributes:
        kind: Rows may share a micro-batch only if this is equal.
        lengths: For each row, the length of its longest padded field.
        grows_with_length: Whether the size of all its fields goes by that one length. If not, as with an image
            beside the text, more rows would take more memory, however short they are.
    """

    kind: Hashable
    lengths: list[int]
    grows_with_length: bool


class Place(NamedTuple):
    """Where a row was before regrouping: which of the micro-batches, and which of its rows."""

    batch: int
    row: int


@dataclass(frozen=True)
class Regrouping:
    """The settings of regrouping.

    Attributes:
        padding: The step's padding options.
        group_rows: This many neighbouring rows stay together.
        any_rows: Whether micro-batches may differ in their number of rows. The loss must then make up for that.
    """

    padding: Padding
    group_rows: int
    any_rows: bool

    def as_rows(self, batch: MicroBatch) -> MicroBatch:
        """Return the batch with each padded field `Ragged`, and without any padding that a `collate_fn` has added."""
        if batch.skeleton is not None:
            raise DataError(
                "regroup=True can't take apart the batches that the engine's batch function is given whole. Name "
                "their fields with inputs= and labels=, or leave out regroup=."
            )
        # This call raises for fields that can't be padded.
        longest([batch])
        try:
            row_count = batch.row_count()
        except DataError as error:
            raise DataError(f"regroup=True moves single rows, so leave it out unless this is fixed: {error}") from None
        if not row_count:
            return batch
        lengths = self._unpadded_lengths(batch)
        tensors = list(batch.tensors)
        for index in _padded_fields(batch):
            rows = list(tensors[index])
            if lengths is not None:
                axis = batch.length_axis(index)
                rows = [self.padding.unpadded(row, length, axis) for row, length in zip(rows, lengths, strict=True)]
            tensors[index] = Ragged(rows)
        return batch.with_tensors(tensors)

    def _unpadded_lengths(self, batch: MicroBatch) -> list[int] | None:
        """Return each row's length without the end in which all fields hold their fills.

        The model can't tell that end from padding, unless some other field, such as a length, says so. So this is None
        unless all fields are padded ones of one length.

        The first position of that end is kept if it may be the row's own, as where the fill is the token that begins
        or ends a text. Only on the right does a label of -100 show that nothing is lost with it.
        """
        fields = _padded_fields(batch)
        tensors = batch.present_tensors()
        if len(fields) != len(tensors) or any(isinstance(tensor, Ragged) for tensor in tensors):
            return None
        tensors = [tensor.movedim(batch.length_axis(index), -1) for index, tensor in zip(fields, tensors, strict=True)]
        width = tensors[0].shape[-1]
        if not tensors[0].numel() or any(tensor.shape[-1] != width for tensor in tensors):
            return None
        is_used = torch.zeros(len(tensors[0]), width, dtype=torch.bool, device="cpu")
        for index, tensor in zip(fields, tensors, strict=True):
            is_used |= (tensor != batch.form.fills[index]).reshape(len(tensor), -1, width).any(1)
        extents = torch.arange(1, width + 1, device="cpu")
        if self.padding.on_left:
            extents = extents.flip(0)
        lengths = (is_used * extents).amax(1)
        if self.padding.on_left or IGNORED not in (batch.form.fills[index] for index in fields):
            lengths += 1
        return lengths.clamp(1, width).tolist()

    def outline(self, batch: MicroBatch, part: str) -> Outline:
        """Return the outline of a batch from `as_rows`.

        Rows of different parts of a mixture never share a micro-batch.
        """
        padded = _padded_fields(batch)
        axes = {index: batch.length_axis(index) for index in padded}
        by_field = [[row.shape[axis] for row in batch.tensors[index]] for index, axis in axes.items()]
        lengths = [max(1, self.padding.rounded(max(row))) for row in zip(*by_field, strict=True)]
        grows_with_length = bool(padded) and all(field == by_field[0] for field in by_field)
        shapes: list[Any] = []
        for index, field in enumerate(batch.tensors):
            if batch.is_absent(index) or not len(field):
                shapes.append(None)
            elif index in padded:
                shapes.append((str(field[0].dtype), *other_dimensions(field[0], axes[index])))
            else:
                shapes.append((str(field.dtype), *field.shape[1:]))
                grows_with_length &= field.ndim == 1
        form = batch.form
        kind = (part, form.names, form.inputs_as_tuple, form.labels_as_tuple, *shapes)
        return Outline(kind, lengths or [1] * batch.row_count(), grows_with_length)

    def plan(self, outlines: Sequence[Outline], replicas: int) -> list[list[list[Place]]] | None:
        """Return the rows of each micro-batch, for each replica; or None if the micro-batches must stay as they are."""
        sizes = {len(outline.lengths) for outline in outlines}
        # Without a loss that makes up for it, the rows of a smaller micro-batch count for more.
        if not sizes or 0 in sizes or (len(sizes) > 1 and not self.any_rows):
            return None
        batches_by_kind: dict[Hashable, list[int]] = {}
        for number, outline in enumerate(outlines):
            batches_by_kind.setdefault(outline.kind, []).append(number)
        pools = []
        first_places = []
        for numbers in batches_by_kind.values():
            pools.append(self._pool([outlines[number] for number in numbers]))
            first_places.append([Place(number, row) for number in numbers for row in self._starts(outlines[number])])

        def places(pool: int, rows: Sequence[int]) -> list[Place]:
            firsts = sorted(first_places[pool][row] for row in rows)
            return [Place(first.batch, first.row + offset) for first in firsts for offset in range(self.group_rows)]

        shares = share_out(cut(pools, len(outlines)), replicas)
        return [[places(group.pool, group.rows) for group in share] for share in shares]

    def _pool(self, outlines: list[Outline]) -> Pool:
        size = self.group_rows
        lengths = [max(outline.lengths[row : row + size]) for outline in outlines for row in self._starts(outline)]
        if self.any_rows and all(outline.grows_with_length for outline in outlines):
            return Pool(lengths)
        return Pool(lengths, most_rows=max(len(outline.lengths) for outline in outlines) // size)

    def _starts(self, outline: Outline) -> range:
        """Return the first row of each group of rows that stay together."""
        return range(0, len(outline.lengths), self.group_rows)


def _padded_fields(batch: MicroBatch) -> list[int]:
    return [index for index in sorted(batch.form.fills) if not batch.is_absent(index)]


def joined(batches: Sequence[MicroBatch], places: Sequence[Place]) -> MicroBatch:
    """Join the rows at `places` into one unpadded micro-batch. `batches` come from `as_rows`."""
    first = batches[places[0].batch]
    tensors: list[Any] = []
    for index, field in enumerate(first.tensors):
        if first.is_absent(index):
            tensors.append(field.clone())
            continue
        rows = [batches[place.batch].tensors[index][place.row] for place in places]
        if isinstance(field, Ragged):
            tensors.append(Ragged(rows))
        else:
            shape = (len(rows), *field.shape[1:])
            stacked = torch.empty(shape, dtype=field.dtype, device="cpu", pin_memory=field.is_pinned())
            tensors.append(torch.stack(rows, out=stacked))
    return first.with_tensors(tensors)
