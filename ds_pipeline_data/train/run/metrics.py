"""The lines of a run's `metrics.jsonl`, in which a number that isn't finite is stored as null."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ...errors import DataError
from ...storage.store import Store

# The metrics of every evaluation. The user's own stand beside them.
OWN_FIGURES = ("loss", "perplexity", "samples")


class EvaluationMetrics(TypedDict):
    """The result on one evaluation set."""

    loss: float | None
    perplexity: float | None
    samples: int


class Divergence(TypedDict):
    """Why a run ended at a step."""

    cause: str
    # Checkpoints of this step and later aren't to be trusted.
    last_sound_step: int


class SourceMetrics(TypedDict):
    """What one source of a mixture gave to a step."""

    loss: float | None
    # One of these, as in `StepMetrics`.
    tokens: NotRequired[int]
    pairs: NotRequired[int]
    examples: NotRequired[int]
    terms: NotRequired[float]


class Generated(TypedDict):
    """The model's answer to one of `eval.generate.prompts`."""

    prompt: Any
    # Without the token at which it stopped, which `token_ids` has.
    text: str
    token_ids: list[int]


class StepMetrics(TypedDict):
    """One line of the file. An objective's metrics stand beside these."""

    step: int
    loss: float | None
    epoch: int
    lr: float
    data_wait_share: float
    # `Step.digest`, by which `show` knows the step's data again.
    data_digest: NotRequired[str | None]
    # Those that were trained on, over all replicas: in this step, and in the run so far. Only with loss terms.
    tokens: NotRequired[int]
    tokens_per_second: NotRequired[float]
    total_tokens: NotRequired[int]
    # In their place, if the objective's loss terms are pairs, whole examples, or counted in its own way.
    pairs: NotRequired[int]
    pairs_per_second: NotRequired[float]
    examples: NotRequired[int]
    examples_per_second: NotRequired[float]
    terms: NotRequired[float]
    terms_per_second: NotRequired[float]
    # Where rows are padded: the share of the step's positions that this has filled.
    padding_share: NotRequired[float]
    # Before clipping.
    grad_norm: NotRequired[float | None]
    # For a mixture of experts, as in `Measurement`. The first is part of `loss`.
    aux_loss: NotRequired[float | None]
    expert_balance: NotRequired[float]
    # In bytes, of the rank that has held the most since the launch.
    peak_memory: NotRequired[int]
    # As in `Measurement`: each stage's share of the passes' time that it computed, and the rest on average.
    busy_shares: NotRequired[list[float]]
    idle_share: NotRequired[float]
    # The model's floating-point operations over the whole step's time, for all ranks together.
    flops_per_second: NotRequired[float]
    # For a mixture, those that the step drew on.
    sources: NotRequired[dict[str, SourceMetrics]]
    # By the set's name. Only a launch's first step can have the first.
    eval_at_start: NotRequired[dict[str, EvaluationMetrics]]
    eval: NotRequired[dict[str, EvaluationMetrics]]
    generated_at_start: NotRequired[list[Generated]]
    generated: NotRequired[list[Generated]]
    # Only if the gradients overflowed, so that the step changed no weight.
    overflow: NotRequired[bool]
    diverged: NotRequired[Divergence]


# No metric of an objective's may have one of these.
RESERVED_NAMES = frozenset({*StepMetrics.__annotations__, *OWN_FIGURES})


def named_metrics(result: EvaluationMetrics) -> dict[str, Any]:
    """Return the user's own metrics in an evaluation set's result."""
    return {name: value for name, value in result.items() if name not in OWN_FIGURES}


def monitor_figures(metrics: StepMetrics) -> dict[str, float]:
    """Return a step's finite metrics by their names in DeepSpeed's monitors. The engine sends the loss and the rate."""
    figures = {
        "Train/Samples/grad_norm": metrics.get("grad_norm"),
        "Train/Samples/total_tokens": metrics.get("total_tokens"),
        "Train/Samples/peak_memory": metrics.get("peak_memory"),
        "Train/Samples/idle_share": metrics.get("idle_share"),
        "Train/Samples/flops_per_second": metrics.get("flops_per_second"),
        "Train/Samples/aux_loss": metrics.get("aux_loss"),
        "Train/Samples/expert_balance": metrics.get("expert_balance"),
    }
    of_objective: dict[str, Any] = {name: value for name, value in metrics.items() if name not in RESERVED_NAMES}
    figures |= {f"Train/Samples/{name}": value for name, value in of_objective.items()}
    for name, source in metrics.get("sources", {}).items():
        # The CSV monitor names a file by the last part alone.
        figures[f"Train/Sources/{name}_source_loss"] = source["loss"]
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}


def format_line(metrics: StepMetrics) -> str:
    """Return a step as a line of strict JSON, with its line break."""
    return json.dumps(_without_non_finite(metrics)) + "\n"


def read_lines(store: Store, name: str) -> Iterator[bytes]:
    """Yield a file's lines one at a time, so that memory doesn't grow with the run; or none if there is no file."""
    try:
        if isinstance(store.location, Path):
            with (store.location / name).open("rb") as file:
                yield from file
        else:
            with tempfile.TemporaryFile() as copy:
                store.stream(name, copy.write)
                copy.seek(0)
                yield from copy
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise DataError(f"{store.location}/{name} can't be read: {error.strerror}. Check its permissions.") from None


def parse_line(line: bytes) -> StepMetrics | None:
    """Return the step in a line, or None if it isn't one, as when a kill has torn it."""
    try:
        metrics = json.loads(line)
    except ValueError:
        return None
    return cast(StepMetrics, metrics) if isinstance(metrics, dict) and "step" in metrics else None


def _without_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_non_finite(child) for name, child in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
