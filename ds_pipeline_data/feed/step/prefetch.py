"""The items that a reader holds between its source and the engine."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import torch

from ...batches.stepwise import StepClock
from ...sources.protocol import Description, Source, SourceStart, Span, Tolerance
from ...sources.workers.stall_watchdog import StallWatchdog
from ...state.records import SourceState

# Returns a state, or None for the very beginning. It is a function for the same reason as `Span.state`.
LazyState = Callable[[], SourceState | None]


class PrefetchBuffer:
    """Reads a source a *round* at a time: one item for each reader, of which this reader holds its own.

    Its position is that of the first round which hasn't been dropped, however far it has read. Before each read it
    sets `clock`, if there is one, to the step that the round is for.
    """

    def __init__(self, source: Source, reader: int, readers: int, clock: StepClock | None = None) -> None:
        # If set, every tensor is replaced by what this makes of it, as soon as it is read.
        self.pin: Callable[[torch.Tensor], torch.Tensor] | None = None
        # `SourceStart.corrected` of the last start.
        self.corrected_sources: set[str] = set()
        self._source = source
        self._reader = reader
        self._readers = readers
        self._clock = clock
        # The rounds of the run's steps so far, those read ahead included, if all had the present size.
        self._rounds_read = 0
        self._rounds_per_step = 1
        self._seed = 0
        self._origin: SourceState | None = None
        self._is_started = False
        self._rounds: deque[Span] = deque()

    @property
    def description(self) -> Description:
        """The source's description, whose length a resume may have changed."""
        description = self._source.description
        if self._clock is None:
            return description
        return replace(description, depends_on_step_size=True, depends_on_step_number=True)

    @property
    def has_read_ahead(self) -> bool:
        """Whether any round is buffered."""
        return bool(self._rounds)

    def move_to(self, seed: int, state: SourceState | None) -> None:
        """Empty the buffer, end the workers, and set where `start` will begin."""
        self.close()
        self._seed = seed
        self._origin = state

    def start(self, items_per_step: int, tolerance: Tolerance = Tolerance.SAME_ORDER, steps_done: int = 0) -> None:
        """Reset the source to where it was moved, unless that is done. From a saved state this may replay, or raise."""
        if self._is_started:
            return
        StallWatchdog.forget_dead_workers()
        turns = itertools.count(self._reader, self._readers)
        start = SourceStart(self._seed, self._origin, turns, items_per_step * self._readers, tolerance, steps_done)
        self._rounds_per_step = items_per_step
        self._rounds_read = steps_done * items_per_step
        self._set_clock()
        try:
            self._source.reset(start)
        except BaseException:
            self._source.close()
            raise
        self._is_started = True
        self.corrected_sources = start.corrected

    def position(self) -> LazyState:
        """Return the present position. It stays valid however much is read or dropped later."""
        if self._rounds:
            return self._rounds[0].state
        state = self._source.state() if self._is_started else self._origin
        return lambda: state

    def peek(self, rounds: int) -> list[Span]:
        """Return the next rounds without dropping them. There are fewer only if the source fails or ends."""
        self.fill(rounds)
        return list(itertools.islice(self._rounds, rounds))

    def fill(self, rounds: int) -> None:
        """Read until this many rounds are buffered, or the source fails or ends."""
        held = self._rounds
        while len(held) < rounds:
            if held and (held[-1].failure is not None or held[-1].is_last):
                return
            self._set_clock()
            span = self._source.next(self._readers)
            self._rounds_read += 1
            if self.pin is not None and span.item is not None:
                span.item.batches = [batch.map(self.pin) for batch in span.item.batches]
            held.append(span)

    def _set_clock(self) -> None:
        if self._clock is not None:
            self._clock.step = self._rounds_read // self._rounds_per_step + 1

    def drop(self, rounds: int) -> None:
        """Move past this many buffered rounds."""
        for _ in range(rounds):
            self._rounds.popleft()

    def close(self) -> None:
        """End the workers, and empty the buffer. The position goes back to where it was last moved."""
        if self._is_started:
            self._source.close()
        self._is_started = False
        self._rounds.clear()
