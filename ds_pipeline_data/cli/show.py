"""`show`: what a step trained on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType

import ds_pipeline_data as dpd

from ..state.codec import decode_state
from ..state.lookup import Row, dataset_lengths, original_part
from ..train.job.job import Job
from ..train.run.folder import RunFolder
from ..train.run.launches import Launch, launch_of
from ..train.run.stored_job import job_of
from .micro_batches import describe_micro_batch
from .output import Report, plain, table
from .passages import LEGEND, text_of
from .replay import ReplayedStep, replay_step

_IF_CORRECTED = " If they are unchanged, an upgrade has corrected the rows, and only the earlier release can show them."


def show(run: str, step: int, full: bool, overrides: Sequence[str] = ()) -> Report:
    """Return the rows and shapes of any step, past or future, and a corpus's text.

    Unless `full`, long rows are shortened.

    A step that has been trained is read under the settings that it had, and refused unless it has its recorded digest.
    `overrides` say where files are now, or how to read them.
    """
    folder = RunFolder(run)
    launches = folder.launches()
    if not launches:
        raise dpd.DataError(folder.why_no_run())
    launch = launch_of(launches, step)
    if launch is None:
        raise dpd.DataError(
            f"{run} has the settings of its steps from {launches[0].step + 1} on. For step {step}, give the output_dir "
            "that its first checkpoint was copied from."
        )
    job = job_of(launch, launches[-1], reads_data=True, overrides=overrides)
    if launch.data_state is None or job.config.data.has_streams:
        raise dpd.DataError(f"{run} streams its data, so a step's rows can't be computed. That needs streaming: false.")
    recorded: Mapping[str, Any] = next((metrics for metrics in folder.metrics() if metrics["step"] == step), {})
    checkpoints = dpd.list_checkpoints(
        os.path.abspath(folder.checkpoints) if isinstance(folder.checkpoints, Path) else folder.checkpoints
    )

    # Relative paths, in a factory's arguments too, mean what they meant to the run.
    directory = launch.working_directory
    with contextlib.chdir(directory) if directory and os.path.isdir(directory) else contextlib.nullcontext():
        _open_corpora(job, launch)
        if recorded:
            _require_same_lengths(job, launch, step)
        if step <= launch.data_state["step"]:
            # Nothing can be replayed from a later state, but its history has the rows' numbers.
            return _report(job, step, recorded, dpd.rows_of_step(launch.data_state, step), None, full)
        try:
            replayed = replay_step(job, launch, checkpoints, step, is_trained=bool(recorded))
        except dpd.ResumeError as error:
            raise _other_data_error(
                job, launch, step, f"its place in the data can't be found again ({error})"
            ) from None
        if recorded.get("data_digest") not in (None, replayed.digest):
            raise _other_data_error(job, launch, step, "the data now gives other micro-batches than it trained on")
        return _report(job, step, recorded, replayed.rows, replayed, full)


def _open_corpora(job: Job, launch: Launch) -> None:
    """Open the job's corpora, and say how a remedy for what can't be read is given to this command."""
    try:
        _ = job.corpora
    except dpd.DataError as error:
        raise dpd.DataError(
            f"{error}\nThis step is read under the settings of its own launch, after step {launch.step}. Give "
            f"another as an override, as in data.sources.{_first_source(job)}.KEY=VALUE."
        ) from None


def _require_same_lengths(job: Job, launch: Launch, step: int) -> None:
    """Raise if a corpus has another number of rows than at `step`, since row numbers would then mean other text."""
    assert launch.data_state is not None
    decoded = decode_state(launch.data_state)
    earlier = [entry.source for entry in decoded.run.history if entry.step < step]
    for part, length in dataset_lengths(earlier[-1] if earlier else decoded.source).items():
        name = part or original_part(decoded.source) or _first_source(job)
        if name not in job.corpora:
            continue
        rows = job.corpora[name].counts["rows"]
        if rows != length:
            raise dpd.DataError(
                f"step {step} can't be shown: the run had {length:,} rows of {name}, and its files now give {rows:,}. "
                f"Put back the files that it trained on.{_IF_CORRECTED if launch.is_migrated else ''}"
            )


def _first_source(job: Job) -> str:
    """Without a mixture, the state doesn't name its one source."""
    return next(iter(job.config.data.sources))


def _other_data_error(job: Job, launch: Launch, step: int, finding: str) -> dpd.DataError:
    data = job.config.data
    sources = ", ".join(f"{name} ({spec.factory or spec.path})" for name, spec in data.sources.items())
    message = f"step {step} can't be shown: {finding}. Put back the files and the code that it had, of {sources}."
    if data.has_factories:
        message += " If they are unchanged, the source has randomness that can't be seeded"
        if launch.replicas > 1 and data.shards is None:
            message += f", or is split among {launch.replicas} replicas, which only data.shards can make again"
        message += "."
    elif launch.is_migrated:
        message += _IF_CORRECTED
    return dpd.DataError(message)


def _report(
    job: Job, step: int, recorded: Mapping[str, Any], rows: list[Row] | None, replayed: ReplayedStep | None, full: bool
) -> Report:
    listing = _list_rows(job, step, rows or [], full)
    loss = recorded.get("loss")
    is_verified = replayed is not None and recorded.get("data_digest") is not None
    facts = {"step": step, "loss": loss, "verified": is_verified, **listing.facts}

    amount = "rows without numbers, since the source orders itself" if rows is None else f"{len(rows)} rows"
    outcome = "no loss recorded" if loss is None else f"loss {loss:.4f}"
    legend = f" {LEGEND}" if job.corpora else ""
    display: list[RenderableType] = [plain(f"Step {step}: {amount}, {outcome}.{legend}")]
    if recorded and not is_verified:
        display.append(plain("The run has no digest of this step, so these rows are as the files give them now."))
    display += listing.display
    if replayed is not None:
        shapes = _list_shapes(replayed, job.training_options())
        facts.update(shapes.facts)
        display += shapes.display
    return Report(facts, display)


def _list_rows(job: Job, step: int, rows: list[Row], full: bool) -> Report:
    """Return a corpus's rows with their text, and a factory's by their numbers."""
    facts = []
    display: list[RenderableType] = []
    without_text = []
    for sample in rows:
        name = sample.source or _first_source(job)
        row = {"source": name, "row": sample.row, "position": sample.position}
        if name in job.corpora:
            text = text_of(job.corpora[name].train[sample.row], job.tokenizer)
            row.update(text.facts())
            display += [plain(f"\n{name}, row {sample.row}", "bold"), text.marked(full)]
        elif job.config.data.has_factories:
            without_text.append([name, sample.row, sample.position])
        else:
            raise dpd.DataError(f"step {step} drew from the source {name!r}, which the run's config no longer has.")
        facts.append(row)
    if without_text:
        display.append(table("\nRows", ["source", "row", "position"], without_text))
    return Report({"rows": facts}, display)


def _list_shapes(replayed: ReplayedStep, options: Mapping[str, Any]) -> Report:
    """Return each micro-batch's tensors. In the display, one line stands for all in which a tensor is alike."""
    facts = []
    counts: dict[tuple[str, object, str], int] = {}
    for micro_batch in replayed.micro_batches:
        parts = describe_micro_batch(micro_batch, options)
        facts.append({place: dataclasses.asdict(part) for place, part in parts.items()})
        for place, part in parts.items():
            line = (place, part.field, part.value)
            counts[line] = counts.get(line, 0) + 1
    lines = [[*line, count] for line, count in counts.items()]
    return Report({"micro_batches": facts}, [table("\nMicro-batches", ["place", "field", "value", "how many"], lines)])
