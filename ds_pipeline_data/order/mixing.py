"""Which part of a mixture each micro-batch comes from."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

from .keys import draw, key


class Interleave:
    """An endless sequence of names in given proportions, at every prefix, that can be sought.

    The rarest name gets one pick in each stretch of `total / weight` positions; the next rarest does
    the same among the positions left over. The place within a stretch is keyed, so that the pattern
    can't fall into step with the deal and keep a name from some replica.
    """

    def __init__(self, weights: Mapping[str, Fraction], seed: int) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights.values()))
        ranked = sorted((int(weight * scale), name) for name, weight in weights.items() if weight)
        self._commonest = ranked[-1][1]
        self._levels = [
            (name, weight, sum(later for later, _ in ranked[level:]), key(seed, "mix", level))
            for level, (weight, name) in enumerate(ranked[:-1])
        ]
        self.names = frozenset(name for _, name in ranked)

    def _walk(self, position: int) -> Iterator[tuple[str, int, bool]]:
        """For each name: its picks before `position`, and whether it claims that position."""
        for name, weight, total, level_key in self._levels:
            stretch = ((position + 1) * weight - 1) // total
            start, stop = stretch * total // weight, (stretch + 1) * total // weight
            pick = start + draw(level_key, stretch) % (stop - start)
            before = stretch + (pick < position)
            yield name, before, pick == position
            position -= before
        yield self._commonest, position, True

    def at(self, position: int) -> str:
        return next(name for name, _, claims in self._walk(position) if claims)

    def count(self, name: str, position: int) -> int:
        """How many of the first `position` picks are `name`."""
        return next((before for other, before, _ in self._walk(position) if other == name), 0)


@dataclass(frozen=True)
class MixPlan:
    """Slots (micro-batches of all replicas, from where the plan starts) to parts, `width` slots a pick."""

    interleave: Interleave
    width: int
    picks: int = 0
    # A run that stopped inside a pick finishes it first: its part, and the slots that are left.
    open_part: str | None = None
    open_slots: int = 0

    def part_at(self, slot: int) -> str:
        if self.open_part is not None and slot < self.open_slots:
            return self.open_part
        return self.interleave.at(self.picks + (slot - self.open_slots) // self.width)

    def count(self, part: str, slots: int) -> int:
        """How many of the first `slots` slots belong to `part`."""
        leading = min(slots, self.open_slots)
        whole, rest = divmod(slots - leading, self.width)
        picks = self.interleave.count(part, self.picks + whole) - self.interleave.count(part, self.picks)
        partial = rest if rest and self.interleave.at(self.picks + whole) == part else 0
        return (leading if part == self.open_part else 0) + picks * self.width + partial

    def after(self, slots: int) -> "MixPlan":
        """The plan that goes on where `slots` slots of this one end."""
        picks = -((self.open_slots - slots) // self.width)
        left = self.open_slots + picks * self.width - slots
        part = self.part_at(slots) if left else None
        return MixPlan(self.interleave, self.width, self.picks + picks, part, left)

    def turns(self, part: str, replica: int, replicas: int) -> Iterator[int]:
        """The numbers, within `part`, of the micro-batches that fall to one replica."""
        # Aligned with the picks, so that a sharded part's turns reach the replica that holds the shard.
        slot = (replica + self.open_slots) % replicas
        while part in self.interleave.names or slot < self.open_slots:
            if self.part_at(slot) == part:
                yield self.count(part, slot)
                slot += replicas
            elif part in self.interleave.names:
                slot += -(-self._distance_to(part, slot) // replicas) * replicas
            else:
                return

    def _distance_to(self, part: str, slot: int) -> int:
        """Found by bisection, because a part may be very rare."""
        before, span = self.count(part, slot), 2
        while self.count(part, slot + span) == before:
            span *= 2
        return bisect_right(range(span), before, key=lambda distance: self.count(part, slot + distance + 1))
