"""Adding a module's adapters to its weights."""

from typing import Any

from torch import nn

from .extras import import_extra


def merged(module: Any) -> nn.Module:
    """Return the module inside peft's wrappers, with their adapters or trained rows added to its weights in place."""
    peft = import_extra("peft", "merging adapters")
    if isinstance(module, peft.utils.TrainableTokensWrapper):
        module = module.token_adapter
    while isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        _merge_one(module, peft.tuners.lora)
        module = module.base_layer
    return module


def _merge_one(wrapper: Any, layers: Any) -> None:
    """peft's own merge makes two more tensors of the weight's size, so plain adapters are added without it."""
    (adapter,) = wrapper.active_adapters
    if type(wrapper) is layers.Linear and adapter not in wrapper.lora_variant and not wrapper.lora_bias[adapter]:
        weight = wrapper.base_layer.weight.data
        (weight.T if wrapper.fan_in_fan_out else weight).addmm_(
            wrapper.lora_B[adapter].weight, wrapper.lora_A[adapter].weight, alpha=wrapper.scaling[adapter]
        )
    elif type(wrapper) is layers.ParamWrapper and wrapper.get_param().ndim == 3:
        left, right, scaling = wrapper.get_delta_factors(adapter)
        wrapper.get_param().data.baddbmm_(left, right, alpha=scaling)
    else:
        wrapper.merge()
