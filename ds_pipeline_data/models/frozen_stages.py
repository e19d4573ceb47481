"""Training any `PipelineModule` of which some parameters, or whole stages, are frozen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..distributed.job import from_every_rank
from ..engines.records import PLACEHOLDERS
from ..errors import DataError
from .name_patterns import matching_names

if TYPE_CHECKING:
    from deepspeed.pipe import PipelineModule


def trainable_groups(module: PipelineModule, groups: Iterable[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    """Return parameter groups with which DeepSpeed trains a partly frozen module. Call it on every rank.

    DeepSpeed needs an optimizer on every stage, under ZeRO with as many groups on each, and runs a backward pass on
    each. So frozen parameters and empty groups are dropped, and a stage that then has too few groups gets further
    ones, each with a *placeholder*: a parameter of the module that nothing uses, and that checkpoints ignore. The first
    stage's outputs are made to take gradients.

    Args:
        module: This rank's part of the model, before `deepspeed.initialize`.
        groups: Its parameter groups, as a torch optimizer takes them. By default one, of all its parameters.

    Raises:
        DataError: On every rank, if no stage has anything to train.

    Example:
        On each of two ranks:

        >>> import deepspeed, torch
        >>> deepspeed.init_distributed()
        >>> config = model_config(None, {"model_type": "gpt2", "n_layer": 2, "n_embd": 48})
        >>> module = pipeline_module(split_model(config), stages=2, freeze=["wte", "wpe", "h.0"])
        >>> optimizer = torch.optim.AdamW(trainable_groups(module))
    """
    if groups is None:
        groups = [{"params": module.parameters()}]
    trained = []
    for group in groups:
        parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
        if parameters:
            trained.append({**group, "params": parameters})
    most = max(from_every_rank(lambda: len(trained), "counting the parameter groups"))
    if most == 0:
        raise DataError("every parameter of the model is frozen, so there is nothing to train. Freeze fewer.")
    while len(trained) < most:
        trained.append({"params": [_add_placeholder(module)]})
    if module.stage_id == 0 and module.num_stages > 1:
        module.register_forward_hook(lambda _module, _inputs, outputs: _needing_gradients(outputs))
    return trained


def _needing_gradients(values: Any) -> Any:
    """Return a tensor, or a tuple of them, in which each float tensor needs a gradient. No values are copied.

    DeepSpeed takes a stage's outputs to need gradients, even if all its layers are frozen.
    """
    if isinstance(values, tuple):
        return tuple(_needing_gradients(value) for value in values)
    is_float = isinstance(values, torch.Tensor) and values.is_floating_point()
    if is_float and torch.is_grad_enabled() and not values.requires_grad:
        return values.detach().requires_grad_()
    return values


def _add_placeholder(module: PipelineModule) -> nn.Parameter:
    """Add an unused parameter to `module`, and return it. ZeRO saves only parameters whose names it knows."""
    from deepspeed.accelerator import get_accelerator

    if not hasattr(module, PLACEHOLDERS):
        module.add_module(PLACEHOLDERS, nn.ParameterList())
    # ZeRO gives each replica a share of each group.
    size = 2 * module.topology().get_dim("data")
    placeholder = nn.Parameter(torch.zeros(size, device=get_accelerator().device_name(module.local_rank)))
    getattr(module, PLACEHOLDERS).append(placeholder)
    return placeholder


def freeze_parameters(module: PipelineModule, patterns: Sequence[str]) -> None:
    """Freeze the parameters that match any of `patterns`, and leave all frozen ones out of checkpoints.

    Call it on every rank, before building the optimizer. It is for a module of your own: `pipeline_module` has
    `freeze=`, which takes the names of the unsplit model.

    Args:
        module: This rank's part of the model.
        patterns: Of the module's names for its parameters, which begin with their layer's index, as "3.linear.weight"
            does. A pattern has a shell's wildcards, and matches any run of whole parts of a name.

    Raises:
        DataError: On every rank, if a pattern matches nothing on any stage.

    Example:
        On each of two ranks:

        >>> import deepspeed, torch
        >>> deepspeed.init_distributed()
        >>> module = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(4)], num_stages=2)
        >>> freeze_parameters(module, ["[01]", "bias"])
    """
    own = dict(module.named_parameters(remove_duplicate=False))
    names_by_rank = from_every_rank(lambda: list(own), "listing the parameters")
    all_names = [name for names in names_by_rank for name in names]
    for name in matching_names(patterns, all_names) & own.keys():
        own[name].requires_grad_(False)
    module.exclude_frozen_parameters = True
