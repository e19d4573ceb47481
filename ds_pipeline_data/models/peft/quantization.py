"""A frozen linear layer in 4 or 8 bits, through bitsandbytes."""

import dataclasses
import functools
from typing import Any

import torch
from torch import nn

from ...engines.fingerprints import fingerprint, note_source, source_of
from ...errors import DataError
from .cpu_kernel import BLOCK_SIZE, patch_unpacking
from .extras import import_extra

KINDS = ("nf4", "int8")
# transformers' default: columns with a larger activation than this are multiplied in half precision.
_INT8_OUTLIER_THRESHOLD = 6.0


def check_kind(kind: str) -> None:
    """Raise `DataError` if there is no such quantization, or bitsandbytes is missing."""
    if kind not in KINDS:
        raise DataError(f"model.quantize is {kind!r}. Use {' or '.join(KINDS)}, or leave it out.")
    import_extra("bitsandbytes", "model.quantize")


def is_transposed(module: nn.Module) -> bool:
    """Return True for GPT-2's linear layer, whose weight has a row for each input."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def is_linear(module: nn.Module) -> bool:
    """Return True for a plain linear layer. Some routers of experts derive from `nn.Linear`, and do more."""
    return is_transposed(module) or (isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear"))


def quantized(linear: Any, kind: str, device: torch.device | str) -> Any:
    """Return a quantized replacement for a linear layer, on `device`, with the original weight's fingerprint."""
    bitsandbytes = import_extra("bitsandbytes", "model.quantize")
    weight = linear.weight.detach()
    source = dataclasses.replace(fingerprint(weight), quantized=kind)
    if is_transposed(linear):
        weight = weight.T.contiguous()
    outputs, inputs = weight.shape
    if kind == "nf4":
        if inputs % BLOCK_SIZE and torch.device(device).type == "cpu":
            patch_unpacking()
        layer_class = _keeping_weight(bitsandbytes.nn.Linear4bit)
        layer = layer_class(inputs, outputs, False, weight.dtype, quant_type="nf4", device="meta")
        layer.weight = bitsandbytes.nn.Params4bit(weight, quant_type="nf4", compress_statistics=True, module=layer)
        # On such a processor an evaluation would repack the weight for a kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    else:
        layer = _keeping_weight(bitsandbytes.nn.Linear8bitLt)(
            inputs, outputs, False, has_fp16_weights=False, threshold=_INT8_OUTLIER_THRESHOLD, device="meta"
        )
        layer.weight = bitsandbytes.nn.Int8Params(weight, requires_grad=False)
    layer.bias = linear.bias
    # The move is what quantizes.
    layer.to(device)
    note_source(layer.weight, source)
    layer.register_state_dict_post_hook(_drop_scales)
    return layer


class _KeepsWeight(nn.Module):
    """A quantized layer that ignores a new parameter on the very memory of its weight.

    On a CPU, peft's DoRA sets `layer.weight = layer.weight.to("cpu")` in every pass, for which bitsandbytes makes a
    new parameter. That one lacks the fingerprint by which checkpoints know the weight, and in 8 bits its scales too.
    """

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        held = getattr(self, name, None)
        if held is None or param is None or source_of(held) is None or not param.is_set_to(held):
            super().register_parameter(name, param)


@functools.cache
def _keeping_weight(layer_class: type[nn.Module]) -> Any:
    """Return a subclass of a bitsandbytes layer with `_KeepsWeight`. It is made on demand: the package is optional."""
    return type(layer_class.__name__, (_KeepsWeight, layer_class), {})


def _drop_scales(_layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """Remove a quantized layer's scales from a state dict. They are made again whenever the weight is quantized."""
    for name in list(state):
        if name.startswith(prefix) and name.removeprefix(prefix) not in ("weight", "bias"):
            del state[name]


def rounded_weight(linear: Any, kind: str) -> torch.Tensor:
    """Return the values that a linear layer's weight has once it is quantized, in the weight's own shape."""
    functional = import_extra("bitsandbytes", "model.quantize").functional
    packed = quantized(linear, kind, "cpu").weight
    if kind == "nf4":
        values = functional.dequantize_4bit(packed.data, packed.quant_state)
    else:
        values = functional.int8_vectorwise_dequant(packed.data, packed.SCB)
    return values.T.contiguous() if is_transposed(linear) else values
