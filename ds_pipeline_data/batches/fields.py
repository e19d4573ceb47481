"""Selecting a batch's inputs and labels, and refusing what the engine would mishandle."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from .. import packing
from ..errors import DataError
from ..sources.seeding import Borrowed, seed_all
from ..structure import Ragged, describe, is_array, kind_of, leaves
from .micro_batch import Form, MicroBatch
from .selectors import Field, Selector, find

Named = list[tuple[str, Any]]


class Fields:
    def __init__(
        self,
        inputs: Selector | None,
        labels: Selector | None,
        prepare: Callable[[Any], Any] | None,
        pad: Mapping[Field, Any],
        varying: Collection[Field],
    ) -> None:
        self._inputs, self._labels, self._prepare = inputs, labels, prepare
        self._pad, self._varying = {str(name): fill for name, fill in pad.items()}, {str(name) for name in varying}
        selectors = [one for side in (inputs, labels) for one in (side if isinstance(side, tuple | list) else [side])]
        self._runs_user_code = prepare is not None or any(map(callable, selectors))
        self._keys: list[Any] = [one for one in selectors if one is not None]
        self.selects_by_name = prepare is None and bool(self._keys) and all(type(one) is str for one in self._keys)
        self._forms: dict[Any, Form] = {}
        self._form_by_name: Form | None = None
        # Whether the engine has a batch function, which takes the loader's batch as it is.
        self.wants_raw: Callable[[], bool] = lambda: False
        self.pin: Callable[[torch.Tensor], torch.Tensor] | None = None

    def select(self, batch: Any, seed: int, ours: bool) -> MicroBatch:
        """The reader's own copy of what the engine needs. `ours` says that nobody else holds the batch's memory."""
        if not self._runs_user_code:
            return self._select(batch, ours)
        if not ours:
            batch = _private_copy(batch)
        with Borrowed():
            seed_all(seed ^ 0x9E3779B97F4A7C15)
            if self._prepare is not None and (batch := self._prepare(batch)) is None:
                raise DataError("prepare returned None. It must return the batch, even if it changes it in place.")
            return self._select(batch, False)

    def select_columns(self, column: Callable[[str], Any]) -> list[MicroBatch]:
        """`select` for many batches, if it `selects_by_name`. `column(name)` is a new array of their fields."""
        columns = {name: list(map(torch.from_numpy, column(name))) for name in set(self._keys)}
        if self.pin is not None:
            columns = {name: list(map(self.pin, tensors)) for name, tensors in columns.items()}
        if self._form_by_name is None:
            self._form_by_name = self._select({name: held[0] for name, held in columns.items()}, True).form
        form = self._form_by_name
        return [
            MicroBatch(list(tensors), form) for tensors in zip(*(columns[name] for name in self._keys), strict=True)
        ]

    def _select(self, batch: Any, ours: bool) -> MicroBatch:
        if self._inputs is not None:
            inputs, inputs_as_tuple = _pick(batch, self._inputs, "inputs")
            labels, labels_as_tuple = _pick(batch, self._labels, "labels")
        elif self.wants_raw():
            return self._raw(batch, ours)
        else:
            _require_pair(batch)
            inputs, inputs_as_tuple = _spread("0", batch[0])
            labels, labels_as_tuple = ([], False) if batch[1] is None else _spread("1", batch[1])
        if not inputs:
            raise DataError(f"the inputs are empty. Select at least one tensor.{describe(batch)}")
        return self._held(batch, inputs + labels, (len(inputs), inputs_as_tuple, labels_as_tuple), ours)

    def _raw(self, batch: Any, ours: bool) -> MicroBatch:
        paths = {id(leaf): path for path, leaf in leaves(batch)}
        fields: Named = []

        def note(tensor: torch.Tensor) -> int:
            fields.append((paths.get(id(tensor), f"tensor {len(fields)}"), tensor))
            return len(fields) - 1

        skeleton = packing.dump(batch, note, also=Ragged)
        held = self._held(batch, fields, (len(fields), True, False), ours)
        held.skeleton = skeleton
        return held

    def _held(self, batch: Any, fields: Named, arrangement: tuple[int, bool, bool], ours: bool) -> MicroBatch:
        names = tuple([name for name, _ in fields])
        if (form := self._forms.get((names, arrangement))) is None:
            form = self._forms[names, arrangement] = self._form(names, *arrangement)
        tensors: list[Any] = []
        for index, (name, value) in enumerate(fields):
            if isinstance(value, Ragged) and index in dict(form.padded):
                tensors.append(Ragged(self._own(name, row, ours, batch) for row in value))
            else:
                tensors.append(self._own(name, value, ours, batch))
        return MicroBatch(tensors, form)

    def _own(self, name: str, value: Any, ours: bool, batch: Any) -> torch.Tensor:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
            value, ours = _as_tensor(name, value, batch), False
        if self.pin is not None:
            return self.pin(value.detach())
        if ours and value.is_cpu and value.is_contiguous() and not value.requires_grad:
            return value
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _form(self, names: tuple[str, ...], inputs: int, inputs_as_tuple: bool, labels_as_tuple: bool) -> Form:
        roles = [f"inputs.{index}" if inputs_as_tuple else "inputs" for index in range(inputs)]
        roles += [f"labels.{index}" if labels_as_tuple else "labels" for index in range(len(names) - inputs)]
        # A field answers to its role, unless that is another field's name, and then to its own name.
        aliases = [(name,) if role in names else (role, name) for name, role in zip(names, roles, strict=True)]
        for option, wanted in (("pad", self._pad), ("varying", self._varying)):
            if unknown := sorted(set(wanted).difference(*aliases)):
                raise DataError(
                    f"{option}= names {unknown}, but the selected fields are {list(names)}. Use those names."
                )
        padded = [(index, [self._pad[name] for name in own if name in self._pad]) for index, own in enumerate(aliases)]
        return Form(
            names,
            inputs,
            inputs_as_tuple,
            labels_as_tuple,
            tuple((index, fills[0]) for index, fills in padded if fills),
            tuple(index for index in range(inputs) if self._varying.isdisjoint(aliases[index])),
        )


def _private_copy(batch: Any) -> Any:
    """So that the user's functions may change a batch in place. `deepcopy` alone would copy all behind a view."""
    clones = {id(leaf): leaf.detach().clone() for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor)}
    return copy.deepcopy(batch, clones)


def _pick(batch: Any, selector: Selector | None, role: str) -> tuple[Named, bool]:
    """The selected values by name, and whether they make a tuple."""
    if isinstance(selector, tuple | list):
        return [
            (f"{role}.{index}", one(batch)) if callable(one) else (str(one), find(batch, one, role))
            for index, one in enumerate(selector)
        ], True
    if callable(selector):
        value = selector(batch)
        return ([], False) if value is None and role == "labels" else _spread(role, value)
    if selector is None:
        return [], False
    value = find(batch, selector, role)
    if isinstance(selector, str) and not selector.isdecimal() and _looks_transposed(value):
        raise DataError(_TRANSPOSED.format(name=selector, count=len(value)))
    return _spread(str(selector), value)


def _spread(name: str, value: Any) -> tuple[Named, bool]:
    if isinstance(value, tuple | list) and not isinstance(value, Ragged):
        return [(f"{name}.{index}", held) for index, held in enumerate(value)], True
    return [(name, value)], False


_TRANSPOSED = (
    "field {name!r} is a list of {count} tensors with one number per row, which is what default collation makes of a "
    'Python list in each sample. Have the dataset give tensors (with_format("torch") for a Hugging Face one), '
    "or select them one by one, as in ('{name}.0', '{name}.1')."
)


def _looks_transposed(value: Any) -> bool:
    return type(value) is list and len(value) > 2 and all(is_array(held) and held.ndim == 1 for held in value)


def _as_tensor(name: str, value: Any, batch: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        return value.as_subclass(torch.Tensor)
    if _looks_transposed(value):
        raise DataError(_TRANSPOSED.format(name=name, count=len(value)))
    if isinstance(value, Ragged):
        remedy = f"Add it to pad=, as in pad={{{name!r}: 0}}."
    elif isinstance(value, Mapping | tuple | list) and any(is_array(leaf) for _, leaf in leaves(value)):
        inner = tuple(path for path, leaf in leaves(value, name) if is_array(leaf))
        remedy = f"Name the tensors inside it in inputs= or labels=, as in {inner[:4]}."
    else:
        remedy = "Leave it out with inputs= and labels=, or make it a dense tensor in collate_fn or prepare=."
    raise DataError(
        f"field {name!r} is {kind_of(value)}, but the pipeline takes only a tensor or a flat tuple of tensors. "
        f"{remedy}{describe(batch)}"
    )


def _require_pair(batch: Any) -> None:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return
    if isinstance(batch, tuple | list) and len(batch) > 2:
        found = f"a {type(batch).__name__} of {len(batch)} fields"
        harm = f"drop the last {len(batch) - 2}"
        example = f"inputs={tuple(range(len(batch) - 1))}, labels={len(batch) - 1}"
    elif is_array(batch):
        found, harm, example = "a bare tensor", "take its first two rows for them", "inputs=lambda x: x"
    else:
        paths = [path for path, leaf in leaves(batch) if is_array(leaf)] or ["x"]
        label = next((path for path in paths if "label" in path), paths[-1])
        others = tuple(path for path in paths if path != label) or (label,)
        found, harm = f"a {kind_of(batch)}", "fail on it"
        example = f"inputs={others[0] if len(others) == 1 else others!r}, labels={label!r}"
    raise DataError(
        f"the loader gives {found}, but the pipeline takes (inputs, labels) and would {harm}. "
        f"Say which is which, for example wrap(..., {example}).{describe(batch)}"
    )
