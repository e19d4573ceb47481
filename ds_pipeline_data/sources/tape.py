"""A source that orders itself, dealt to replicas, with a resume that is checked."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..errors import DataError, Interrupted, MismatchError
from ..log import log
from .digest import combine
from .passes import END, Mark, Passes, Player
from .protocol import Item, Reading, Shard, State, expect_kind, explain

_PROGRESS_SECONDS = 10


class _Record(NamedTuple):
    """What is remembered of every item, whichever replica's it is."""

    mark: Mark
    digest: int
    snapshot: dict[str, Any] | None


class Tape:
    """Every reader plays the whole sequence and keeps its own turns."""

    def __init__(
        self, passes: Passes, reading: Reading, name: str, shard: Shard | None, keep: Callable[[Any, Mark], Item]
    ) -> None:
        self._passes, self._reading, self._name, self._shard, self._keep = passes, reading, name, shard, keep
        self._player = Player(passes, reading, name)
        # A stream's own state can be right for one worker and wrong for the next.
        self.depth = max(4, 2 * (passes.settings["num_workers"] or 0))
        self._failure: Item | None = None

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        self._seed = seed
        self.close()
        self._turns = turns
        # Turns that a failed attempt at a resume has used up, and the next attempt needs again.
        self._turns_seen: list[int] | None = []
        self._rewind()
        if state is None:
            self._guarded(lambda: self._player.open(seed, Mark(0, 0)))
        else:
            expect_kind(state, self._passes.kind, self._name)
            self._resume(state, lenient)
        self._turns_seen = None

    def _rewind(self) -> None:
        """Forget all records, as another attempt at a resume begins."""
        assert self._turns_seen is not None
        self._turns, self._turns_seen = itertools.chain(self._turns_seen, self._turns), []
        self._records: deque[_Record] = deque()
        self._ready: deque[Item] = deque()
        self._released = 0
        self._snapshot: dict[str, Any] | None = None
        self._failure, self._ended = None, False
        self.first: Any = None
        self._advance_turn()

    def _advance_turn(self) -> None:
        self._turn = next(self._turns, None)
        if self._turns_seen is not None and self._turn is not None:
            self._turns_seen.append(self._turn)

    # Reading

    def take(self, count: int) -> list[Item]:
        while len(self._ready) < count and self._turn is not None and self._read():
            pass
        items = [self._ready.popleft() for _ in range(min(count, len(self._ready)))]
        return [*items, self._failure] if len(items) < count and self._failure else items

    def _read(self) -> bool:
        if not self._failure and not self._ended:
            self._guarded(self._read_unguarded)
        return not self._failure and not self._ended

    def _read_unguarded(self) -> None:
        per_step = self._reading.items_per_step * self._reading.replicas // (self._shard.count if self._shard else 1)
        if (self._released + len(self._records)) % max(1, per_step) == 0 and not self._reading.once:
            self._snapshot = self._player.snapshot() or self._snapshot
        if (pulled := self._player.pull()) is None:
            self._ended = True
        else:
            self._record(*pulled)

    def _guarded(self, read: Callable[[], None]) -> None:
        try:
            with self._reading.watch.waiting(lambda: self._failed("").place):
                read()
        except (Exception, Interrupted) as error:
            self._failure = self._failed(explain(error))

    def _failed(self, error: str) -> Item:
        return Item(None, place_of(self._player.mark), self._name, error)

    def _record(self, mark: Mark, raw: Any) -> None:
        reading = self._reading
        for_all = reading.whole_steps and self._shard is None and not reading.once
        copies = reading.replicas if for_all and self._passes.rows(raw) == reading.full_sizes[-1] else 1
        record = _Record(mark, self._passes.digest(raw), self._snapshot)
        if self.first is None and self._passes.cheap:
            self.first = raw
        for _ in range(copies):
            if self._released + len(self._records) == self._turn:
                self._ready.append(item := self._keep(raw, mark))
                item.shared = copies > 1
                self._advance_turn()
            self._records.append(record)

    def _at(self, number: int) -> _Record | None:
        while number >= self._released + len(self._records) and self._read():
            pass
        return self._records[number - self._released] if number < self._released + len(self._records) else None

    def digests(self, used: int, count: int) -> list[int]:
        """Those of the next `count` items, or of as many as can be read."""
        found: dict[Mark, int] = {}
        for number in itertools.count(used):
            if len(found) == count or (record := self._at(number)) is None:
                break
            found[record.mark] = record.digest
        return list(found.values())

    def epoch(self, used: int) -> int:
        record = self._at(used)
        return (record.mark if record else self._player.mark).epoch

    def witness(self, used: int) -> dict[str, int]:
        if used > self._released and self._at(used - 1) is None and self._failure:
            raise DataError(f"{self._failure.place}: {self._failure.error}")
        records = itertools.islice(self._records, used - self._released)
        return {} if self._shard else {self._name: combine(record.digest for record in records)}

    def release(self, used: int) -> None:
        while self._released < used and self._records:
            self._records.popleft()
            self._released += 1

    def close(self) -> None:
        """Leaves the user's source where it was found, for whoever reads it next."""
        self._passes.close(kill=self._failure is not None)
        self._passes.reset()

    # Saving and resuming

    def state(self, used: int) -> State:
        record = self._at(used) or _Record(self._player.mark, 0, self._snapshot)
        return {
            "kind": self._passes.kind,
            "mark": list(record.mark),
            "next": self.digests(used, self.depth),
            "snapshot": record.snapshot,
            "settings": self._passes.settings,
        }

    def _resume(self, state: State, lenient: bool) -> None:
        target, snapshot = Mark(*state["mark"]), state["snapshot"]
        if snapshot is not None:
            if self._reaches(state, Mark(*snapshot["mark"]), snapshot):
                return
            log.warning("The state_dict of %s did not bring back the batches that were to come.", self._called)
            self._passes.close(kill=True)
            self._passes.reset()
        if self._reaches(state, Mark(target.epoch, 0)):
            return
        if not self._failure and self._player.passes_opened <= target.epoch:
            self._guarded(lambda: self._count_passes_up_to(target.epoch))
            if self._reaches(state, Mark(target.epoch, 0)):
                return
        if self._failure and not self._records:
            raise DataError(f"while replaying to the saved position, {self._failure.place}: {self._failure.error}")
        if not lenient:
            raise MismatchError(self._why_not(state))
        log.warning("%s does not give the batches that were to come. Continuing with those it gives.", self._called)

    @property
    def _called(self) -> str:
        return self._name or "the source"

    def _reaches(self, state: State, origin: Mark, snapshot: dict[str, Any] | None = None) -> bool:
        """Whether reading on from `origin` leads to the batches that the state expects."""
        self._rewind()
        self._snapshot = snapshot
        self._guarded(lambda: self._seek(origin, Mark(*state["mark"]), snapshot))
        if not state["next"]:  # Saved just before a failure: there is nothing to compare.
            return bool(self._records) or self._player.mark[:2] >= tuple(state["mark"][:2])
        # One by one, so that a failed attempt doesn't run on into the next pass.
        return all(self.digests(0, count) == state["next"][:count] for count in range(1, len(state["next"]) + 1))

    def _seek(self, origin: Mark, target: Mark, snapshot: dict[str, Any] | None) -> None:
        self._player.open(self._seed, origin, snapshot and snapshot["state"])
        began = reported = time.monotonic()
        speaks = snapshot is None and (self._shard is not None or self._reading.replica == 0)
        while (pulled := self._player.pull()) is not None and pulled[0][:2] < target[:2]:
            self._reading.watch.progress()
            if speaks and (now := time.monotonic()) - reported >= _PROGRESS_SECONDS:
                reported, done = now, pulled[0].offset + 1
                left = (now - began) * (target.offset - done) / done
                log.info("Replaying %s: %d of %d batches, about %.0f s left.", self._called, done, target.offset, left)
        if speaks and target.offset:
            what = "batches of indices" if self._passes.cheap else "batches"
            seconds = time.monotonic() - began
            log.info("Replayed %d %s of %s in %.1f s to resume.", target.offset, what, self._called, seconds)
        if pulled is not None:
            self._record(*pulled)

    def _count_passes_up_to(self, epoch: int) -> None:
        """For a source that counts its passes itself, or carries a generator from one to the next."""
        while True:
            while self._passes.cheap and self._passes.next() is not END:
                self._reading.watch.progress()
            if self._player.passes_opened >= epoch:
                return
            self._player.open(self._seed, Mark(self._player.passes_opened, 0))
            self._passes.next()

    def _why_not(self, state: State) -> str:
        changes = [
            f"{name} was {state['settings'].get(name)} and is now {value}"
            for name, value in self._passes.settings.items()
            if state["settings"].get(name) != value
        ]
        cause = (
            f"{' and '.join(changes)}, which changes its order: set it back"
            if changes
            else "Either the data has changed, or its order comes from something that we can't seed (the clock, a "
            "private generator): seed that from set_epoch"
        )
        return (
            f"{self._called} can't be resumed exactly: replayed to {place_of(Mark(*state['mark']))}, it gives other "
            f'batches than it did. {cause}, or pass on_mismatch="continue" to go on from there, or '
            'on_mismatch="restart" to begin the data afresh.'
        )


def place_of(mark: Mark) -> str:
    return f"batch {mark.offset} of pass {mark.epoch}"


class Taped:
    """The part of the source protocol that a tape answers by itself."""

    _tape: Tape

    def epoch(self, used: int) -> int:
        return self._tape.epoch(used)

    def state(self, used: int) -> State:
        return self._tape.state(used)

    def release(self, used: int) -> None:
        self._tape.release(used)

    def witness(self, used: int) -> dict[str, int]:
        return self._tape.witness(used)
