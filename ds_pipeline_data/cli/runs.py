"""`show`, `status` and `export`: the commands that read a run's folder."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

import ds_pipeline_data as dpd

from ..models import export_model
from ..state.codec import decode_state
from ..state.lookup import dataset_lengths, original_part, position_in_words
from ..train.job import Job
from ..train.metrics import StepMetrics
from ..train.run_folder import RunFolder
from ..train.stop_tokens import ends_of_turn
from .output import Report, curve, plain, table
from .passages import LEGEND, RowText

_SHOWN_EVALUATIONS = 8


# show


def show(run: str, step: int, full: bool) -> Report:
    """The rows of any step, past or future, as text. Unless `full`, long rows are shortened in the display."""
    folder = RunFolder(run)
    job = folder.job(step)
    state = folder.data_state()
    if state is None or len(job.corpora) < len(job.config.data.sources):
        raise dpd.DataError(f"{run} streams its data, so a step's rows can't be computed. That needs streaming: false.")
    # Without a mixture, the state doesn't name its one source.
    default_name = next(iter(job.corpora))
    _require_same_data(job, state, step, default_name)

    rows = []
    display: list[RenderableType] = []
    for sample in dpd.rows_of_step(state, step):
        name = sample.source or default_name
        if name not in job.corpora:
            raise dpd.DataError(f"step {step} drew from the source {name!r}, which the run's config no longer has.")
        text = RowText(job.corpora[name].train[sample.row], job.tokenizer)
        rows.append({"source": name, "row": sample.row, "position": sample.position, **text.facts()})
        display.append(plain(f"\n{name}, row {sample.row}", "bold"))
        display.append(text.marked(full))

    loss = _recorded_loss(folder, step)
    outcome = "no loss recorded" if loss is None else f"loss {loss:.4f}"
    heading = plain(f"Step {step}: {len(rows)} rows, {outcome}. {LEGEND}")
    return Report({"step": step, "loss": loss, "rows": rows}, [heading, *display])


def _require_same_data(job: Job, state: dict[str, Any], step: int, default_name: str) -> None:
    """Raise if a corpus has another number of rows than at `step`, since row numbers would then mean other text."""
    decoded = decode_state(state)
    earlier = [entry.source for entry in decoded.run.history if entry.step < step]
    for part, length in dataset_lengths(earlier[-1] if earlier else decoded.source).items():
        name = part or original_part(decoded.source) or default_name
        if name not in job.corpora:
            continue
        rows = job.corpora[name].counts["rows"]
        if rows != length:
            raise dpd.DataError(
                f"the run had {length:,} rows of {name}, and its files now give {rows:,}. Put back the files "
                "that it trained on."
            )


def _recorded_loss(folder: RunFolder, step: int) -> float | None:
    for metrics in folder.metrics():
        if metrics["step"] == step:
            return metrics["loss"]
    return None


# status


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
        """Its line in the table of checkpoints."""
        complete = "yes" if self.complete else f"NO: {self.problem}"
        if self.complete and not self.finite:
            complete = "yes, but its weights are NOT FINITE"
        layout = None
        if self.layout:
            layout = f"{self.layout['stages']} x {self.layout['replicas']}"
        return [self.tag, complete, layout, self.position, len(self.skipped_samples)]


def status(run: str, verify: bool = False) -> Report:
    """The checkpoints and metrics of a run, or of any folder of checkpoints. A damaged one gives exit code 1.

    With `verify`, every file is read and compared with its checksum.
    """
    folder = RunFolder(run)
    found = dpd.list_checkpoints(folder.checkpoints) or dpd.list_checkpoints(folder.path)
    steps = folder.metrics()
    if not found and not steps:
        raise dpd.DataError(
            f"{run} has no checkpoints and no metrics.jsonl. Give the output_dir of a run that has started."
        )
    checkpoints = [_checkpoint_status(checkpoint, verify) for checkpoint in found]
    divergence = steps[-1].get("diverged") if steps else None
    facts = {
        "checkpoints": [dataclasses.asdict(checkpoint) for checkpoint in checkpoints],
        "losses": [[metrics["step"], metrics.get("loss")] for metrics in steps],
        "diverged": divergence,
    }
    display = _checkpoint_tables(checkpoints)
    if verify:
        display += _verification_notes(checkpoints)
    display += [*_loss_curve(steps), *_evaluation_table(steps)]
    if divergence is not None:
        display.append(plain(f"The run diverged at step {steps[-1]['step']}: {divergence['cause']}."))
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
    """What was checked of the checkpoints in which no damage was found."""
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
    """The checkpoints, and any samples that were skipped up to the latest complete one."""
    headings = ["tag", "complete", "stages x replicas", "position", "skipped samples"]
    tables: list[RenderableType] = [table("Checkpoints", headings, [checkpoint.cells() for checkpoint in checkpoints])]
    complete = [checkpoint for checkpoint in checkpoints if checkpoint.complete]
    if complete and complete[-1].skipped_samples:
        headings = ["step", "source", "position", "row", "replaced by", "cause"]
        tables.append(table("Skipped samples", headings, complete[-1].skipped_samples))
    return tables


def _loss_curve(steps: list[StepMetrics]) -> list[RenderableType]:
    """A chart of the finite losses, if there are any, and a count of the others."""
    numbers = []
    losses = []
    for metrics in steps:
        loss = metrics.get("loss")
        if loss is not None:
            numbers.append(metrics["step"])
            losses.append(loss)
    display: list[RenderableType] = []
    if losses:
        display += [plain("Loss", "bold"), curve(numbers, losses)]
    if len(losses) < len(steps):
        display.append(plain(f"{len(steps) - len(losses)} steps had a loss that isn't finite."))
    return display


def _evaluation_table(steps: list[StepMetrics]) -> list[RenderableType]:
    """The latest evaluations, or nothing if there were none."""
    rows = []
    for metrics in steps:
        for name, result in metrics.get("eval", {}).items():
            rows.append([metrics["step"], name, _rounded(result["loss"]), _rounded(result["perplexity"])])
    if not rows:
        return []
    return [table("\nEvaluations", ["step", "set", "loss", "perplexity"], rows[-_SHOWN_EVALUATIONS:])]


def _rounded(value: float | None) -> str | float | None:
    """To four decimals. None and zero are left for the table to show as they are."""
    if not value:
        return value
    return f"{value:.4f}"


# export


def export(run: str, destination: str, tag: str | None) -> Report:
    """Write the run's model and tokenizer for `from_pretrained`, from the checkpoint `tag` or else the latest."""
    folder = RunFolder(run)
    job = folder.job()
    checkpoint = dpd.find_checkpoint(folder.checkpoints, tag)
    if checkpoint is None:
        raise dpd.DataError(f"{run} has no checkpoint yet. Export once it has saved one.")
    divergence = folder.divergence() if tag is None else None
    if divergence is not None and (checkpoint.step or 0) >= divergence["last_sound_step"]:
        raise dpd.DataError(
            f"{run} diverged, and no sound step followed {checkpoint.tag}, its latest checkpoint. To export that all "
            f"the same, pass --tag {checkpoint.tag}."
        )
    stop_tokens = folder.stop_tokens()
    if stop_tokens is None:
        # The first release recorded none, and had conversations only where the config names their column.
        has_conversations = any(spec.messages is not None for spec in job.config.data.sources.values())
        stop_tokens = ends_of_turn(job.tokenizer) if has_conversations else []
    export_model(checkpoint, job.model_config, destination, job.tokenizer, stop_tokens=stop_tokens)
    facts = {"checkpoint": checkpoint.tag, "step": checkpoint.step, "folder": destination}
    return Report(facts, [plain(f"Exported {checkpoint.tag} to {destination}.")])
