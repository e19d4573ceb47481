"""`show`, `status` and `export`: what a run has done."""

import itertools
from typing import Any

from rich.text import Text

import ds_pipeline_data as dpd

from ..models import export_model
from ..train.job import Job
from ..train.run_folder import RunFolder
from .output import Report, curve, plain, table

_SHOWN_CHARACTERS = 400


def show(run: str, step: int, full: bool) -> Report:
    folder = RunFolder(run)
    job, state = Job(folder.config()), folder.data_state()
    if state is None or len(job.corpora) < len(job.config.data.sources):
        raise dpd.DataError(f"{run} streams its data, so a step's rows can't be computed. That needs streaming: false.")
    rows, display, only = [], [], next(iter(job.corpora))
    _require_same_data(job, state, only)
    for found in dpd.rows_of_step(state, step):
        name = found.source or only
        if name not in job.corpora:
            raise dpd.DataError(f"step {step} drew from the source {name!r}, which the run's config no longer has.")
        pieces = _decoded(job.corpora[name].train[found.row], job.tokenizer)
        text, trained = (
            "".join(piece for piece, target in pieces if target or everything) for everything in (True, False)
        )
        rows.append({"source": name, "row": found.row, "position": found.position, "text": text, "trained_on": trained})
        shown = Text.assemble(*(plain(piece, "" if target else "dim") for piece, target in pieces))
        cut = not full and len(shown) > _SHOWN_CHARACTERS
        display += [plain(f"\n{name}, row {found.row}", "bold"), shown[:_SHOWN_CHARACTERS] + " [...]" if cut else shown]
    loss = next((line["loss"] for line in folder.metrics() if line["step"] == step), None)
    outcome = "no loss recorded" if loss is None else f"loss {loss:.4f}"
    heading = plain(f"Step {step}: {len(rows)} rows, {outcome}. Dim text is not trained on.")
    return Report({"step": step, "loss": loss, "rows": rows}, [heading, *display])


def _require_same_data(job: Job, state: dict[str, Any], only: str) -> None:
    for name, part in state["source"].get("parts", {only: state["source"]}).items():
        if name in job.corpora and job.corpora[name].counts["rows"] != part["length"]:
            raise dpd.DataError(
                f"the run had {part['length']:,} rows of {name}, and its files now give "
                f"{job.corpora[name].counts['rows']:,}. Put back the files that it trained on."
            )


def _decoded(row: dict[str, Any], tokenizer: Any) -> list[tuple[str, bool]]:
    """Stretches of text, and whether each is trained on. Padding is left out."""
    tokens, positions, labels = (row[name].tolist() for name in ("input_ids", "position_ids", "labels"))
    real = max((place + 1 for place, position in enumerate(positions) if position), default=1)
    # A document's first token is never a target, and goes with the token after it.
    targets = [labels[min(place + (positions[place] == 0), real - 1)] >= 0 for place in range(real)]
    runs = itertools.groupby(zip(tokens, targets, strict=False), lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), target) for target, run in runs]


def status(run: str) -> Report:
    """Also for a plain folder of checkpoints."""
    folder = RunFolder(run)
    found = dpd.list_checkpoints(folder.checkpoints) or dpd.list_checkpoints(folder.path)
    metrics = folder.metrics()
    if not found and not metrics:
        raise dpd.DataError(
            f"{run} has no checkpoints and no metrics.jsonl. Give the output_dir of a run that has started."
        )
    checkpoints = [_about(checkpoint) for checkpoint in found]
    rows = [
        [
            c["tag"],
            "yes" if c["complete"] else f"NO: {c['problem']}",
            _layout(c["layout"]),
            c["position"],
            len(c["skipped_samples"]),
        ]
        for c in checkpoints
    ]
    display: list[Any] = [
        table("Checkpoints", ["tag", "complete", "stages x replicas", "position", "skipped samples"], rows)
    ]
    if skipped := next((c["skipped_samples"] for c in reversed(checkpoints) if c["complete"]), None):
        display.append(table("Skipped samples", ["step", "source", "position", "row", "replaced by", "cause"], skipped))
    if finite := [line for line in metrics if line.get("loss") is not None]:
        display += [plain("Loss", "bold"), curve([line["step"] for line in finite], [line["loss"] for line in finite])]
    if len(finite) < len(metrics):
        display.append(plain(f"{len(metrics) - len(finite)} steps had a loss that isn't finite."))
    evaluated = [(line["step"], name, result) for line in metrics for name, result in line.get("eval", {}).items()]
    if evaluated:
        shown = [
            [step, name, *(r[key] and f"{r[key]:.4f}" for key in ("loss", "perplexity"))]
            for step, name, r in evaluated[-8:]
        ]
        display.append(table("\nEvaluations", ["step", "set", "loss", "perplexity"], shown))
    facts = {"checkpoints": checkpoints, "losses": [[line["step"], line.get("loss")] for line in metrics]}
    return Report(facts, display, int(not all(c["complete"] for c in checkpoints)))


def _about(checkpoint: dpd.Checkpoint) -> dict[str, Any]:
    problem = checkpoint.problem()
    state = {} if problem else checkpoint.data_state()
    return {
        "tag": checkpoint.tag,
        "complete": problem is None,
        "problem": problem,
        "step": checkpoint.step,
        "layout": checkpoint.layout,
        "position": _position(state["source"]) if state else None,
        "skipped_samples": state.get("skipped_samples", []),
    }


def _layout(layout: dict[str, int]) -> str | None:
    return f"{layout['stages']} x {layout['replicas']}" if layout else None


def _position(source: dict[str, Any]) -> str:
    if source["kind"] == "mix":
        return "; ".join(f"{name}: {_position(part)}" for name, part in source["parts"].items())
    if source["kind"] == "indexed":
        return f"sample {source['position']:,}, epoch {source['position'] / source['length']:.2f}"
    if source["kind"] == "shards":
        return f"micro-batch {source['position']:,} of {source['count']} shards"
    return f"batch {source['mark'][1]:,} of pass {source['mark'][0]}"


def export(run: str, destination: str, tag: str | None) -> Report:
    folder = RunFolder(run)
    job = Job(folder.config())
    if (checkpoint := dpd.find_checkpoint(folder.checkpoints, tag)) is None:
        raise dpd.DataError(f"{run} has no checkpoint yet. Export once it has saved one.")
    export_model(checkpoint, job.model_config, destination, job.tokenizer)
    facts = {"checkpoint": checkpoint.tag, "step": checkpoint.step, "folder": destination}
    return Report(facts, [plain(f"Exported {checkpoint.tag} to {destination}.")])
