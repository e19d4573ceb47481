"""The training loop: resume, then train, evaluate, record and save, step by step."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import ds_pipeline_data as dpd

from ..distributed.job import on_rank_zero
from ..log import log
from ..progress_bar import ProgressBar
from ..storage.locations import as_url, open_file_store
from .console import open_progress_bar, show_step
from .evaluation import evaluate_set, in_words, monitor_events, try_evaluation_sets
from .generation import Generator
from .job.job import Job
from .objective_trial import try_own_objective
from .objectives.protocol import name_of_terms
from .reference import StoppedWhileScoring, provide_reference
from .run.best import Best, improvement
from .run.divergence import DivergenceCheck, DivergenceError, advice
from .run.folder import RunFolder
from .run.metrics import Divergence, EvaluationMetrics, Generated, SourceMetrics, StepMetrics, monitor_figures
from .run.resuming import Beginning, begin
from .run.saving import RunSaver
from .run.trace import TraceWriter

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# Above those of sysexits.h and below a shell's own, so that no library's exit is taken for a stop.
_STOP_EXIT_CODES = {"file": 80, "signal": 81, "time_limit": 82}


def train(job: Job, engine: PipelineEngine, folder: RunFolder) -> int:
    """Train from the folder's latest checkpoint until the run ends. Call it on every rank.

    Returns:
        The exit code under `--detailed-exit-codes`, which is 0 unless the run was told to stop before its end.
    """
    stop = job.config.stop
    is_rank_zero = engine.global_rank == 0
    stop_file: str | None = stop.file or folder.stop_file
    # A local file may be on any one host. Object storage is the same for all, and charges for each look.
    if stop_file is not None and as_url(stop_file) and not is_rank_zero:
        stop_file = None
    with dpd.wrap(job.source(), engine, **job.training_options()) as data:
        # Before the resume, which may start the loader's workers: they must outlive a signal too.
        data.stop_on(signals=stop.signals, file=stop_file, after_seconds=_seconds(stop.after_minutes))
        try:
            ending = _resume_and_train(job, engine, data, folder)
        except StoppedWhileScoring as stopped:
            ending = _Ending(stopped.kind, is_finished=False, where="while the reference scores its pairs")
    if stop_file is not None and ending.stop_kind is not None:
        _remove_stop_file(stop_file)
    if is_rank_zero:
        log.info("%s %s. The run is in %s.", "Finished" if ending.is_finished else "Stopped", ending.where, folder.path)
    return 0 if ending.is_finished else _STOP_EXIT_CODES.get(ending.stop_kind or "", 0)


class _Ending(NamedTuple):
    """How a launch has ended. It may have been told to stop, and have finished the run all the same."""

    stop_kind: str | None
    is_finished: bool
    where: str


def _resume_and_train(job: Job, engine: PipelineEngine, data: dpd.PipelineData, folder: RunFolder) -> _Ending:
    generator = Generator(job, engine) if job.config.eval.generate.prompts else None
    try_own_objective(job, engine, data)
    start = provide_reference(job, engine, data, folder) if job.stores_reference else None
    job.learn_length(data.epoch_steps)
    try_evaluation_sets(job, engine)
    beginning = begin(job, engine, data, folder, start)
    with closing(RunSaver(job.config, engine, data, folder, beginning)) as saver:
        if beginning.has_borrowed_weights:
            # From here on the run needs nothing of the other, which may move on or be deleted.
            saver.save_and_wait()
        trainer = _Trainer(job, engine, data, folder, saver, beginning, generator)
        last_step = trainer.run()
    is_finished = last_step is None or trainer.completes_run(last_step) or trainer.is_out_of_patience
    return _Ending(None if last_step is None else last_step.stop_kind, is_finished, f"at step {engine.global_steps}")


def _remove_stop_file(location: str) -> None:
    store, name = open_file_store(location)
    try:
        store.delete([name])
    except dpd.DataError as error:
        log.warning("Remove %s, or it will stop the next run too: %s", location, error)


class _Trainer:
    """Takes a resumed run through its steps. Every rank makes the same calls, and rank 0 alone records and reports."""

    def __init__(
        self,
        job: Job,
        engine: PipelineEngine,
        data: dpd.PipelineData,
        folder: RunFolder,
        saver: RunSaver,
        beginning: Beginning,
        generator: Generator | None,
    ) -> None:
        self._generator = generator
        self._job = job
        self._config = job.config
        self._engine = engine
        self._data = data
        self._folder = folder
        self._saver = saver
        self._health = beginning.health
        self._record = beginning.record
        self._evaluates_at_start = beginning.evaluates
        self._divergence_check = DivergenceCheck(engine, data, beginning.health)
        self._meter = data.meter()
        self._trace = TraceWriter(job.config.train.trace_steps, self._meter, folder, engine.global_rank == 0)
        self._is_rank_zero = engine.global_rank == 0
        self._total_steps = beginning.last_step

    def run(self) -> dpd.Step | None:
        """Train, and return the last step; or None if none was left. After an error in the data it saves first."""
        if self.is_out_of_patience:
            self._say_why_it_ends()
            return None
        results_at_start = self._evaluate() if self._evaluates_at_start else {}
        generated_at_start = self._generate() if self._evaluates_at_start else []
        step = None
        with open_progress_bar(self._engine.global_steps, self._total_steps, visible=self._is_rank_zero) as bar:
            try:
                timer = _StepTimer(self._data)
                for step in self._steps():
                    metrics = self._train_step(step, timer)
                    if results_at_start:
                        metrics["eval_at_start"] = results_at_start
                        results_at_start = {}
                    if generated_at_start:
                        metrics["generated_at_start"] = generated_at_start
                        generated_at_start = []
                    self._finish_step(step, metrics, bar)
                    if self.is_out_of_patience:
                        break
                    timer = _StepTimer(self._data)
            except (DivergenceError, dpd.SaveError):
                raise
            except dpd.DataError:
                self._save_before_failing()
                raise
        if self.is_out_of_patience:
            self._say_why_it_ends()
        return step

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `stop.patience` ends the run here. The checkpoint has the count, so a resume ends too."""
        patience = self._config.stop.patience
        return patience is not None and self._record.evaluations_since_best >= patience

    def _say_why_it_ends(self) -> None:
        if self._is_rank_zero:
            log.info(
                "%s hasn't improved in %d evaluations, so the run ends. To train on, raise stop.patience.",
                *(self._config.checkpoint.best, self._record.evaluations_since_best),
            )

    def _steps(self) -> Iterator[dpd.Step]:
        """Yield the data's steps, which go on after a background save has failed."""
        config = self._config
        max_steps = config.train.steps
        epochs = None
        if config.train.epochs is not None:
            epochs = math.ceil(config.train.epochs)
            if epochs != config.train.epochs:
                # The data ends only at whole epochs.
                max_steps = self._total_steps
        self._saver.pass_on_request()
        while True:
            try:
                for step in self._data.steps(
                    max_steps=max_steps,
                    epochs=epochs,
                    save_every_seconds=_seconds(config.checkpoint.every_minutes),
                ):
                    yield step
                    self._saver.pass_on_request()
                return
            except dpd.SaveError as error:
                self._saver.count_failure(error)

    def completes_run(self, step: dpd.Step) -> bool:
        """Return True if the run has reached its end with this step, and isn't just stopping early."""
        return step.is_last and (step.stop_reason is None or step.number == self._total_steps)

    def _train_step(self, step: dpd.Step, timer: _StepTimer) -> StepMetrics:
        """Train on one global batch, and measure it."""
        # Beforehand, because the step moves the schedule on.
        learning_rate = self._engine.get_lr()[0]
        loss = self._engine.train_batch(data_iter=self._data).item()
        measurement = self._meter.read()
        seconds = timer.seconds()
        metrics = StepMetrics(
            step=step.number,
            loss=loss,
            epoch=step.epoch,
            lr=learning_rate,
            data_wait_share=round(timer.seconds_waited_for_data() / seconds, 4),
            peak_memory=measurement.peak_memory,
            data_digest=step.digest,
        )
        if measurement.grad_norm is not None:
            metrics["grad_norm"] = measurement.grad_norm
        if measurement.auxiliary_loss is not None:
            metrics["aux_loss"] = measurement.auxiliary_loss
        if measurement.expert_balance is not None:
            metrics["expert_balance"] = round(measurement.expert_balance, 4)
        if step.padding_share is not None:
            metrics["padding_share"] = round(step.padding_share, 4)
        if measurement.idle_share is not None:
            metrics["busy_shares"] = [round(share, 4) for share in measurement.busy_shares]
            metrics["idle_share"] = round(measurement.idle_share, 4)
        if measurement.flops is not None:
            metrics["flops_per_second"] = round(measurement.flops / seconds)
        self._trace.add(step)
        cast(dict[str, Any], metrics).update(measurement.metrics)
        unit = name_of_terms(self._job.objective)
        self._count_terms(step, cast(dict[str, Any], metrics), unit, seconds)
        for name, part in measurement.parts.items():
            source = SourceMetrics(loss=part.loss)
            if part.loss_terms is not None:
                cast(dict[str, Any], source)[unit] = _as_count(part.loss_terms, unit)
            metrics.setdefault("sources", {})[name] = source
        return metrics

    def _count_terms(self, step: dpd.Step, metrics: dict[str, Any], unit: str, seconds: float) -> None:
        """Add a step's loss terms to its metrics, as `unit`. After a step without tokens, the run has no total."""
        record = self._record
        if step.loss_terms is not None:
            metrics[unit] = _as_count(step.loss_terms, unit)
            metrics[f"{unit}_per_second"] = round(metrics[unit] / seconds, 1 if unit == "tokens" else 3)
        if "tokens" not in metrics:
            record.total_tokens = None
        if record.total_tokens is not None:
            record.total_tokens += metrics["tokens"]
            metrics["total_tokens"] = record.total_tokens

    def _finish_step(self, step: dpd.Step, metrics: StepMetrics, bar: ProgressBar) -> None:
        """Evaluate if that is due, judge and record the step, and save if that is due."""
        will_save = step.is_last or step.save_due or _is_due(step, self._config.checkpoint.every)
        evaluation_error = None
        new_best = None
        if self.completes_run(step) or _is_due(step, self._config.eval.every):
            try:
                results = self._evaluate()
                if results:
                    metrics["eval"] = results
                new_best = self._improvement(step, results)
                if generated := self._generate():
                    metrics["generated"] = generated
            except dpd.DataError as error:
                # A save follows, so this step won't come again. It is judged and recorded first.
                evaluation_error = error
                will_save = True
        will_save = will_save or new_best is not None or self.is_out_of_patience
        cause = self._divergence_check.judge(metrics, will_save)
        if cause is not None:
            metrics["diverged"] = Divergence(cause=cause, last_sound_step=self._health.last_sound_step)
        if self._is_rank_zero:
            self._folder.record(metrics)
            show_step(bar, metrics)
            self._send_to_monitors(metrics)
        if cause is not None:
            raise self._go_back(step, cause)
        if evaluation_error is not None:
            raise evaluation_error
        if step.is_last or self.is_out_of_patience:
            self._saver.save_and_wait(new_best)
        elif will_save:
            self._saver.save_and_go_on(new_best)

    def _improvement(self, step: dpd.Step, results: dict[str, EvaluationMetrics]) -> Best | None:
        """Return this step's figure, if `checkpoint.best` names one and it is the best so far."""
        best = improvement(self._config.checkpoint, self._saver.best_saved(), step.number, results)
        if self._config.checkpoint.best is not None:
            self._record.evaluations_since_best = self._record.evaluations_since_best + 1 if best is None else 0
        if best is not None and self._is_rank_zero:
            log.info("Step %d has the best %s so far, %.4f.", best.step, best.figure, best.value)
        return best

    def _send_to_monitors(self, metrics: StepMetrics) -> None:
        engine = self._engine
        if engine.monitor.enabled:
            figures = monitor_figures(metrics)
            engine.monitor.write_events([(name, value, engine.global_samples) for name, value in figures.items()])

    def _go_back(self, step: dpd.Step, cause: str) -> DivergenceError:
        """Make a checkpoint from before the divergence the latest, and return the error that says how to go on."""
        last_sound_step = self._health.last_sound_step
        what_happened = f"the run has diverged at step {step.number}: {cause}."
        # Or it would become the latest afterwards.
        self._saver.finish()

        def go_back() -> str | None:
            # Now, since a launcher kills this rank as soon as another has failed.
            self._folder.flush_metrics()
            return self._folder.go_back_before(last_sound_step)

        try:
            tag = on_rank_zero(go_back)
        except dpd.DataError as error:
            return DivergenceError(
                f"{what_happened} Go back to a checkpoint from before step {last_sound_step}, by writing its tag to "
                f"{self._folder.checkpoints}/latest. The run couldn't: {error}"
            )
        return DivergenceError(f"{what_happened} {advice(self._config, tag, last_sound_step, step.number)}")

    def _save_before_failing(self) -> None:
        """Save after a data error, which leaves the engine's state valid, so that no step is lost."""
        try:
            self._saver.save_unless_saved()
        except dpd.DataError as error:
            log.warning("The steps since the last checkpoint could not be saved: %s", error)

    def _evaluate(self) -> dict[str, EvaluationMetrics]:
        """Return each evaluation set's result by its name, which also goes to the log and to DeepSpeed's monitors."""
        engine = self._engine
        results = {}
        for name, dataset in self._job.evaluation_sets().items():
            results[name] = evaluate_set(self._job, engine, name, dataset)
            if self._is_rank_zero:
                log.info("After step %d, %s: %s.", engine.global_steps, name, in_words(results[name]))
                if engine.monitor.enabled:
                    engine.monitor.write_events(monitor_events(name, results[name], engine.global_samples))
        return results

    def _generate(self) -> list[Generated]:
        """Return the answers to the run's prompts, which also go to the log."""
        answers = [] if self._generator is None else self._generator.answers()
        for answer in answers if self._is_rank_zero else []:
            step = self._engine.global_steps
            log.info("After step %d, the answer to %.200r is %r.", step, answer["prompt"], answer["text"])
        return answers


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


def _as_count(loss_terms: float, unit: str) -> float:
    """An objective's own terms may be weights. All others are whole."""
    return loss_terms if unit == "terms" else int(loss_terms)


def _is_due(step: dpd.Step, every: int | None) -> bool:
    return every is not None and step.number % every == 0
