"""A reader's position in its run: which steps have been trained on, and where that leaves the source."""

from dataclasses import dataclass, replace

from ...errors import DataError, ResumeError
from ...log import log
from ...sources.protocol import Span, Tolerance
from ...state import lookup
from ...state.lookup import StepSize
from ...state.records import SourceState
from ...state.run import DataState, RunState, SkippedSample, SkippedSteps
from .prefetch import LazyState, PrefetchBuffer

_GIVE_IT_THE_DATA = (
    "call engine.train_batch(data_iter=data), or engine.set_dataiterator(data) before the loop, and start the job again"
)


@dataclass
class _StepInFlight:
    """A step of which the engine has taken some micro-batches, and which isn't yet known to be trained on."""

    # The position to go back to if the step is never trained on.
    start: LazyState
    micro_batches_left: int
    skipped_samples: tuple[SkippedSample, ...]


class Progress:
    """Keeps a run's state and its source's position in sync.

    A step counts once the engine has taken all its micro-batches and its counter has moved. Methods that are given
    `engine_steps`, that counter, find this out for themselves.
    """

    def __init__(self, prefetch: PrefetchBuffer, seed: int, item_rows: int, micro_batches: int, readers: int) -> None:
        self._prefetch = prefetch
        self._item_rows = item_rows
        self._micro_batches = micro_batches
        self._readers = readers
        # Every range of steps that was to be skipped, in any line of training that this process has seen.
        self._known_skips: set[SkippedSteps] = set()
        # `move_to` sets the remaining attributes.
        self.run = RunState(seed)
        # The skips that this position has only because they were carried over from `_known_skips`.
        self._carried_skips: set[SkippedSteps] = set()
        # Whether the position came from a saved state.
        self.is_loaded = False
        # Whether the readers have checked, at this position or since, how they share the data.
        self.is_checked = False
        # Whether a step has been planned from here, after which the engine must keep pace.
        self._is_bound = False
        # Whether a step has been read for the engine, which has taken none of it.
        self._is_offered = False
        self._in_flight: _StepInFlight | None = None
        self._size_in_history: StepSize | None = None
        self.move_to(self.run, None, is_loaded=False)

    # Reading the position

    def state(self, engine_steps: int, micro_batches: int) -> DataState:
        """Return the position after the last step trained on. Raises `ResumeError` if the engine is at another step."""
        run = self._trained_run(engine_steps)
        source = self._position(engine_steps)()
        assert source is not None, "a source at its very beginning is always started"
        run = run.with_history(source, self._step_size(micro_batches))
        return DataState(replace(run, engine_lag=self._engine_lag(run, engine_steps)), source)

    def source_state(self) -> SourceState:
        """Return the source's position, past any step in flight."""
        state = self._prefetch.position()()
        assert state is not None, "a source at its very beginning is always started"
        return state

    @property
    def corrected_sources(self) -> set[str]:
        """The names of the sources that went on with corrected rows when the source was last started."""
        return self._prefetch.corrected_sources

    def _is_trained(self, engine_steps: int) -> bool:
        """Return True if the step in flight has been trained on."""
        in_flight = self._in_flight
        return in_flight is not None and not in_flight.micro_batches_left and engine_steps > self.run.engine_step

    def _trained_run(self, engine_steps: int) -> RunState:
        run = self.run
        if self._in_flight is None or not self._is_trained(engine_steps):
            return run
        return replace(run, step=run.step + 1, skipped_samples=run.skipped_samples + self._in_flight.skipped_samples)

    def _position(self, engine_steps: int) -> LazyState:
        if self._in_flight is not None and not self._is_trained(engine_steps):
            return self._in_flight.start
        return self._prefetch.position()

    def _step_size(self, micro_batches: int) -> StepSize:
        return StepSize(self._item_rows, self._prefetch.description.items_per_step(micro_batches) * self._readers)

    def _engine_lag(self, run: RunState, engine_steps: int) -> int:
        """Return how many steps the engine's counter lags behind the run.

        The lag may grow only for an engine that has yet to train.
        """
        expected = run.engine_step
        if engine_steps == expected:
            return run.engine_lag
        if self._is_offered and engine_steps == expected + 1:
            raise ResumeError(
                f"the engine took step {engine_steps} without asking this data for a micro-batch, so it has trained "
                f"on another iterator. To give it this one, {_GIVE_IT_THE_DATA}."
            )
        if self._is_bound:
            raise ResumeError(
                f"the engine is at step {engine_steps}, but the data is at step {expected}: the engine was loaded, or "
                "trained on something else, behind its back. Load the matching state with data.load_state_dict(), "
                "or begin the data afresh with data.restart()."
            )
        if not self.is_loaded:
            raise ResumeError(
                f"the engine is at step {engine_steps}, but no data state was loaded, so the first rows would be "
                "trained on again. Use data.load_checkpoint() or data.load_state_dict(); or call data.restart() to "
                f"begin afresh. If the engine took those steps just now, it has another iterator: {_GIVE_IT_THE_DATA}."
            )
        if engine_steps:
            raise ResumeError(
                f"the engine is at step {engine_steps}, but the data state was saved at step {expected}. Load both "
                "from one checkpoint, or begin the data afresh with data.restart(). If the engine has trained since "
                f"they were loaded, it has another iterator: {_GIVE_IT_THE_DATA}."
            )
        return run.step

    # Moving

    def move_to(self, run: RunState, source: SourceState | None, *, is_loaded: bool) -> None:
        """Go to another position, or with no `source` to the very beginning. Planned skips that lie ahead stay."""
        self._known_skips.update(skip._replace(done=False) for skip in self.run.skipped_steps)
        self.run = run.with_later_skips(sorted(self._known_skips))
        self._carried_skips = set(self.run.skipped_steps) - set(run.skipped_steps)
        self.is_loaded = is_loaded
        self.is_checked = False
        self._is_bound = False
        self._size_in_history = None
        self._move_source_to(source)

    def bookmark(self, engine_steps: int) -> "Bookmark":
        """Return the current position, for `return_to`."""
        return Bookmark(
            self._trained_run(engine_steps), self._position(engine_steps)(), self.is_loaded, set(self._known_skips)
        )

    def return_to(self, bookmark: "Bookmark") -> None:
        """Go back to a bookmark, as if nothing had been loaded since."""
        self.run = bookmark.run
        self._known_skips = set(bookmark.known_skips)
        self.move_to(bookmark.run, bookmark.source, is_loaded=bookmark.is_loaded)

    def restart(self, seed: int, engine_steps: int) -> None:
        """Begin the data afresh, with the engine where it is."""
        history = tuple(entry for entry in self.run.history if entry.step < engine_steps)
        # With a lag, the history's steps aren't numbered as those from here on will be.
        self.move_to(
            RunState(seed, engine_steps, history=() if self.run.engine_lag else history), None, is_loaded=False
        )

    def rewind(self) -> None:
        """Drop the prefetched items, the workers and any step in flight. The next step is read afresh."""
        position = self._prefetch.position() if self._in_flight is None else self._in_flight.start
        self._move_source_to(position())

    def plan_skip(self, first: int, last: int, engine_steps: int) -> None:
        """Leave out the data of these steps when they come. Raises `DataError` if they have come already."""
        self.settle(engine_steps)
        self._require_rereadable("skip_steps")
        # Whoever goes back and names the same step again is correcting the range, not adding to it.
        corrected = {skip for skip in self._carried_skips if skip.first == first and skip in self.run.skipped_steps}
        kept = tuple(skip for skip in self.run.skipped_steps if skip not in corrected)
        self.run = replace(self.run, skipped_steps=kept).with_skip(first, last)
        self._known_skips -= corrected
        self._carried_skips -= corrected

    def cancel_skips(self, engine_steps: int) -> None:
        """Forget the skips whose data hasn't been passed over yet."""
        self.settle(engine_steps)
        self.run = replace(self.run, skipped_steps=tuple(skip for skip in self.run.skipped_steps if skip.done))
        self._known_skips.clear()
        self._carried_skips.clear()

    def _move_source_to(self, source: SourceState | None) -> None:
        self._in_flight = None
        self._is_offered = False
        self._prefetch.move_to(self.run.seed, source)
        if source is None:
            # Starting at the beginning reads nothing, and makes a state available.
            self.start()

    # Steps

    @property
    def rounds_per_step(self) -> int:
        return self._prefetch.description.items_per_step(self._micro_batches)

    def settle(self, engine_steps: int) -> None:
        """Count the step in flight, if it has been trained on."""
        if self._is_trained(engine_steps):
            self.run = self._trained_run(engine_steps)
            self._in_flight = None

    def bind(self, engine_steps: int) -> None:
        """Sync the run with the engine's counter before a step, and undo a step that the engine didn't finish."""
        self.settle(engine_steps)
        lag = self._engine_lag(self.run, engine_steps)
        if lag != self.run.engine_lag:
            self.run = replace(self.run, engine_lag=lag)
        self._is_bound = True
        if self._in_flight is not None:
            self.rewind()

    def resize(self, micro_batches: int) -> None:
        """Follow the engine's number of micro-batches in a step."""
        rounds_before = self.rounds_per_step
        if self._prefetch.has_read_ahead and self._prefetch.description.items_per_step(micro_batches) != rounds_before:
            self._require_rereadable("another batch size")
        self._micro_batches = micro_batches
        if self.rounds_per_step != rounds_before and self._prefetch.description.depends_on_step_size:
            self.rewind()

    def _require_rereadable(self, occasion: str) -> None:
        description = self._prefetch.description
        if description.is_one_shot and description.depends_on_step_number:
            raise DataError(
                f"after {occasion}, data that depends on its step's number must be read again, and an iterator or a "
                "generator can be read only once. Pass the function that makes it in its place."
            )

    def start(self, tolerance: Tolerance = Tolerance.SAME_ORDER) -> None:
        """Bring the source to its position, unless it is there. This may replay, and raises if it can't be done."""
        self._prefetch.start(self.rounds_per_step, tolerance, self.run.step)

    def pass_over_skipped_steps(self, logs: bool) -> None:
        """Move the source past the data that is to be left out before the next step, even if it can't be read."""
        for skip in self.run.due_skips():
            self._pass_over(skip.steps)
            self.run = self.run.with_skip_done(skip)
            self._size_in_history = None
            if logs:
                log.info("Passed over the data of steps %d to %d.", skip.first, skip.last)

    def _pass_over(self, steps: int) -> None:
        state = self._state_to_skip_from()
        if lookup.is_seekable(state):
            size = self._step_size(self._micro_batches)
            self._move_source_to(lookup.advanced(state, self.run.seed, size, self.run.step, steps))
            return
        self._read_past(steps * self.rounds_per_step, state)
        if self._prefetch.description.depends_on_step_number:
            # The source has counted the skipped steps, and the run doesn't.
            self._move_source_to(self.source_state())

    def _state_to_skip_from(self) -> SourceState:
        self.start()
        if self._prefetch.description.whole_steps:
            # How many items a step takes may show only once some have been read.
            self._prefetch.fill(1)
        return self.source_state()

    def _read_past(self, rounds: int, start: SourceState) -> None:
        for _ in range(rounds):
            (span,) = self._prefetch.peek(1)
            if span.failure is not None:
                # All or nothing, or another try would pass over too much.
                self._move_source_to(start)
                raise DataError(f"{span.failure.place}: {span.failure.error}")
            self._prefetch.drop(1)

    def next_rounds(self) -> list[Span]:
        """Return the rounds of the next step. They stay in the buffer until they are handed over."""
        self.start()
        rounds = self._prefetch.peek(self.rounds_per_step)
        size = self._step_size(self._micro_batches)
        if size != self._size_in_history:
            self.run = self.run.with_history(rounds[0].state(), size)
            self._size_in_history = size
        self._is_offered = True
        return rounds

    def first_round(self) -> Span:
        """Return the first round of the next step. One reader may call this alone, so it doesn't move the position."""
        self.start()
        skips = self.run.due_skips()
        state = self._state_to_skip_from() if skips else None
        if state is None or not (lookup.is_seekable(state) or self._prefetch.description.depends_on_step_number):
            # What is to be skipped stays held, since going back would mean a replay.
            return self._prefetch.peek(sum(skip.steps for skip in skips) * self.rounds_per_step + 1)[-1]
        try:
            for skip in skips:
                self._pass_over(skip.steps)
            self.start()
            return self._prefetch.peek(1)[0]
        finally:
            self._move_source_to(state)

    def hand_over(self, micro_batches: int, skipped_samples: tuple[SkippedSample, ...], read_ahead: bool) -> None:
        """Record that the engine has taken more micro-batches of the next step, which replaced `skipped_samples`.

        With `read_ahead`, as many items of the following step are read now, so that reading is spread among the
        engine's work.
        """
        self._is_offered = False
        if self._in_flight is None:
            self._in_flight = _StepInFlight(self._prefetch.position(), self._micro_batches, skipped_samples)
            self._prefetch.drop(self.rounds_per_step)
        self._in_flight.micro_batches_left -= micro_batches
        taken = self._micro_batches - self._in_flight.micro_batches_left
        # Every stage waits for the first micro-batch, so nothing is read before that is on its way.
        if read_ahead and (taken > 1 or not self._in_flight.micro_batches_left):
            self._prefetch.fill(min(taken, self.rounds_per_step))


@dataclass(frozen=True)
class Bookmark:
    """The parts of a `Progress` that loading a state changes."""

    run: RunState
    source: SourceState | None
    is_loaded: bool
    known_skips: set[SkippedSteps]
