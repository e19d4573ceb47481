"""Checking what the function of `evaluate(metrics=)` returns, and turning it into ratios."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ...errors import DataError
from ...ratios import Ratio

MetricsFunction = Callable[[Any, Any], Mapping[str, tuple[Any, Any]]]

_REMEDY = 'It must return {name: (sum, count)}, as in {"accuracy": (correct.sum(), correct.numel())}.'


def ratios_of(returned: Any) -> dict[str, Ratio]:
    """Convert a metrics function's result to ratios. Raises `DataError` unless it is `{name: (sum, count)}`."""
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) for name in returned):
        raise DataError(f"it returned {_shown(returned)}. {_REMEDY}")
    return {name: _ratio_of(name, pair) for name, pair in returned.items()}


def _ratio_of(name: str, pair: Any) -> Ratio:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DataError(f"it returned {_shown(pair)} for {name!r}, which isn't a pair. {_REMEDY}")
    total = _number(pair[0], f"the sum of {name!r}")
    count = _number(pair[1], f"the count of {name!r}")
    if not 0 <= count < math.inf:
        raise DataError(f"the count of {name!r} is {count}. It must be finite, and 0 or more.")
    if count == 0 and math.isnan(total):
        # The mean of nothing, times its count.
        return Ratio()
    return Ratio(total, count)


def _number(value: Any, what: str) -> float:
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    number = value.item() if is_array and math.prod(value.shape) == 1 else value
    if not isinstance(number, numbers.Real):
        raise DataError(f"{what} is {_shown(value)}, which isn't one number. {_REMEDY}")
    return float(number)


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"a {type(value).__name__} of the shape {list(value.shape)}"
    return reprlib.repr(value)
