"""A model's transformers config, as its config.json and the user's settings give it."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DataError
from .config_edits import edited
from .peft.adapter_files import CONFIG_FILE
from .split.weightless import UnsplittableError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Every transformers config accepts these, and only a classifier's head reads them.
_CLASSIFIER_SETTINGS = ("num_labels", "id2label", "label2id", "problem_type")
_REWARD_REMEDY = "A reward model needs only objective.type=reward."
_OTHER_TASK_REMEDY = "For another task, build a PipelineModule of your own, and in a YAML run name it as model.factory."


def model_config(name: str | None, settings: Mapping[str, Any] | None = None) -> PreTrainedConfig:
    """Make a transformers config: that of a pretrained model with some settings changed, or that of a new model.

    Args:
        name: A hub name or a folder; or None for a new model.
        settings: Edits of the pretrained model's config.json, or of the family's defaults. A new model needs
            `model_type`. A multimodal model's text settings may stand here, or under `text_config`.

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
    try:
        base.get_text_config()
    except ValueError:
        raise UnsplittableError(base, "it is made of several text models") from None
    if name is not None and family not in (None, base.model_type):
        raise DataError(f"model.config.model_type is {family!r}, but {name} is a {base.model_type}. Leave it out.")
    # A new model starts from nothing, so that sizes which follow from others are worked out from the changed ones.
    stored = {} if name is None else type(base).get_config_dict(name)[0]
    content = edited(stored, base, changes)
    try:
        config = type(base).from_dict(content)
    except Exception as error:
        raise DataError(f"model.config: {' '.join(str(error).split())} {_remedy(base, changes)}") from None
    for key, value in changes.items():
        is_derived = isinstance(getattr(type(config), key, None), property)
        if is_derived and type(value) is int and getattr(config, key) != value:
            raise DataError(
                f"model.config.{key} has no effect, since {config.model_type} works it out from other settings, as "
                f"{getattr(config, key)!r}. Change those."
            )
    config.name_or_path = base.name_or_path
    return config


def _remedy(base: PreTrainedConfig, changes: Mapping[str, Any]) -> str:
    """Return what to do about changes that transformers refuses."""
    if "num_hidden_layers" not in {*changes, *(changes.get("text_config") or ())}:
        return "Change the value."
    stored = base.get_text_config().to_dict()
    lists = [
        key
        for key, value in stored.items()
        if isinstance(value, list) and len(value) == stored.get("num_hidden_layers")
    ]
    by_layer = [*lists, *(["per_layer_config"] if stored.get("per_layer_config") else [])]
    return f"For another number of layers, edit {' and '.join(by_layer)} too." if by_layer else "Change the value."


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
            f"would have no effect. Leave it out to train one. {_REWARD_REMEDY} {_OTHER_TASK_REMEDY}"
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
                f"model.config.architectures=null. {_REWARD_REMEDY} {_OTHER_TASK_REMEDY}"
            )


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
        if name is not None and Path(name, CONFIG_FILE).is_file():
            raise DataError(
                f"model.name is {name!r}, which is an adapter. Give it as model.adapter, and its base as model.name; "
                "or export it with --merge."
            ) from None
        raise DataError(f"model.name: {name!r} can't be loaded ({error}). Give a hub name or a folder.") from None
