"""The options that `wrap`, `evaluate` and `check_resume` share, checked once."""

import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..batches.selectors import Field, Selector, check_selector
from ..errors import DataError


@dataclass
class Options:
    inputs: Selector | None = None
    labels: Selector | None = None
    seed: int | None = None
    shuffle: bool | None = None
    prepare: Callable[[Any], Any] | None = None
    item: str = "micro_batch"
    sharded: bool | Mapping[str, bool] | None = None
    shards: int | None = None
    pad: Mapping[Field, Any] | None = None
    pad_side: str = "right"
    pad_multiple: int = 1
    varying: Collection[Field] = ()
    loss_terms: Callable[[Any], Any] | None = None
    on_error: str = "raise"
    max_skips: int = 100
    stall_warning: float | None = 60.0
    stall_timeout: float | None = 900.0

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(Options)]
        if unknown := sorted(set(given) - set(known)):
            raise TypeError(f"unknown options {unknown}; the options are {known}")
        return Options(**given)

    def __post_init__(self) -> None:
        for name in ("inputs", "labels"):
            if (selector := getattr(self, name)) is not None:
                check_selector(selector, name)
        if self.inputs is None and self.labels is not None:
            raise DataError(f"labels={self.labels!r} is given without inputs=. Say which fields are the inputs too.")
        self._one_of("item", "micro_batch", "step")
        self._one_of("pad_side", "right", "left")
        self._one_of("on_error", "raise", "skip")
        self._one_of("shuffle", None, True, False)
        if not isinstance(self.sharded, Mapping):
            self._one_of("sharded", None, True, False)
        self.seed = None if self.seed is None else whole_number("seed", self.seed, None)
        self.shards = None if self.shards is None else whole_number("shards", self.shards, 1)
        self.pad_multiple = whole_number("pad_multiple", self.pad_multiple, 1)
        self.max_skips = whole_number("max_skips", self.max_skips, 0)
        for name in ("stall_warning", "stall_timeout"):
            check_seconds(name, getattr(self, name))
        for name in ("prepare", "loss_terms"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise DataError(f"{name}={function!r} isn't a function. Pass one, or leave it out.")
        self._check_padding()

    def _check_padding(self) -> None:
        pad = {} if self.pad is None else self.pad
        if not isinstance(pad, Mapping) or not all(isinstance(fill, numbers.Real) for fill in pad.values()):
            raise DataError(f'pad={pad!r} must map fields to numbers, as in pad={{"input_ids": 0, "labels": -100}}.')
        if not pad and (self.pad_side, self.pad_multiple) != ("right", 1):
            raise DataError("pad_side= and pad_multiple= do nothing without pad=. Name the fields to pad there.")
        if isinstance(self.varying, str | int):
            self.varying = [self.varying]

    def _one_of(self, name: str, *allowed: object) -> None:
        if getattr(self, name) not in allowed:
            raise DataError(f"{name}={getattr(self, name)!r} is not known. Use {' or '.join(map(repr, allowed))}.")


def whole_number(name: str, value: Any, least: int | None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or (least is not None and int(value) < least):
        raise DataError(f"{name}={value!r} must be a whole number{'' if least is None else f', {least} or more'}.")
    return int(value)


def check_seconds(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
        raise DataError(f"{name}={value!r} must be a number of seconds above 0, or None.")
