"""Metrics as a sum and a count, in which form those of several micro-batches or ranks add up exactly."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class Ratio(NamedTuple):
    """A metric over some rows, in the form that can be added to that of other rows."""

    numerator: float = 0.0
    denominator: float = 0.0

    @property
    def value(self) -> float:
        """The metric's value, or NaN if nothing was counted."""
        return self.numerator / self.denominator if self.denominator else math.nan


def add_ratios(one: Mapping[str, Ratio], other: Mapping[str, Ratio]) -> dict[str, Ratio]:
    """Add two sets of ratios by name. A name that one side lacks counts as zero there."""
    total = dict(one)
    for name, ratio in other.items():
        before = total.get(name, Ratio())
        total[name] = Ratio(before.numerator + ratio.numerator, before.denominator + ratio.denominator)
    return total
