"""Averaging gradients over the replicas without a second copy of them.

Outside its ZeRO wrapper, DeepSpeed copies up to 500 million elements into one bucket, and `BF16_Optimizer`'s flat
gradients whole. A pipeline averages once in a step, when nothing else runs, so large buckets gain it no overlap.
"""

import weakref
from typing import Any

import torch

# 128 MB in float32, which is enough to fill a link.
BUCKET_ELEMENTS = 2**25


def limit_buckets(engine: Any) -> None:
    """Have one engine average its gradients in small buckets, and not at all if it is the only replica."""
    # Weakly, so that the engine isn't kept alive by its own attribute.
    reference = weakref.ref(engine)
    average = type(engine).allreduce_no_retain

    def average_in_pieces(
        bucket: list[torch.Tensor], dp_group: Any, numel_per_bucket: int = BUCKET_ELEMENTS, dp_world_size: Any = None
    ) -> None:
        if torch.distributed.get_world_size(dp_group) == 1 and dp_world_size in (None, 1):
            return
        # DeepSpeed closes a bucket only once it has passed the limit, so that may hold two pieces.
        limit = min(numel_per_bucket, BUCKET_ELEMENTS // 2)
        pieces = [piece for gradient in bucket for piece in _pieces(gradient, limit)]
        average(reference(), pieces, dp_group, limit, dp_world_size)

    engine.allreduce_no_retain = average_in_pieces


def _pieces(gradient: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    return gradient.view(-1).split(size) if gradient.is_contiguous() else (gradient,)
