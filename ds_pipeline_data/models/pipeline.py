"""A split model as DeepSpeed's PipelineModule, of which each rank builds and loads only its own layers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from .. import upstream
from ..batches.loss import causal_lm_loss
from ..errors import DataError
from .layer_plans import TIED_LAYER_KEY, SplitModel
from .layers import DecoderLayer, FillWeights, tied_head
from .weights import fresh_weights, pretrained_weights

if TYPE_CHECKING:
    from deepspeed.pipe import LayerSpec, PipelineModule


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
) -> PipelineModule:
    """Build this rank's part of a split model, as the `PipelineModule` to give to `deepspeed.initialize`.

    Call it on every rank, after `deepspeed.init_distributed`. Each rank builds and reads only its own layers. The
    module's inputs are `input_ids`, or `(input_ids, position_ids)`, and its loss is `causal_lm_loss`.

    Args:
        model: From `split_model`.
        stages: The number of pipeline stages, at most that of the decoder layers. Further ranks become replicas.
        weights: A hub name or a folder with safetensors files. Without one, the weights are drawn afresh.
        seed: For fresh weights, which are the same on any layout.
        dtype: That of the parameters.
        partition: What to even out among the stages: "parameters", or decoder "layers".
        activation_checkpointing: Whether to recompute each decoder layer in the backward pass, to save memory.

    Raises:
        DataError: If there are too many stages, or the weights are missing, damaged or don't fit the model.

    Example:
        On each of two ranks:

        >>> import deepspeed
        >>> deepspeed.init_distributed()
        >>> config = model_config(None, {"model_type": "gpt2", "n_layer": 2, "n_embd": 48})
        >>> module = pipeline_module(split_model(config), stages=2, seed=1)
    """
    if weights is None:
        fill = fresh_weights(model.skeleton, seed, dtype)
    else:
        fill = pretrained_weights(model.skeleton, weights, dtype)
    module = upstream.pipeline_module_with_costs(
        layer_costs(model, stages, partition),
        layers=_layer_specs(model, fill),
        num_stages=stages,
        loss_fn=causal_lm_loss,
        activation_checkpoint_interval=int(activation_checkpointing),
        checkpointable_layers=[DecoderLayer.__name__],
    )
    for parameter in module.parameters():
        # Without this mark, DeepSpeed clips by the norm of the first stage's gradients alone.
        parameter.model_parallel = not parameter.ds_pipe_replicated
    return module


def _layer_specs(model: SplitModel, fill: FillWeights) -> list[LayerSpec]:
    """The plans in DeepSpeed's form, which it builds only on the rank that needs them."""
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    specs = [LayerSpec(plan.kind, model.skeleton, plan.names, fill, plan.decoder_index) for plan in model.plans]
    if model.skeleton.tied:
        embedding = model.plans[0]
        tied_spec = partial(
            TiedLayerSpec,
            TIED_LAYER_KEY,
            embedding.kind,
            model.skeleton,
            embedding.names,
            fill,
            tied_weight_attr="held.0.weight",
        )
        specs[0] = tied_spec(forward_fn=None)
        specs[-1] = tied_spec(forward_fn=tied_head)
    return specs


def layer_costs(model: SplitModel, stages: int, partition: str) -> list[int]:
    """Each layer's share of what the partition evens out: parameters, or with "layers" the number of decoder layers.

    The model's ends are charged to the decoder layers next to them, so that every stage gets one of those. A stage
    with only an embedding would lack a parameter group, and ZeRO hangs unless all stages have as many.
    """
    decoders = [index for index, plan in enumerate(model.plans) if plan.kind is DecoderLayer]
    if stages > len(decoders):
        raise DataError(
            f"model.stages is {stages}, but each stage needs one of the model's {len(decoders)} decoder layers. "
            "Use fewer stages."
        )
    costs = [0] * len(model.plans)
    for index, size in enumerate(model.sizes()):
        nearest_decoder = min(max(index, decoders[0]), decoders[-1])
        costs[nearest_decoder] += size
    if partition == "parameters":
        return costs
    return [min(cost, 1) for cost in costs]
