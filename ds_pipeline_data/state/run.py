"""The whole saved state of a run: its source's position, and what the run records beside it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import DataError
from . import lookup
from .lookup import Row, StepSize
from .records import SourceState


class SkippedSteps(NamedTuple):
    """A call of `skip_steps`: step `first` gets the data that step `last + 1` would have."""

    first: int
    last: int
    # Whether the source has been moved past this data yet.
    done: bool = False

    @property
    def steps(self) -> int:
        return self.last - self.first + 1


def skips_due_by(step: int, skips: Iterable[SkippedSteps]) -> list[SkippedSteps]:
    """Return those that are yet to be carried out before a step, in the order in which they will be."""
    return sorted((skip for skip in skips if not skip.done and skip.first <= step), key=lambda skip: skip.first)


class SkippedSample(NamedTuple):
    """A bad sample, and the row that took its place."""

    step: int
    source: str
    position: int
    row: Any
    replacement: Any
    cause: str


@dataclass(frozen=True)
class HistoryEntry:
    """A seekable position after `step` steps, and the size of the steps from there on."""

    step: int
    seed: int
    size: StepSize
    source: SourceState

    def source_before(self, step: int, skips: Iterable[SkippedSteps] = ()) -> SourceState:
        """Return the position at which a later step begins, past those of `skips` that are due by then."""
        source, steps_done = self.source, self.step
        for skip in skips_due_by(step, skips):
            # In one go, since the skipped steps keep their own numbers, and so their weights in a mixture.
            source = lookup.advanced(source, self.seed, self.size, steps_done, skip.last - steps_done)
            steps_done = skip.first - 1
        return lookup.advanced(source, self.seed, self.size, steps_done, step - 1 - steps_done)

    def implies(self, later: "HistoryEntry") -> bool:
        """Return True if the rows that follow a later entry can be computed from this one."""
        return (
            later.seed == self.seed
            and later.source == self.source_before(later.step + 1)
            and lookup.same_rows_follow(later.source, self.size, later.size)
        )


@dataclass(frozen=True)
class RunState:
    """What a run records apart from its source's position. It is the same on every reader."""

    seed: int
    # The steps trained on.
    step: int = 0
    # How many of them the engine's own counter lacks, after a state was loaded into an engine at step 0.
    engine_lag: int = 0
    skipped_steps: tuple[SkippedSteps, ...] = ()
    skipped_samples: tuple[SkippedSample, ...] = ()
    # For `rows_of_step`: an entry wherever the rows of later steps stop following from the entry before.
    history: tuple[HistoryEntry, ...] = ()

    @property
    def engine_step(self) -> int:
        """The expected value of the engine's step counter."""
        return self.step - self.engine_lag

    def with_history(self, source: SourceState, size: StepSize) -> "RunState":
        """Return a copy whose history records that the next step begins at `source` and has this size."""
        if not lookup.is_seekable(source):
            return self
        history = tuple(entry for entry in self.history if entry.step < self.step)
        source = lookup.position_only(source)
        entry = HistoryEntry(self.step, self.seed, size, lookup.advanced(source, self.seed, size, self.step, 0))
        if not history or not history[-1].implies(entry):
            history += (entry,)
        return replace(self, history=history)

    def with_skip(self, first: int, last: int) -> "RunState":
        """Return a copy that skips the data of these steps. Raises `DataError` if `first` has been trained on."""
        if any((skip.first, skip.last) == (first, last) for skip in self.skipped_steps):
            return self
        if first <= self.step:
            raise DataError(
                f"step {first} has been trained on already: the run is at step {self.step}. To leave its data out, "
                f"load a checkpoint from before step {first}."
            )
        return replace(self, skipped_steps=(*self.skipped_steps, SkippedSteps(first, last)))

    def with_later_skips(self, skips: Iterable[SkippedSteps]) -> "RunState":
        """Return a copy with the `skips` that still lie ahead, even if another line of training has done them."""
        run = self
        for skip in skips:
            if skip.first > self.step:
                run = run.with_skip(skip.first, skip.last)
        return run

    def due_skips(self) -> list[SkippedSteps]:
        """Return the skips to carry out before the next step."""
        return [skip for skip in self.skipped_steps if skip.first == self.step + 1 and not skip.done]

    def with_skip_done(self, done: SkippedSteps) -> "RunState":
        """Return a copy which records that the source has been moved past one of `due_skips`."""
        skips = tuple(skip._replace(done=skip.done or skip == done) for skip in self.skipped_steps)
        return replace(self, skipped_steps=skips)


@dataclass(frozen=True)
class DataState:
    """The whole data state, of which `state_dict()` is the JSON form."""

    run: RunState
    source: SourceState

    def rows_of_step(self, step: int) -> list[Row]:
        """Return the rows of a past or future step, with bad samples replaced as they were in training."""
        run = self.run
        if not lookup.is_seekable(self.source):
            raise DataError(
                "this source has its own order, so a step's rows can't be computed. That needs map-style data."
            )
        earlier = [entry for entry in run.history if entry.step < step]
        if not earlier:
            raise DataError(f"there is no step {step} in this data: its first is {run.history[0].step + 1}.")
        entry = earlier[-1]
        # Skips that are done have left entries in the history.
        source = entry.source_before(step, run.skipped_steps)
        replacements = {
            (sample.source, sample.position): sample.replacement
            for sample in run.skipped_samples
            if sample.step == step
        }
        # Rows from before the source became a part of a mixture go by that part's name too.
        unnamed = lookup.original_part(self.source) or ""
        rows = []
        for found in lookup.next_rows(source, entry.seed, entry.size, step - 1):
            row = replacements.get((found.source, found.position), found.row)
            rows.append(Row(found.source or unnamed, row, found.position))
        return rows
