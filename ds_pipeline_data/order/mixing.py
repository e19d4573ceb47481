"""An endless sequence of a mixture's parts in fixed proportions. A *pick* is one choice of a part."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from .keys import draw, key


class Pick(NamedTuple):
    """A name, and how often it has been picked before."""

    name: str
    number: int


class _Level(NamedTuple):
    """One name's share of the positions that all rarer names have left over."""

    name: str
    weight: int
    # The weight of this name and all commoner names together.
    total_weight: int
    key: int

    def place_of(self, number: int) -> int:
        """Return the position of this name's pick `number`, which lies in the stretch with the same number."""
        start = number * self.total_weight // self.weight
        stop = (number + 1) * self.total_weight // self.weight
        return start + draw(self.key, number) % (stop - start)

    def picks_before(self, position: int) -> int:
        stretch = ((position + 1) * self.weight - 1) // self.total_weight
        return stretch + (self.place_of(stretch) < position)

    def place_of_leftover(self, number: int) -> int:
        """Return the position at this level that corresponds to position `number` at the next level."""
        # The position can't be earlier than this, and each round adds the picks that lie in the way.
        position = max(number, (number - 1) * self.total_weight // (self.total_weight - self.weight))
        while position < number + self.picks_before(position + 1):
            position = number + self.picks_before(position + 1)
        return position


class Interleave:
    """An endless sequence of names that keeps given proportions in every prefix, and can be read at any position.

    The rarest name gets one pick in each stretch of `total / weight` positions; the next rarest does the same among
    the positions left over. The place within a stretch is random, so that the pattern can't fall into step with the
    replicas' turns and keep a name from some replica.

    Each method goes through the names once. So with many names, read many positions at a time.
    """

    def __init__(self, weights: Mapping[str, Fraction], seed: int) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights.values()))
        rarest_first = sorted((int(weight * scale), name) for name, weight in weights.items() if weight)
        total_weight = sum(weight for weight, _ in rarest_first)
        # The share of each name whose weight is above 0.
        self.shares = {name: weight / total_weight for weight, name in rarest_first}
        self._commonest = rarest_first[-1][1]
        self._levels: list[_Level] = []
        for level, (weight, name) in enumerate(rarest_first[:-1]):
            self._levels.append(_Level(name, weight, total_weight, key(seed, "mix", level)))
            total_weight -= weight
        self._depths = {name: depth for depth, (_, name) in enumerate(rarest_first)}

    def at(self, position: int) -> str:
        """Return the name that is picked at a position."""
        return self.between(position, position + 1)[0].name

    def between(self, start: int, stop: int) -> list[Pick]:
        """Return the picks at the positions from `start` to before `stop`."""
        picks = {}
        # What rarer names leave over of a range of positions is again a range, at the next level.
        left_over = list(range(stop - start))
        for level in self._levels:
            if not left_over:
                break
            first = level.picks_before(start)
            for number in reversed(range(first, level.picks_before(start + len(left_over)))):
                picks[left_over.pop(level.place_of(number) - start)] = Pick(level.name, number)
            start -= first
        for number, offset in enumerate(left_over, start):
            picks[offset] = Pick(self._commonest, number)
        return [picks[offset] for offset in range(len(picks))]

    def position_of(self, pick: Pick) -> int:
        """Return the position of `pick`, at which its name has been picked `pick.number` times before."""
        depth = self._depths[pick.name]
        position = pick.number
        if pick.name != self._commonest:
            position = self._levels[depth].place_of(pick.number)
        for level in reversed(self._levels[:depth]):
            position = level.place_of_leftover(position)
        return position

    def count(self, name: str, position: int) -> int:
        """Return how many of the first `position` picks are `name`."""
        return self.counts(position).get(name, 0)

    def counts(self, position: int) -> dict[str, int]:
        """Return how many of the first `position` picks each name has."""
        counts = {}
        for level in self._levels:
            counts[level.name] = level.picks_before(position)
            position -= counts[level.name]
        counts[self._commonest] = position
        return counts
