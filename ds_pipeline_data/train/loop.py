"""The training loop."""

import math
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

import ds_pipeline_data as dpd

from ..log import log
from .job import Job
from .run_folder import RunFolder


def train(job: Job, engine: Any, folder: RunFolder) -> None:
    config, leads = job.config, engine.global_rank == 0
    stop_file = Path(config.stop.file or folder.stop_file)
    with dpd.wrap(job.source(), engine, **job.training_options()) as data:
        data.stop_on(signals=config.stop.signals, file=stop_file, after_seconds=_seconds(config.stop.after_minutes))
        _resume(job, engine, data, folder)
        before = _evaluate(job, engine) if config.eval.at_start and not engine.global_steps else {}
        total, saved_at = job.total_steps(), engine.global_steps
        steps = data.steps(
            max_steps=config.train.steps,
            epochs=config.train.epochs,
            save_every_seconds=_seconds(config.checkpoint.every_minutes),
        )
        with _progress_bar(engine.global_steps, total, leads) as bar:
            step, clock = None, _Clock(data)
            try:
                for step in steps:
                    line = _train_step(engine, data, step, clock)
                    if before and step.number == 1:
                        line["eval_at_start"] = before
                    finished = step.is_last and (step.stop_reason is None or step.number == total)
                    saves = step.is_last or step.save_due or _is_due(step, config.checkpoint.every)
                    try:
                        if (finished or _is_due(step, config.eval.every)) and (results := _evaluate(job, engine)):
                            line["eval"] = results
                    finally:
                        # A failed evaluation is followed by a save, so this step won't come again.
                        if leads:
                            folder.record(line, durably=saves)
                            _show(bar, line)
                    if saves:
                        saved_at = step.number
                        data.save_checkpoint(folder.checkpoints, keep=config.checkpoint.keep)
                    clock.restart()
            except dpd.DataError:
                if engine.global_steps > saved_at:
                    _save_before_failing(data, folder)
                raise
    if step is not None and step.stop_reason is not None:
        stop_file.unlink(missing_ok=True)
    if leads:
        ending = "Stopped" if step is not None and not finished else "Finished"
        log.info("%s at step %d. The run is in %s.", ending, engine.global_steps, folder.path)


def _seconds(minutes: float | None) -> float | None:
    return None if minutes is None else 60 * minutes


def _is_due(step: dpd.Step, every: int | None) -> bool:
    return every is not None and step.number % every == 0


def _resume(job: Job, engine: Any, data: dpd.PipelineData, folder: RunFolder) -> None:
    config = job.config
    data.load_checkpoint(folder.checkpoints, missing_ok=True, on_mismatch=config.checkpoint.on_mismatch)  # type: ignore[arg-type]
    for first, last in config.data.skip_steps:
        data.skip_steps(first, last)
    streams = any(source.streaming for source in config.data.sources.values())
    state = None if streams else data.state_dict()
    if engine.global_rank == 0:
        folder.begin(config, engine.global_steps, state)


def _save_before_failing(data: dpd.PipelineData, folder: RunFolder) -> None:
    """A data error leaves the engine sound, so no step need be lost to it."""
    try:
        data.save_checkpoint(folder.checkpoints)
    except dpd.DataError as error:
        log.warning("The steps since the last checkpoint could not be saved: %s", error)


class _Clock:
    """Times a step from the end of the one before, without evaluations and saves."""

    def __init__(self, data: dpd.PipelineData) -> None:
        self._data = data
        self.restart()

    def restart(self) -> None:
        self._began, self._waited = time.perf_counter(), self._data.seconds_waited

    def read(self) -> tuple[float, float]:
        """The seconds, and the share of them spent waiting for data."""
        seconds = time.perf_counter() - self._began
        return seconds, (self._data.seconds_waited - self._waited) / seconds


def _train_step(engine: Any, data: dpd.PipelineData, step: dpd.Step, clock: _Clock) -> dict[str, Any]:
    rate = engine.get_lr()[0]
    loss = engine.train_batch(data_iter=data).item()
    seconds, waiting = clock.read()
    tokens = int(step.loss_terms or 0)
    line = {"step": step.number, "loss": loss, "epoch": step.epoch, "lr": rate, "tokens": tokens}
    return {**line, "tokens_per_second": round(tokens / seconds, 1), "data_wait_share": round(waiting, 4)}


def _evaluate(job: Job, engine: Any) -> dict[str, Any]:
    results = {}
    for name, source in job.evaluation_sets().items():
        found = dpd.evaluate(
            engine, source, max_samples=job.config.eval.max_samples, sharded=False, **job.batch_options()
        )
        perplexity = math.exp(found.loss) if found.loss < 700 else math.inf
        results[name] = {"loss": found.loss, "perplexity": perplexity, "samples": found.samples}
        if engine.global_rank == 0:
            log.info(
                "After step %d, %s: loss %.4f, perplexity %.2f.", engine.global_steps, name, found.loss, perplexity
            )
            if engine.monitor.enabled:
                engine.monitor.write_events([(f"Eval/{name}/loss", found.loss, engine.global_samples)])
    return results


def _progress_bar(done: int, total: int | None, shown: bool) -> Any:
    return tqdm(
        initial=done,
        total=total,
        disable=not shown or (total is not None and done >= total),
        # A log file gets a line now and then, not ten a second.
        mininterval=0.2 if sys.stderr.isatty() else 10,
        bar_format="step {n}/{total} |{bar:16}| {remaining} left{postfix}" if total else "step {n}{postfix}",
    )


def _show(bar: Any, line: dict[str, Any]) -> None:
    facts = "epoch {epoch}, loss {loss:.4f}, {tokens_per_second:,.0f} tokens/s, data wait {data_wait_share:.0%}"
    bar.set_postfix_str(facts.format(**line), refresh=False)
    bar.update()
