"""Splitting a model of any family, after a trial on a shrunken one has shown that the split changes nothing."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from ..errors import DataError
from .configs import shrunken
from .layer_plans import SplitModel
from .skeleton import Skeleton, UnsplittableError, decoder_layers_name
from .weights import assign_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_AUXILIARY_LOSS_SETTINGS = ("router_aux_loss_coef", "aux_loss_coef", "output_router_logits")
# The trial's batch: its rows, and the tokens of the two documents in each.
_TRIAL_ROWS = 2
_FIRST_DOCUMENT = 5
_SECOND_DOCUMENT = 7


def split_model(config: PreTrainedConfig, *, packed: bool = False) -> SplitModel:
    """Describe a causal language model as pipeline layers, without building or loading any weights.

    It first builds a shrunken model with the same config, and checks that it gives the same logits and loss split as
    whole. The global random generators are left as they were.

    Args:
        config: The model's transformers config, as from `model_config`.
        packed: Whether rows will hold several documents, told apart by their `position_ids`. The trial then also
            checks that they don't attend to each other.

    Raises:
        DataError: If the model has an auxiliary loss, or fails the trial. The message names the family and the reason.

    Example:
        >>> config = model_config(None, {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256})
        >>> split_model(config, packed=True).plans[2].names
        ['model.layers.0']
    """
    for setting in _AUXILIARY_LOSS_SETTINGS:
        if getattr(config, setting, 0):
            raise UnsplittableError(
                config, f"its auxiliary loss would be dropped. To train without it, set model.config.{setting} to 0"
            )
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            # So that every rank comes to the same verdict.
            torch.default_generator.manual_seed(0)
            trial = _Trial(shrunken(config))
            trial.check_logits()
            trial.check_loss()
            if packed:
                trial.check_documents_stay_apart()
            return SplitModel.of(Skeleton(config, trial.layers_return_tuples))
    except DataError:
        raise
    except Exception as error:
        raise UnsplittableError(config, f"a trial failed with {type(error).__name__}: {str(error)[:300]}") from error


class _Trial:
    """One small model both whole and split, with the same random weights. Each check raises `UnsplittableError`.

    Attributes:
        layers_return_tuples: Whether the family's decoder layers return tuples, which only running one can tell.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config
        self._whole = _random_model(config)
        layer_outputs: list[object] = []
        first_layer = self._whole.get_submodule(decoder_layers_name(self._whole))[0]
        first_layer.register_forward_hook(lambda _layer, _inputs, output: layer_outputs.append(output))
        vocabulary = config.get_text_config().vocab_size
        # From 1, because 0 is the shrunken model's padding token.
        self._tokens = torch.randint(1, vocabulary, (_TRIAL_ROWS, _FIRST_DOCUMENT + _SECOND_DOCUMENT))
        self._expected = self._whole(input_ids=self._tokens, labels=self._tokens, use_cache=False)
        self.layers_return_tuples = not isinstance(layer_outputs[0], torch.Tensor)
        self._split = SplitModel.of(Skeleton(config, self.layers_return_tuples))

    def check_logits(self) -> None:
        if not self._split_ends_with(self._expected.logits, self._tokens):
            raise UnsplittableError(
                self._config, "its layers pass on more than hidden states, so the logits would differ"
            )

    def check_loss(self) -> None:
        predictions = self._expected.logits[:, :-1].flatten(0, 1)
        next_tokens = self._tokens[:, 1:].flatten()
        next_token_loss = torch.nn.functional.cross_entropy(predictions, next_tokens)
        if not torch.allclose(next_token_loss, self._expected.loss, atol=1e-4):
            raise UnsplittableError(
                self._config, "its loss isn't plain next-token cross-entropy, and the rest would be dropped"
            )

    def check_documents_stay_apart(self) -> None:
        """The second document of a packed row must get the logits that it gets alone."""
        positions = torch.cat([torch.arange(_FIRST_DOCUMENT), torch.arange(_SECOND_DOCUMENT)]).repeat(_TRIAL_ROWS, 1)
        alone = self._whole(input_ids=self._tokens[:, _FIRST_DOCUMENT:], use_cache=False)
        if not self._split_ends_with(alone.logits, (self._tokens, positions)):
            raise UnsplittableError(self._config, "packed documents would attend to each other. Use `packing: none`")

    def _split_ends_with(
        self, expected: torch.Tensor, inputs: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    ) -> bool:
        """Whether the split model's logits for the last tokens of `inputs` are the `expected` ones."""
        weights = self._whole.state_dict()
        logits = self._split.logits(partial(assign_weights, tensor_for=weights.__getitem__), inputs)
        tokens = expected.shape[1]
        return torch.allclose(logits[:, -tokens:], expected, atol=1e-3, rtol=1e-3)


def _random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A whole model without dropout, in which every weight has an effect."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    # Fresh weights are too tame, and often 0 or 1, to show a step that is left out.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 10)
    # Its default, which it would otherwise announce.
    model.loss_type = model.loss_type or "ForCausalLM"
    return model
