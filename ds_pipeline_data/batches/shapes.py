"""Giving a step's micro-batches one shape, and refusing those that don't have it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import DataError
from ..structure import Ragged, kind_of
from .micro_batch import MicroBatch


def longest(batches: Sequence[MicroBatch]) -> dict[int, int]:
    """The greatest last dimension of each padded field, by its place among the tensors."""
    lengths: dict[int, int] = {}
    for batch in batches:
        for index, _ in batch.form.padded:
            field = batch.tensors[index]
            if not isinstance(field, Ragged) and field.ndim < 2:
                raise DataError(
                    f"pad= names {batch.form.names[index]!r}, which is {kind_of(field)}: its last dimension is its "
                    "rows. Pad only fields that have a length in each row."
                )
            length = max(row.shape[-1] for row in field) if isinstance(field, Ragged) else field.shape[-1]
            lengths[index] = max(length, lengths.get(index, 0))
    return lengths


@dataclass(frozen=True)
class Padding:
    left: bool
    multiple: int

    def apply(self, batch: MicroBatch, lengths: dict[int, int]) -> MicroBatch:
        if not batch.form.padded:
            return batch
        tensors = list(batch.tensors)
        for index, fill in batch.form.padded:
            length = -(-lengths[index] // self.multiple) * self.multiple
            tensors[index] = self._padded(tensors[index], length, fill, batch.form.names[index])
        return batch.with_tensors(tensors)

    def _padded(self, field: Any, length: int, fill: Any, name: str) -> Any:
        ragged = isinstance(field, Ragged)
        if not ragged and field.shape[-1] == length:
            return field
        first = field[0]
        if not _holds(first.dtype, fill):
            raise DataError(f"pad= fills {name!r} with {fill!r}, which {first.dtype} can't hold. Change one of them.")
        shape = (len(field), *first.shape[:-1], length)
        result = torch.full(shape, fill, dtype=first.dtype, pin_memory=first.is_pinned())
        for target, source in zip(result, field, strict=True) if ragged else [(result, field)]:
            size = source.shape[-1]
            target.narrow(-1, length - size if self.left else 0, size).copy_(source)
        return result


def _holds(dtype: torch.dtype, fill: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bool(low <= fill <= high and fill == int(fill))


@dataclass(frozen=True)
class Shapes:
    """What the engine has sized its buffers for."""

    names: tuple[str, ...]
    shapes: list[tuple[torch.Size, torch.dtype]]

    @staticmethod
    def of(batch: MicroBatch) -> "Shapes":
        return Shapes(tuple(batch.form.names[index] for index in batch.form.shaping), batch.shapes())

    def difference(self, other: "Shapes") -> tuple[str, str, str]:
        """The first field that differs, with its shape here and there."""
        for name, here, there in zip(self.names, self.shapes, other.shapes, strict=False):
            if here != there:
                return name, _shown(*here), _shown(*there)
        return "inputs", f"{len(self.shapes)} tensors", f"{len(other.shapes)} tensors"


def _shown(shape: torch.Size, dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def common_shapes(batches: Sequence[MicroBatch]) -> Shapes:
    first = Shapes.of(batches[0])
    for batch in batches[1:]:
        if batch.shapes() != first.shapes:
            name, here, there = first.difference(Shapes.of(batch))
            raise DataError(
                f"field {name!r} is {here} in one micro-batch and {there} in another, but the engine sizes its buffers "
                f"once a step. Pad it, as in pad={{{name!r}: 0}}; or build the PipelineModule with dynamic_shape=True; "
                f"or, if the activations keep their shape all the same, pass varying=[{name!r}]."
            )
    return first


def changed_in_bare_loop(before: Shapes, now: Shapes) -> DataError:
    name, was, becomes = before.difference(now)
    return DataError(
        f"field {name!r} was {was} and is now {becomes}, and in a bare loop the other stages can't be told. Loop with "
        "`for step in data.steps():`, which resets their shapes; or build the PipelineModule with dynamic_shape=True; "
        f"or, if the activations keep their shape all the same, pass varying=[{name!r}]."
    )
