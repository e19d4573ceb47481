"""Whether the pipeline trains as plain torch does, and goes on from a checkpoint as if it had never stopped.

Every rank calls these functions. Each raises `CheckFailed` if the numbers are wrong.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import wrap
from ..storage.checksums import checksum
from .report import CheckFailed
from .tiny_model import (
    STEPS,
    Recipe,
    adamw,
    make_engine,
    make_loader,
    sgd,
    shape_for,
    train_plainly,
    weights_by_layer,
)

_SAVED_STEP = 2
_STEP_SAVED_IN_BACKGROUND = 4
REPORT_IT = "Don't train with this setup. Try the versions in constraints.txt, and report it with the output of --json."


class _Tolerance(NamedTuple):
    """The largest relative differences that rounding explains.

    Attributes:
        loss: Between a step's loss and the plain run's.
        update: Between all that training has added to a weight and what it added in the plain run, by their norm.
        resumed: Between a resumed step's loss and the uninterrupted run's.
    """

    loss: float
    update: float
    resumed: float


def _tolerance(recipe: Recipe, device: torch.device) -> _Tolerance:
    """Return the tolerances for a recipe on a device."""
    # A CPU repeats itself exactly. A GPU may add in any order, and may multiply fp32 as TF32, with 10 bits.
    is_cpu = device.type == "cpu"
    if recipe.is_mixed:
        return _Tolerance(loss=2e-2, update=0.1, resumed=0.0 if is_cpu else 2e-3)
    if is_cpu:
        return _Tolerance(loss=1e-4, update=1e-3, resumed=0.0)
    return _Tolerance(loss=5e-3, update=3e-2, resumed=5e-4)


def train_in_fp32() -> dict[str, float]:
    """Train from a loader with a worker process. Returns the largest differences from the plain run."""
    recipe = Recipe(sgd)
    engine = make_engine(recipe)
    with wrap(make_loader(workers=1), engine, heartbeat=False) as data:
        losses = [engine.train_batch(data_iter=data).item() for _ in data.steps(max_steps=STEPS)]
    return _compare_with_plain_run(recipe, engine, losses)


def train_with_zero_bubble(is_mixed: bool) -> dict[str, float]:
    """Train under that schedule. Returns the largest differences from the plain run."""
    recipe = Recipe(sgd, is_mixed=is_mixed)
    engine = make_engine(recipe)
    with wrap(make_loader(), engine, heartbeat=False, pipeline_schedule="zero_bubble") as data:
        losses = [engine.train_batch(data_iter=data).item() for _ in data.steps(max_steps=STEPS)]
    return _compare_with_plain_run(recipe, engine, losses)


def resume_with_dropout(folder: str) -> float:
    """Save in both ways, and resume from each in a fresh engine. Returns the largest difference in a loss."""
    recipe = Recipe(adamw, dropout=0.3)
    losses = _train_and_save(make_engine(recipe), folder, shuffle=True)
    return _resume(recipe, folder, losses, shuffle=True)


def train_in_bf16(folder: str | None) -> dict[str, Any]:
    """Train with bf16, ZeRO-1 and tied weights; and, if there is a folder, resume.

    Returns the largest differences from the plain run, and under "weights" a checksum of each of this rank's.
    """
    recipe = Recipe(sgd, is_mixed=True)
    engine = make_engine(recipe)
    losses = _train_and_save(engine, folder, shuffle=False)
    if folder is not None:
        _resume(recipe, folder, losses, shuffle=False)
    weights = {layer: checksum(weight.numpy().tobytes()) for layer, weight in weights_by_layer(engine.module).items()}
    return {**_compare_with_plain_run(recipe, engine, losses), "weights": weights}


def _train_and_save(engine: Any, folder: str | None, *, shuffle: bool) -> list[float]:
    torch.manual_seed(dist.get_rank())
    losses = []
    with wrap(make_loader(shuffle=shuffle), engine, seed=0, heartbeat=False) as data:
        for step in data.steps(max_steps=STEPS):
            losses.append(engine.train_batch(data_iter=data).item())
            if folder is not None and step.number in (_SAVED_STEP, _STEP_SAVED_IN_BACKGROUND):
                data.save_checkpoint(folder, wait=step.number == _SAVED_STEP)
    return losses


def _resume(recipe: Recipe, folder: str, whole: list[float], *, shuffle: bool) -> float:
    engine = make_engine(recipe)
    # Dropout is right only if the checkpoint brings back the device's generator.
    torch.manual_seed(dist.get_world_size() + dist.get_rank())
    resumed = {}
    with wrap(make_loader(shuffle=shuffle), engine, seed=0, heartbeat=False) as data:
        for saved in (_STEP_SAVED_IN_BACKGROUND, _SAVED_STEP):
            data.load_checkpoint(folder, tag=f"global_step{saved}")
            resumed[saved] = [engine.train_batch(data_iter=data).item() for _ in data.steps(max_steps=STEPS)]
    differences = {saved: _largest_difference(losses, whole[saved:]) for saved, losses in resumed.items()}
    for saved in sorted(resumed):
        if differences[saved] > _tolerance(recipe, engine.device).resumed:
            how = "a save" if saved == _SAVED_STEP else "a background save"
            raise CheckFailed(
                f"after {how} at step {saved}, the losses are {_listed(resumed[saved])}. Without the interruption they "
                f"were {_listed(whole[saved:])}.",
                REPORT_IT,
            )
    return max(differences.values())


def _compare_with_plain_run(recipe: Recipe, engine: Any, losses: list[float]) -> dict[str, float]:
    plain = train_plainly(recipe, shape_for(dist.get_world_size()))
    tolerance = _tolerance(recipe, engine.device)
    loss_difference = _largest_difference(losses, plain.losses)
    if loss_difference > tolerance.loss:
        raise CheckFailed(f"the losses are {_listed(losses)}. Plain torch gives {_listed(plain.losses)}.", REPORT_IT)
    update_difference = 0.0
    for layer, weight in weights_by_layer(engine.module).items():
        update = plain.after[layer] - plain.before[layer]
        difference = float((weight - plain.after[layer]).norm() / update.norm())
        if math.isnan(difference) or difference > tolerance.update:
            raise CheckFailed(f"layer {layer}'s update is {difference:.1%} away from plain torch's.", REPORT_IT)
        update_difference = max(update_difference, difference)
    return {"loss": loss_difference, "update": update_difference}


def _largest_difference(losses: list[float], expected: list[float]) -> float:
    """Return the largest relative difference, or infinity if a step is missing or a loss isn't finite."""
    if len(losses) != len(expected) or not all(map(math.isfinite, losses + expected)):
        return math.inf
    return max(abs(loss - right) / right for loss, right in zip(losses, expected, strict=True))


def _listed(losses: list[float]) -> str:
    return ", ".join(f"{loss:.7g}" for loss in losses)
