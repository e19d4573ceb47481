"""Which part of a mixture each micro-batch comes from.

A *slot* is one micro-batch of the job, whichever replica gets it. A *pick* is one choice of a part, and fills a
fixed number of slots in a row.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from .keys import draw, key


class _Level(NamedTuple):
    """One name's share of the positions that all rarer names have left over."""

    name: str
    weight: int
    # Of this name and all commoner ones together.
    total_weight: int
    key: int


class _Tally(NamedTuple):
    """How one name stands at a position."""

    name: str
    earlier_picks: int
    # The first name for which this holds is the one picked at the position.
    wants_position: bool


class Interleave:
    """An endless sequence of names that keeps given proportions in every prefix, and can be read at any position.

    The rarest name gets one pick in each stretch of `total / weight` positions; the next rarest does the same among
    the positions left over. The place within a stretch is random, so that the pattern can't fall into step with the
    replicas' turns and keep a name from some replica.
    """

    def __init__(self, weights: Mapping[str, Fraction], seed: int) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights.values()))
        rarest_first = sorted((int(weight * scale), name) for name, weight in weights.items() if weight)
        # Those with a weight above 0.
        self.names = frozenset(name for _, name in rarest_first)
        self._commonest = rarest_first[-1][1]
        self._levels: list[_Level] = []
        total_weight = sum(weight for weight, _ in rarest_first)
        for level, (weight, name) in enumerate(rarest_first[:-1]):
            self._levels.append(_Level(name, weight, total_weight, key(seed, "mix", level)))
            total_weight -= weight

    def at(self, position: int) -> str:
        """The name that is picked at a position."""
        return next(tally.name for tally in self._tallies(position) if tally.wants_position)

    def count(self, name: str, position: int) -> int:
        """How many of the first `position` picks are `name`."""
        return next((tally.earlier_picks for tally in self._tallies(position) if tally.name == name), 0)

    def _tallies(self, position: int) -> Iterator[_Tally]:
        for level in self._levels:
            stretch = ((position + 1) * level.weight - 1) // level.total_weight
            start = stretch * level.total_weight // level.weight
            stop = (stretch + 1) * level.total_weight // level.weight
            pick = start + draw(level.key, stretch) % (stop - start)
            earlier_picks = stretch + (pick < position)
            yield _Tally(level.name, earlier_picks, pick == position)
            position -= earlier_picks
        yield _Tally(self._commonest, position, True)

    def counts(self, position: int) -> dict[str, int]:
        """`count` for all names at once."""
        return {tally.name: tally.earlier_picks for tally in self._tallies(position)}


@dataclass(frozen=True)
class MixPlan:
    """The part of each slot, counting slots from where the plan starts."""

    interleave: Interleave
    # The slots that one pick fills.
    width: int
    # The picks made before the plan starts.
    picks: int = 0
    # A run that stopped inside a pick finishes it first: its part, and the slots that are left.
    open_part: str | None = None
    open_slots: int = 0

    @cached_property
    def _earlier_picks(self) -> dict[str, int]:
        return self.interleave.counts(self.picks)

    def part_at(self, slot: int) -> str:
        """The part that fills a slot."""
        if self.open_part is not None and slot < self.open_slots:
            return self.open_part
        return self.interleave.at(self.picks + (slot - self.open_slots) // self.width)

    def counts(self, slots: int) -> dict[str, int]:
        """By part, how many of the first `slots` slots it fills. A part that can fill none is left out."""
        in_open_pick = min(slots, self.open_slots)
        whole_picks, in_last_pick = divmod(slots - in_open_pick, self.width)
        before = self._earlier_picks
        after = self.interleave.counts(self.picks + whole_picks)
        counts = {name: (after[name] - before[name]) * self.width for name in after}
        if in_last_pick:
            counts[self.interleave.at(self.picks + whole_picks)] += in_last_pick
        if self.open_part is not None:
            counts[self.open_part] = counts.get(self.open_part, 0) + in_open_pick
        return counts

    def count(self, part: str, slots: int) -> int:
        """How many of the first `slots` slots `part` fills."""
        return self.counts(slots).get(part, 0)

    def after(self, slots: int) -> "MixPlan":
        """The plan that goes on where `slots` slots of this one end."""
        if slots <= self.open_slots:
            picks_begun = 0
        else:
            picks_begun = _divided_up(slots - self.open_slots, self.width)
        open_slots = self.open_slots + picks_begun * self.width - slots
        open_part = self.part_at(slots) if open_slots else None
        return MixPlan(self.interleave, self.width, self.picks + picks_begun, open_part, open_slots)

    def turns(self, part: str, replica: int, replicas: int) -> Iterator[int]:
        """The numbers, within `part`, of the micro-batches that fall to one replica."""
        # Replica 0 gets the first slot of each pick, so that a shard's slots reach the replica that holds the shard.
        slot = (replica + self.open_slots) % replicas
        is_picked = part in self.interleave.names
        while is_picked or slot < self.open_slots:
            if self.part_at(slot) == part:
                yield self.count(part, slot)
                slot += replicas
            elif is_picked:
                slot += _divided_up(self._distance_to(part, slot), replicas) * replicas
            else:
                return

    def _distance_to(self, part: str, slot: int) -> int:
        """The slots from `slot` to the part's next. Found by bisection, because a part may be very rare."""
        before = self.count(part, slot)
        span = 2
        while self.count(part, slot + span) == before:
            span *= 2
        return bisect_right(range(span), before, key=lambda distance: self.count(part, slot + distance + 1))


def _divided_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor
