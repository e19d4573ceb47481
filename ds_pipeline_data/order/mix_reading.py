"""Sequential reads of a `MixPlan`, at a cost per slot that doesn't grow with the number of parts."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from weakref import WeakValueDictionary

from .mix_phases import Phase
from .mix_plan import MixPlan
from .mixing import Pick

# A block has this many picks for each part, which spreads the cost of going through the parts.
_PICKS_PER_PART = 4
_SMALLEST_BLOCK = 64
# A part is rare if an equal share would be this many times its own. Scanning for its next turn would be slow.
_RARITY = 64


class _Blocks:
    """Reads a phase's picks at rising positions, a block at a time. They are usually `stride` apart."""

    def __init__(self, phase: Phase, stride: int) -> None:
        self.phase = phase
        parts = len(phase.interleave.shares)
        self._size = 1 if stride > parts else max(_SMALLEST_BLOCK, _PICKS_PER_PART * parts)
        self._start = 0
        self._picks: list[Pick] = []

    def at(self, position: int) -> Pick:
        if not 0 <= position - self._start < len(self._picks):
            phase = self.phase
            stop = position + self._size if phase.stop is None else min(position + self._size, phase.stop)
            self._start = position
            self._picks = phase.interleave.between(position - phase.origin, stop - phase.origin)
        return self._picks[position - self._start]


class SlotCursor:
    """A cursor over a plan's slots that counts how many each part fills."""

    def __init__(self, plan: MixPlan) -> None:
        self.slots_passed = 0
        self._plan = plan
        self._blocks = _Blocks(plan.phase_at(0), stride=1)

    def advance(self, slots: int) -> dict[str, int]:
        """Advance by `slots` slots, and return how many of them each part fills. Parts that fill none are left out."""
        plan = self._plan
        start = self.slots_passed
        self.slots_passed += slots
        if slots <= len(plan.order.names):
            return Counter(map(self._part_at, range(start, start + slots)))
        before = plan.counts(start)
        after = plan.counts(start + slots)
        return {name: count - before[name] for name, count in after.items() if count > before[name]}

    def _part_at(self, slot: int) -> str:
        plan = self._plan
        if plan.open_part is not None and slot < plan.open_slots:
            return plan.open_part
        position = plan.picks + (slot - plan.open_slots) // plan.width
        if not self._blocks.phase.holds(position):
            self._blocks = _Blocks(plan.order.phase_at(position), stride=1)
        return self._blocks.at(position).name


class _Search:
    """Finds one replica's turns within one phase. Slots are counted from the end of the plan's open pick.

    One scan of the replica's slots serves all parts that aren't rare, and what it finds is kept until the part asks.
    """

    def __init__(self, plan: MixPlan, phase: Phase, replica: int, replicas: int) -> None:
        self._plan = plan
        self._phase = phase
        self._replica = replica
        self._replicas = replicas
        self._blocks = _Blocks(phase, stride=replicas // plan.width)
        self._first_position = max(phase.start, plan.picks)
        self._counts_before = plan.order.counts_before(phase)
        # Weak references, so that nothing piles up for a part that has dropped its turns, as a sharded part does.
        self._found: WeakValueDictionary[str, deque[int]] = WeakValueDictionary()
        first_slot = (self._first_position - plan.picks) * plan.width
        first_slot += (replica - first_slot) % replicas
        self._unscanned_slots: Iterator[int] = itertools.count(first_slot, replicas)
        if phase.stop is not None:
            self._unscanned_slots = iter(range(first_slot, (phase.stop - plan.picks) * plan.width, replicas))

    def turns_of(self, part: str) -> Iterator[int]:
        """Return a part's turns. Call this for all parts before any turn is read."""
        shares = self._phase.interleave.shares
        if shares[part] * _RARITY * len(shares) < 1:
            return self._sought(part)
        found = self._found[part] = deque[int]()
        return self._scanned(found)

    def _scanned(self, found: deque[int]) -> Iterator[int]:
        while True:
            while not found:
                slot = next(self._unscanned_slots, None)
                if slot is None:
                    return
                picks, offset = divmod(slot, self._plan.width)
                pick = self._blocks.at(self._plan.picks + picks)
                waiting = self._found.get(pick.name)
                if waiting is not None:
                    waiting.append(self._first_number(pick) + offset)
            yield found.popleft()

    def _sought(self, part: str) -> Iterator[int]:
        plan, phase = self._plan, self._phase
        for number in itertools.count(phase.interleave.count(part, self._first_position - phase.origin)):
            pick = Pick(part, number)
            position = phase.origin + phase.interleave.position_of(pick)
            if not phase.holds(position):
                return
            first_slot = (position - plan.picks) * plan.width
            for offset in range((self._replica - first_slot) % self._replicas, plan.width, self._replicas):
                yield self._first_number(pick) + offset

    def _first_number(self, pick: Pick) -> int:
        """Return the number of a pick's first micro-batch within its part, counted from the plan's start."""
        plan = self._plan
        name = pick.name
        picks = self._counts_before[name] + pick.number - self._phase.counts_at_start[name] - plan.earlier_picks[name]
        return picks * plan.width + (plan.open_slots if name == plan.open_part else 0)


class _ByPhase(dict[int, Iterator[int]]):
    """A part's turns in the phases that it has yet to reach, by their numbers. A plain dict takes no weak reference."""


class Turns:
    """The turns of a plan's parts: the numbers, within each part, of the micro-batches that go to one replica.

    Replica 0 gets the first slot of each pick, so that a shard's slots reach the replica that holds the shard. The
    first part to reach a phase begins its search for all parts.
    """

    def __init__(self, plan: MixPlan, parts: Iterable[str], replica: int, replicas: int) -> None:
        self._plan = plan
        self._replica = replica
        self._replicas = replicas
        self._unclaimed = {part: _ByPhase() for part in parts}
        self._by_part = WeakValueDictionary(self._unclaimed)

    def of(self, part: str) -> Iterator[int]:
        """Return a part's turns in ascending order. Call this only once for each part."""
        return self._turns(part, self._unclaimed.pop(part))

    def _turns(self, part: str, by_phase: _ByPhase) -> Iterator[int]:
        plan = self._plan
        if part == plan.open_part:
            yield from range((self._replica + plan.open_slots) % self._replicas, plan.open_slots, self._replicas)
        if part not in plan.order.names:
            return
        for phase in plan.order.phases_with(part, plan.picks):
            if phase.number not in by_phase:
                self._begin_search(phase)
            yield from by_phase.pop(phase.number)

    def _begin_search(self, phase: Phase) -> None:
        search = _Search(self._plan, phase, self._replica, self._replicas)
        for part, by_phase in self._by_part.items():
            if phase.weights.get(part):
                by_phase[phase.number] = search.turns_of(part)
