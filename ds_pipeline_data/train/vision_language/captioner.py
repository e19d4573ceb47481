"""A frozen vision transformer, a projector and a causal language model, as one pipeline.

A picture becomes a few embeddings, which go before those of its caption.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from ... import causal_lm_loss, upstream
from ...errors import DataError
from ...models import SplitModel, model_config, split_model
from ...models.layers import Activations, DecoderLayer, Embedding, FillWeights, tied_head
from ...models.partition import layer_costs
from ...models.weights import pretrained_weights

if TYPE_CHECKING:
    from deepspeed.pipe import LayerSpec, PipelineModule
    from transformers import PreTrainedConfig

# A tensor for each picture, and the tokens of its caption.
_WithTokens = tuple[torch.Tensor, torch.Tensor]


# With gradients on, DeepSpeed's broadcast of the tied weights would join the autograd graph.
@torch.no_grad()
def captioner(
    stages: int, vision_model: str, language_model: str, grid: int = 4, train_language_model: bool = True
) -> PipelineModule:
    """This rank's part of the model. It takes `(pixel_values, input_ids)`, and its loss is `causal_lm_loss`.

    Args:
        stages: At most the language model's decoder layers. The first stage has the vision model and the projector.
        vision_model: The hub name or folder of a vision transformer, such as ViT. It is never trained.
        language_model: That of a causal language model.
        grid: The picture's patches are averaged down to this many on each side, and each becomes one embedding.
        train_language_model: If false, only the projector is trained.
    """
    from deepspeed.pipe import LayerSpec
    from transformers import AutoConfig

    try:
        vision_config = AutoConfig.from_pretrained(vision_model)
    except (OSError, ValueError) as error:
        raise DataError(f"vision_model is {vision_model!r}, which can't be loaded: {error}") from None
    language = split_model(model_config(language_model), documents_per_row=1)
    width = language.skeleton.model.get_input_embeddings().embedding_dim
    weights = _LanguageWeights(language, language_model, train_language_model)
    embedding, *body, head = _language_layers(language, weights.fill, train_language_model, grid * grid)
    # Drawn here, where all ranks have drawn the same so far, so that the projector starts alike on any layout.
    projector = Projector(vision_config.hidden_size, width)
    front = [LayerSpec(ImageEncoder, vision_model, vision_config, grid), projector]

    def build(own_layers: range, build_layers: Callable[[], None]) -> None:
        weights.download(range(own_layers.start - len(front), own_layers.stop - len(front)))
        build_layers()

    # A layer that costs nothing stays with its neighbour. So no stage ends with the frozen encoder, whose output has
    # no gradient to send back.
    costs = layer_costs(language, stages, "parameters")
    first_decoder = [plan.kind for plan in language.plans].index(DecoderLayer)
    # The weights of a transformer's layer are about twelve squares of its width.
    costs[first_decoder] += 12 * vision_config.num_hidden_layers * vision_config.hidden_size**2
    module = upstream.pipeline_module_with_costs(
        [0] * len(front) + costs,
        build,
        layers=[*front, embedding, *body, head],
        num_stages=stages,
        loss_fn=causal_lm_loss,
    )
    # Checkpoints then hold only a fingerprint of what is frozen.
    module.exclude_frozen_parameters = True
    return module


class ImageEncoder(nn.Module):
    """From pixels to `grid * grid` features of each picture. It is frozen, and has no dropout."""

    def __init__(self, name: str, config: PreTrainedConfig, grid: int) -> None:
        from transformers import AutoModel

        super().__init__()
        # A classifier's files have no weights for ViT's pooler.
        options = {"add_pooling_layer": False} if config.model_type == "vit" else {}
        self.model = AutoModel.from_pretrained(name, config=config, dtype=torch.float32, **options)
        self.model.requires_grad_(False)
        self.grid = grid

    def forward(self, inputs: _WithTokens) -> _WithTokens:
        pixels, tokens = inputs
        self.model.eval()
        with torch.no_grad():
            hidden = self.model(pixel_values=pixels.to(self.model.dtype)).last_hidden_state
        # The class token comes before the patches.
        side = math.isqrt(hidden.shape[1])
        patches = hidden[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        features = nn.functional.adaptive_avg_pool2d(patches, self.grid)
        return features.flatten(2).transpose(1, 2), tokens


class Projector(nn.Module):
    """From a picture's features to embeddings of the language model's width."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, inputs: _WithTokens) -> _WithTokens:
        features, tokens = inputs
        return self.layers(features), tokens


class _LanguageWeights:
    """The language model's weights, of which a rank downloads and reads only those of its own layers."""

    def __init__(self, model: SplitModel, name: str, are_trained: bool) -> None:
        self._model = model
        self._name = name
        self._are_trained = are_trained
        self._fill: FillWeights | None = None

    def download(self, own_plans: range) -> None:
        skeleton = self._model.skeleton
        modules = [name for index, plan in enumerate(self._model.plans) if index in own_plans for name in plan.names]
        if skeleton.tied and skeleton.head_name in modules:
            modules.append(skeleton.embedding_name)
        self._fill = pretrained_weights(skeleton, self._name, torch.float32, modules)

    def fill(self, name: str, module: nn.Module) -> None:
        assert self._fill is not None
        self._fill(name, module)
        module.requires_grad_(self._are_trained)


def _language_layers(model: SplitModel, fill: FillWeights, is_trained: bool, picture_length: int) -> list[LayerSpec]:
    """One for each of the model's plans. The first puts the picture before the caption, and the last drops it."""
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    first, *body, last = model.plans
    embedding = (CaptionEmbedding, model.skeleton, first.names, fill)
    specs = [LayerSpec(plan.kind, model.skeleton, plan.names, fill, plan.decoder_index) for plan in body]
    # Frozen copies stay equal by themselves, and have no gradients for DeepSpeed to add up.
    if model.skeleton.tied and is_trained:
        tied = partial(TiedLayerSpec, "embedding", *embedding, tied_weight_attr="held.0.weight")
        return [tied(), *specs, tied(forward_fn=partial(_caption_logits, tied_head, picture_length))]
    head = LayerSpec(CaptionHead, partial(model.build, last, fill), picture_length)
    return [LayerSpec(*embedding), *specs, head]


class CaptionEmbedding(Embedding):
    """The picture's embeddings, and then the caption's."""

    def forward(self, inputs: _WithTokens) -> Activations:  # type: ignore[override]
        picture, tokens = inputs
        embedded = torch.cat([picture, self.held[0](tokens)], dim=1)
        rows, length, _ = embedded.shape
        return embedded, torch.arange(length, device=tokens.device).repeat(rows, 1)


class CaptionHead(nn.Module):
    """The logits of the caption alone, where the head isn't tied to the embedding."""

    def __init__(self, build_head: Callable[[], nn.Module], picture_length: int) -> None:
        super().__init__()
        self.head = build_head()
        self.picture_length = picture_length

    def forward(self, inputs: Activations) -> torch.Tensor:
        return _caption_logits(nn.Module.__call__, self.picture_length, self.head, inputs)


def _caption_logits(
    run_head: Callable[..., torch.Tensor], picture_length: int, layer: nn.Module, inputs: Activations
) -> torch.Tensor:
    hidden, positions = inputs
    return run_head(layer, (hidden[:, picture_length:], positions[:, picture_length:]))
