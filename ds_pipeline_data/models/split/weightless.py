"""Building a model without weights, as the class that its config names, and finding its parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ... import upstream
from ...errors import DataError, in_one_line
from .score_head import classifier_class, has_score_head

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class UnsplittableError(DataError):
    """Split into stages, this model would compute something other than it does whole.

    Attributes:
        why: The reason alone.
    """

    def __init__(self, config: PreTrainedConfig, why: str) -> None:
        super().__init__(f"{config.model_type} can't be split into stages faithfully: {why}.")
        self.why = why


def model_classes(config: PreTrainedConfig) -> tuple[Any, type[PreTrainedModel]]:
    """Return the auto class that builds a config's language model, and the class that it builds.

    That is the multimodal class if `config.architectures` names it or the family has no other, so that weights and
    adapters have the names under which the pretrained model is loaded. For a reward model it is the classifier.
    """
    import transformers

    if has_score_head(config):
        return transformers.AutoModelForSequenceClassification, classifier_class(config)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    multimodal = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    if multimodal is not None and multimodal is not causal and not config.is_encoder_decoder:
        if causal is None or multimodal.__name__ in (config.architectures or []):
            return transformers.AutoModelForMultimodalLM, multimodal
    if causal is None:
        raise UnsplittableError(
            config,
            "transformers has no causal language model for it. Build a PipelineModule of your own, and in a YAML run "
            "name it as model.factory",
        )
    return transformers.AutoModelForCausalLM, causal


def on_meta_device(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Build a config's language model with all its tensors on the meta device. The model holds `config` itself."""
    auto_class, _ = model_classes(config)
    with torch.device("meta"):
        return auto_class.from_config(config, dtype=dtype)


def weightless(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model with its parameters on the meta device. Its buffers are real: no file holds a rotary table."""
    try:
        model = on_meta_device(config, torch.float32)
    except DataError:
        raise
    except Exception as error:
        raise UnsplittableError(
            config, f"transformers can't build it from this config ({in_one_line(error)})"
        ) from error
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if buffer.is_meta:
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        # As `from_pretrained` does it. A module's rule may also fill the buffers of its children.
        for name, module in reversed(list(model.named_modules())):
            if next(module.buffers(), None) is not None:
                initialise(model, name, module)
    return model


def initialise(model: PreTrainedModel, name: str, module: nn.Module) -> None:
    """Initialise `module`, without its children, by the rules for the module `name` of `model`.

    Those are the rules of the innermost model that holds it, such as the text model or the vision tower.
    """
    from transformers import PreTrainedModel

    while not isinstance(owner := model.get_submodule(name), PreTrainedModel):
        name = name.rpartition(".")[0]
    upstream.initialise_module(owner, module)


def layer_config(config: PreTrainedConfig, index: int = 0) -> PreTrainedConfig:
    """Return the text model's settings for one decoder layer. Where they vary, transformers refuses to give others."""
    text_config = config.get_text_config()
    return text_config.per_layer_config[index] if text_config.is_heterogeneous else text_config


def count_parameters(module: nn.Module) -> int:
    """Return the number of elements in a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def is_within(name: str, module_name: str) -> bool:
    """Return True if `name` is the module `module_name`, or something inside it."""
    return f"{name}.".startswith(f"{module_name}.")


@dataclass(frozen=True)
class Parts:
    """The names of a language model's token embedding, its list of decoder layers and its head."""

    embedding: str
    layers: str
    head: str

    @staticmethod
    def of(model: PreTrainedModel) -> Parts:
        """Find the parts. Raise `UnsplittableError` if the model lacks one, or if they share weights across stages."""
        config = model.config
        names = {module: name for name, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if has_score_head(config):
            beside_base = [child for child in model.children() if child is not model.base_model]
            head = beside_base[0] if len(beside_base) == 1 else None
        if not isinstance(getattr(embedding, "weight", None), nn.Parameter):
            raise UnsplittableError(config, "its input isn't one table of token embeddings")
        if not isinstance(head, nn.Linear):
            raise UnsplittableError(config, "its head isn't one linear layer")
        if head.weight is embedding.weight and head.bias is not None:
            raise UnsplittableError(config, "its head is tied to the embedding, but has a bias")
        parts = Parts(names[embedding], _decoder_layers_name(model, names[embedding]), names[head])
        parts._refuse_shared_layers(model)
        return parts

    def _refuse_shared_layers(self, model: PreTrainedModel) -> None:
        """Refuse a weight that two decoder layers hold, since their copies of it would be trained apart."""
        holders: dict[nn.Parameter, int] = {}
        for index, layer in enumerate(model.get_submodule(self.layers)):
            for name, parameter in layer.named_parameters():
                if holders.setdefault(parameter, index) != index:
                    raise UnsplittableError(
                        model.config, f"its layers {holders[parameter]} and {index} share the weight {name}"
                    )


def _decoder_layers_name(model: PreTrainedModel, embedding_name: str) -> str:
    """Return the name of the list of decoder layers, in the innermost module that holds the embedding and a list.

    Of several, it is the largest with as many modules as the config has layers, or else the largest.
    """
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    owner = embedding_name
    while owner:
        owner = owner.rpartition(".")[0]
        ranks = {
            name: (len(module) == count, count_parameters(module))
            for name, module in model.get_submodule(owner).named_modules(prefix=owner)
            if isinstance(module, nn.ModuleList) and len(module)
        }
        if ranks:
            return max(ranks, key=lambda name: ranks[name])
    raise UnsplittableError(model.config, "it has no list of decoder layers")
