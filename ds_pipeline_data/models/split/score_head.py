"""A model with one score for each token in place of its logits: transformers' sequence classifier with one label."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from ...errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def classifier_class(config: PreTrainedConfig) -> Any:
    """Return the family's class for sequence classification, or None if it has none."""
    import transformers

    return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)


def _names_classifier(config: PreTrainedConfig) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return config.architectures == [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)]


def has_score_head(config: PreTrainedConfig) -> bool:
    """Return True for a reward model's config."""
    return _names_classifier(config) and config.num_labels == 1


def with_score_head(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of a language model's or a reward model's config that is a reward model's.

    Raises:
        DataError: If the family has no classifier, or the config is one with several labels.
    """
    classifier = classifier_class(config)
    if classifier is None:
        raise DataError(
            f"transformers has no sequence classifier for {config.model_type}, so nothing could load it with a score "
            "head. Use another family, or another objective.type."
        )
    if _names_classifier(config) and config.num_labels != 1:
        raise DataError(
            f"the model is a classifier with {config.num_labels} labels, and a score head has one. Give a language "
            "model or a reward model as model.name."
        )
    changed = copy.deepcopy(config)
    changed.architectures = [classifier.__name__]
    changed.num_labels = 1
    return changed


def scoring_pad_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the token that is passed over at a text's end, as transformers does with `pad_token_id`.

    As in TRL it is the tokenizer's pad token, or else its end token.
    """
    return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)
