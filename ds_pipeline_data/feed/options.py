"""The options that `wrap`, `evaluate`, `Rehearsal` and `check_resume` share, checked once."""

import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..batches.selectors import Field, Selector, check_selector
from ..batches.stepwise import takes_step
from ..errors import DataError

# The values of `item` for a source whose items are whole steps.
WHOLE_STEPS = ("step", "replica_step", "global_step")


@dataclass
class Options:
    """The options of `wrap`, which documents them. The constructor raises `DataError` for an invalid value."""

    inputs: Selector | None = None
    labels: Selector | None = None
    seed: int | None = None
    shuffle: bool | None = None
    prepare: Callable[..., Any] | None = None
    item: str | None = None
    sharded: bool | Mapping[str, bool] | None = None
    shards: int | None = None
    pad: Mapping[Field, Any] | None = None
    pad_dim: Mapping[Field, int] | None = None
    pad_side: str = "right"
    pad_multiple: int = 1
    varying: Collection[Field] = ()
    loss_terms: Callable[[Any], Any] | None = None
    on_error: str = "raise"
    max_skips: int = 100
    stall_warning: float | None = 60.0
    stall_timeout: float | None = 900.0
    pin_memory: bool | None = None
    optional: Collection[Field] = ()
    group_rows: int = 1
    digest: bool = False
    regroup: bool = False
    heartbeat: bool = True
    pipeline_schedule: str = "1f1b"

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        """Build options from keyword arguments. Raises `TypeError` for an unknown one, as a function would."""
        known = [field.name for field in fields(Options)]
        unknown = sorted(set(given) - set(known))
        if unknown:
            raise TypeError(f"unknown options {unknown}; the options are {known}")
        return Options(**given)

    @property
    def whole_steps(self) -> bool:
        """Whether an item is a step, and not a micro-batch."""
        return self.item in WHOLE_STEPS

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_choices()
        self._check_numbers()
        self._check_padding()

    def _check_fields(self) -> None:
        if self.inputs is not None:
            check_selector(self.inputs, "inputs")
        if self.labels is not None:
            check_selector(self.labels, "labels")
        if self.inputs is None and self.labels is not None:
            raise DataError(f"labels={self.labels!r} is given without inputs=. Say which fields are the inputs too.")
        for name, function in (("prepare", self.prepare), ("loss_terms", self.loss_terms)):
            if function is not None and not callable(function):
                raise DataError(f"{name}={function!r} isn't a function. Pass one, or leave it out.")
        takes_step(self.prepare)
        if isinstance(self.varying, str | int):
            self.varying = [self.varying]
        if isinstance(self.optional, str | int):
            self.optional = [self.optional]
        if not isinstance(self.optional, Collection) or not all(isinstance(name, str | int) for name in self.optional):
            raise DataError(f'optional={self.optional!r} must name selected fields, as in optional=["mask"].')

    def _check_choices(self) -> None:
        _require_one_of("item", self.item, (None, "sample", "micro_batch", *WHOLE_STEPS))
        _require_one_of("pad_side", self.pad_side, ("right", "left"))
        _require_one_of("on_error", self.on_error, ("raise", "skip"))
        _require_one_of("shuffle", self.shuffle, (None, True, False))
        _require_one_of("pin_memory", self.pin_memory, (None, True, False))
        _require_one_of("pipeline_schedule", self.pipeline_schedule, ("1f1b", "zero_bubble"))
        _require_one_of("regroup", self.regroup, (True, False))
        _require_one_of("heartbeat", self.heartbeat, (True, False))
        if not isinstance(self.sharded, Mapping):
            _require_one_of("sharded", self.sharded, (None, True, False))

    def _check_numbers(self) -> None:
        self.seed = optional_whole_number("seed", self.seed, None)
        self.shards = optional_whole_number("shards", self.shards, 1)
        self.pad_multiple = whole_number("pad_multiple", self.pad_multiple, 1)
        self.max_skips = whole_number("max_skips", self.max_skips, 0)
        self.group_rows = whole_number("group_rows", self.group_rows, 1)
        if self.group_rows != 1 and not self.whole_steps:
            raise DataError(
                f"group_rows={self.group_rows} says how to split a whole step, and a micro-batch is never split. "
                'Pass item="step", or leave it out.'
            )
        check_seconds("stall_warning", self.stall_warning)
        check_seconds("stall_timeout", self.stall_timeout)

    def _check_padding(self) -> None:
        pad = {} if self.pad is None else self.pad
        if not isinstance(pad, Mapping) or not all(isinstance(fill, numbers.Real) for fill in pad.values()):
            raise DataError(f'pad={pad!r} must map fields to numbers, as in pad={{"input_ids": 0, "labels": -100}}.')
        if not pad and (self.pad_side != "right" or self.pad_multiple != 1):
            raise DataError("pad_side= and pad_multiple= do nothing without pad=. Name the fields to pad there.")
        dims = {} if self.pad_dim is None else self.pad_dim
        if not isinstance(dims, Mapping) or any(type(dim) is not int for dim in dims.values()):
            raise DataError(f'pad_dim={dims!r} must map fields to one dimension of a row, as in {{"frames": 0}}.')
        if dims and not pad:
            raise DataError("pad_dim= does nothing without pad=. Give the same fields their fill values there.")
        if not pad and self.regroup:
            raise DataError(
                "regroup=True goes by the lengths of the fields that pad= names, and there are none. Name them, as in "
                'pad={"input_ids": 0, "labels": -100}.'
            )


def _require_one_of(name: str, value: Any, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise DataError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, allowed))}.")


def whole_number(name: str, value: Any, least: int | None) -> int:
    """Return an argument as an int. Raises `DataError` unless it is a whole number, and at least `least` if given."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or (least is not None and value < least):
        limit = "" if least is None else f", {least} or more"
        raise DataError(f"{name}={value!r} must be a whole number{limit}.")
    return int(value)


def optional_whole_number(name: str, value: Any, least: int | None) -> int | None:
    """Return None for None, and check any other argument with `whole_number`."""
    return None if value is None else whole_number(name, value, least)


def check_seconds(name: str, value: Any) -> None:
    """Raise `DataError` unless an argument is a time or None."""
    if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
        raise DataError(f"{name}={value!r} must be a number of seconds above 0, or None.")
