"""A split model as DeepSpeed's PipelineModule, of which each rank builds and loads only its own layers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import upstream
from ..batches.chunked_loss import Chunking
from ..batches.loss import causal_lm_loss
from ..distributed.job import connected, from_every_rank, on_every_rank
from ..engines.recomputation import patch_checkpointing
from ..errors import DataError
from ..log import log
from .checkpoint_settings import checkpoint_settings
from .partition import FlopCounter, Workload, decoder_counts, layer_work, stage_bounds
from .recomputed_layers import mean_share, recomputed_counts
from .split.layer_plans import TIED_LAYER_KEY, SplitModel
from .split.layers import DecoderLayer, FillWeights, Head, deferred_tied_head, tied_head
from .tuning import Tuning
from .weights.files import WeightFiles
from .weights.filling import FreshWeights, pretrained_weights

if TYPE_CHECKING:
    from deepspeed.pipe import LayerSpec, PipelineModule
    from peft import LoraConfig

# A decoder layer is compiled anew for each kind of layer, for training, recomputation and evaluation, and for some
# shapes. torch's own limit is 8.
_COMPILED_VARIANTS = 64


# With gradients on, DeepSpeed's broadcast of the tied weights would join the autograd graph.
@torch.no_grad()
def pipeline_module(
    model: SplitModel,
    stages: int,
    *,
    weights: str | None = None,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    partition: str | Sequence[int] = "parameters",
    activation_checkpointing: bool | Sequence[float] = False,
    resize_embeddings: bool = False,
    lora: Mapping[str, Any] | LoraConfig | None = None,
    adapter: str | None = None,
    quantize: str | None = None,
    freeze: Sequence[str] = (),
    chunked_loss: bool = False,
    workload: Workload | None = None,
    dynamic_shape: bool = False,
    compile: bool = False,
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
) -> PipelineModule:
    """Build this rank's part of a split model, as the `PipelineModule` to give to `deepspeed.initialize`.

    Call it on every rank, after `deepspeed.init_distributed`. Each rank downloads, builds and reads only its own
    layers, for as long as that takes. The module's inputs are `input_ids`, or `(input_ids, position_ids)`, and its
    loss is `causal_lm_loss`, plus in training the routers' auxiliary loss if the config has `output_router_logits`.

    With `lora`, `adapter` or `freeze`, build the optimizer from `trainable_groups(module)`. Checkpoints then hold only
    what is trained, and a fingerprint of the rest.

    Args:
        model: From `split_model`.
        stages: The number of pipeline stages, at most that of the decoder layers. Further ranks become replicas.
        weights: A hub name or a folder with safetensors files. Without one, the weights are drawn afresh.
        seed: For fresh weights and new adapters, which are the same on any layout.
        dtype: The parameters' dtype.
        partition: What to even out among the stages: "parameters", decoder "layers", or "compute", which is their work.
            Or a list with each stage's number of decoder layers.
        activation_checkpointing: Whether to recompute each decoder layer in the backward pass, to save memory. Or
            a list with the share of each stage's layers to recompute.
        resize_embeddings: Whether the config's `vocab_size` may be above that of `weights`, as after adding tokens.
            Each new row of the embedding and the head starts as the mean of the old ones, on any layout.
        lora: peft's `LoraConfig`, or its settings. By default adapters go on all linear layers of the decoder;
            `target_parameters` puts them on experts.
        adapter: A hub name or a folder with a LoRA adapter to start from, whose settings are then the defaults.
        quantize: "nf4" or "int8", for the decoder's frozen linear layers and experts, each as it is loaded.
        freeze: Patterns of the names of parameters that aren't trained, such as "embed_tokens" or "layers.[0-7]".
        chunked_loss: Whether the head and the loss are computed in chunks, and only where a token is trained on. The
            last layer then returns `deferred_logits`, which only `causal_lm_loss` takes.
        workload: What the rows are like, for "compute" and for `chunked_loss`. It must be the same on every rank.
        dynamic_shape: As in `PipelineModule`. `regroup=True` needs it.
        compile: Whether to run each decoder layer through `torch.compile`.
        loss_fn: As in `PipelineModule`, in place of the model's own loss. A reward model has none, and needs one.

    Raises:
        DataError: On every rank, if there are too many stages; or if any rank's weights can't be downloaded, are
            missing or damaged, or don't fit the model; or if a setting for adapters or freezing can't be used.

    Example:
        On each of two ranks:

        >>> import deepspeed
        >>> deepspeed.init_distributed()
        >>> config = model_config(None, {"model_type": "gpt2", "n_layer": 2, "n_embd": 48})
        >>> module = pipeline_module(split_model(config), stages=2, seed=1)
    """
    plan_tuning = partial(Tuning, model.skeleton, lora=lora, adapter=adapter, quantize=quantize, freeze=freeze)
    routing = model.skeleton.routing
    if loss_fn is None and model.skeleton.scores:
        raise DataError("the model is a reward model, which gives a score for each token. Pass loss_fn= for those.")
    own_loss = partial(routing.loss, model.skeleton.tally) if routing.coefficient else causal_lm_loss
    with connected():
        tuning = on_every_rank(plan_tuning, "planning what is trained")
        workload = workload or Workload()
        chunking = _chunking(model, tuning, workload) if chunked_loss else None
        recomputes = mean_share(activation_checkpointing, stages)
        work = layer_work(model, tuning, workload, is_chunked=chunking is not None, recomputes=recomputes)
        bounds = stage_bounds(model, stages, partition, work)
        recomputed = _recomputed_layers(model, bounds, activation_checkpointing)
        builder = _StageBuilder(model, tuning, weights, seed, dtype, resize_embeddings, recomputed)
        module = upstream.pipeline_module_with_costs(
            upstream.costs_for_bounds(bounds),
            builder.run,
            # With none chosen here, DeepSpeed's config may still turn it on for all.
            lambda layer: not recomputed or layer.names[0] in recomputed,
            layers=_layer_specs(model, tuning, builder.fill, chunking),
            num_stages=stages,
            dynamic_shape=dynamic_shape,
            loss_fn=own_loss if loss_fn is None else loss_fn,
            activation_checkpoint_interval=int(bool(recomputed)),
            checkpointable_layers=[DecoderLayer.__name__],
        )
    for parameter in module.parameters():
        # Without this mark, DeepSpeed clips by the norm of the first stage's gradients alone.
        parameter.model_parallel = not parameter.ds_pipe_replicated
    module.step_tally = model.skeleton.tally
    module.count_flops = FlopCounter.of(model, tuning, workload, is_chunked=chunking is not None)
    if compile:
        _compile_decoder_layers(module, dynamic_shape)
    if torch.distributed.get_rank() == 0:
        _log_what_is_left_out(model, tuning)
    module.checkpoint_settings = checkpoint_settings(model.skeleton, tuning.lora)
    if tuning.has_base:
        module.exclude_frozen_parameters = True
        patch_checkpointing(module)
    return module


def _recomputed_layers(
    model: SplitModel, bounds: list[int], activation_checkpointing: bool | Sequence[float]
) -> set[str]:
    """Return the names of the decoder layers that are under activation checkpointing, on any stage."""
    layers = decoder_counts(model, bounds)
    counts = recomputed_counts(activation_checkpointing, layers)
    firsts = itertools.accumulate(layers, initial=0)
    indices = [first + offset for first, count in zip(firsts, counts, strict=False) for offset in range(count)]
    return {f"{model.skeleton.layers_name}.{index}" for index in indices}


def _compile_decoder_layers(module: PipelineModule, dynamic_shape: bool) -> None:
    """Compile the model's own layers in place. Their parameters keep their names, and all share compiled code."""
    upstream.allow_compiled_variants(_COMPILED_VARIANTS)
    for layer in module.modules():
        if isinstance(layer, DecoderLayer):
            # With torch's own dropout, a recomputation is sure to draw what the forward pass drew.
            layer.held[0].compile(dynamic=dynamic_shape or None, options={"fallback_random": True})


def _log_what_is_left_out(model: SplitModel, tuning: Tuning) -> None:
    """Name what transformers and peft would leave out of this training too, without a word."""
    if model.skeleton.routing.unused_coefficient:
        log.info(
            "As in transformers, the routers' auxiliary loss is off, since the config's output_router_logits is false. "
            "To add it with its factor of %g, set model.config.output_router_logits=true.",
            model.skeleton.routing.unused_coefficient,
        )
    bypassed = [] if tuning.lora is None else tuning.lora.bypassed_targets()
    if bypassed:
        log.info(
            "The model may use the weights of %d layers directly, such as %s. As in peft, their adapters then stay "
            "untrained.",
            *(len(bypassed), bypassed[0]),
        )


class _StageBuilder:
    """Gets this rank's weights and has its layers built, once DeepSpeed has said which they are.

    Both may take long or fail on one rank. The others wait for it here, and not in the broadcast of the tied weights
    that comes next, which would time out and could give no cause.
    """

    def __init__(
        self,
        model: SplitModel,
        tuning: Tuning,
        weights: str | None,
        seed: int,
        dtype: torch.dtype,
        resize_embeddings: bool,
        recomputed: Collection[str],
    ) -> None:
        self._model = model
        self._tuning = tuning
        self._weights = weights
        self._seed = seed
        self._dtype = dtype
        self._resize_embeddings = resize_embeddings
        self._recomputed = recomputed
        # With `weights`, `run` replaces it.
        self._fill: FillWeights = FreshWeights(model.skeleton, seed, dtype)

    def fill(self, name: str, module: nn.Module) -> nn.Module:
        """Load and adapt one module. It is quantized before the next is read, so the stage is never at full size."""
        from deepspeed.accelerator import get_accelerator

        self._fill(name, module)
        return self._tuning.apply(
            name, module, self._seed, get_accelerator().current_device_name(), name in self._recomputed
        )

    def run(self, own_layers: range, build: Callable[[], None]) -> None:
        """Download the weights of `own_layers`, and call `build`. A failure on one rank is raised on all."""
        if self._weights is not None:
            revisions = from_every_rank(partial(self._download, self._weights, own_layers), "downloading the weights")
            _require_one_revision(self._weights, revisions)
        on_every_rank(build, "building the layers")

    def _download(self, weights: str, own_layers: range) -> str | None:
        """Download the weights of `own_layers`, and return the hub's commit that they come from."""
        skeleton = self._model.skeleton
        modules = [name for index in own_layers for name in self._model.plans[index].names]
        if skeleton.tied and skeleton.head_name in modules:
            modules.append(skeleton.embedding_name)
        files = WeightFiles(weights)
        self._fill = pretrained_weights(
            skeleton, files, self._dtype, modules, resize_embeddings=self._resize_embeddings, seed=self._seed
        )
        return files.revision


def _require_one_revision(weights: str, revisions: list[str | None]) -> None:
    """Raise `DataError` if the ranks have different commits, as when one can't reach the hub and has an old cache."""
    for rank, revision in enumerate(revisions):
        if revision != revisions[0]:
            raise DataError(
                f"the ranks have different versions of {weights}: rank 0 has {revisions[0] or 'a folder'}, and rank "
                f"{rank} has {revision or 'a folder'}. Let every host reach the hub, or give all the same folder."
            )


def _layer_specs(model: SplitModel, tuning: Tuning, fill: FillWeights, chunking: Chunking | None) -> list[LayerSpec]:
    """Return the model's layers as `LayerSpec`s, which DeepSpeed builds only on the rank that needs them."""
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
            tied_weight_attr=[f"held.0.{name}" for name in tuning.parameter_names(model.skeleton.embedding_name)],
        )
        specs[0] = tied_spec(forward_fn=None)
        specs[-1] = tied_spec(forward_fn=tied_head if chunking is None else partial(deferred_tied_head, chunking))
    else:
        specs[-1] = LayerSpec(Head, model.skeleton, model.plans[-1].names, fill, chunking=chunking)
    return specs


def head_can_be_chunked(model: SplitModel, tuning: Tuning) -> bool:
    """Return True if the head gives logits by multiplying by one weight. One with an adapter of its own doesn't."""
    if model.skeleton.scores:
        return False
    return model.skeleton.tied or set(tuning.parameter_names(model.skeleton.head_name)) <= {"weight", "bias"}


def _chunking(model: SplitModel, tuning: Tuning, workload: Workload) -> Chunking | None:
    skeleton = model.skeleton
    if not head_can_be_chunked(model, tuning):
        if torch.distributed.get_rank() == 0 and not skeleton.scores:
            log.info("%s has an adapter, so the loss is computed from its full logits.", skeleton.head_name)
        return None
    return Chunking(skeleton.after_head if skeleton.changes_logits else None, workload.skips_ignored)
