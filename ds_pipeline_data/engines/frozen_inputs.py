"""Gradients behind frozen layers, whose outputs DeepSpeed takes to need gradients though they don't."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def needing_gradients(values: Any) -> Any:
    """A tensor, or a tuple of them, in which each float tensor needs a gradient. No values are copied."""
    if isinstance(values, tuple):
        return tuple(needing_gradients(value) for value in values)
    is_float = isinstance(values, torch.Tensor) and values.is_floating_point()
    if is_float and torch.is_grad_enabled() and not values.requires_grad:
        return values.detach().requires_grad_()
    return values


def recompute_after_frozen_layers(module: Any) -> None:
    """Under reentrant activation checkpointing, a block whose inputs need no gradient gives its weights none."""
    from deepspeed.runtime.activation_checkpointing.checkpointing import non_reentrant_checkpoint

    checkpoint = module.activation_checkpoint_func
    is_mended = isinstance(checkpoint, partial) and checkpoint.func is _checkpoint
    if checkpoint is not non_reentrant_checkpoint and not is_mended:
        module.activation_checkpoint_func = partial(_checkpoint, checkpoint)


def _checkpoint(checkpoint: Callable[..., Any], block: Callable[..., Any], *inputs: Any) -> Any:
    if not any(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs):
        inputs = needing_gradients(inputs)
    return checkpoint(block, *inputs)
