"""A model's transformers config, and a shrunken one of the same family."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from ..errors import DataError

_SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "word_embed_proj_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_kv_heads": 4,
    "head_dim": 8,
    "rotary_dim": 4,
    "sliding_window": 4,
    "max_position_embeddings": 64,
    **dict.fromkeys(["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "moe_intermediate_size"], 32),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}


def model_config(name: str | None, settings: Mapping[str, Any] | None = None) -> Any:
    """That of a pretrained model with `settings` changed; or with no name, a new one of `settings["model_type"]`."""
    from transformers import CONFIG_MAPPING, AutoConfig

    changes = dict(settings or {})
    family = changes.pop("model_type", None)
    if name is None and family not in CONFIG_MAPPING:
        nearest = difflib.get_close_matches(str(family), list(CONFIG_MAPPING.keys()), 1) or ["llama"]
        raise DataError(
            f"model.config.model_type is {family!r}. Name a family, such as {nearest[0]}, or set model.name."
        )
    try:
        base = AutoConfig.for_model(family) if name is None else AutoConfig.from_pretrained(name)
    except Exception as error:
        raise DataError(f"model.name: {name!r} can't be loaded ({error}). Give a hub name or a folder.") from None
    stored = {} if name is None else base.to_dict()
    changes = {base.attribute_map.get(key, key): value for key, value in changes.items()}
    try:
        config = type(base).from_dict({**stored, **changes})
    except Exception as error:
        raise DataError(f"model.config: {' '.join(str(error).split())} Change the value.") from None
    for key in changes:
        if not hasattr(base, key) and hasattr(config, key):
            known = [*base.to_dict(), *base.attribute_map]
            nearest = difflib.get_close_matches(key, known, 1, cutoff=0)
            raise DataError(f"model.config.{key} isn't a setting of {base.model_type}. The nearest is {nearest[0]}.")
    return config


def shrunken(config: Any) -> Any:
    """Every layer and every switch of `config`, at a size that is built in an instant."""
    small = copy.deepcopy(config)
    for name, value in _SMALL.items():
        is_derived = isinstance(getattr(type(small), name, None), property)
        if getattr(small, name, None) is not None and not is_derived:
            setattr(small, name, value)
    return small
