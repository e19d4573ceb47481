"""When each instruction of a rank's last training step began and ended, on its device.

An accelerator runs behind the host. So there each boundary is an event on its stream, which is read after the step.
"""

import time
from collections import Counter
from typing import Any, NamedTuple

from .accelerator import accelerator_with_streams


class Interval(NamedTuple):
    """One instruction of a step.

    Attributes:
        instruction: DeepSpeed's name for it, such as "ForwardPass"; or "WeightPass".
        number: How many of that name came before it in the step, which for most is its micro-batch.
        start, end: Seconds since the step began on this rank.
    """

    instruction: str
    number: int
    start: float
    end: float


class Timeline:
    """One rank's record of its last step. Making it never waits for the device.

    Attributes:
        began: When that step began, by the host's `time.time()`.
    """

    def __init__(self) -> None:
        self.began = 0.0
        self._accelerator = accelerator_with_streams()
        self._instructions: list[str] = []
        # Readings of the host's clock, or the device's events: one for each instruction's start, and one for the end.
        self._boundaries: list[Any] = []

    def begin_step(self) -> None:
        """Forget the step before."""
        self._instructions = []
        self._boundaries = []
        self.began = time.time()
        self._mark()

    def end_instruction(self, instruction: str) -> None:
        """Note that an instruction has been carried out, or on an accelerator, queued."""
        self._instructions.append(instruction)
        self._mark()

    def _mark(self) -> None:
        if self._accelerator is None:
            self._boundaries.append(time.perf_counter())
            return
        event = self._accelerator.Event(enable_timing=True)
        event.record()
        self._boundaries.append(event)

    def intervals(self) -> list[Interval]:
        """Return the last step's instructions in order. This waits for the device to finish them."""
        if not self._instructions:
            return []
        first = self._boundaries[0]
        if self._accelerator is None:
            seconds = [reading - first for reading in self._boundaries]
        else:
            self._boundaries[-1].synchronize()
            seconds = [first.elapsed_time(event) / 1000 for event in self._boundaries]
        counts: Counter[str] = Counter()
        intervals = []
        for place, instruction in enumerate(self._instructions):
            intervals.append(Interval(instruction, counts[instruction], seconds[place], seconds[place + 1]))
            counts[instruction] += 1
        return intervals
