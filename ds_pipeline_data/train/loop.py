"""The training loop: resume, then train, evaluate, record and save, step by step."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

import ds_pipeline_data as dpd

from ..log import log
from .job import Job
from .metrics import EvaluationMetrics, StepMetrics
from .progress import open_progress_bar, show_step
from .run_folder import RunFolder

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# A little above this, `math.exp` overflows.
_MAX_LOSS_WITH_PERPLEXITY = 700


def train(job: Job, engine: PipelineEngine, folder: RunFolder) -> None:
    """Train from the folder's latest checkpoint until the run ends or is told to stop. Call it on every rank."""
    stop = job.config.stop
    stop_file = Path(stop.file or folder.stop_file)
    with dpd.wrap(job.source(), engine, **job.training_options()) as data:
        # Before the resume, which may start the loader's workers: they must outlive a signal too.
        data.stop_on(signals=stop.signals, file=stop_file, after_seconds=_seconds(stop.after_minutes))
        _resume(job, engine, data, folder)
        trainer = _Trainer(job, engine, data, folder)
        last_step = trainer.run()
    if last_step is not None and last_step.stop_reason is not None:
        # Or it would stop the next run too.
        stop_file.unlink(missing_ok=True)
    if engine.global_rank == 0:
        is_finished = last_step is None or trainer.completes_run(last_step)
        ending = "Finished" if is_finished else "Stopped"
        log.info("%s at step %d. The run is in %s.", ending, engine.global_steps, folder.path)


def _resume(job: Job, engine: PipelineEngine, data: dpd.PipelineData, folder: RunFolder) -> None:
    """Load the latest checkpoint, if any. The folder is written only afterwards, so a refusal leaves it as it was."""
    config = job.config
    data.load_checkpoint(
        folder.checkpoints,
        missing_ok=True,
        on_mismatch=config.checkpoint.on_mismatch,  # type: ignore[arg-type]  # OmegaConf has no Literal.
    )
    for first, last in config.data.skip_steps:
        data.skip_steps(first, last)
    # The state is kept for looking up a step's rows, which can't be done for a stream. All ranks must ask for it.
    state = None if config.data.has_streams else data.state_dict()
    if engine.global_rank == 0:
        folder.begin(config, engine.global_steps, state)


class _Trainer:
    """Takes a resumed run through its steps. Every rank makes the same calls, and rank 0 alone records and reports."""

    def __init__(self, job: Job, engine: PipelineEngine, data: dpd.PipelineData, folder: RunFolder) -> None:
        self._job = job
        self._config = job.config
        self._engine = engine
        self._data = data
        self._folder = folder
        self._is_rank_zero = engine.global_rank == 0
        self._total_steps = job.total_steps()
        self._last_saved_step = engine.global_steps

    def run(self) -> dpd.Step | None:
        """Train, and return the last step; or None if none was left. After a `DataError` it saves, and raises it."""
        config = self._config
        results_at_start = {}
        if config.eval.at_start and self._engine.global_steps == 0:
            results_at_start = self._evaluate()
        steps = self._data.steps(
            max_steps=config.train.steps,
            epochs=config.train.epochs,
            save_every_seconds=_seconds(config.checkpoint.every_minutes),
        )
        step = None
        with open_progress_bar(self._engine.global_steps, self._total_steps, visible=self._is_rank_zero) as bar:
            try:
                timer = _StepTimer(self._data)
                for step in steps:
                    metrics = self._train_step(step, timer)
                    if results_at_start and step.number == 1:
                        metrics["eval_at_start"] = results_at_start
                    self._finish_step(step, metrics, bar)
                    timer = _StepTimer(self._data)
            except dpd.DataError:
                self._save_before_failing()
                raise
        return step

    def completes_run(self, step: dpd.Step) -> bool:
        """Whether the run has reached its end with this step, and isn't just stopping early."""
        return step.is_last and (step.stop_reason is None or step.number == self._total_steps)

    def _train_step(self, step: dpd.Step, timer: _StepTimer) -> StepMetrics:
        """Train on one global batch, and measure it."""
        # Beforehand, because the step moves the schedule on.
        learning_rate = self._engine.get_lr()[0]
        loss = self._engine.train_batch(data_iter=self._data).item()
        seconds = timer.seconds()
        tokens = int(step.loss_terms or 0)
        return StepMetrics(
            step=step.number,
            loss=loss,
            epoch=step.epoch,
            lr=learning_rate,
            tokens=tokens,
            tokens_per_second=round(tokens / seconds, 1),
            data_wait_share=round(timer.seconds_waited_for_data() / seconds, 4),
        )

    def _finish_step(self, step: dpd.Step, metrics: StepMetrics, bar: tqdm) -> None:
        """Evaluate if that is due, record the step, and save if that is due. No checkpoint is ahead of the metrics."""
        will_save = step.is_last or step.save_due or _is_due(step, self._config.checkpoint.every)
        try:
            if self.completes_run(step) or _is_due(step, self._config.eval.every):
                results = self._evaluate()
                if results:
                    metrics["eval"] = results
        finally:
            # A failed evaluation is followed by a save, so this step won't come again.
            if self._is_rank_zero:
                self._folder.record(metrics, durably=will_save)
                show_step(bar, metrics)
        if will_save:
            # Noted first, so that a save that fails isn't tried again on the way out.
            self._last_saved_step = step.number
            self._data.save_checkpoint(self._folder.checkpoints, keep=self._config.checkpoint.keep)

    def _save_before_failing(self) -> None:
        """A data error leaves the engine sound, so no step need be lost to it."""
        if self._engine.global_steps <= self._last_saved_step:
            return
        try:
            self._data.save_checkpoint(self._folder.checkpoints)
        except dpd.DataError as error:
            log.warning("The steps since the last checkpoint could not be saved: %s", error)

    def _evaluate(self) -> dict[str, EvaluationMetrics]:
        """Each evaluation set's result by its name, which also goes to the log and to DeepSpeed's monitors."""
        engine = self._engine
        results = {}
        for name, dataset in self._job.evaluation_sets().items():
            result = dpd.evaluate(
                engine, dataset, max_samples=self._config.eval.max_samples, sharded=False, **self._job.batch_options()
            )
            perplexity = math.exp(result.loss) if result.loss < _MAX_LOSS_WITH_PERPLEXITY else math.inf
            results[name] = EvaluationMetrics(loss=result.loss, perplexity=perplexity, samples=result.samples)
            if self._is_rank_zero:
                log.info(
                    "After step %d, %s: loss %.4f, perplexity %.2f.", engine.global_steps, name, result.loss, perplexity
                )
                if engine.monitor.enabled:
                    engine.monitor.write_events([(f"Eval/{name}/loss", result.loss, engine.global_samples)])
        return results


class _StepTimer:
    """Times one step and its wait for data, from when the step before has been evaluated and saved."""

    def __init__(self, data: dpd.PipelineData) -> None:
        self._data = data
        self._started = time.perf_counter()
        self._waited_before = data.seconds_waited

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def seconds_waited_for_data(self) -> float:
        return self._data.seconds_waited - self._waited_before


def _seconds(minutes: float | None) -> float | None:
    return None if minutes is None else 60 * minutes


def _is_due(step: dpd.Step, every: int | None) -> bool:
    return every is not None and step.number % every == 0
