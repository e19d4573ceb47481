"""Which part of a mixture each micro-batch comes from.

A *slot* is one micro-batch of the job, whichever replica gets it. Each pick fills a fixed number of slots in a row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from .mix_phases import Phase, PickOrder, WeightedOrder


class WeightChange(NamedTuple):
    """The weights that some of a mixture's parts have from a step on."""

    step: int
    weights: dict[str, Fraction]


def weighted_order(
    weights: Mapping[str, Fraction], changes: Sequence[WeightChange], seed: int, first_pick: Callable[[int], int]
) -> WeightedOrder:
    """Return the order for the weights at step 1 and their later changes.

    `first_pick(step)` is the position of the first pick that begins in a step or after it. For all steps that are past,
    it is the position from which the order is to be read.
    """
    in_force = dict(weights)
    by_position = {first_pick(1): in_force}
    for change in changes:
        in_force = in_force | change.weights
        by_position[first_pick(change.step)] = in_force
    return WeightedOrder(by_position, seed)


@dataclass(frozen=True)
class MixPlan:
    """The mixture part that fills each slot, counting slots from where the plan starts."""

    order: PickOrder
    # The slots that one pick fills.
    width: int
    # The picks made before the plan starts.
    picks: int = 0
    # A run that stopped inside a pick finishes it first: its part, and the slots that are left.
    open_part: str | None = None
    open_slots: int = 0

    @cached_property
    def earlier_picks(self) -> dict[str, int]:
        """The number of picks of each part that were made before the plan starts."""
        return self.order.counts(self.picks)

    def part_at(self, slot: int) -> str:
        """Return the part that fills a slot."""
        if self.open_part is not None and slot < self.open_slots:
            return self.open_part
        return self.order.at(self.picks + (slot - self.open_slots) // self.width)

    def counts(self, slots: int) -> dict[str, int]:
        """Return how many of the first `slots` slots each part fills. A part that can fill none is left out."""
        in_open_pick = min(slots, self.open_slots)
        whole_picks, in_last_pick = divmod(slots - in_open_pick, self.width)
        before = self.earlier_picks
        after = self.order.counts(self.picks + whole_picks)
        counts = {name: (count - before[name]) * self.width for name, count in after.items()}
        if in_last_pick:
            counts[self.order.at(self.picks + whole_picks)] += in_last_pick
        if self.open_part is not None:
            counts[self.open_part] = counts.get(self.open_part, 0) + in_open_pick
        return counts

    def count(self, part: str, slots: int) -> int:
        """Return how many of the first `slots` slots `part` fills."""
        return self.counts(slots).get(part, 0)

    def phase_at(self, slot: int) -> Phase:
        """Return the phase of the pick that fills a slot. An open pick counts to the phase in which the plan starts."""
        return self.order.phase_at(self.picks + max(0, slot - self.open_slots) // self.width)

    def after(self, slots: int) -> "MixPlan":
        """Return the plan that continues after the first `slots` slots of this one."""
        if slots <= self.open_slots:
            picks_begun = 0
        else:
            picks_begun = divided_up(slots - self.open_slots, self.width)
        open_slots = self.open_slots + picks_begun * self.width - slots
        open_part = self.part_at(slots) if open_slots else None
        return MixPlan(self.order, self.width, self.picks + picks_begun, open_part, open_slots)


def divided_up(number: int, divisor: int) -> int:
    """Return a quotient that is rounded up, exactly at any size."""
    return (number + divisor - 1) // divisor
