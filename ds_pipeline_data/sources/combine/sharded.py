"""Data that is split already: item `j` comes from shard `j mod count`, whatever the number of readers."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

from ...errors import MismatchError, ResumeError
from ...state.records import ShardedState, SourceState, expect_kind
from ..protocol import Description, Source, SourceStart, Span


class ShardedSource:
    """A source made of shards. A reader takes all items of the shards whose index is its own modulo the reader count.

    The reader's turns follow from that, so `SourceStart.turns` is ignored. Each shard begins its next pass when it runs
    out, and an epoch ends when all shards have finished one.
    """

    def __init__(self, shards: dict[int, Source], count: int, readers: int, name: str) -> None:
        self._shards = shards
        self._count = count
        self._readers = readers
        self._name = name
        any_shard = next(iter(shards.values()))
        kind = f"{count} shard{'' if count == 1 else 's'}, each a {any_shard.description.kind}"
        self.description = Description(
            kind, kind, shards=count, is_sharded=True, is_one_shot=any_shard.description.is_one_shot
        )
        self._position = 0

    def reset(self, start: SourceStart) -> None:
        saved = None
        self._position = 0
        if start.state is not None:
            saved = expect_kind(start.state, ShardedState, self._name)
            self._require_same_shards(saved)
            self._position = saved.position
        corrected_shards: set[str] = set()
        for index, shard in self._shards.items():
            state = None if saved is None else saved.shards[index]
            shard.reset(replace(start, state=state, turns=itertools.count(), corrected=corrected_shards))
        if corrected_shards:
            start.corrected.add(self._name or "the source")

    def next(self, count: int) -> Span:
        spans = {}
        for index, shard in self._shards.items():
            items_until_its_turn = (index - self._position) % self._count
            spans[index] = shard.next(1 if items_until_its_turn < count else 0)
        states = {index: span.state for index, span in spans.items()}
        state = functools.partial(self._state_of, self._position, states)
        self._position += count
        item = next((span.item for span in spans.values() if span.item is not None), None)
        if item is not None:
            item.sharded_part = self._name
        return Span(
            state,
            item=item,
            epoch=min(span.epoch for span in spans.values()),
            next_epoch=min(span.next_epoch for span in spans.values()),
            failure=next((span.failure for span in spans.values() if span.failure is not None), None),
            is_last=all(span.is_last for span in spans.values()),
        )

    def state(self) -> ShardedState:
        return self._state_of(self._position, {index: shard.state for index, shard in self._shards.items()})

    def close(self) -> None:
        for shard in self._shards.values():
            shard.close()

    def _state_of(self, position: int, shards: dict[int, Callable[[], SourceState]]) -> ShardedState:
        return ShardedState(self._count, position, {index: state() for index, state in shards.items()})

    def _require_same_shards(self, saved: ShardedState) -> None:
        called = self._name or "the source"
        if saved.count != self._count:
            raise MismatchError(
                f"the state was saved with {called} split into {saved.count} shards, but it is now split into "
                f"{self._count}, for {self._readers} replicas, and one split can't continue another. Resume on "
                f"{saved.count} replicas, or pass a fn(shard) with shards={saved.count} on any number of replicas "
                f'that divides {saved.count}. To begin the data afresh instead, pass on_mismatch="restart".'
            )
        missing = sorted(set(self._shards) - set(saved.shards))
        if missing:
            raise ResumeError(
                f"the data state is damaged or partial: it lacks the shards {missing} of {called}. Use "
                "data.load_checkpoint, or all that data.state_dict() returned; checkpoint.data_state() has no shards."
            )
