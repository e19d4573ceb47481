"""Patching bitsandbytes' CPU kernel that unpacks 4-bit weights.

A weight is quantized in blocks that run on across its rows. With AVX-512 the kernel takes each row to begin a block, so
a weight whose width isn't a multiple of the block size gets the wrong scales.
"""

import functools
import math
import warnings
from typing import Any

import torch

from ...log import log
from .extras import import_extra

BLOCK_SIZE = 64


@functools.cache
def patch_unpacking() -> torch.library.Library | None:
    """Have this process unpack every 4-bit weight on the CPU as one row, if the kernel has the fault.

    The patch is on the operator, since peft's DoRA and merging call it too. It lasts as long as the result, which the
    cache holds.
    """
    functional = import_extra("bitsandbytes", "model.quantize").functional
    weight = torch.arange(2.0 * BLOCK_SIZE, device="cpu").view(4, -1)
    by_rows, as_one_row = (
        functional.dequantize_4bit(*functional.quantize_4bit(values, quant_type="nf4")).flatten()
        for values in (weight, weight.flatten())
    )
    if torch.equal(by_rows, as_one_row):
        return None
    kernel = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")

    def unpack(keys: Any, packed: Any, scales: Any, block_size: int, kind: str, shape: list[int], dtype: Any) -> Any:
        return kernel.call_boxed(keys, packed, scales, block_size, kind, [math.prod(shape)], dtype).view(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("dequantize_4bit", unpack, "CPU", with_keyset=True, allow_override=True)
    log.info(
        "On this CPU bitsandbytes unpacks nf4 layers wrongly unless their input width is a multiple of %d, so its "
        "kernel is patched. Losses differ from those computed without the patch.",
        BLOCK_SIZE,
    )
    return library
