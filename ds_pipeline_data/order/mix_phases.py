"""The order of a mixture's picks, as a series of *phases* within which the proportions are fixed.

A phase lasts until the weights change, or in a mixture by epochs for one epoch.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Protocol

from .keys import key
from .mixing import Interleave


@dataclass(frozen=True, eq=False)
class Phase:
    """The picks at the positions from `start` to before `stop`, or for ever if that is None."""

    number: int
    weights: Mapping[str, Fraction]
    seed: int
    start: int
    stop: int | None
    # The position at which `interleave` has its position 0.
    origin: int

    @cached_property
    def interleave(self) -> Interleave:
        return Interleave(self.weights, self.seed)

    @cached_property
    def counts_at_start(self) -> dict[str, int]:
        """How often `interleave` has picked each name before the phase starts."""
        return self.interleave.counts(self.start - self.origin)

    def counts(self, position: int) -> dict[str, int]:
        """Return each name's picks from the phase's start to a position. Names without weight are left out."""
        before = self.counts_at_start
        return {name: count - before[name] for name, count in self.interleave.counts(position - self.origin).items()}

    def holds(self, position: int) -> bool:
        return self.start <= position and (self.stop is None or position < self.stop)


class PickOrder(Protocol):
    """An endless sequence of picks that can be read at any position."""

    @property
    def names(self) -> frozenset[str]:
        """The names that have weight in some phase."""

    def phase_at(self, position: int) -> Phase:
        """Return the phase that holds a position."""

    def phases_with(self, name: str, position: int) -> Iterator[Phase]:
        """Yield the phases in which one of `names` has weight, from the one that holds a position on."""

    def counts_before(self, phase: Phase) -> dict[str, int]:
        """Return how often each of `names` is picked in the phases before this one."""

    def at(self, position: int) -> str:
        """Return the name that is picked at a position."""
        phase = self.phase_at(position)
        return phase.interleave.at(position - phase.origin)

    def counts(self, position: int) -> dict[str, int]:
        """Return how often each of `names` is picked from the first phase's start to before a position."""
        phase = self.phase_at(position)
        return _plus(self.counts_before(phase), phase.counts(position))


class WeightedOrder(PickOrder):
    """Picks by weights, which hold from each of the ascending positions in `by_position` on.

    All phases read their `Interleave` at the run's own count of picks. So a change of weights gives the same picks
    whether it was planned, or made at a resume.
    """

    def __init__(self, by_position: Mapping[int, Mapping[str, Fraction]], seed: int) -> None:
        self._starts = list(by_position)
        bounds = itertools.zip_longest(self._starts, self._starts[1:])
        self._phases = [
            Phase(number, by_position[start], seed, start, stop, origin=0)
            for number, (start, stop) in enumerate(bounds)
        ]
        self._names = frozenset(name for weights in by_position.values() for name in weights if weights[name])
        # For each phase so far as they have been asked for.
        self._counts_before = [dict.fromkeys(self._names, 0)]

    @property
    def names(self) -> frozenset[str]:
        return self._names

    def phase_at(self, position: int) -> Phase:
        return self._phases[bisect.bisect_right(self._starts, position) - 1]

    def phases_with(self, name: str, position: int) -> Iterator[Phase]:
        onwards = itertools.islice(self._phases, self.phase_at(position).number, None)
        return (phase for phase in onwards if phase.weights[name])

    def counts_before(self, phase: Phase) -> dict[str, int]:
        known = self._counts_before
        for number in range(len(known), phase.number + 1):
            known.append(_plus(known[-1], self._phases[number - 1].counts(self._starts[number])))
        return known[phase.number]


@dataclass(frozen=True)
class EpochPlan:
    """How much of each part the epochs of a mixture take, from `first_epoch` on.

    A part's rows seldom fill a whole number of picks. Each epoch therefore ends with the pick that completes its
    passes, and what that pick took too much counts towards the next epoch. So no row is missed, and none piles up.

    Attributes:
        passes: The passes over each part in an epoch. Parts that get none are left out.
        pass_picks: The picks that one pass over each part fills.
        first_epoch: The epoch in which the plan starts.
        owed: The passes over each part that are left of that epoch.
    """

    passes: dict[str, Fraction]
    pass_picks: dict[str, Fraction]
    first_epoch: int
    owed: dict[str, Fraction]

    def counts_until(self, epochs: Fraction | int) -> dict[str, int]:
        """Return each part's picks from the plan's start until the run has done this many epochs."""
        later_epochs = epochs - self.first_epoch - 1
        return {
            name: max(0, math.ceil((self.owed[name] + later_epochs * passes) * self.pass_picks[name]))
            for name, passes in self.passes.items()
        }

    def picks_until(self, epochs: Fraction | int) -> int:
        """Return the sum of `counts_until`."""
        return sum(self.counts_until(epochs).values())

    def changed_at(
        self, position: int, seed: int, passes: dict[str, Fraction], pass_picks: dict[str, Fraction]
    ) -> "EpochPlan":
        """Return the plan that starts after `position` picks of this one, with other passes or sizes.

        The epoch under way gets the new number of passes, of which those that are done count.
        """
        order = EpochOrder(self, seed)
        epoch = order.phase_at(position).number
        counts = order.counts(position)
        owed = dict(passes)
        for name in passes.keys() & self.passes.keys():
            before_this_epoch = self.owed[name] + (epoch - self.first_epoch - 1) * self.passes[name]
            owed[name] += before_this_epoch - counts[name] / self.pass_picks[name]
        return replace(self, passes=passes, pass_picks=pass_picks, first_epoch=epoch, owed=owed)


class EpochOrder(PickOrder):
    """Picks by an `EpochPlan`. Each phase is an epoch, and has that epoch's number."""

    def __init__(self, plan: EpochPlan, seed: int) -> None:
        self._plan = plan
        self._seed = seed
        self._names = frozenset(plan.passes)
        # The readers of an order are seldom more than an epoch or two apart.
        self._recent: list[Phase] = []

    @property
    def names(self) -> frozenset[str]:
        return self._names

    def phase_at(self, position: int) -> Phase:
        for phase in self._recent:
            if phase.holds(position):
                return phase
        epoch = self._epoch_at(position)
        before, after = self._counts_before(epoch), self._counts_before(epoch + 1)
        weights = {name: Fraction(count - before[name]) for name, count in after.items()}
        start = sum(before.values())
        # An `Interleave` of whole weights has picked each name exactly that often once it has gone through their sum.
        phase = Phase(epoch, weights, key(self._seed, "mix epoch", epoch), start, sum(after.values()), origin=start)
        self._recent = [phase, *self._recent[:3]]
        return phase

    def phases_with(self, name: str, position: int) -> Iterator[Phase]:
        plan = self._plan
        picks = self.counts_before(self.phase_at(position))[name]
        while True:
            # Computed, since a small share of a pass may go many epochs without a pick.
            later_epochs = math.floor((picks / plan.pass_picks[name] - plan.owed[name]) / plan.passes[name]) + 1
            phase = self.phase_at(sum(self._counts_before(plan.first_epoch + max(0, later_epochs)).values()))
            yield phase
            picks += int(phase.weights[name])

    def counts_before(self, phase: Phase) -> dict[str, int]:
        return self._counts_before(phase.number)

    def _counts_before(self, epoch: int) -> dict[str, int]:
        return dict.fromkeys(self._names, 0) if epoch == self._plan.first_epoch else self._plan.counts_until(epoch)

    def _epoch_at(self, position: int) -> int:
        """Return the first epoch that ends after a position, by doubling and then halving."""
        plan = self._plan
        first = max([plan.first_epoch, *(phase.number + 1 for phase in self._recent if phase.start <= position)])
        epochs = 1
        while plan.picks_until(first + epochs) <= position:
            epochs *= 2
        return first + bisect.bisect_right(range(1, epochs), position, key=lambda done: plan.picks_until(first + done))


def _plus(counts: Mapping[str, int], more: Mapping[str, int]) -> dict[str, int]:
    return {name: count + more.get(name, 0) for name, count in counts.items()}
