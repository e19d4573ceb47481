"""nf4 layers on a CPU, at widths that the toy models lack. Only a CPU with AVX-512 has the fault that is patched."""

import torch
from harness import launch

from ds_pipeline_data.models.peft.quantization import quantized

# No multiples of a block's 64 values, but of the 16 that the faulty kernel asks for.
WIDTHS = (16, 48, 96)
ROWS = 8


def largest_errors():
    """For each width, how far the layer's weight is from the same values in rows of a whole block each."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    torch.manual_seed(0)
    errors = {}
    for width in WIDTHS:
        linear = torch.nn.Linear(width, ROWS, bias=False)
        in_blocks = quantize_4bit(linear.weight.detach().view(-1, 64), quant_type="nf4", compress_statistics=True)
        expected = dequantize_4bit(*in_blocks).view(ROWS, width)
        found = quantized(linear, "nf4", "cpu")(torch.eye(width, requires_grad=True)).T
        errors[width] = (found - expected).abs().max().item()
    return errors


def test_a_layer_of_any_width_scales_each_block_by_its_own_scale():
    # In a new process, since peft's oracle replaces the kernel for good in this one.
    assert launch(1, largest_errors).results[0] == dict.fromkeys(WIDTHS, 0.0)
