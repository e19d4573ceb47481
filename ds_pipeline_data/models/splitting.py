"""One splitter for every family, which proves itself on a shrunken model before it is used."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import DataError
from .configs import shrunken
from .layers import DecoderLayer, Embedding, Entrance, Exit, Fill, Head, Layer, tied_head
from .skeleton import Skeleton, UnsplittableError, decoder_layers
from .weights import assign

TIE = "embedding"
_FIRST_DOCUMENT, _SECOND_DOCUMENT = 5, 7


class LayerPlan(NamedTuple):
    kind: type[Layer]
    names: list[str]
    decoder_index: int = 0


@dataclass(frozen=True)
class SplitModel:
    """A model's layers in order, none of them built. With tied embeddings the last reuses the first."""

    skeleton: Skeleton
    plans: list[LayerPlan]

    @staticmethod
    def of(skeleton: Skeleton) -> "SplitModel":
        decoders = [LayerPlan(DecoderLayer, [f"{skeleton.layers_name}.{n}"], n) for n in range(skeleton.layer_count)]
        start = [LayerPlan(Embedding, [skeleton.embedding_name]), LayerPlan(Entrance, skeleton.before)]
        return SplitModel(
            skeleton, [*start, *decoders, LayerPlan(Exit, skeleton.after), LayerPlan(Head, [skeleton.head_name])]
        )

    def build(self, plan: LayerPlan, fill: Fill) -> Layer:
        return plan.kind(self.skeleton, plan.names, fill, plan.decoder_index)

    def sizes(self) -> list[int]:
        """The parameters in each layer."""
        model = self.skeleton.model
        return [
            sum(p.numel() for name in plan.names for p in model.get_submodule(name).parameters()) for plan in self.plans
        ]

    def logits(self, fill: Fill, inputs: Any) -> torch.Tensor:
        """All layers in this process, for checking."""
        layers = [self.build(plan, fill).eval() for plan in self.plans]
        for layer in layers[:-1]:
            inputs = layer(inputs)
        assert isinstance(layers[0], Embedding)
        return tied_head(layers[0], inputs) if self.skeleton.tied else layers[-1](inputs)


def split_model(config: Any, *, packed: bool = False) -> SplitModel:
    """Refuses a family whose logits or loss would differ once split; with `packed`, also one that mixes documents."""
    coefficients = [
        name for name in ("router_aux_loss_coef", "aux_loss_coef", "output_router_logits") if getattr(config, name, 0)
    ]
    if coefficients:
        raise UnsplittableError(
            config, f"its auxiliary loss would be dropped. To train without it, set model.config.{coefficients[0]} to 0"
        )
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            tuples = _prove(shrunken(config), packed)
            return SplitModel.of(Skeleton(config, tuples))
    except DataError:
        raise
    except Exception as error:
        raise UnsplittableError(config, f"a trial failed with {type(error).__name__}: {str(error)[:300]}") from error


def _prove(config: Any, packed: bool) -> bool:
    """Returns whether the family's decoder layers return tuples."""
    from transformers import AutoModelForCausalLM

    whole = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in whole.parameters():
        # Fresh weights are too tame, and often 0 or 1, to show a step that is left out.
        parameter.add_(torch.randn_like(parameter) / 10)
    whole.loss_type = whole.loss_type or "ForCausalLM"  # Its default, which it would otherwise announce.
    outputs: list[Any] = []
    decoder_layers(whole)[1][0].register_forward_hook(lambda _, __, output: outputs.append(output))
    tokens = torch.randint(1, config.get_text_config().vocab_size, (2, _FIRST_DOCUMENT + _SECOND_DOCUMENT))
    expected = whole(input_ids=tokens, labels=tokens, use_cache=False)
    tuples, weights = not isinstance(outputs[0], torch.Tensor), whole.state_dict()
    split = SplitModel.of(Skeleton(config, tuples))

    def agrees(inputs: Any, logits: torch.Tensor) -> bool:
        found = split.logits(lambda name, module: assign(name, module, weights.__getitem__), inputs)
        return torch.allclose(found[:, -logits.shape[1] :], logits, atol=1e-3, rtol=1e-3)

    if not agrees(tokens, expected.logits):
        raise UnsplittableError(config, "its layers pass on more than hidden states, so the logits would differ")
    next_token_loss = torch.nn.functional.cross_entropy(expected.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    if not torch.allclose(next_token_loss, expected.loss, atol=1e-4):
        raise UnsplittableError(config, "its loss isn't plain next-token cross-entropy, and the rest would be dropped")
    positions = torch.cat([torch.arange(_FIRST_DOCUMENT), torch.arange(_SECOND_DOCUMENT)]).repeat(2, 1)
    if packed and not agrees((tokens, positions), whole(input_ids=tokens[:, _FIRST_DOCUMENT:], use_cache=False).logits):
        raise UnsplittableError(config, "packed documents would attend to each other. Use `packing: none`")
    return tuples
