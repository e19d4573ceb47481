"""The optimizer and the learning-rate schedule that a run has unless its `deepspeed` section names others."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from .schema import Train


def parameter_groups(module: nn.Module) -> list[dict[str, Any]]:
    """The matrices, which get weight decay, and then the biases and norms, which don't. Neither group is empty."""
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in module.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = []
    if matrices:
        groups.append({"params": matrices})
    if others:
        groups.append({"params": others, "weight_decay": 0.0})
    return groups


def build_optimizer(groups: list[dict[str, Any]], train: Train, on_host: bool = False) -> torch.optim.Optimizer:
    """The run's AdamW. `on_host` says that DeepSpeed will offload it."""
    betas = (train.betas[0], train.betas[1])
    # On a CPU, torch's default passes over the state several times, and makes temporary copies of its size.
    fused = True if on_host else None
    return torch.optim.AdamW(groups, lr=train.lr, betas=betas, weight_decay=train.weight_decay, fused=fused)


def build_scheduler(train: Train, total_steps: int | None, optimizer: torch.optim.Optimizer) -> LambdaLR:
    # A plain function. Of any other callable, such as a partial, the scheduler would save the attributes in its state.
    return LambdaLR(optimizer, lambda done: train.lr_scale * learning_rate_factor(train, total_steps, done))


def learning_rate_factor(train: Train, total_steps: int | None, done: int) -> float:
    """The share of `train.lr` for the step that follows `done` steps: a linear warm-up, and then the decay."""
    step = done + 1
    if step <= train.warmup_steps:
        return step / train.warmup_steps
    if train.decay == "none":
        return 1.0
    last_step = train.decay_steps or total_steps or 0
    decay_length = max(1, last_step - train.warmup_steps)
    progress = min(1.0, (step - train.warmup_steps) / decay_length)
    if train.decay == "linear":
        remaining = 1 - progress
    else:
        remaining = (1 + math.cos(math.pi * progress)) / 2
    return train.final_lr_ratio + (1 - train.final_lr_ratio) * remaining
