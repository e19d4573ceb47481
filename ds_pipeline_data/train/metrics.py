"""The lines of a run's `metrics.jsonl`, in which a number that isn't finite is stored as null."""

import json
import math
from typing import NotRequired, TypedDict, cast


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


class StepMetrics(TypedDict):
    """One line of the file."""

    step: int
    loss: float | None
    epoch: int
    lr: float
    # Those that were trained on, over all replicas.
    tokens: int
    tokens_per_second: float
    data_wait_share: float
    # By the set's name. Only step 1 can have the first.
    eval_at_start: NotRequired[dict[str, EvaluationMetrics]]
    eval: NotRequired[dict[str, EvaluationMetrics]]
    # Only if the gradients overflowed, so that the step changed no weight.
    overflow: NotRequired[bool]
    diverged: NotRequired[Divergence]


def format_line(metrics: StepMetrics) -> str:
    """Strict JSON, with its line break."""
    return json.dumps(_without_non_finite(metrics)) + "\n"


def parse_lines(text: str) -> list[StepMetrics]:
    """The steps in a file's text. A line that isn't one, as when a kill has torn it, is left out."""
    steps = []
    for line in text.splitlines():
        try:
            metrics = json.loads(line)
        except ValueError:
            continue
        if isinstance(metrics, dict) and "step" in metrics:
            steps.append(cast(StepMetrics, metrics))
    return steps


def _without_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_non_finite(child) for name, child in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
