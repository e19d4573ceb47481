"""A model as a list of pipeline layers that are described, but not yet built."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ... import upstream
from .layers import Activations, DecoderLayer, Embedding, Entrance, Exit, FillWeights, Head, Layer, tied_head
from .skeleton import Skeleton
from .weightless import count_parameters

# DeepSpeed's key for the layer that the embedding and a tied head share. Checkpoints store it.
TIED_LAYER_KEY = "embedding"


class LayerPlan(NamedTuple):
    """What it takes to build one pipeline layer, apart from its weights."""

    kind: type[Layer]
    # The names of the model's modules that the layer holds.
    names: list[str]
    decoder_index: int = 0


@dataclass(frozen=True)
class SplitModel:
    """A model as pipeline layers, none of them built, so that it takes no memory for weights at any size.

    Get one from `split_model`, and give it to `pipeline_module`.

    Attributes:
        skeleton: The model without weights.
        plans: The layers in order. Where the head is tied to the embedding, the first is built in place of the last.

    Example:
        >>> model = split_model(model_config(None, {"model_type": "gpt2", "n_layer": 2}))
        >>> [plan.kind.__name__ for plan in model.plans]
        ['Embedding', 'Entrance', 'DecoderLayer', 'DecoderLayer', 'Exit', 'Head']
        >>> model.sizes()
        [38597376, 786432, 7087872, 7087872, 1536, 38597376]
    """

    skeleton: Skeleton
    plans: list[LayerPlan]

    @staticmethod
    def of(skeleton: Skeleton) -> "SplitModel":
        """Lay out a skeleton's layers, without the trial that `split_model` makes first."""
        # Checkpoints store each layer under its place in this list.
        plans = [LayerPlan(Embedding, [skeleton.embedding_name]), LayerPlan(Entrance, skeleton.before)]
        for index in range(skeleton.layer_count):
            plans.append(LayerPlan(DecoderLayer, [f"{skeleton.layers_name}.{index}"], index))
        plans += [LayerPlan(Exit, skeleton.after), LayerPlan(Head, [skeleton.head_name])]
        return SplitModel(skeleton, plans)

    @property
    def attention(self) -> str | None:
        """The attention implementation that the layers use, by transformers' name for it."""
        return upstream.attention_of(self.skeleton.text_config)

    def build(self, plan: LayerPlan, fill: FillWeights) -> Layer:
        """Build one of `plans`. `fill(name, module)` gives each of its modules their weights."""
        return plan.kind(self.skeleton, plan.names, fill, plan.decoder_index)

    def sizes(self) -> list[int]:
        """Return the number of parameters in each layer. A tied weight counts in both, since both stages hold it."""
        sizes = []
        for plan in self.plans:
            modules = [self.skeleton.model.get_submodule(name) for name in plan.names]
            sizes.append(sum(count_parameters(module) for module in modules))
        return sizes

    def logits(self, fill: FillWeights, inputs: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        """Build all layers in this process and run them without dropout, to compare with the whole model.

        `inputs` is `input_ids`, or `(input_ids, position_ids)`.
        """
        return self.outputs(fill, inputs)[0]

    def outputs(
        self, fill: FillWeights, inputs: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return `logits`, and the routers' totals if the model has an auxiliary loss."""
        embedding, *middle, head = [self.build(plan, fill).eval() for plan in self.plans]
        assert isinstance(embedding, Embedding)
        activations = embedding(inputs)
        for layer in middle:
            activations = layer(activations)
        logits = tied_head(embedding, activations) if self.skeleton.tied else head(activations)
        return logits, Activations.of(activations, self.skeleton).totals
