"""Where a rank is in the program, and whether two ranks can still meet.

A *call* is a method that every rank must call, such as `save_checkpoint()`, or one turn of `steps()`. All ranks
make the same calls in the same order, so a call has the same number on all of them.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

STEPS = "steps()"
TRAIN_BATCH = "engine.train_batch()"

# What can't be mended needs only to be seen again, since a rank's whereabouts aren't read in one instant.
_SECONDS_TO_CONFIRM = 2.0
# What the other rank may be just about to do too, such as failing, or leaving a barrier.
_SECONDS_TO_FOLLOW = 5.0


class Activity(StrEnum):
    """What a rank is doing."""

    # Inside a call.
    CALL = "call"
    # Inside `train_batch`, before the optimizer's step. No other rank can have counted this step without doing it.
    STEP = "step"
    # Inside the engine otherwise.
    ENGINE = "engine"
    # Inside a collective of the program's own that no rank can pass alone, such as a barrier.
    COLLECTIVE = "collective"
    OWN_CODE = "own code"
    ENDED = "ended"


@dataclass(frozen=True)
class Whereabouts:
    """One rank at one moment, as plain data.

    Attributes:
        calls: How many calls it has begun.
        call: The name of the latest.
        steps: Its engine's count of steps, if it has an engine.
        loop: The loop over `steps()` that it is in, by the number of that loop's first call.
        left_loop: Likewise, a loop that it has left early since its latest call.
        failed_call: The number of the latest call that raised an error of this rank's alone.
        has_failed_step: Whether its last `train_batch` raised.
        place: The line of the user's program that it is at.
        error: The exception that it is handling or has ended with, with its traceback.
    """

    rank: int
    activity: Activity
    calls: int = 0
    call: str = ""
    steps: int | None = None
    loop: int | None = None
    left_loop: int | None = None
    failed_call: int | None = None
    has_failed_step: bool = False
    place: str = ""
    error: str = ""

    def __str__(self) -> str:
        place = f" (at {self.place})" if self.place else ""
        return f"rank {self.rank} {self._doing()}{place}"

    def _doing(self) -> str:
        after = "" if self.steps is None else f" after step {self.steps}"
        if self.activity == Activity.STEP:
            return f"is in {TRAIN_BATCH} for step {(self.steps or 0) + 1}"
        if self.activity == Activity.ENGINE:
            return f"is inside the engine{after}"
        if self.activity == Activity.CALL:
            return f"has called {self.call}{after}"
        if self.activity == Activity.ENDED:
            return f"has ended{after}"
        if self.has_failed_step:
            return f"has had an error in {TRAIN_BATCH}{after}"
        if self.failed_call == self.calls:
            return f"has had an error in {self.call}{after}"
        if self.left_loop is not None:
            return f"has left the loop over {STEPS}{after}"
        if self.activity == Activity.COLLECTIVE:
            return f"is in a collective of torch.distributed{after}"
        return f"is in the program's own code{after}"


class Impasse(NamedTuple):
    """One rank waits for another that won't come.

    Attributes:
        seconds: For how long it must be seen before it is believed.
    """

    waiting: Whereabouts
    absent: Whereabouts
    seconds: float

    @property
    def text(self) -> str:
        """For every rank to raise. An error that led to the impasse comes first, as it is the one to mend."""
        if self.absent.activity == Activity.ENDED:
            return f"{errors_of(self.absent)}lost contact with another rank: {self.absent}, while {self.waiting}."
        return (
            f"{errors_of(self.absent, self.waiting)}the ranks have gone different ways: {self.absent}, while "
            f"{self.waiting}. Every rank must make the same calls in the same order. To end the loop or to save from "
            "one rank, use data.request_stop() or data.request_save()."
        )


def errors_of(*ranks: Whereabouts) -> str:
    """The errors of these ranks, as the opening of a message. Empty if they have none."""
    return "".join(f"rank {rank.rank} raised {rank.error}\nAfter that, " for rank in ranks if rank.error)


def find_impasse(waiting: Whereabouts, other: Whereabouts) -> Impasse | None:
    """Whether `waiting` waits for `other` in vain. A rank that is merely slow is no impasse."""
    seconds = None
    if waiting.activity == Activity.CALL:
        seconds = _in_call(waiting, other)
    elif waiting.activity in (Activity.STEP, Activity.ENGINE):
        seconds = _in_engine(waiting, other)
    elif waiting.activity == Activity.COLLECTIVE and other.activity == Activity.ENDED:
        seconds = _SECONDS_TO_FOLLOW
    return None if seconds is None else Impasse(waiting, other, seconds)


def is_awaited(waiting: Whereabouts, other: Whereabouts) -> bool:
    """Whether `waiting` is in a call, and `other` is outside any and no further on."""
    return waiting.activity == Activity.CALL and other.activity != Activity.CALL and other.calls <= waiting.calls


def _in_call(waiting: Whereabouts, other: Whereabouts) -> float | None:
    if other.calls == waiting.calls and other.call != waiting.call:
        return 0.0
    if other.failed_call == waiting.calls:
        return _SECONDS_TO_FOLLOW
    if other.calls >= waiting.calls:
        return None
    if other.activity == Activity.ENDED:
        return 0.0
    if waiting.call == STEPS and _has_left_loop_of(waiting, other):
        return _SECONDS_TO_CONFIRM
    if other.activity == Activity.COLLECTIVE:
        return _SECONDS_TO_FOLLOW
    return None


def _in_engine(waiting: Whereabouts, other: Whereabouts) -> float | None:
    if other.has_failed_step:
        return _SECONDS_TO_FOLLOW
    if waiting.activity != Activity.STEP:
        return None
    if other.steps is not None and waiting.steps is not None and other.steps > waiting.steps:
        # It has done its part of this step, and may go on to anything.
        return None
    if other.activity == Activity.ENDED:
        return _SECONDS_TO_CONFIRM
    if other.activity == Activity.CALL and other.calls > waiting.calls:
        return _SECONDS_TO_CONFIRM
    if other.activity in (Activity.OWN_CODE, Activity.COLLECTIVE) and _has_left_loop_of(waiting, other):
        return _SECONDS_TO_CONFIRM
    if other.activity == Activity.COLLECTIVE:
        return _SECONDS_TO_FOLLOW
    return None


def _has_left_loop_of(waiting: Whereabouts, other: Whereabouts) -> bool:
    return waiting.loop is not None and other.left_loop == waiting.loop
