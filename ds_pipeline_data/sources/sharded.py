"""Data that is split already: micro-batch `j` comes from shard `j mod count`, whatever the number of replicas."""

import itertools
from collections import Counter
from collections.abc import Iterator

from ..errors import MismatchError
from .protocol import Evidence, Item, Reading, Source, State, expect_kind


class Sharded:
    """A reader holds the shards whose index is its replica's, modulo the number of replicas."""

    def __init__(self, shards: dict[int, Source], count: int, reading: Reading, name: str) -> None:
        self.name, self._shards, self.count, self._reading = name, shards, count, reading
        self.kind = f"{count} shard{'s' * (count != 1)}, each a {next(iter(shards.values())).kind}"

    def describe(self) -> str:
        return self.kind

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        if state is not None:
            expect_kind(state, "shards", self.name)
            self._require_same_count(state["count"])
        self._position = state["position"] if state else 0
        self._next = self._position + (self._reading.replica - self._position) % self._reading.replicas
        self._dry: set[int] = set()
        for index, shard in self._shards.items():
            shard.start(seed, itertools.count(), state["shards"][str(index)] if state else None, lenient)

    def _require_same_count(self, saved: int) -> None:
        if saved != self.count:
            raise MismatchError(
                f"the state was saved with {self.name or 'the source'} split into {saved} shards, but it is now split "
                f"into {self.count}, for {self._reading.replicas} replicas, and one split can't continue another. "
                f"Resume on {saved} replicas, or pass a fn(shard) with shards={saved} on any number of replicas that "
                f'divides {saved}. To begin the data afresh instead, pass on_mismatch="restart".'
            )

    def take(self, count: int) -> list[Item]:
        items: list[Item] = []
        while len(items) < count and len(self._dry) < len(self._shards):
            step = self._reading.replicas
            stop = self._next + (count - len(items)) * step
            order = [number % self.count for number in range(self._next, stop, step)]
            self._next = stop
            taken = {index: iter(self._shards[index].take(wanted)) for index, wanted in Counter(order).items()}
            for index in order:
                if (item := next(taken[index], None)) is None:
                    self._dry.add(index)
                else:
                    items.append(item)
        return items

    def _used_of(self, index: int, used: int) -> int:
        first = self._position + (index - self._position) % self.count
        return len(range(first, self._position + used, self.count))

    def epoch(self, used: int) -> int:
        return min(shard.epoch(self._used_of(index, used)) for index, shard in self._shards.items())

    def state(self, used: int) -> State:
        shards = {str(index): shard.state(self._used_of(index, used)) for index, shard in self._shards.items()}
        return {"kind": "shards", "count": self.count, "position": self._position + used, "shards": shards}

    def release(self, used: int) -> None:
        for index, shard in self._shards.items():
            shard.release(self._used_of(index, used))

    def evidence(self, thorough: bool) -> list[Evidence]:
        return [
            found._replace(source=self.name) for shard in self._shards.values() for found in shard.evidence(thorough)
        ]

    def witness(self, used: int) -> dict[str, int]:
        return {}

    def close(self) -> None:
        for shard in self._shards.values():
            shard.close()


def joined(state: State, other: State) -> State:
    """One reader's state with another's shards added."""
    if state["kind"] == "shards":
        return {**state, "shards": {**state["shards"], **other["shards"]}}
    if state["kind"] == "mix":
        return {**state, "parts": {name: joined(part, other["parts"][name]) for name, part in state["parts"].items()}}
    return state


def without_shards(state: State) -> State:
    """The part of a state that all readers share."""
    if state["kind"] == "shards":
        return {**state, "shards": {}}
    if state["kind"] == "mix":
        return {**state, "parts": {name: without_shards(part) for name, part in state["parts"].items()}}
    return state
