"""The private names of torch's tensors and modules that buffers, recomputation and weight passes need.

When one of them moves, tests/engines/test_recomputation.py, tests/engines/test_zero_bubble.py or
tests/checkpoint/test_engine_buffers.py fails.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch


def has_hooks(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a hook for its gradient, before or after that is accumulated."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def backward_fills_weights() -> bool:
    """Return whether the backward pass under way is for all weights, and not one of `torch.autograd.grad`."""
    return bool(torch.autograd._is_checkpoint_valid())


def is_compiled(module: torch.nn.Module) -> bool:
    """Return whether a module is the result of `torch.compile`, or has had its `compile` called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the live dict of a module's own buffers, including those that are None or aren't persistent."""
    return module._buffers


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    """Return whether one of a module's own buffers belongs in its state dict."""
    return name not in module._non_persistent_buffers_set


def has_load_hook(module: torch.nn.Module) -> bool:
    """Return whether a module runs code of its own before `load_state_dict` copies its tensors."""
    is_overridden = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return is_overridden or bool(module._load_state_dict_pre_hooks)


def with_module_versions(module: torch.nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `state` with the version metadata that `module.state_dict()` has.

    Without it, a load hook takes the state for an old format. torch's quantization observers then reset their `eps`.
    """
    marked: Any = OrderedDict(state)
    marked._metadata = {name: {"version": part._version} for name, part in module.named_modules(remove_duplicate=False)}
    return marked
