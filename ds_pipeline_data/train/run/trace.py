"""Writing the steps that `train.trace_steps` names as one trace of all ranks."""

import json
from collections.abc import Sequence
from typing import Any

import ds_pipeline_data as dpd

from ...log import log
from .folder import RunFolder


class TraceWriter:
    """Collects the events of the traced steps on rank 0, and writes them after the last of those that the run takes.

    Args:
        steps: The first and the last step to trace, or nothing.
        meter: The run's.
        folder: The run's.
        is_rank_zero: Whether this rank writes.
    """

    def __init__(self, steps: Sequence[int], meter: dpd.Meter, folder: RunFolder, is_rank_zero: bool) -> None:
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._meter = meter
        self._folder = folder
        self._is_rank_zero = is_rank_zero
        self._events: list[dict[str, Any]] = []

    def add(self, step: dpd.Step) -> None:
        """Take note of the step that has just been trained on. Call it on every rank."""
        if step.number not in self._steps:
            return
        self._events += self._meter.trace_events()
        if self._is_rank_zero and (step.is_last or step.number == self._steps[-1]):
            events, self._events = self._events, []
            try:
                location = self._folder.write_trace(json.dumps({"traceEvents": events}).encode())
            except (dpd.DataError, OSError) as error:
                log.warning("The trace can't be written, and the run goes on without it: %s", error)
            else:
                log.info("Wrote the trace to %s. Open it in Perfetto, at ui.perfetto.dev.", location)
