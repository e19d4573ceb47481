"""A micro-batch as the reader holds it: a flat list of tensors, and how to put them together."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import packing
from ..errors import DataError
from ..structure import Ragged, kind_of


@dataclass(frozen=True)
class Form:
    names: tuple[str, ...]
    # The first `inputs` tensors are inputs, and the rest labels.
    inputs: int
    inputs_as_tuple: bool
    labels_as_tuple: bool
    # (tensor, fill value) for `pad=`.
    padded: tuple[tuple[int, Any], ...]
    # The tensors whose shapes decide those of the activations.
    shaping: tuple[int, ...]


@dataclass(slots=True)
class MicroBatch:
    tensors: list[Any]
    form: Form
    # For `set_batch_fn`: the loader's own structure, pickled around the tensors.
    skeleton: bytes | None = None

    def with_tensors(self, tensors: list[Any]) -> "MicroBatch":
        return MicroBatch(tensors, self.form, self.skeleton)

    def shapes(self) -> list[tuple[torch.Size, torch.dtype]]:
        return [(self.tensors[index].shape, self.tensors[index].dtype) for index in self.form.shaping]

    def labels(self) -> Any:
        labels = self.tensors[self.form.inputs :]
        return tuple(labels) if self.form.labels_as_tuple else labels[0] if labels else None

    def for_engine(self, scale: torch.Tensor | None = None) -> Any:
        if self.skeleton is not None:
            return packing.load(self.skeleton, self.tensors.__getitem__)
        inputs = tuple(self.tensors[: self.form.inputs]) if self.form.inputs_as_tuple else self.tensors[0]
        return inputs, self.labels() if scale is None else (*self.tensors[self.form.inputs :], scale)

    def row_count(self) -> int:
        """The first dimension, which every field must share."""
        sizes = {len(tensor) if isinstance(tensor, Ragged) or tensor.ndim else None for tensor in self.tensors}
        if len(sizes) != 1 or None in sizes:
            fields = "   ".join(f"{name}: {kind_of(t)}" for name, t in zip(self.form.names, self.tensors, strict=True))
            raise DataError(
                "the batch can't be cut into rows, because its fields differ in their first dimension. "
                f"Put the rows first in every field.\n  {fields}"
            )
        return int(sizes.pop() or 0)

    def rows(self, start: int, stop: int) -> "MicroBatch":
        return self.with_tensors(
            [
                Ragged(rows[start:stop]) if isinstance(rows, Ragged) else rows[start:stop].clone()
                for rows in self.tensors
            ]
        )

    def split(self, size: int) -> list["MicroBatch"]:
        return [self.rows(start, start + size) for start in range(0, self.row_count(), size)]
