"""A run's transformers config: fitted to its tokenizer and its rows, and then to its objective."""

from __future__ import annotations

import copy
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from ...errors import DataError
from ...models import model_config
from ...models.configs import require_language_model
from ...models.split.score_head import scoring_pad_token, with_score_head
from ..config.schema import DROPOUT_SETTINGS, Config
from ..objectives import Objective

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


def fitted_config(config: Config, tokenizer: PreTrainedTokenizerFast) -> PreTrainedConfig:
    """Return the model's config, with room for the tokenizer's tokens, and checked to have a row's positions."""
    model = config.model
    settings = {}
    # A new model is fitted to the tokenizer, unless the user's settings say otherwise.
    if not model.name:
        settings["vocab_size"] = len(tokenizer)
        settings["bos_token_id"] = tokenizer.bos_token_id
        settings["eos_token_id"] = tokenizer.eos_token_id
        # Given there, they would be given twice.
        settings = {key: value for key, value in settings.items() if key not in (model.config.get("text_config") or ())}
    settings.update(model.config)
    fitted = model_config(model.name, settings)

    text_config = fitted.get_text_config()
    rows = _vocabulary_size(config, tokenizer, text_config.vocab_size)
    # Gemma 4 has a second table with a row for each token.
    if getattr(text_config, "vocab_size_per_layer_input", None) == text_config.vocab_size:
        text_config.vocab_size_per_layer_input = rows
    text_config.vocab_size = rows
    length = config.data.sequence_length
    positions = getattr(text_config, "max_position_embeddings", None)
    if config.corpora and positions and length > positions:
        raise DataError(f"data.sequence_length is {length}, and the model has {positions} positions. Use at most that.")
    return fitted


def _vocabulary_size(config: Config, tokenizer: PreTrainedTokenizerFast, rows: int) -> int:
    """Return the model's `rows`, or more if the added tokens need them. Other tokens without a row are refused."""
    data = config.data
    added = tokenizer.convert_tokens_to_ids([*data.added_tokens, *data.added_special_tokens])
    without_row = {token for token in added if token >= rows}
    needed = max(len(tokenizer), max(added, default=0) + 1)
    if len(tokenizer) - len(without_row) > rows:
        raise DataError(
            f"data.tokenizer has {len(tokenizer):,} tokens, and the model only {rows:,}. Use the model's own; or, "
            f"if it is that with tokens added, set model.config.vocab_size={needed}."
        )
    settings = config.model.config
    if without_row and "vocab_size" in {*settings, *(settings.get("text_config") or ())}:
        raise DataError(
            f"model.config.vocab_size is {rows}, and with its added tokens the tokenizer needs {needed}. Set it to "
            "that or more, or leave it out."
        )
    return max(rows, needed)


def config_for(objective: Objective, fitted: PreTrainedConfig, config: Config) -> PreTrainedConfig:
    """Return the config to train with: with the objective's head, and the dropout that it or `model.config` wants."""
    if objective.head == "score":
        trained = with_score_head(fitted)
    else:
        require_language_model(fitted)
        trained = copy.deepcopy(fitted)
    if not objective.dropout:
        given = {*config.model.config, *(config.model.config.get("text_config") or ())}
        text_config = trained.get_text_config()
        for name, value in list(vars(text_config).items()):
            is_dropout = type(value) is float and any(fnmatchcase(name, pattern) for pattern in DROPOUT_SETTINGS)
            if is_dropout and name not in given:
                setattr(text_config, name, 0.0)
    return trained


def pad_token_of_scores(config: Config, tokenizer: PreTrainedTokenizerFast | None) -> int:
    """Return the token that a score head passes over at a text's end: that of `model.config`, or the tokenizer's."""
    settings = config.model.config
    given = {**settings, **(settings.get("text_config") or {})}.get("pad_token_id")
    if given is not None:
        return int(given)
    if tokenizer is None:
        raise DataError("a score head needs a pad token. Set data.tokenizer, or model.config.pad_token_id.")
    return scoring_pad_token(tokenizer)
