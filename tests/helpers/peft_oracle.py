"""peft and transformers in one plain process, with none of our code."""

import functools
import math
import warnings

import torch
from transformers import AutoModelForCausalLM

TOKENS = torch.randint(0, 257, (40, 12), generator=torch.Generator().manual_seed(0))
LR = 3e-3


@functools.cache
def unpack_plainly():
    """Unpack 4-bit weights in plain torch from now on. With AVX-512, bitsandbytes gets rows as short as ours wrong."""
    from bitsandbytes.functional import get_4bit_type

    def unpack(packed, scales, block_size, kind, shape, dtype):
        count = math.prod(shape)
        codes = torch.stack([packed.flatten() >> 4, packed.flatten() & 15], dim=1).flatten()[:count].long()
        return (get_4bit_type(kind, "cpu")[codes] * scales[torch.arange(count) // block_size]).view(shape).to(dtype)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("dequantize_4bit", unpack, "CPU", allow_override=True)
    return library


def base_model(folder, quantize=None, unquantized=(), **options):
    if quantize is not None:
        from transformers import BitsAndBytesConfig

        unpack_plainly()
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        settings = nf4 if quantize == "nf4" else {"load_in_8bit": True}
        if unquantized:
            settings["llm_int8_skip_modules"] = ["lm_head", *unquantized]
        options = {"quantization_config": BitsAndBytesConfig(**settings), "device_map": "cpu", **options}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():
        # bitsandbytes' kernel for inference on such processors computes in bfloat16, and takes only some shapes.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if quantize == "int8" and hasattr(module, "init_8bit_state"):
            module.register_forward_pre_hook(_keep_scales)
    return model


def _keep_scales(layer, _inputs):
    """On a CPU, peft's DoRA replaces the weight with one that has no scales, and would fail in its second pass."""
    if layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB


def with_adapter(base, adapter, **options):
    """Fails if peft misses a key."""
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(base, adapter, **options)


def train_plainly(model, steps, rows=4):
    """The losses of AdamW on consecutive rows of `TOKENS`. Dropout is off."""
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=LR)
    model.eval()
    losses = []
    for batch in TOKENS.to(model.device).split(rows)[:steps]:
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def logits(model, tokens=TOKENS[:2]):
    return model.eval()(input_ids=tokens).logits
