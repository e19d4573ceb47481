"""The optimizer and scheduler that a run has unless its `deepspeed` section names others, and their settings."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from .config.schema import Train
from .schedule import Schedule

# The entries of a parameter group that are no settings of the user's: its members, a count, and how its state is held.
_NOT_SETTINGS = ("params", "param_names", "step", "fused", "foreach", "capturable")


def parameter_groups(module: nn.Module) -> list[dict[str, Any]]:
    """Return the matrices, which get weight decay, and then the biases and norms, which don't.

    Neither group is empty.
    """
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in module.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = []
    if matrices:
        groups.append({"params": matrices})
    if others:
        groups.append({"params": others, "weight_decay": 0.0})
    return groups


def build_optimizer(groups: list[dict[str, Any]], train: Train, on_host: bool = False) -> torch.optim.Optimizer:
    """Return the run's AdamW. `on_host` says that DeepSpeed will offload it."""
    betas = (train.betas[0], train.betas[1])
    # On a CPU, torch's default passes over the state several times, and makes temporary copies of its size.
    fused = True if on_host else None
    return torch.optim.AdamW(groups, lr=train.lr, betas=betas, weight_decay=train.weight_decay, fused=fused)


def build_scheduler(train: Train, total_steps: int | None, optimizer: torch.optim.Optimizer) -> LambdaLR:
    """Return the run's scheduler.

    Once the data's length and position are known, `put_in_force` gives it its schedule.
    """
    return LambdaLR(optimizer, _rate_function(Schedule(train, train.decay_steps or total_steps)))


def _rate_function(schedule: Schedule) -> Callable[[int], float]:
    # A plain function. Of any other callable, such as a partial, the scheduler would save the attributes in its state.
    return lambda done: schedule.train.lr_scale * schedule.factor(done)


def group_settings(engine: Any) -> list[dict[str, Any]]:
    """Return the rate, betas, weight decay and so on of each of this rank's parameter groups."""
    return [
        {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        for group in engine.basic_optimizer.param_groups
    ]


def put_in_force(engine: Any, settings: list[dict[str, Any]], schedule: Schedule | None) -> None:
    """Give the optimizer the file's settings in place of a checkpoint's, and bring the scheduler to the next step.

    Args:
        engine: One whose scheduler has been neither stepped nor loaded.
        settings: What `group_settings` gave before anything was loaded.
        schedule: None if the scheduler is one that the `deepspeed` section names.
    """
    groups = engine.basic_optimizer.param_groups
    for group, own_settings in zip(groups, settings, strict=True):
        group.update(own_settings)
    scheduler = engine.lr_scheduler
    if scheduler is None:
        return
    # The engine doesn't move the schedule on after a step that fp16 has skipped.
    done = engine.global_steps - engine.skipped_steps
    with warnings.catch_warnings():
        # torch takes a scheduler that steps before its optimizer has for a mistake.
        warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
        if schedule is None:
            _replay(scheduler, done, engine.train_batch_size())
        else:
            scheduler.lr_lambdas = [_rate_function(schedule)] * len(groups)
            scheduler.last_epoch = done - 1
            scheduler.step()


def _replay(scheduler: Any, steps: int, batch_size: int) -> None:
    """Step a scheduler as the engine would have, since some work out each rate from the one before."""
    for _ in range(steps):
        try:
            scheduler.step()
        except TypeError:
            scheduler.step(batch_size)
