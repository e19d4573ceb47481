"""A micro-batch as the reader holds it: a flat list of tensors, and how to put them together."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import serialization
from ..errors import DataError
from ..structure import Ragged, kind_of
from .batch_fn import ScaledBatch


class TensorShape(NamedTuple):
    """A tensor's size and dtype, which the engine's buffers depend on."""

    size: torch.Size
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{serialization.dtype_name(self.dtype)}{list(self.size)}"


@dataclass(frozen=True)
class Form:
    """The names and roles of a micro-batch's tensors. Batches that were selected in the same way share one."""

    # Each tensor's field, for messages.
    names: tuple[str, ...]
    # The first `input_count` tensors are inputs, and the rest labels.
    input_count: int
    inputs_as_tuple: bool
    labels_as_tuple: bool
    # For `pad=`: the fill value of each padded tensor, by its index.
    fills: dict[int, Any]
    # The indices of the tensors whose shapes decide those of the activations.
    shaping: tuple[int, ...]
    # For `optional=`: the indices of the tensors that stand empty where their field is absent.
    optional: frozenset[int] = frozenset()
    # For `pad_dim=`: the dimension of a row that is padded, by the tensor's index. By default it is the last.
    pad_dims: dict[int, int] = dataclasses.field(default_factory=dict)


@dataclass(slots=True)
class MicroBatch:
    """One micro-batch's tensors. Until it is padded, a field may be `Ragged` in place of a tensor."""

    tensors: list[Any]
    form: Form
    # For an engine with a batch function: the loader's own structure, pickled around the tensors.
    skeleton: bytes | None = None

    def with_tensors(self, tensors: list[Any]) -> "MicroBatch":
        """Return a micro-batch of the same fields with other values."""
        return MicroBatch(tensors, self.form, self.skeleton)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "MicroBatch":
        """Return a micro-batch with `function` applied to each tensor, and to each row of a ragged field."""
        return self.with_tensors(
            [Ragged(map(function, field)) if isinstance(field, Ragged) else function(field) for field in self.tensors]
        )

    def is_absent(self, index: int) -> bool:
        """Return True if a tensor only stands in for an optional field that this batch lacks."""
        field = self.tensors[index]
        return index in self.form.optional and not isinstance(field, Ragged) and field.shape == (0,)

    def length_axis(self, index: int) -> int:
        """Return the dimension in which a field is padded. It is negative, and so holds for a row and for all rows."""
        dim = self.form.pad_dims.get(index, -1)
        if dim < 0:
            return dim
        field = self.tensors[index]
        return int(dim - (field[0].ndim if isinstance(field, Ragged) else field.ndim - 1))

    def present_tensors(self) -> list[Any]:
        """Return the tensors, without the placeholders for absent fields."""
        return [field for index, field in enumerate(self.tensors) if not self.is_absent(index)]

    def shapes(self) -> list[TensorShape]:
        """Return the shapes of the tensors that decide the shapes of the activations."""
        return [TensorShape(self.tensors[index].shape, self.tensors[index].dtype) for index in self.form.shaping]

    def labels(self) -> Any:
        """Return the labels as the user selected them: a tensor, a tuple of tensors, or None."""
        labels = self.tensors[self.form.input_count :]
        if self.form.labels_as_tuple:
            return tuple(labels)
        return labels[0] if labels else None

    def for_engine(self, loss_scale: torch.Tensor | None = None) -> Any:
        """Return the micro-batch as `next()` gives it: `(inputs, labels)`, with any loss scale as one more label."""
        if self.skeleton is not None:
            whole = serialization.load(self.skeleton, self.tensors.__getitem__)
            return whole if loss_scale is None else ScaledBatch(whole, loss_scale)
        input_count = self.form.input_count
        inputs = tuple(self.tensors[:input_count]) if self.form.inputs_as_tuple else self.tensors[0]
        if loss_scale is None:
            return inputs, self.labels()
        return inputs, (*self.tensors[input_count:], loss_scale)

    def row_count(self) -> int:
        """Return the size of the first dimension. Raises `DataError` unless every field has the same."""
        counts = {len(field) if isinstance(field, Ragged) or field.ndim else None for field in self.present_tensors()}
        if len(counts) != 1 or None in counts:
            fields = zip(self.form.names, self.tensors, strict=True)
            shown = "   ".join(f"{name}: {kind_of(field)}" for name, field in fields)
            raise DataError(
                "the batch can't be cut into rows, because its fields differ in their first dimension. "
                f"Put the rows first in every field.\n  {shown}"
            )
        return int(counts.pop() or 0)

    def rows(self, start: int, stop: int) -> "MicroBatch":
        """Return a micro-batch of the rows from `start` to `stop`."""
        tensors: list[Any] = []
        for field in self.tensors:
            if isinstance(field, Ragged):
                tensors.append(Ragged(field[start:stop]))
            else:
                # Views would share a version counter, and changing one in place would fail the others' backward.
                tensors.append(field[start:stop].clone())
        return self.with_tensors(tensors)
