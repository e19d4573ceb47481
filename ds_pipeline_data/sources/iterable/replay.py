"""A source that has its own order, split among readers, and resumed by replaying it to the saved position.

Each batch has two digests. The *raw* one is of the batch as the source gives it. The *prepared* one is of what the
engine is given for it: every reader knows that if fields are only selected by name, and otherwise only the reader
whose turn it is.

| Check | Compares |
|---|---|
| A resume | The raw digests, and where they differ (a timestamp) the prepared ones |
| Readers, at each step; shards, at the start | The prepared digests if every reader knows them, else the raw ones |
"""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

from ...errors import DataError, Interrupted, MismatchError, explain
from ...log import log
from ...migration.data_state import Caveat
from ...state.records import Position, ReplayState, StreamSnapshot, expect_kind
from ..changed_data import WHOLE_BATCH, has_changed, report_change, report_randomness, report_unreadable
from ..context import ReadContext
from ..epochs import Batch, EpochCursor
from ..protocol import Description, Item, SourceStart, Span, Tolerance, place_in_words
from .snapshot_pace import SnapshotPace

_LEAST_BATCHES_CHECKED = 4
_PROGRESS_SECONDS = 10
_CAUSES = "The source gives the same batches, so prepare= or the choice of fields is another, or keeps state."

T = TypeVar("T")


class Digests(NamedTuple):
    """The digests of one batch that every reader knows."""

    raw: int
    # The digest of the prepared batch; None if computing it would run the user's code.
    prepared: int | None = None

    @property
    def comparable(self) -> int:
        """The digest that all readers have."""
        return self.raw if self.prepared is None else self.prepared


class BatchHandler(Protocol):
    """The handling of a batch once it is read, which differs between a stream's data and a sampler's indices."""

    def digests(self, batch: Batch) -> Digests: ...

    def item(self, position: Position, batch: Batch) -> Item:
        """Return the item for a batch that is this reader's own."""

    def prepared_digest(self, item: Item) -> int | None:
        """Return the digest of what the engine will be given for such an item."""


@dataclass(frozen=True)
class ReplaySettings:
    """What `ReplayableSource` needs to know of the user's source."""

    description: Description
    # Settings that the order depends on. They are only stored, to explain a resume that fails.
    batch_size: int | None
    num_workers: int | None
    # Whether a batch is only indices, so that replaying whole passes costs little.
    is_cheap: bool


@dataclass(slots=True)
class _Record:
    """The record of a batch that has been read and not yet passed, whichever reader it belongs to."""

    position: Position
    snapshot: StreamSnapshot | None
    digests: Digests
    # Whether it is this reader's turn.
    is_own: bool
    item: Item | None = None
    # Taken from `digests`, or else computed from the item.
    prepared_digest: int | None = None


class ReplayableSource:
    """A source in which every reader reads the whole sequence, and makes items only on its own turns.

    It reads a few batches ahead, so that a state has their digests. A resume tries the cheapest way to the saved
    position first, and takes the first way after which those batches come again.
    """

    def __init__(
        self, cursor: EpochCursor, handler: BatchHandler, settings: ReplaySettings, context: ReadContext
    ) -> None:
        self.description = settings.description
        self._cursor = cursor
        self._handler = handler
        self._settings = settings
        self._context = context
        # A stream's own state can be right for one worker and wrong for the next.
        self.batches_checked = max(_LEAST_BATCHES_CHECKED, 2 * (settings.num_workers or 0))
        # `reset` sets the attributes below. `has_diverged` says that it has accepted other batches than the state's.
        self.has_diverged = False
        self._seed = 0
        self._snapshot_interval = 1
        self._announces_joining = False
        self._turns: Iterator[int] = iter(())
        self._next_turn: int | None = None
        self._records: deque[_Record] = deque()
        self._first_digests: list[int] = []
        self._items_read = 0
        self._items_passed = 0
        self._snapshot: StreamSnapshot | None = None
        self._snapshot_is_due = False
        self._snapshot_pace = SnapshotPace()
        # The position of a batch that the cursor has given, until it has its record.
        self._unrecorded: Position | None = None
        self._failure: Item | None = None
        self._has_ended = False

    def reset(self, start: SourceStart) -> None:
        self.close()
        self.has_diverged = False
        self._seed = start.seed
        shards = 1 if self._context.shard is None else self._context.shard.count
        # Once a step, which is where states are saved.
        self._snapshot_interval = max(1, start.step_items // shards)
        if start.state is None:
            self._forget(start.turns)
            self._cursor.reset(start.seed, 0)
            return
        saved = expect_kind(start.state, ReplayState, self._context.name)
        self._announces_joining = Caveat.JOINED_LEFTOVERS in saved.digest_caveats and self._context.logs
        if start.tolerance is Tolerance.SAME_KIND and self.has_other_batch_size(saved):
            saved = self._in_present_batches(saved)
        self._resume(saved, start)

    def next(self, count: int) -> Span:
        stop = self._items_passed + count
        # One item beyond the span, whose epoch tells whether the span ends an epoch.
        self._read_until(lambda: len(self._records) >= self.batches_checked and self._items_read > stop)
        upcoming = list(itertools.islice(self._records, self.batches_checked))
        span = Span(functools.partial(self._state_before, upcoming, self._position_after_records, self._snapshot))
        span.epoch = self._current_position().epoch
        digests = []
        while self._records and self._items_passed < stop:
            record = self._records.popleft()
            if record.is_own:
                span.item = record.item
            digests.append(record.digests.comparable)
            self._items_passed += 1
        span.next_epoch = self._current_position().epoch
        if self._context.shard is None:
            # Even if there are none, since another reader's source may not have ended here.
            span.digests = {self._context.name: digests}
        if self._items_passed < stop:
            span.failure = self._failure
        span.is_last = self._has_ended and not self._records
        return span

    def state(self) -> ReplayState:
        upcoming = list(itertools.islice(self._records, self.batches_checked))
        return self._state_before(upcoming, self._position_after_records, self._snapshot)

    def close(self) -> None:
        self._cursor.close()

    def has_other_batch_size(self, saved: ReplayState) -> bool:
        """Return True if a state's position counts batches of another size than this source's."""
        sizes = {saved.batch_size, self._settings.batch_size}
        return None not in sizes and len(sizes) > 1

    def first_digests(self) -> list[int]:
        """Return the comparable digests of the first `batches_checked` batches since the reset, or of all if fewer."""
        self._read_until(lambda: len(self._first_digests) >= self.batches_checked)
        return self._first_digests

    # Reading

    @property
    def _position_after_records(self) -> Position:
        """The position of the first batch that has no record. After a failure, it is the one that failed."""
        return self._cursor.position if self._unrecorded is None else self._unrecorded

    @property
    def _place(self) -> str:
        """The batch that is being read or recorded, in words."""
        return self._cursor.place if self._unrecorded is None else str(self._unrecorded)

    def _current_position(self) -> Position:
        """Return the position of the first item not passed."""
        return self._records[0].position if self._records else self._position_after_records

    def _forget(self, turns: Iterator[int]) -> None:
        """Drop all that was read, and number the items anew."""
        self._turns = turns
        self._next_turn = next(turns, None)
        self._records = deque()
        self._first_digests = []
        self._items_read = 0
        self._items_passed = 0
        self._snapshot = None
        self._snapshot_is_due = False
        self._snapshot_pace = SnapshotPace()
        self._unrecorded = None
        self._failure = None
        self._has_ended = False

    def _read_until(self, is_enough: Callable[[], bool]) -> None:
        while not (self._failure or self._has_ended or is_enough()):
            self._guarded(self._read)

    def _guarded(self, work: Callable[[], T]) -> T | None:
        """Run `work`, which may block on the user's source or raise. An error is kept until its turn comes."""
        name = self._context.name
        try:
            with self._context.watchdog.waiting(lambda: place_in_words(self._place, name)):
                return work()
        except (Exception, Interrupted) as error:
            self._failure = Item([], self._place, name, error=self._cursor.hint + explain(error))
            return None

    def _read(self) -> Batch | None:
        """Read and record one batch."""
        if self._items_read % self._snapshot_interval == 0 and not self._snapshot_pace.is_paused:
            self._snapshot_is_due = True
        if self._snapshot_is_due:
            self._take_snapshot()
        found = self._cursor.next()
        if found is None:
            self._has_ended = True
            return None
        position, batch = found
        self._record(position, batch)
        return batch

    def _take_snapshot(self) -> None:
        """Take a snapshot. If the source has none just now, keep the last one and try again before the next batch."""
        began = time.monotonic()
        snapshot = self._cursor.state()
        if snapshot is not None:
            self._snapshot_pace.note(snapshot, time.monotonic() - began)
            self._snapshot = snapshot
            self._snapshot_is_due = False

    def _record(self, position: Position, batch: Batch) -> None:
        self._unrecorded = position
        record = _Record(position, self._snapshot, self._handler.digests(batch), self._next_turn == self._items_read)
        record.prepared_digest = record.digests.prepared
        if batch.is_joined and self._announces_joining:
            self._announces_joining = False
            cause = Caveat.JOINED_LEFTOVERS.explanation
            log.warning("%s: %s, so the steps differ from %s on.", self._context.called, cause, position)
        if record.is_own:
            self._next_turn = next(self._turns, None)
        # A mixture's part of weight 0 is nobody's turn, yet its state needs the digests of prepared batches.
        if record.is_own or self._next_turn is None:
            record.item = self._handler.item(position, batch)
            if record.prepared_digest is None:
                record.prepared_digest = self._handler.prepared_digest(record.item)
        self._records.append(record)
        self._unrecorded = None
        self._items_read += 1
        if len(self._first_digests) < self.batches_checked:
            self._first_digests.append(record.digests.comparable)

    # Saving and resuming

    def _state_before(
        self, upcoming: Sequence[_Record], position: Position, snapshot: StreamSnapshot | None
    ) -> ReplayState:
        """Return the state before the `upcoming` records. `position` and `snapshot` are used if there are none."""
        if upcoming:
            position = upcoming[0].position
            snapshot = upcoming[0].snapshot
        return ReplayState(
            position=position,
            digests=tuple(record.digests.raw for record in upcoming),
            batch_digests=tuple(record.prepared_digest for record in upcoming),
            snapshot=snapshot,
            batch_size=self._settings.batch_size,
            num_workers=self._settings.num_workers,
        )

    def _in_present_batches(self, saved: ReplayState) -> ReplayState:
        """Return `saved` converted to the current batch size, at the same number of samples into its pass.

        Its count of batches would lead somewhere else now.
        """
        size = self._settings.batch_size
        assert size is not None
        assert saved.batch_size is not None
        samples = max(0, saved.position.offset * saved.batch_size - saved.position.carried)
        offset, repeated = divmod(samples, size)
        if self._context.logs:
            log.warning(
                "The batch_size of %s was %d and is now %d. Continuing after sample %d of pass %d, of which %d were "
                "trained on. If its order depends on the batch size, some rows will be repeated or left out.",
                self._context.called,
                saved.batch_size,
                size,
                samples - repeated,
                saved.position.epoch,
                samples,
            )
        return replace(
            saved, position=Position(saved.position.epoch, offset), digests=(), batch_digests=(), snapshot=None
        )

    def _resume(self, saved: ReplayState, start: SourceStart) -> None:
        called = self._context.called
        caveats = [] if start.tolerance is Tolerance.IDENTICAL else self._caveats_that_apply(saved)
        if not self._replays_to(saved, start, is_expected_to_differ=bool(caveats)):
            if not caveats and start.tolerance is not Tolerance.SAME_KIND:
                raise MismatchError(self._why_not_resumed(saved))
            self.has_diverged = True
            if not caveats:
                log.warning("%s does not give the batches that were to come. Continuing with those it gives.", called)
        # Datasets that are now told their epoch give other batches in later passes, even if the next ones are the same.
        if caveats and (self.has_diverged or Caveat.NESTED_EPOCHS in caveats) and self._context.logs:
            causes = "; and ".join(caveat.explanation for caveat in caveats)
            log.warning("%s keeps its position, but its batches may differ from here on: %s.", called, causes)

    def _replays_to(self, saved: ReplayState, start: SourceStart, is_expected_to_differ: bool) -> bool:
        """Go to the saved position, and return True if one of the ways there gives the expected batches."""
        called = self._context.called
        # Each attempt numbers its items from 0.
        by_snapshot, by_replay, by_full_replay = itertools.tee(start.turns, 3)
        if saved.snapshot is not None:
            if self._reaches(saved, saved.snapshot, by_snapshot, start.tolerance):
                return True
            if start.tolerance is Tolerance.IDENTICAL:
                # This is a trial among several sources, and a replay of the wrong one could take hours.
                raise MismatchError(f"the state_dict that was saved isn't that of {called}.")
            if is_expected_to_differ and not self._failure:
                # A replay would give other batches too.
                return False
            log.warning("The state_dict of %s did not bring back the batches that were to come.", called)
            self._cursor.close()
        epoch = saved.position.epoch
        if saved.position.straddles and epoch and not self._cursor.passes_begun:
            # An attempt runs on into the next pass before it can compare anything, so the first must be the last.
            self._forget(iter(()))
            self._cursor.reset(self._seed, 0)
            self._guarded(lambda: self._run_through_passes_before(epoch))
        if self._reaches(saved, None, by_replay, start.tolerance):
            return True
        if not self._failure and self._cursor.passes_begun <= epoch:
            # The source may count its passes itself, or carry a generator from one to the next.
            self._guarded(lambda: self._run_through_passes_before(epoch))
            if self._reaches(saved, None, by_full_replay, start.tolerance):
                return True
        if self._failure and not self._records:
            raise DataError(f"while replaying to the saved position, {self._failure.place}: {self._failure.error}")
        return False

    def _caveats_that_apply(self, saved: ReplayState) -> list[Caveat]:
        """Return those of a state's `digest_caveats` that could make any batch of this source differ."""
        return []

    def _run_through_passes_before(self, epoch: int) -> None:
        for _ in self._cursor.earlier_passes(self._seed, epoch, whole=self._settings.is_cheap):
            self._context.watchdog.progress()

    def _reaches(
        self, saved: ReplayState, snapshot: StreamSnapshot | None, turns: Iterator[int], tolerance: Tolerance
    ) -> bool:
        """Return True if reading on from a snapshot, or else from the pass's start, gives the expected batches.

        Raises `MismatchError` if it does, but the engine would be given something else for them.
        """
        self._forget(turns)
        self._snapshot = snapshot
        batch = self._guarded(lambda: self._seek(saved.position, snapshot))
        if not saved.digests:
            # The state was saved before anything was read, or just before a failure, so there is nothing to compare.
            return not self._cursor.position.is_before(saved.position)
        report = None
        # One at a time, so that a failed attempt doesn't run on into the next pass.
        for index, expected in enumerate(map(Digests, saved.digests, saved.batch_digests)):
            if index:
                batch = self._guarded(self._read)
            if batch is not None and batch.is_joined and Caveat.JOINED_LEFTOVERS in saved.digest_caveats:
                # The state's digests are of the batches that came without these rows.
                break
            if batch is None or not self._is_batch(self._records[index], batch, expected):
                return False
            if report is None and tolerance.compares_content:
                # Now, since the source may reuse the batch's memory for the next.
                report = self._compare_prepared(self._records[index], batch, expected.prepared, tolerance)
        if report is not None:
            report()
        return True

    def _compare_prepared(
        self, record: _Record, batch: Batch, expected: int | None, tolerance: Tolerance
    ) -> Callable[[], None] | None:
        """Return a function that reports how the prepared batch differs from `expected`; None if it doesn't."""
        context = self._context
        if expected is None or record.prepared_digest == expected:
            return None
        item = record.item
        if item is None:
            # Another reader compares this batch. But the reader that logs must see at least one.
            if not context.logs or record is not self._records[0]:
                return None
            item = self._handler.item(record.position, batch)
        place = place_in_words(str(record.position), context.name)
        if item.error:
            return functools.partial(report_unreadable, place, item.error, context, tolerance)
        found = self._handler.prepared_digest(item)
        if found == expected:
            return None

        def rereads(_attempt: int) -> Generator[set[int], None, None]:
            while (again := self._handler.prepared_digest(self._handler.item(record.position, batch))) is not None:
                yield set() if again == found else {WHOLE_BATCH}

        with context.probing():
            is_other_data = has_changed({WHOLE_BATCH}, rereads, tolerance)
        if is_other_data:
            return functools.partial(report_change, place, _CAUSES, context, tolerance)
        return functools.partial(report_randomness, place, context)

    def _is_batch(self, record: _Record, batch: Batch, expected: Digests) -> bool:
        """Return True if a batch is the expected one: as the source gives it, or else as the engine is given it."""
        if record.digests.raw == expected.raw:
            return True
        if expected.prepared is None:
            return False
        if record.prepared_digest is None:
            record.prepared_digest = self._handler.prepared_digest(self._handler.item(record.position, batch))
        return record.prepared_digest == expected.prepared

    def _seek(self, target: Position, snapshot: StreamSnapshot | None) -> Batch | None:
        """Read on to `target`, and record the batch there."""
        epoch = target.epoch if snapshot is None else snapshot.position.epoch
        self._cursor.reset(self._seed, epoch, snapshot, target)
        progress = _ReplayLog(self._context.called, target, is_on=snapshot is None and self._context.logs)
        while True:
            found = self._cursor.next()
            if found is None:
                return None
            position, batch = found
            if not position.is_before(target):
                break
            self._context.watchdog.progress()
            progress.passed(position)
        progress.finished("batches of indices" if self._settings.is_cheap else "batches")
        self._record(position, batch)
        return batch

    def _why_not_resumed(self, saved: ReplayState) -> str:
        settings: list[tuple[str, Any, Any]] = [
            ("batch_size", saved.batch_size, self._settings.batch_size),
            ("num_workers", saved.num_workers, self._settings.num_workers),
        ]
        changes = [f"{name} was {before} and is now {now}" for name, before, now in settings if before != now]
        if changes:
            cause = f"{' and '.join(changes)}, which changes its batches: set it back"
            if self.has_other_batch_size(saved):
                cause += (
                    ", with the engine's micro-batch size and gradient_accumulation_steps as they were, even on "
                    "another number of replicas"
                )
        else:
            cause = (
                "Either the data has changed, or its order comes from something that can't be seeded (the clock, a "
                "private generator): seed that from set_epoch"
            )
        return (
            f"{self._context.called} can't be resumed exactly: replayed to {saved.position}, it gives other batches "
            f'than it did. {cause}, or pass on_mismatch="continue" to go on after as many samples, or '
            'on_mismatch="restart" to begin the data afresh.'
        )


class _ReplayLog:
    """Logs the progress of a replay, which may take hours."""

    def __init__(self, name: str, target: Position, is_on: bool) -> None:
        self._name = name
        self._total = target.offset
        self._is_on = is_on
        self._began = time.monotonic()
        self._last_line = self._began

    def passed(self, position: Position) -> None:
        now = time.monotonic()
        if not self._is_on or now - self._last_line < _PROGRESS_SECONDS:
            return
        self._last_line = now
        done = position.offset + 1
        seconds_left = (now - self._began) * (self._total - done) / done
        log.info("Replaying %s: %d of %d batches, about %.0f s left.", self._name, done, self._total, seconds_left)

    def finished(self, unit: str) -> None:
        if self._is_on and self._total:
            seconds = time.monotonic() - self._began
            log.info("Replayed %d %s of %s in %.1f s to resume.", self._total, unit, self._name, seconds)
