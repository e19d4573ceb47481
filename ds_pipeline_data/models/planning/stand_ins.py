"""Stand-ins for the kernels that a GPU would run. They compute nothing, but make and keep tensors as those do.

On a CPU, attention may fall back to making all its scores, and quantized layers need real values.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ... import upstream
from ..peft.quantization import is_transposed
from ..tuning import Tuning

# With "flash" in it, so that models treat it as they treat the real ones.
FLASH = "flash_memory_stand_in"


class _FusedAttention(torch.autograd.Function):
    """Keeps its arguments, its result and one number for each query, but no scores. Heads are in dimension 1."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> torch.Tensor:
        rows, heads, length, _ = query.shape
        # Laid out by token, as the kernels do it, so that the model's transposition copies nothing.
        result = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, result, query.new_empty(rows, heads, length, dtype=torch.float))
        return result

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(torch.empty_like(given) for given in ctx.saved_tensors[:3]), None


def _sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, *_: Any, **__: Any
) -> Any:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if attn_mask is not None:
        # Each call turns a mask of booleans into one of floats, and keeps that.
        attn_mask = attn_mask.to(query.dtype)
    return _FusedAttention.apply(query, key, value, attn_mask)


class FusedSdpa(TorchFunctionMode):
    """While it is entered, `scaled_dot_product_attention` takes the memory of a fused kernel."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        is_attention = function is nn.functional.scaled_dot_product_attention
        return (_sdpa if is_attention else function)(*arguments, **(keywords or {}))


class GroupedProducts(upstream.TorchDispatchMode):
    """While it is entered, the experts' grouped products take any dtype. On fake tensors torch allows only bf16."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        if operator.name() != "aten::_grouped_mm":
            return operator(*arguments, **(keywords or {}))
        left, right = arguments[:2]
        offsets = arguments[2] if len(arguments) > 2 else None
        groups = () if left.ndim != right.ndim else (len(left if offsets is None else offsets),)
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def register_flash() -> None:
    """Make `FLASH` an attention implementation of transformers, which takes no mask."""
    from transformers import AttentionInterface, AttentionMaskInterface

    def attend(_module: nn.Module, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
        return _sdpa(query, key, value).transpose(1, 2), None

    AttentionInterface.register(FLASH, attend)
    AttentionMaskInterface.register(FLASH, AttentionMaskInterface()["flash_attention_2"])


class _QuantizedProduct(torch.autograd.Function):
    """Unpacks its weight for each of the two passes, and keeps nothing between them."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        ctx.shape = shape
        return nn.functional.linear(inputs, inputs.new_empty(shape))

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor) -> tuple[torch.Tensor, None]:
        return of_outputs[0] @ of_outputs[0].new_empty(ctx.shape), None


class _PackedStack:
    """As `peft.experts.PackedStack`."""

    def __init__(self, stack: torch.Tensor) -> None:
        self.weight = nn.Parameter(stack.new_empty(0, dtype=torch.uint8), requires_grad=False)
        self.unpacked = partial(torch.empty, stack.shape, dtype=stack.dtype, device="cpu")


class WeightlessTuning(Tuning):
    """Adapts and freezes modules that have no values, and puts stand-ins where it would quantize."""

    def _quantized_layer(self, linear: Any, device: torch.device | str) -> nn.Module:
        shape = linear.weight.shape[::-1] if is_transposed(linear) else linear.weight.shape
        vars(linear)["forward"] = lambda inputs: _QuantizedProduct.apply(inputs, shape)
        return linear

    def _packed_stack(self, stack: torch.Tensor, device: torch.device | str) -> Any:
        return _PackedStack(stack)

    def _load_adapter(self, name: str, module: nn.Module) -> None:
        pass
