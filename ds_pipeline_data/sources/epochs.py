"""Joining the passes over a source that has its own order into one sequence of batches.

A *pass* is one iteration over the user's stream or sampler, from `iter()` to its end.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol

from ..errors import DataError
from ..log import log
from ..state.records import Position, StreamSnapshot

# In a resume, stands for a sample of the pass before, which went into a batch that has been trained on.
_TRAINED = object()

STRADDLE_HINT = (
    "(The rows that a pass leaves over are joined with the first rows of the next. If those can't share a batch, or "
    "there is no next pass, drop the leftovers with DataLoader(..., drop_last=True).) "
)
_JOIN_HINT = "(This batch is joined from the rows of short batches, which drop_last=True would drop.) "

# Causes of dropping rows, as clauses for the warning.
_READY_MADE = "its batches are ready-made, or come from a batch sampler of your own"
_NOT_CARRIED = "its library resumes from a count of full batches, so no rows can be taken into the next pass"
_NO_NEXT_PASS = "the next pass has too few rows to complete a batch"
_PARTNERS_DROPPED = "the rows that were to complete its batch couldn't be kept"


class Batch(NamedTuple):
    """One batch of a pass, as the user's source gave it."""

    # The batch itself. It is valid until the next batch is read, which may reuse its memory.
    raw: Any
    # The batch's number of rows; None if it has no first dimension.
    rows: int | None
    # The seed for the batch's further processing.
    seed: int = 0
    # Whether the batch is too short to be trained on as it is. Then `raw` is None.
    is_short: bool = False
    # For a batch that wasn't collated: its samples, if they may be joined with others.
    samples: list[Any] | None = None
    # Whether the batch was joined from the samples of short batches.
    is_joined: bool = False
    # For a short batch without `samples`: the reason why its rows are dropped, as a clause.
    why_dropped: str = _READY_MADE

    @staticmethod
    def short(rows: int, samples: list[Any], seed: int = 0) -> "Batch":
        """Return a batch that isn't collated, and whose samples are to be joined with others."""
        return Batch(None, rows, seed, is_short=True, samples=samples)

    @staticmethod
    def dropped(rows: int, why: str) -> "Batch":
        """Return a short batch whose rows are dropped. `why` gives the reason as a clause."""
        return Batch(None, rows, is_short=True, why_dropped=why)


class PassCursor(Protocol):
    """A cursor over one pass at a time. This is all that a new kind of source with its own order has to provide."""

    def reset(self, seed: int, epoch: int, snapshot: StreamSnapshot | None) -> None:
        """Go to the start of a pass, or to a snapshot that was taken in it. This reads nothing."""

    def next(self) -> Batch | None:
        """Return the pass's next batch, or None at its end."""

    def state(self, position: Position) -> StreamSnapshot | None:
        """Return a snapshot at the current position, `position`, if the user's source can give one."""

    def close(self) -> None:
        """End the workers, and undo what reading and loading have done to the user's source."""


class Joiner(Protocol):
    """A `PassCursor` that batches samples, and so can make full batches of those that short ones leave over."""

    @property
    def batch_rows(self) -> int:
        """The samples in a full batch."""

    def carry(self, rows: int) -> bool:
        """Take over `rows` samples of the previous pass, or return False if that can't be done. Call after `reset`.

        The pass then gives each worker's first batch as samples, and its second batch with that many rows too few. So
        only the first few batches are joined, and all later ones are collated where they always are.
        """

    def join(self, samples: list[Any], seed: int) -> Batch:
        """Return a full batch of these samples. Raises `DataError` if they can't be collated."""


class _DropLog:
    """Counts the rows that a pass drops, and warns of them once for each cause."""

    def __init__(self, name: str) -> None:
        self._name = name
        # By cause: the rows of each short batch that has been dropped since the last warning.
        self._pending: dict[str, list[int]] = {}
        self._logged: set[str] = set()

    def add(self, rows: int, cause: str) -> None:
        """Record that a short batch is dropped."""
        if cause not in self._logged:
            self._pending.setdefault(cause, []).append(rows)

    def flush(self) -> None:
        """Log the warnings that are due. Call this when a pass is left, since each worker may have a short batch."""
        for cause, sizes in self._pending.items():
            what = f"a short batch of {sizes[0]} rows"
            if len(sizes) > 1:
                what = f"{len(sizes)} short batches of {sum(sizes)} rows in all"
            log.warning("%s ends a pass with %s. Such rows are dropped, because %s.", self._name, what, cause)
        self._logged.update(self._pending)
        self._pending = {}


class EpochCursor:
    """A cursor over the full batches of consecutive passes, each with its position.

    A pass's last batch is short if the pass says so, or if it has fewer rows than all before it, and those had one
    of `full_sizes`. With a `joiner`, the samples of short batches go into later batches, and otherwise they are
    dropped. A batch that straddles two passes has the position at the end of the first. With `epochs`, the sequence
    ends after that many passes.
    """

    def __init__(
        self,
        passes: PassCursor,
        name: str,
        full_sizes: Collection[int],
        epochs: int | None = None,
        joiner: Joiner | None = None,
    ) -> None:
        self._passes = passes
        self._name = name
        self._full_sizes = full_sizes
        self._epochs = epochs
        self._joiner = joiner
        # Counted over the cursor's whole life, as a source that counts its own passes would count them.
        self.passes_begun = 0
        self._seed = 0
        self._position = Position(0, 0)
        # The position that a resume is seeking.
        self._target: Position | None = None
        self._pass_is_unread = True
        self._pass_gave_a_batch = False
        self._pass_had_a_short_batch = False
        # The batch that was read to see whether a small one was the last; None stands for the end of the pass.
        self._read_ahead: list[Batch | None] = []
        # The samples that wait for a full batch.
        self._leftovers: list[Any] = []
        # While some leftovers are from the previous pass: the position at that pass's end.
        self._straddling: Position | None = None
        self._drops = _DropLog(name)

    @property
    def position(self) -> Position:
        """The position of the first batch that hasn't been given, also after `next` has raised."""
        return self._position if self._straddling is None else self._straddling

    @property
    def place(self) -> str:
        """The batch that is being read, in words. To complete a straddling batch, it is one of the next pass."""
        if self._straddling is None:
            return str(self._position)
        return f"{self._position}, to be joined with the last rows of pass {self._straddling.epoch}"

    @property
    def hint(self) -> str:
        """The text to put before an error that `next` has raised, if it was joining rows; otherwise ""."""
        if self._straddling is not None:
            return STRADDLE_HINT
        return _JOIN_HINT if self._joiner is not None and len(self._leftovers) >= self._joiner.batch_rows else ""

    def reset(
        self, seed: int, epoch: int, snapshot: StreamSnapshot | None = None, target: Position | None = None
    ) -> None:
        """Go to the start of a pass, or to a snapshot that was taken in it. A resume names the position it wants."""
        self._seed = seed
        self._target = target
        self._leftovers = []
        self._straddling = None
        self._begin_pass(epoch, snapshot)

    def next(self) -> tuple[Position, Batch] | None:
        """Return the next full batch and its position. Return None only at the end of a finite sequence."""
        while True:
            batch = self._read()
            if batch is None:
                if self._position.epoch + 1 == self._epochs:
                    return None
                self._begin_next_pass()
                continue
            position = self._position
            following = _position_after(position, batch)
            if self._may_be_short(batch, position):
                batch = self._short_if_last(batch)
            found = self._join(position, batch) if batch.is_short else self._give(position, batch)
            # Only now, since a state that is saved after an error must lead to the batch that failed.
            self._position = following
            if found is not None:
                return found

    def state(self) -> StreamSnapshot | None:
        """Return a snapshot of the current position, if one is available."""
        # The start of a pass needs none, and a finite sequence is never resumed.
        if self._read_ahead or self._leftovers or self._position.offset == 0 or self._epochs is not None:
            return None
        return self._passes.state(self._position)

    def close(self) -> None:
        self._drops.flush()
        self._passes.close()

    def earlier_passes(self, seed: int, stop: int, whole: bool) -> Iterator[None]:
        """Run the user's source through the passes before `stop` that it hasn't seen: each whole, or only its start.

        Yields after each batch, so that the caller can tell progress from a stall.
        """
        while True:
            while whole and self._read() is not None:
                yield
            if self.passes_begun >= stop:
                return
            self.reset(seed, self.passes_begun)
            self._read()
            yield

    def _read(self) -> Batch | None:
        if self._read_ahead:
            return self._read_ahead.pop()
        if self._pass_is_unread:
            self._pass_is_unread = False
            self.passes_begun += 1
        return self._passes.next()

    def _may_be_short(self, batch: Batch, position: Position) -> bool:
        if batch.is_short or not batch.rows:
            return False
        return batch.rows < position.usual_rows and position.usual_rows in self._full_sizes

    def _short_if_last(self, batch: Batch) -> Batch:
        # Copied because the source may reuse its memory for the batch that follows.
        kept = batch._replace(raw=copy.deepcopy(batch.raw))
        following = self._passes.next()
        self._read_ahead.append(following)
        if following is None:
            return Batch.dropped(batch.rows or 0, _READY_MADE)
        return kept

    def _give(self, position: Position, full: Batch) -> tuple[Position, Batch]:
        """Return a batch that is full as it is, with its position."""
        self._pass_gave_a_batch = True
        if self._straddling is not None or (self._leftovers and self._leftovers[0] is _TRAINED):
            # The samples that were to complete the straddling batch couldn't be kept.
            self._drop_leftovers(_PARTNERS_DROPPED)
        return position, full

    def _join(self, position: Position, short: Batch) -> tuple[Position, Batch] | None:
        """Add a short batch's samples to the leftovers, and return a full batch if there are now enough."""
        self._pass_had_a_short_batch = True
        if self._joiner is None or short.samples is None:
            self._drops.add(short.rows or 0, short.why_dropped)
            return None
        self._leftovers += short.samples
        rows = self._joiner.batch_rows
        if len(self._leftovers) < rows:
            return None
        samples = self._leftovers[:rows]
        batch = None if samples[0] is _TRAINED else self._joiner.join(samples, short.seed)
        del self._leftovers[:rows]
        self._pass_gave_a_batch = True
        if batch is None:
            return None
        if self._straddling is not None:
            position, self._straddling = self._straddling, None
        return position, batch._replace(is_joined=True)

    def _drop_leftovers(self, cause: str) -> None:
        rows = sum(sample is not _TRAINED for sample in self._leftovers)
        if rows:
            self._drops.add(rows, cause)
        self._leftovers = []
        self._straddling = None

    def _begin_next_pass(self) -> None:
        if not self._pass_gave_a_batch:
            if self._straddling is not None:
                # So that the error is this pass's, and a run that ends with the pass before never meets it.
                self._drop_leftovers(_NO_NEXT_PASS)
            self._drops.flush()
            raise DataError(self._why_empty())
        self._straddling = self._position._replace(straddles=True) if self._leftovers else None
        self._begin_pass(self._position.epoch + 1, None)

    def _begin_pass(self, epoch: int, snapshot: StreamSnapshot | None) -> None:
        self._passes.reset(self._seed, epoch, snapshot)
        if snapshot is None and self._target is not None and self._target.epoch == epoch:
            self._leftovers = [_TRAINED] * self._target.carried
            self._straddling = None
        if self._leftovers and not (self._joiner is not None and self._joiner.carry(len(self._leftovers))):
            self._drop_leftovers(_NOT_CARRIED)
        self._drops.flush()
        self._position = Position(epoch, 0, carried=len(self._leftovers)) if snapshot is None else snapshot.position
        self._pass_is_unread = True
        self._pass_gave_a_batch = self._position.offset > 0
        self._pass_had_a_short_batch = False
        self._read_ahead = []

    def _why_empty(self) -> str:
        if self._pass_had_a_short_batch:
            return f"{self._name} has too few rows for one full batch. Use more data, or a smaller micro-batch."
        if self._position.epoch:
            return (
                f"{self._name} is exhausted: pass {self._position.epoch} over it gave nothing, as a generator or an "
                "iterator does the second time. Pass the function that makes it, or an object whose __iter__ starts "
                "afresh."
            )
        return f"{self._name} is empty. Check its path and its filters, and that every shard gets some of the data."


def _position_after(position: Position, batch: Batch) -> Position:
    rows = 0
    if batch.rows and not batch.is_short:
        rows = batch.rows
    all_alike = position.offset == 0 or rows == position.usual_rows
    return Position(position.epoch, position.offset + 1, rows if all_alike else 0, position.carried)
