"""From a loader's batch to a micro-batch: `prepare`, then the selection of inputs and labels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import serialization
from ..errors import DataError
from ..order.seeds import prepare_seed
from ..serialization import is_dense
from ..sources.digest import combine, digest, field_digest, field_digests
from ..sources.workers.seeding import borrowed_generators, seed_all
from ..structure import Ragged, describe, leaves, private_copy, row_count
from .micro_batch import Form, MicroBatch
from .padding import require_paddable
from .refusals import not_a_tensor, refuse_transposed, require_pair
from .selectors import NOTHING, Field, Selection, Selector, select, selection_of, single_selectors
from .stepwise import StepClock


class FieldSelector:
    """The `BatchMaker` that sources are given. Its arguments are the options of `wrap`.

    `has_batch_fn` says whether the engine has a batch function just now. If so, and no inputs are named, that
    function gets the loader's batch whole. With a `clock`, `prepare` is given its step.
    """

    def __init__(
        self,
        inputs: Selector | None,
        labels: Selector | None,
        prepare: Callable[..., Any] | None,
        pad: Mapping[Field, Any],
        varying: Collection[Field],
        optional: Collection[Field] = (),
        has_batch_fn: Callable[[], bool] = lambda: False,
        pad_dims: Mapping[Field, int] | None = None,
        clock: StepClock | None = None,
    ) -> None:
        self._inputs = inputs
        self._labels = labels
        self._prepare = prepare
        self._fills = {str(name): fill for name, fill in pad.items()}
        self._pad_dims = {str(name): dim for name, dim in (pad_dims or {}).items()}
        self._clock = clock
        self.depends_on_step = clock is not None
        self._varying = {str(name) for name in varying}
        self._optional = {str(name) for name in optional}
        self._has_batch_fn = has_batch_fn
        self._selectors = single_selectors(inputs) + single_selectors(labels)
        self._runs_user_code = prepare is not None or any(map(callable, self._selectors))
        self.functions: dict[str, Any] = {} if prepare is None else {"prepare": prepare}
        for index, selector in enumerate(filter(callable, self._selectors)):
            self.functions[f"field function {index}"] = selector
        self.columns: Sequence[str] | None = None
        if prepare is None and self._selectors and all(type(selector) is str for selector in self._selectors):
            self.columns = list(dict.fromkeys(self._selectors))
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._column_forms: dict[tuple[Any, ...], Form] = {}

    def make(self, raw: Any, seed: int, owned: bool) -> MicroBatch:
        """Return the reader's own copy of the fields that the engine needs.

        Raises `DataError` for a batch that the engine would mishandle.
        """
        if not self._runs_user_code:
            return self._select(raw, owned)
        if not owned:
            raw = private_copy(raw)
        with borrowed_generators():
            seed_all(prepare_seed(seed))
            if self._prepare is not None:
                raw = self._prepare(raw) if self._clock is None else self._prepare(raw, step=self._clock.step)
                if raw is None:
                    raise DataError("prepare returned None. It must return the batch, even if it changes it in place.")
            # The user's functions may return tensors that they keep.
            return self._select(raw, owned=False)

    def make_from_columns(self, columns: Mapping[str, Any]) -> list[MicroBatch]:
        tensors = {name: list(map(torch.from_numpy, column)) for name, column in columns.items()}
        first_batch = {name: column[0] for name, column in tensors.items()}
        # Selecting by key comes out the same for all batches of these types and shapes.
        kind = (self._has_batch_fn(), *((tensor.dtype, tensor.shape) for tensor in first_batch.values()))
        form = self._column_forms.get(kind)
        if form is None:
            form = self._column_forms[kind] = self._select(first_batch, owned=True).form
        selected = [tensors[name] for name in self._selectors]
        return [MicroBatch(list(fields), form) for fields in zip(*selected, strict=True)]

    def digest(self, batch: MicroBatch) -> int:
        return combine(self.field_digests(batch))

    def field_digests(self, batch: MicroBatch) -> list[int]:
        if batch.skeleton is not None:
            # A batch function gets arrays, strings and lists too.
            return field_digests(batch.for_engine())
        return list(map(field_digest, batch.tensors))

    def row_count(self, batch: MicroBatch) -> int | None:
        return row_count(batch.present_tensors())

    def quick_digest(self, raw: Any) -> int | None:
        if self._runs_user_code:
            return None
        if self._passes_whole_batches:
            return digest(raw)
        try:
            return self.digest(self._select(raw, owned=True))
        except DataError:
            # The reader whose turn the batch is will raise this, at the batch's own step.
            return None

    @property
    def _passes_whole_batches(self) -> bool:
        return self._inputs is None and self._has_batch_fn()

    def _select(self, raw: Any, owned: bool) -> MicroBatch:
        if self._passes_whole_batches:
            return self._whole(raw, owned)
        if self._inputs is not None:
            inputs = select(raw, self._inputs, "inputs", self._optional)
            labels = select(raw, self._labels, "labels", self._optional)
        else:
            require_pair(raw)
            inputs = selection_of("0", raw[0])
            has_labels = raw[1] is not None or not self._optional.isdisjoint(("1", "labels"))
            labels = selection_of("1", raw[1]) if has_labels else NOTHING
        if not inputs.values:
            raise DataError(f"the inputs are empty. Select at least one tensor.{describe(raw)}")
        return self._micro_batch(raw, inputs, labels, owned)

    def _whole(self, raw: Any, owned: bool) -> MicroBatch:
        """Return a whole batch as a micro-batch. Its inputs can't be told from its labels, so all count as inputs."""
        paths = {id(leaf): path for path, leaf in leaves(raw)}
        found = Selection([], [], as_tuple=True)

        def take_out(tensor: torch.Tensor) -> int:
            index = len(found.values)
            found.names.append(paths.get(id(tensor), f"tensor {index}"))
            found.values.append(tensor)
            return index

        skeleton = serialization.dump(raw, take_out, also=Ragged)
        batch = self._micro_batch(raw, found, NOTHING, owned)
        batch.skeleton = skeleton
        return batch

    def _micro_batch(self, raw: Any, inputs: Selection, labels: Selection, owned: bool) -> MicroBatch:
        form = self._form(inputs, labels)
        tensors: list[Any] = []
        for index, (name, value) in enumerate(zip(form.names, inputs.values + labels.values, strict=True)):
            if value is None and index in form.optional:
                # Not a float, for which the engine would want a gradient if a layer passed it on.
                tensors.append(torch.empty(0, dtype=torch.bool, device="cpu"))
            elif isinstance(value, Ragged) and index in form.fills:
                tensors.append(Ragged(_own_tensor(name, row, owned, raw) for row in value))
            else:
                tensors.append(_own_tensor(name, value, owned, raw))
        batch = MicroBatch(tensors, form)
        require_paddable(batch)
        return batch

    def _form(self, inputs: Selection, labels: Selection) -> Form:
        key = (tuple(inputs.names), inputs.as_tuple, tuple(labels.names), labels.as_tuple)
        if key not in self._forms:
            self._forms[key] = self._new_form(inputs, labels)
        return self._forms[key]

    def _new_form(self, inputs: Selection, labels: Selection) -> Form:
        names = (*inputs.names, *labels.names)
        roles = _roles("inputs", inputs) + _roles("labels", labels)
        # In these options, a field answers to its own name, and first to its role unless that is a name too.
        aliases = [(name,) if role in names else (role, name) for name, role in zip(names, roles, strict=True)]
        # A batch function gets a None as it is, so there it is no field.
        optional_names = set() if self._passes_whole_batches else self._optional
        options = {"pad": self._fills, "pad_dim": self._pad_dims, "varying": self._varying, "optional": optional_names}
        for option, named in options.items():
            unknown = sorted(set(named).difference(*aliases))
            if unknown:
                raise DataError(
                    f"{option}= names {unknown}, but the selected fields are {list(names)}. Use those names."
                )
        fills = _by_index(self._fills, aliases)
        pad_dims = _by_index(self._pad_dims, aliases)
        for index in pad_dims.keys() - fills.keys():
            raise DataError(f"pad_dim= names {names[index]!r}, which pad= doesn't. Give it a fill value there.")
        input_count = len(inputs.names)
        shaping = tuple(index for index in range(input_count) if self._varying.isdisjoint(aliases[index]))
        optional = frozenset(index for index, own in enumerate(aliases) if not optional_names.isdisjoint(own))
        return Form(names, input_count, inputs.as_tuple, labels.as_tuple, fills, shaping, optional, pad_dims)


def _by_index(by_name: Mapping[str, Any], aliases: Sequence[Sequence[str]]) -> dict[int, Any]:
    """Return an option's values by field index. A field goes by the first of its aliases that is named."""
    values: dict[int, Any] = {}
    for index, own_aliases in enumerate(aliases):
        for alias in own_aliases:
            if alias in by_name:
                values.setdefault(index, by_name[alias])
    return values


def _roles(side: str, selection: Selection) -> list[str]:
    """Return each field's place in the engine's pair, such as "inputs.0"."""
    if selection.as_tuple:
        return [f"{side}.{index}" for index in range(len(selection.names))]
    return [side] * len(selection.names)


def _own_tensor(name: str, value: Any, owned: bool, raw: Any) -> torch.Tensor:
    """Return a field as a contiguous tensor on the CPU that has no gradient, and that nobody else will change."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor) or not is_dense(value):
        refuse_transposed(name, value)
        raise not_a_tensor(name, value, raw)
    is_fit = type(value) is torch.Tensor and value.is_cpu and value.is_contiguous() and not value.requires_grad
    if owned and is_fit:
        return value
    return value.as_subclass(torch.Tensor).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
