"""Adding a module's adapters to its weights."""

from typing import Any

import torch
from torch import nn

from .extras import import_extra

_BLOCK_ELEMENTS = 2**18


def merged(module: Any) -> nn.Module:
    """Return the module inside peft's wrappers, with their adapters or trained rows added to its weights in place.

    The sums are taken in float32, in which the result may be left.
    """
    peft = import_extra("peft", "merging adapters")
    if isinstance(module, peft.utils.TrainableTokensWrapper):
        module = module.token_adapter
    while isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        _merge_one(module, peft.tuners.lora)
        module = module.base_layer
    return module


def _merge_one(wrapper: Any, layers: Any) -> None:
    """peft's own merge takes three float32 tensors of the weight's size, so plain adapters are added without it."""
    (adapter,) = wrapper.active_adapters
    if type(wrapper) is layers.Linear and adapter not in wrapper.lora_variant and not wrapper.lora_bias[adapter]:
        weight = wrapper.base_layer.weight.data
        left, right = wrapper.lora_B[adapter].weight, wrapper.lora_A[adapter].weight
        _add_product(weight.T if wrapper.fan_in_fan_out else weight, left, right, wrapper.scaling[adapter])
    elif type(wrapper) is layers.ParamWrapper and wrapper.get_param().ndim == 3:
        lefts, rights, scaling = wrapper.get_delta_factors(adapter)
        for weight, left, right in zip(wrapper.get_param().data, lefts, rights, strict=True):
            _add_product(weight, left, right, scaling)
    else:
        wrapper.float().merge()


def _add_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scaling: float) -> None:
    """Add `scaling * left @ right` to a matrix, in float32, a block of rows at a time."""
    rows = max(1, _BLOCK_ELEMENTS // weight.shape[1])
    right = right.float()
    for block, left_block in zip(weight.split(rows), left.split(rows), strict=True):
        block.copy_(torch.addmm(block.float(), left_block.float(), right, alpha=scaling))
