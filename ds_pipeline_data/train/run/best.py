"""The best evaluation of a run, by the figure that `checkpoint.best` names."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...errors import DataError
from ..config.changes import Change
from ..config.schema import Checkpointing

# What `--tag` and `checkpoint.start_from` take in the place of a checkpoint's tag.
BEST_TAG = "best"

# Besides the set's own keys, those that change what an evaluation's figures mean.
_KEYS_OF_EVERY_SET = (
    "checkpoint.best",
    "checkpoint.best_mode",
    "eval.max_samples",
    "eval.metrics",
    "data.sequence_length",
    "data.chat_template",
    "data.end_token",
    "data.labels",
    "data.loss_terms",
    "data.prepare",
    "objective",
)


@dataclass(frozen=True)
class Best:
    """A step's figure, such as 2.31 for "held_out.loss"."""

    figure: str
    step: int
    value: float


def split_figure(figure: str, sets: Iterable[str]) -> tuple[str, str] | None:
    """Return the set's name and the metric's in "SET.NAME", or None if it begins with none of `sets`.

    Both may have dots.
    """
    for name in sorted(sets, key=len, reverse=True):
        if figure.startswith(f"{name}."):
            return name, figure.removeprefix(f"{name}.")
    return None


def improvement(
    checkpointing: Checkpointing, best: Best | None, step: int, results: Mapping[str, Mapping[str, object]]
) -> Best | None:
    """Return this step's figure, if it is better than `best`. Of two equal ones the earlier stays the best.

    Raises:
        DataError: If the results have no such figure.
    """
    figure = checkpointing.best
    if figure is None:
        return None
    figures = {f"{name}.{metric}": value for name, result in results.items() for metric, value in result.items()}
    if figure not in figures:
        raise DataError(f"checkpoint.best is {figure!r}, which no evaluation gives. Use one of {', '.join(figures)}.")
    value = figures[figure]
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    sign = 1 if checkpointing.best_mode == "min" else -1
    if best is not None and sign * value >= sign * best.value:
        return None
    return Best(figure, step, value)


def makes_incomparable(change: Change, figure: str) -> bool:
    """Return True if, after this change, a figure can't be compared with its earlier values."""
    if any(change.key == key or change.key.startswith(f"{key}.") for key in _KEYS_OF_EVERY_SET):
        return True
    for section in ("eval.sets.", "data.sources."):
        if change.key.startswith(section):
            name, _, key = change.key.removeprefix(section).partition(".")
            return figure.startswith(f"{name}.") and key.partition(".")[0] not in ("weight", "epochs")
    return False
