"""Noticing that a run has diverged, and saying how to go on.

Weights can be finite, and yet so large that nothing finite follows from them. So a checkpoint is trusted only once a
*good* step has followed it: one whose loss was finite, whose update was applied, and which left finite weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ds_pipeline_data as dpd

from ..config.schema import Config
from .metrics import StepMetrics

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# Halving a loss scale from 2^32 down to 1 takes fewer.
_MAX_OVERFLOWS_IN_A_ROW = 50


class DivergenceError(dpd.DataError):
    """The loss or the weights are no longer finite. The engine's state is not worth saving."""


@dataclass
class Health:
    """What is known of the steps so far. It is the same on every rank, and is saved with each checkpoint."""

    # Checkpoints of earlier steps than this can be trusted.
    last_sound_step: int
    # The steps since then, which fp16 has skipped.
    overflows: int = 0


class DivergenceCheck:
    """Judges each step, alike on every rank, and keeps `health` up to date. Make it after the resume."""

    def __init__(self, engine: PipelineEngine, data: dpd.PipelineData, health: Health) -> None:
        self._engine = engine
        self._data = data
        self._health = health
        self._skipped_steps = engine.skipped_steps
        # Looking at the weights costs a pass over them, so it is done only before a save and for the step after one.
        self._follows_checkpoint = True
        scaler = getattr(engine.optimizer, "loss_scaler", None)
        if scaler is not None and hasattr(scaler, "raise_error_at_min_scale"):
            # Or ZeRO would end a run of overflows with a bare exception, from the middle of a step.
            scaler.raise_error_at_min_scale = False

    def judge(self, metrics: StepMetrics, will_save: bool) -> str | None:
        """Return why the step just taken shows that the run has diverged, or None.

        One that was skipped is marked so.
        """
        was_skipped = self._engine.skipped_steps > self._skipped_steps
        self._skipped_steps = self._engine.skipped_steps
        if was_skipped:
            metrics["overflow"] = True
            self._follows_checkpoint |= will_save
            self._health.overflows += 1
            if self._health.overflows < _MAX_OVERFLOWS_IN_A_ROW:
                return None
            return f"the gradients of {self._health.overflows} steps in a row have overflowed"
        if not _is_finite(metrics["loss"]):
            return f"the loss is {metrics['loss']}"
        if (will_save or self._follows_checkpoint) and not self._data.weights_are_finite():
            return "the weights, buffers or optimizer state are no longer finite"
        for name, result in metrics.get("eval", {}).items():
            # In fp16 a single row can overflow, which training would only skip.
            if not _is_finite(result["loss"]) and not self._engine.fp16_enabled():
                return f"the loss on {name} is {result['loss']}"
        self._follows_checkpoint = will_save
        self._health.last_sound_step = metrics["step"]
        self._health.overflows = 0
        return None


def _is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)


def advice(config: Config, tag: str | None, last_sound_step: int, step: int) -> str:
    """Return how to go on from a divergence at `step`.

    `tag` is the trusted checkpoint that is now the latest, if any.
    """
    if tag is None:
        rate = f"train.lr than {config.train.lr:g}"
        if "optimizer" in config.deepspeed or "scheduler" in config.deepspeed:
            rate = "learning rate in the deepspeed section"
        return f"No checkpoint is known to be from before that. Start again in another output_dir, with a lower {rate}."
    # The last good step's update may be what did the harm.
    skips = _with_skip(config.data.skip_steps, last_sound_step, step)
    lines = [
        f"Resume from the last good checkpoint, {tag}, which is now the latest. Run the same command with this added:",
        f"  'data.skip_steps={str(skips).replace(' ', '')}' to leave out the data of steps {last_sound_step} to {step}",
    ]
    if "scheduler" not in config.deepspeed:
        lines.append(f"  or 'train.lr_scale={config.train.lr_scale / 2:g}', or less, to lower the learning rate")
    return "\n".join(lines)


def _with_skip(skips: list[list[int]], first: int, last: int) -> list[list[int]]:
    """Return `skips`, extended past the data that steps `first` to `last` got. Skips among them merge into it."""
    others = []
    skipped_among = 0
    for start, end in skips:
        if first <= start <= last:
            skipped_among += end - start + 1
        else:
            others.append([start, end])
    return sorted([*others, [first, last + skipped_among]])
