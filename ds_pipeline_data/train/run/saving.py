"""The run's saves: which are waited for, what they may delete, and what a failed one costs."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING

import ds_pipeline_data as dpd

from ...distributed.job import on_rank_zero
from ...log import log
from ...storage.watching import FileWatcher
from ..config.schema import Config
from .best import Best
from .folder import RunFolder
from .record import RECORD_KEY
from .resuming import Beginning

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

_MAX_FAILURES_IN_A_ROW = 3
# No step has yet shown the newest checkpoint to be good, so the one before it stays too.
_LEAST_KEPT = 2
_SECONDS_BEFORE_ASKING_AGAIN = 60


class RunSaver:
    """Saves a run to its folder, never ahead of its metrics. Every rank makes the same calls."""

    def __init__(
        self, config: Config, engine: PipelineEngine, data: dpd.PipelineData, folder: RunFolder, beginning: Beginning
    ) -> None:
        self._config = config
        self._engine = engine
        self._data = data
        self._folder = folder
        self._health = beginning.health
        # Its best is one whose save has succeeded.
        self._record = beginning.record
        self._is_rank_zero = engine.global_rank == 0
        self._saved_step = engine.global_steps
        self._step_in_flight: int | None = None
        self._best_in_flight: Best | None = None
        self._failures = 0
        # These three are used on rank 0 alone.
        self._request_file: FileWatcher | None = None
        self._is_requested = False
        self._may_ask_from = 0.0
        if self._is_rank_zero:
            self._request_file = FileWatcher(config.checkpoint.request_file or folder.request_file)

    def pass_on_request(self) -> None:
        """If the user has made the file that asks for a save, have the next step's `save_due` set."""
        if self._request_file is None or time.monotonic() < self._may_ask_from:
            return
        if self._request_file.is_there():
            self._is_requested = True
            self._data.request_save()

    def best_saved(self) -> Best | None:
        """Return the best figure that has a checkpoint. If that depends on the save in flight, this waits for it."""
        if self._step_in_flight is not None and self._best_in_flight is not None:
            self._finish_or_count_failure()
        return self._record.best

    def save_and_go_on(self, new_best: Best | None = None) -> None:
        """Save in the middle of the run. Raises `SaveError` only if too many saves in a row have failed."""
        self._finish_or_count_failure()
        try:
            self._save(wait=not self._config.checkpoint.background, new_best=new_best)
        except dpd.SaveError as error:
            self.count_failure(error)

    def save_and_wait(self, new_best: Best | None = None) -> None:
        """Save, and wait for it. Raises `SaveError` if this save fails, whatever became of the one before."""
        self.finish()
        self._save(wait=True, new_best=new_best)

    def save_unless_saved(self) -> None:
        """Save a run that is failing, if some step would otherwise be lost. Nothing is deleted."""
        self.finish()
        if self._engine.global_steps > self._saved_step:
            self._save(wait=True, may_delete=False)

    def finish(self) -> None:
        """Wait for the save that is in flight, if any. Its failure is only a warning."""
        try:
            self._wait()
        except dpd.SaveError as error:
            if self._is_rank_zero:
                log.warning("A save has failed: %s", error)

    def count_failure(self, error: dpd.SaveError) -> None:
        """Warn of a failed save, or raise `SaveError` if it is one too many."""
        self._step_in_flight = None
        self._failures += 1
        if self._failures >= _MAX_FAILURES_IN_A_ROW:
            raise dpd.SaveError(f"{self._failures} saves in a row have failed. The last: {error}") from None
        if self._is_rank_zero:
            log.warning("A save has failed, and training goes on: %s", error)

    def close(self) -> None:
        """Stop watching for requests."""
        if self._request_file is not None:
            self._request_file.close()

    def _finish_or_count_failure(self) -> None:
        try:
            self._wait()
        except dpd.SaveError as error:
            self.count_failure(error)

    def _wait(self) -> None:
        step = self._step_in_flight
        if step is not None:
            self._step_in_flight = None
            self._data.wait_for_save()
            self._note_success(step)

    def _note_success(self, step: int) -> None:
        self._saved_step = step
        self._record.best = self._best_in_flight or self._record.best
        self._failures = 0

    def _save(self, wait: bool, may_delete: bool = True, new_best: Best | None = None) -> None:
        try:
            is_requested = on_rank_zero(self._prepare)
        except dpd.DataError as error:
            raise dpd.SaveError(f"the metrics, which go before a checkpoint, could not be stored: {error}") from None
        keep = self._config.checkpoint.keep
        # A step that overflowed shows nothing about the checkpoint before it, so the older ones may yet be needed.
        if keep is None or not may_delete or self._health.overflows:
            keep = None
        else:
            keep = max(keep, _LEAST_KEPT)
        # So that the file's disappearance tells the user that the checkpoint is there.
        wait = wait or is_requested
        record = dataclasses.replace(self._record, best=new_best or self._record.best)
        self._best_in_flight = new_best
        self._data.save_checkpoint(
            self._folder.checkpoints,
            client_state={"health": dataclasses.asdict(self._health)},
            metadata={RECORD_KEY: record.to_json()},
            keep=keep,
            also_keep_step=None if record.best is None else record.best.step,
            wait=wait,
        )
        if wait:
            self._note_success(self._engine.global_steps)
        else:
            self._step_in_flight = self._engine.global_steps
        if is_requested:
            self._remove_request()

    def _prepare(self) -> bool:
        """Make the metrics durable, and return True if the user has asked for this save. Call it on rank 0."""
        is_requested = self._is_requested
        self._is_requested = False
        if is_requested:
            # If the file outlasts this attempt, it mustn't bring one at every step.
            self._may_ask_from = time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN
        self._folder.flush_metrics()
        return is_requested

    def _remove_request(self) -> None:
        if self._request_file is None:
            return
        try:
            self._request_file.remove()
        except dpd.DataError as error:
            log.warning("The request for a save is granted, but its file is still there: %s", error)
        else:
            self._may_ask_from = 0.0
