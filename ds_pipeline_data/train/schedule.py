"""Where a run ends, and the share of `train.lr` that each of its steps gets.

The schedule follows the share of the run that is done. That is counted in the unit of the run's length: in steps if
`train.steps` or `train.decay_steps` ends it, and in rows if `train.epochs` does. The two differ only once the batch
size has changed.
"""

import bisect
import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from .config.schema import Train


@dataclass(frozen=True)
class BatchSizes:
    """The global batch sizes that a run has had. The last holds for all steps to come.

    Attributes:
        changes: Oldest first: the number of steps before a size came into force, and that size.
    """

    changes: tuple[tuple[int, int], ...]

    def going_on(self, step: int, size: int) -> "BatchSizes":
        """Return the sizes of a run that has this size after `step`."""
        earlier = tuple(change for change in self.changes if change[0] < step)
        if earlier and earlier[-1][1] == size:
            return BatchSizes(earlier)
        return BatchSizes((*earlier, (step, size)))

    def size_of(self, step: int) -> int:
        """Return the rows of one step."""
        return self.rows_through(step) - self.rows_through(step - 1)

    def rows_through(self, step: int) -> int:
        """Return the rows of all steps up to and including this one."""
        rows = 0
        for steps_before, size in reversed(self.changes):
            if step > steps_before:
                rows += (step - steps_before) * size
                step = steps_before
        return rows


# For a length in steps, each step counts the same.
_EVEN = BatchSizes(((0, 1),))


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, a stretch at the full rate, and the decay.

    Attributes:
        train: The settings.
        end: The step at which the decay ends, and of which the ratios are shares. None if it isn't known.
        sizes: How much each step counts.

    Example:
        >>> schedule = Schedule(Train(warmup_steps=2, decay="linear", final_lr_ratio=0.0), end=6)
        >>> [schedule.factor(done) for done in range(6)]
        [0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """

    train: Train
    end: int | None
    sizes: BatchSizes = _EVEN

    def factor(self, done: int) -> float:
        """Return the share of `train.lr` for the step that follows `done` steps."""
        train = self.train
        step = done + 1
        rows_through = self.sizes.rows_through
        if step <= train.warmup_steps:
            return step / train.warmup_steps
        if step <= self._warmup_end:
            return rows_through(step) / rows_through(self._warmup_end)
        if train.decay == "none" or self.end is None or step <= self._decay_start:
            return 1.0
        before_decay = rows_through(self._decay_start)
        decay_length = max(1, rows_through(self.end) - before_decay)
        progress = min(1.0, (rows_through(step) - before_decay) / decay_length)
        if train.decay == "linear":
            remaining = 1 - progress
        else:
            remaining = (1 + math.cos(math.pi * progress)) / 2
        return train.final_lr_ratio + (1 - train.final_lr_ratio) * remaining

    @cached_property
    def _warmup_end(self) -> int:
        """The warm-up's last step. A ratio is rounded up to whole steps."""
        if self.train.warmup_ratio is None or self.end is None:
            return self.train.warmup_steps
        rows = as_written(self.train.warmup_ratio) * self.sizes.rows_through(self.end)
        return bisect.bisect_left(range(self.end), math.ceil(rows), key=self.sizes.rows_through)

    @cached_property
    def _decay_start(self) -> int:
        """The last step before the decay. A ratio is rounded up to whole steps, but leaves the warm-up whole."""
        if self.train.decay_ratio is None or self.end is None:
            return self._warmup_end
        rows = (1 - as_written(self.train.decay_ratio)) * self.sizes.rows_through(self.end)
        last_stable = bisect.bisect_right(range(self.end), math.floor(rows), key=self.sizes.rows_through) - 1
        return max(last_stable, self._warmup_end)


@dataclass(frozen=True)
class RunPlan:
    """The rest of a run, as its settings have it now.

    Attributes:
        last_step: None if only the epochs of a source without a length limit the run.
        schedule: That of the whole run.
    """

    last_step: int | None
    schedule: Schedule


def plan_run(
    train: Train,
    sizes: BatchSizes,
    skips: list[list[int]],
    *,
    step: int,
    epoch_rows: Fraction | None,
    epochs_done: Fraction | None,
) -> RunPlan:
    """Work out where a run ends, and its schedule.

    Args:
        train: The settings.
        sizes: The run's batch sizes, the present one included.
        skips: All ranges of steps whose data the run leaves out, past ones too.
        step: The number of steps that have been taken.
        epoch_rows: The rows in an epoch, if that is known.
        epochs_done: How far the data has come, if its state says so. If not, the steps and the skips do.
    """
    in_steps = RunPlan(train.steps, Schedule(train, train.decay_steps or train.steps))
    if train.epochs is None or epoch_rows is None:
        return in_steps
    rows_skipped = sum((last - first + 1) * sizes.size_of(first) for first, last in skips if first <= step)
    rows_passed = Fraction(sizes.rows_through(step) + rows_skipped)
    if epochs_done is not None:
        rows_passed = epochs_done * epoch_rows
    rows_left = as_written(train.epochs) * epoch_rows - rows_passed
    size = train.global_batch_size

    # Skipped data ends the run sooner, but doesn't move the curve, so that a skip leaves each step's rate as it was.
    curve_end = step + math.ceil((rows_left + rows_skipped) / size)
    last_step = step + math.ceil(rows_left / size)
    for first, last in sorted(skips):
        if step < first <= last_step:
            last_step = max(first - 1, last_step - (last - first + 1))
    last_step = max(step, min(last_step, train.steps or last_step))
    if train.decay_steps or (train.steps and train.steps <= curve_end):
        return RunPlan(last_step, in_steps.schedule)
    return RunPlan(last_step, Schedule(train, max(1, curve_end), sizes))


def as_written(number: float) -> Fraction:
    """Return the decimal number that the user wrote. In floats, 0.07 of 100 steps would be rounded up to 8."""
    return Fraction(str(number))
