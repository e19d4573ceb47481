"""Splitting a model of any family, after a trial on a shrunken one has shown that the split changes nothing."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch

from ... import upstream
from ...errors import DataError
from ...feed.options import optional_whole_number
from ..configs import require_language_model, shrunken
from ..weights.filling import assign_weights
from .attention import (
    FlashStandIn,
    check_known,
    for_trial,
    is_flash,
    load_attention,
    with_attention,
    without_precision_warning,
)
from .documents import RowContents
from .layer_plans import SplitModel
from .skeleton import Skeleton, UnsplittableError, decoder_layers_name

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_AUXILIARY_LOSS_SETTINGS = ("router_aux_loss_coef", "aux_loss_coef", "output_router_logits")
# The trial's batch: its rows, and the tokens of the two documents in each.
_TRIAL_ROWS = 2
_FIRST_DOCUMENT = 5
_SECOND_DOCUMENT = 7


def split_model(
    config: PreTrainedConfig,
    *,
    packed: bool = False,
    documents_per_row: int | None = None,
    attention: str | None = None,
) -> SplitModel:
    """Describe a causal language model as pipeline layers, without building or loading any weights.

    It first builds a shrunken model with the same config, and checks that it gives the same logits and loss split as
    whole. That trial runs on the CPU, with SDPA or eager attention; for flash attention also with a stand-in that is
    told only what the kernel will be. The global random generators and `config` are left as they were.

    Args:
        config: The model's transformers config, as from `model_config`.
        packed: Whether rows will hold several documents, told apart by their `position_ids`. The trial then also
            checks that they don't attend to each other.
        documents_per_row: The most documents that a row will hold, not counting positions of 0 at its end, which are
            padding. A row with more fails an assertion on the device. With 1, attention gets neither a mask nor edges
            for them. Otherwise each stage reads a micro-batch's `position_ids` once, for which the host waits; unless
            attention takes a mask, and the rows are `packed` or this number is given.
        attention: One of transformers' implementations, such as "sdpa", "eager", "flash_attention_2" or
            "flex_attention". By default the one that `config` names, and else the family's.

    Raises:
        DataError: If the model has an auxiliary loss, or fails the trial; the message names the family and the reason.
            Also if the config is a classifier's; or if the attention implementation is unknown, isn't one of the
            family's, or can't be loaded.

    Example:
        >>> config = model_config(None, {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256})
        >>> split_model(config, packed=True, attention="sdpa").plans[2].names
        ['model.layers.0']
    """
    require_language_model(config)
    _refuse_auxiliary_loss(config)
    documents_per_row = optional_whole_number("documents_per_row", documents_per_row, 1)
    if documents_per_row is not None and documents_per_row > 1:
        packed = True
    if attention is None:
        attention = upstream.attention_of(config)
    try:
        # On the CPU whatever the default device, and from one seed, so that every rank comes to the same verdict.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            return _split_after_trial(config, RowContents(packed, documents_per_row), attention)
    except DataError:
        raise
    except Exception as error:
        raise UnsplittableError(config, f"a trial failed with {type(error).__name__}: {str(error)[:300]}") from error


def _refuse_auxiliary_loss(config: PreTrainedConfig) -> None:
    changes = []
    for setting in _AUXILIARY_LOSS_SETTINGS:
        value = getattr(config, setting, 0)
        if value:
            changes.append(f"model.config.{setting}={'false' if value is True else 0}")
    if changes:
        raise UnsplittableError(
            config, f"its auxiliary loss would be dropped. To train without it, set {' and '.join(changes)}"
        )


def _split_after_trial(config: PreTrainedConfig, rows: RowContents, attention: str | None) -> SplitModel:
    small = shrunken(config)
    if attention is not None:
        check_known(attention, small)
    trial = _Trial(with_attention(small, for_trial(attention)))
    trial.check_logits()
    trial.check_loss()
    if rows.packed:
        trial.check_documents_stay_apart()
    if is_flash(attention):
        trial.check_flash_is_told_enough(rows.packed)
    if attention is not None:
        attention = load_attention(attention, small)
    with without_precision_warning() if is_flash(attention) else nullcontext():
        return SplitModel.of(Skeleton(with_attention(config, attention), trial.layers_return_tuples, rows))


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
        self._split = self._new_split()

    def _new_split(self) -> SplitModel:
        """Split the small model with a config of its own, so that its attention can be changed alone."""
        config = copy.deepcopy(self._config)
        return SplitModel.of(Skeleton(config, self.layers_return_tuples, RowContents(packed=True, documents_per_row=2)))

    def check_logits(self) -> None:
        """Check that the split model gives the whole model's logits."""
        if not self._ends_with(self._split, self._expected.logits, self._tokens):
            raise UnsplittableError(
                self._config, "its layers pass on more than hidden states, so the logits would differ"
            )

    def check_loss(self) -> None:
        """Check that the model's own loss is plain next-token cross-entropy."""
        predictions = self._expected.logits[:, :-1].flatten(0, 1)
        next_tokens = self._tokens[:, 1:].flatten()
        next_token_loss = torch.nn.functional.cross_entropy(predictions, next_tokens)
        if not torch.allclose(next_token_loss, self._expected.loss, atol=1e-4):
            raise UnsplittableError(
                self._config, "its loss isn't plain next-token cross-entropy, and the rest would be dropped"
            )

    def check_documents_stay_apart(self) -> None:
        """Check that the documents of a packed row don't attend to each other."""
        if not self._keeps_documents_apart(self._split):
            raise UnsplittableError(self._config, "packed documents would attend to each other. Use `packing: none`")

    def check_flash_is_told_enough(self, packed: bool) -> None:
        """Check that all which the family's masks say reaches flash attention as arguments, since it gets no mask."""
        split = self._new_split()
        stand_in = FlashStandIn()
        stand_in.install(split.skeleton.model.config)
        gives_same_logits = self._ends_with(split, self._expected.logits, self._tokens)
        if stand_in.was_called and not gives_same_logits:
            raise UnsplittableError(
                self._config, "flash attention wouldn't be told all that its masks say. Leave model.attention out"
            )
        if packed and not self._keeps_documents_apart(split):
            raise UnsplittableError(
                self._config,
                "with flash attention, packed documents would attend to each other. Leave model.attention out, or use "
                "`packing: none`",
            )

    def _keeps_documents_apart(self, split: SplitModel) -> bool:
        """Return True if the second document of a packed row gets the logits that it gets alone."""
        positions = torch.cat([torch.arange(_FIRST_DOCUMENT), torch.arange(_SECOND_DOCUMENT)]).repeat(_TRIAL_ROWS, 1)
        alone = self._whole(input_ids=self._tokens[:, _FIRST_DOCUMENT:], use_cache=False)
        return self._ends_with(split, alone.logits, (self._tokens, positions))

    def _ends_with(
        self, split: SplitModel, expected: torch.Tensor, inputs: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    ) -> bool:
        """Return True if a split model's logits for the last tokens of `inputs` are the `expected` ones."""
        weights = self._whole.state_dict()
        logits = split.logits(partial(assign_weights, tensor_for=weights.__getitem__), inputs)
        tokens = expected.shape[1]
        return torch.allclose(logits[:, -tokens:], expected, atol=1e-3, rtol=1e-3)


def _random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build a whole model without dropout, in which every weight has an effect."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    # Fresh weights are too tame, and often 0 or 1, to show a step that is left out.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 10)
    # Its default, which it would otherwise announce.
    model.loss_type = model.loss_type or "ForCausalLM"
    return model
