"""A model's transformers config, and a shrunken one of the same family."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import typing
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Families name the same size differently, so this holds every spelling.
_SHRUNKEN_SETTINGS = {
    "vocab_size": 64,
    "hidden_size": 32,
    "word_embed_proj_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_kv_heads": 4,
    "head_dim": 8,
    "rotary_dim": 4,
    # Shorter than the trial's rows, so that it has an effect.
    "sliding_window": 4,
    "max_position_embeddings": 64,
    "intermediate_size": 32,
    "n_inner": 32,
    "ffn_dim": 32,
    "ffn_hidden_size": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    # Special tokens must stay inside the vocabulary.
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
# For multi-head latent attention, as in DeepSeek's models. It has as many heads for keys as for queries.
_SHRUNKEN_LATENT_SETTINGS = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "qk_head_dim": 16,
    "v_head_dim": 8,
}
# Every transformers config accepts these, and only a classifier's head reads them.
_CLASSIFIER_SETTINGS = ("num_labels", "id2label", "label2id", "problem_type")
_OTHER_TASK_REMEDY = "For another task, build a PipelineModule of your own, and in a YAML run name it as model.factory."


def model_config(name: str | None, settings: Mapping[str, Any] | None = None) -> PreTrainedConfig:
    """Make a transformers config: that of a pretrained model with some settings changed, or that of a new model.

    Args:
        name: A hub name or a folder; or None for a new model.
        settings: Values that replace the pretrained model's, or the family's defaults. A new model needs `model_type`.

    Raises:
        DataError: If the model can't be loaded, the family is unknown, a value is refused, or a setting isn't one of
            the family's, which transformers itself would accept in silence. Also if a setting asks for another
            task than causal language modelling.

    Example:
        >>> config = model_config(None, {"model_type": "gpt2", "num_hidden_layers": 2})
        >>> config.n_layer
        2
    """
    changes = dict(settings or {})
    family = changes.pop("model_type", None)
    base = _base_config(name, family)
    _refuse_other_task(changes, base)
    changes = {base.attribute_map.get(key, key): value for key, value in changes.items()}
    for field in dataclasses.fields(base):
        if field.name in changes:
            changes[field.name] = _with_floats(changes[field.name], field.type)
    # A new model starts from nothing, so that sizes which follow from others are worked out from the changed ones.
    stored = {} if name is None else base.to_dict()
    try:
        config = type(base).from_dict({**stored, **changes})
    except Exception as error:
        raise DataError(f"model.config: {' '.join(str(error).split())} Change the value.") from None
    for key in changes:
        # A config keeps an unknown setting as a new attribute. An old spelling that it has translated leaves none.
        if hasattr(config, key) and not hasattr(base, key):
            known = [*base.to_dict(), *base.attribute_map]
            nearest = difflib.get_close_matches(key, known, 1, cutoff=0)
            raise DataError(f"model.config.{key} isn't a setting of {base.model_type}. The nearest is {nearest[0]}.")
    return config


def _refuse_other_task(changes: Mapping[str, Any], base: PreTrainedConfig) -> None:
    """Raise `DataError` for a setting that asks for anything but the family's causal language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    usual = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(base.model_type)]
    unused = [key for key in _CLASSIFIER_SETTINGS if changes.get(key) is not None]
    if changes.get("architectures") not in (None, usual, base.architectures):
        unused.insert(0, "architectures")
    if unused:
        raise DataError(
            f"model.config.{unused[0]} is {changes[unused[0]]!r}, but only a causal language model can be split, so it "
            f"would have no effect. Leave it out to train one. {_OTHER_TASK_REMEDY}"
        )


def require_language_model(config: PreTrainedConfig) -> None:
    """Raise `DataError` if `config.architectures` names a class with the head of another task, as a classifier's."""
    from transformers.models.auto import modeling_auto

    other_tasks = (
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES,
    )
    for name in config.architectures or []:
        if any(name in classes.values() for classes in other_tasks):
            raise DataError(
                f"the model's config has architectures={config.architectures}, but only a causal language model can be "
                "split, so its head would be dropped. To train a language model from the other weights, set "
                f"model.config.architectures=null. {_OTHER_TASK_REMEDY}"
            )


def _with_floats(value: Any, annotation: Any) -> Any:
    """Return `value` with its integers as floats where `annotation` asks for floats: transformers refuses `0`."""
    choices = [annotation, *typing.get_args(annotation)]
    if type(value) is int and float in choices and int not in choices:
        return float(value)
    if isinstance(value, list):
        for choice in choices:
            if typing.get_origin(choice) is list:
                return [_with_floats(item, typing.get_args(choice)[0]) for item in value]
    return value


def _base_config(name: str | None, family: str | None) -> PreTrainedConfig:
    """Return the pretrained model's stored config, or the family's defaults if `name` is None."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if name is None and family not in CONFIG_MAPPING:
        nearest = difflib.get_close_matches(str(family), list(CONFIG_MAPPING.keys()), 1) or ["llama"]
        raise DataError(
            f"model.config.model_type is {family!r}. Name a family, such as {nearest[0]}, or set model.name."
        )
    try:
        if name is None:
            return AutoConfig.for_model(family)
        return AutoConfig.from_pretrained(name)
    except Exception as error:
        raise DataError(f"model.name: {name!r} can't be loaded ({error}). Give a hub name or a folder.") from None


def shrunken(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of `config` with all its layers and switches, at a size that is built in an instant."""
    small = copy.deepcopy(config)
    settings = dict(_SHRUNKEN_SETTINGS)
    if getattr(config, "kv_lora_rank", None):
        settings.update(_SHRUNKEN_LATENT_SETTINGS)
    for name, value in settings.items():
        is_derived = isinstance(getattr(type(small), name, None), property)
        if getattr(small, name, None) is not None and not is_derived:
            setattr(small, name, value)
    return small
