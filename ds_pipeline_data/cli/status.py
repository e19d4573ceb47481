"""`status`: the state of a run, from its folder. It imports none of the run's code."""

from __future__ import annotations

import dataclasses
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

import ds_pipeline_data as dpd

from ..state.codec import decode_state
from ..state.lookup import position_in_words
from ..train.run.folder import RunFolder
from ..train.run.metrics import EvaluationMetrics, StepMetrics, named_metrics
from .curve import Curve
from .output import Report, plain, table

_SHOWN_EVALUATIONS = 8
# The balance of the stages is the median over this many of the latest steps.
_BALANCE_STEPS = 20
_BAR_WIDTH = 40


@dataclass(frozen=True)
class _CheckpointStatus:
    """What `status` says of one checkpoint. The fields' names and order are those of the JSON output."""

    tag: str
    complete: bool
    problem: str | None
    step: int | None
    layout: dict[str, int]
    # These two are known only of a complete checkpoint.
    position: str | None
    skipped_samples: list[list[object]]
    # False if its weights were found not to be finite when it was saved.
    finite: bool
    # How its files were checked: by their "checksums" or their "sizes".
    checked: str

    def cells(self) -> list[object]:
        """Return the checkpoint's line in the table."""
        complete = "yes" if self.complete else f"NO: {self.problem}"
        if self.complete and not self.finite:
            complete = "yes, but its weights are NOT FINITE"
        layout = None
        if self.layout:
            layout = f"{self.layout['stages']} x {self.layout['replicas']}"
        return [self.tag, complete, layout, self.position, len(self.skipped_samples)]


class _StepSummary:
    """What `status` shows of a run's steps, in memory that doesn't grow with their number."""

    def __init__(self) -> None:
        self.losses = Curve()
        self.without_loss = 0
        self.evaluations: deque[tuple[int, str, EvaluationMetrics]] = deque(maxlen=_SHOWN_EVALUATIONS)
        self.last: StepMetrics | None = None
        # The latest steps that have times, all on the same number of stages.
        self.timed: deque[StepMetrics] = deque(maxlen=_BALANCE_STEPS)

    def add(self, metrics: StepMetrics) -> None:
        """Take the next step."""
        loss = metrics.get("loss")
        if loss is None:
            self.without_loss += 1
        else:
            self.losses.add(metrics["step"], loss)
        for name, result in metrics.get("eval", {}).items():
            self.evaluations.append((metrics["step"], name, result))
        if "busy_shares" in metrics:
            if self.timed and len(self.timed[-1]["busy_shares"]) != len(metrics["busy_shares"]):
                self.timed.clear()
            self.timed.append(metrics)
        self.last = metrics

    def balance(self) -> dict[str, Any] | None:
        """Return the medians of the latest steps' times, by their keys in the metrics. None if no step has any."""
        if not self.timed:
            return None
        shares = zip(*(metrics["busy_shares"] for metrics in self.timed), strict=True)
        rates = [metrics["flops_per_second"] for metrics in self.timed if "flops_per_second" in metrics]
        return {
            "steps": len(self.timed),
            "busy_shares": [statistics.median(of_stage) for of_stage in shares],
            "idle_share": statistics.median(metrics["idle_share"] for metrics in self.timed),
            "flops_per_second": statistics.median(rates) if rates else None,
        }


def status(run: str, verify: bool = False) -> Report:
    """Return the checkpoints and metrics of a run, or of any folder of checkpoints. A damaged one gives exit code 1.

    With `verify`, every file is read and compared with its checksum.
    """
    folder = RunFolder(run)
    found = dpd.list_checkpoints(folder.checkpoints) or dpd.list_checkpoints(folder.path)
    steps = _StepSummary()
    for metrics in folder.metrics():
        steps.add(metrics)
    if not found and steps.last is None:
        raise dpd.DataError(f"there are no checkpoints and no metrics to show: {folder.why_no_run()}")
    checkpoints = [_checkpoint_status(checkpoint, verify) for checkpoint in found]
    divergence = None if steps.last is None else steps.last.get("diverged")
    best = folder.best()
    facts = {
        "best": None if best is None else {"tag": best[0].tag, **dataclasses.asdict(best[1])},
        "checkpoints": [dataclasses.asdict(checkpoint) for checkpoint in checkpoints],
        "losses": ([metrics["step"], metrics.get("loss")] for metrics in folder.metrics()),
        "diverged": divergence,
        "balance": steps.balance(),
    }
    display = _checkpoint_tables(checkpoints)
    if best is not None:
        display.append(plain(f"The best is {best[0].tag}, with {best[1].figure} {best[1].value:.4f}."))
    if verify:
        display += _verification_notes(checkpoints)
    display += [*_loss_curve(steps), *_balance_chart(steps.balance()), *_evaluation_table(list(steps.evaluations))]
    if steps.last is not None and divergence is not None:
        display.append(plain(f"The run diverged at step {steps.last['step']}: {divergence['cause']}."))
    all_complete = all(checkpoint.complete for checkpoint in checkpoints)
    return Report(facts, display, exit_code=0 if all_complete else 1)


def _checkpoint_status(checkpoint: dpd.Checkpoint, verify: bool) -> _CheckpointStatus:
    """Check a checkpoint's files, and read its data state only if they are complete."""
    problem = checkpoint.verify() if verify else checkpoint.problem()
    position = None
    skipped_samples = []
    if problem is None:
        try:
            state = checkpoint.data_state()
            position = position_in_words(decode_state(state).source)
            skipped_samples = state.get("skipped_samples", [])
        except dpd.ResumeError as error:
            # Without checksums, damage may show only now.
            problem = str(error)
    return _CheckpointStatus(
        tag=checkpoint.tag,
        complete=problem is None,
        problem=problem,
        step=checkpoint.step,
        layout=checkpoint.layout,
        position=position,
        skipped_samples=skipped_samples,
        finite=checkpoint.is_finite,
        checked="checksums" if verify and checkpoint.has_checksums else "sizes",
    )


def _verification_notes(checkpoints: list[_CheckpointStatus]) -> list[RenderableType]:
    """Return what was checked of the checkpoints in which no damage was found."""
    complete = [checkpoint for checkpoint in checkpoints if checkpoint.complete]
    by_checksums = [checkpoint.tag for checkpoint in complete if checkpoint.checked == "checksums"]
    by_sizes = [checkpoint.tag for checkpoint in complete if checkpoint.checked == "sizes"]
    notes: list[RenderableType] = []
    if by_checksums:
        notes.append(plain(f"Every file matches its checksum in {', '.join(by_checksums)}."))
    if by_sizes:
        notes.append(plain(f"Only sizes were checked, for want of checksums, in {', '.join(by_sizes)}."))
    return notes


def _checkpoint_tables(checkpoints: list[_CheckpointStatus]) -> list[RenderableType]:
    """Return the checkpoints, and any samples that were skipped up to the latest complete one."""
    headings = ["tag", "complete", "stages x replicas", "position", "skipped samples"]
    tables: list[RenderableType] = [table("Checkpoints", headings, [checkpoint.cells() for checkpoint in checkpoints])]
    complete = [checkpoint for checkpoint in checkpoints if checkpoint.complete]
    if complete and complete[-1].skipped_samples:
        headings = ["step", "source", "position", "row", "replaced by", "cause"]
        tables.append(table("Skipped samples", headings, complete[-1].skipped_samples))
    return tables


def _loss_curve(steps: _StepSummary) -> list[RenderableType]:
    """Return a chart of the finite losses, if there are any, and a count of the others."""
    display: list[RenderableType] = []
    if steps.losses.count:
        display += [plain("Loss", "bold"), steps.losses.chart()]
    if steps.without_loss:
        display.append(plain(f"{steps.without_loss} steps had a loss that isn't finite."))
    return display


def _balance_chart(balance: dict[str, Any] | None) -> list[RenderableType]:
    """Return a bar for each stage's busy share, and the pipeline's idle share and rate."""
    if balance is None:
        return []
    display: list[RenderableType] = [plain(f"\nTime spent computing, in the last {balance['steps']} steps", "bold")]
    for stage, share in enumerate(balance["busy_shares"]):
        bar = ("█" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "·")
        display.append(plain(f"stage {stage:2} |{bar}| {share:4.0%}"))
    summary = f"The pipeline was idle for {balance['idle_share']:.0%} of its passes' time."
    rate = balance["flops_per_second"]
    if rate is not None:
        amount = f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"
        summary += f" All ranks together achieved {amount}."
    return [*display, plain(summary)]


def _evaluation_table(results: list[tuple[int, str, EvaluationMetrics]]) -> list[RenderableType]:
    """Return a table of results, each with its step and its set's name; or nothing if there are none."""
    if not results:
        return []
    own_names = [metric for _, _, result in results for metric in named_metrics(result)]
    figures = ["loss", "perplexity", *dict.fromkeys(own_names)]
    rows = []
    for step, name, result in results:
        values: dict[str, Any] = dict(result)
        rows.append([step, name, *(_rounded(values.get(figure)) for figure in figures)])
    return [table("\nEvaluations", ["step", "set", *figures], rows)]


def _rounded(value: float | None) -> str | float | None:
    """Round to four decimals. None and zero are left for the table to show as they are."""
    if not value:
        return value
    return f"{value:.4f}"
