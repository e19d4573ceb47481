"""A split model as DeepSpeed's PipelineModule, of which each rank builds and loads only its own layers."""

from typing import Any

import torch

from .. import upstream
from ..batches.loss import causal_lm_loss
from ..errors import DataError
from .layers import DecoderLayer, tied_head
from .splitting import TIE, SplitModel
from .weights import drawn, pretrained


# With gradients on, DeepSpeed's broadcast of the tied weights would join the autograd graph.
@torch.no_grad()
def pipeline_module(
    model: SplitModel,
    stages: int,
    *,
    weights: str | None = None,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    partition: str = "parameters",
    activation_checkpointing: bool = False,
) -> Any:
    """`weights` is a hub name or a folder; without one they are drawn from `seed`. The loss is `causal_lm_loss`."""
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    skeleton = model.skeleton
    fill = drawn(skeleton, seed, dtype) if weights is None else pretrained(skeleton, weights, dtype)
    specs = [LayerSpec(plan.kind, skeleton, plan.names, fill, plan.decoder_index) for plan in model.plans]
    if skeleton.tied:
        first = model.plans[0]
        for place, forward in ((0, None), (-1, tied_head)):
            arguments = first.kind, skeleton, first.names, fill
            specs[place] = TiedLayerSpec(TIE, *arguments, forward_fn=forward, tied_weight_attr="held.0.weight")
    module = upstream.pipeline_module_with_costs(
        layer_costs(model, stages, partition),
        layers=specs,
        num_stages=stages,
        loss_fn=causal_lm_loss,
        activation_checkpoint_interval=int(activation_checkpointing),
        checkpointable_layers=[DecoderLayer.__name__],
    )
    for parameter in module.parameters():
        # Without this mark, DeepSpeed clips by the norm of the first stage's gradients alone.
        parameter.model_parallel = not parameter.ds_pipe_replicated
    return module


def layer_costs(model: SplitModel, stages: int, partition: str) -> list[int]:
    """What the partition evens out: parameters, or with "layers" the number of decoder layers.

    The model's ends are charged to the decoder layers next to them, so that every stage gets one of those. A stage
    with only an embedding would lack a parameter group, and ZeRO hangs unless all stages have as many.
    """
    decoders = [place for place, plan in enumerate(model.plans) if plan.kind is DecoderLayer]
    if stages > len(decoders):
        raise DataError(
            f"model.stages is {stages}, but each stage needs one of the model's {len(decoders)} decoder layers. "
            "Use fewer stages."
        )
    costs = [0] * len(model.plans)
    for place, size in enumerate(model.sizes()):
        costs[min(max(place, decoders[0]), decoders[-1])] += size
    return costs if partition == "parameters" else [min(cost, 1) for cost in costs]
