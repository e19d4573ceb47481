"""Applying `model.config` to the content of a config.json, and refusing settings that the family doesn't have."""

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

Json = dict[str, Any]

_ROPE = "rope_parameters"
_SCALING = "rope_scaling"
# What config.json keeps beside the rotary scaling in its older form, and inside it in the newer.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
# What a scaling may have besides the keys that transformers declares.
_MORE_OF_SCALING = ("type", "mscale", "mscale_all_dim", "truncate")
# A value that no config has, to see where a family puts a setting.
_MARK = 0.123456


def edited(stored: Json, base: PreTrainedConfig, changes: Mapping[str, Any], prefix: str = "model.config.") -> Json:
    """Return a config.json's content with some settings changed.

    A mapping for a nested config edits that one. A setting that only the text model's config has goes there.

    Args:
        stored: The content.
        base: The config that it gives.
        changes: The new values.
        prefix: What errors call the place of `changes`.

    Raises:
        DataError: If a setting isn't one of the family's, which transformers itself would accept in silence.
    """
    from transformers import PreTrainedConfig

    changes = _with_text_settings_nested(base, changes, prefix)
    # Some files have a nested config's keys among their own, where they count only while that config is absent.
    is_flat = any(isinstance(vars(base).get(key), PreTrainedConfig) and not stored.get(key) for key in changes)
    result = base.to_dict() if stored and is_flat else copy.deepcopy(stored)
    rotary = {}
    for key, value in changes.items():
        key = base.attribute_map.get(key, key)
        nested = vars(base).get(key)
        if isinstance(nested, PreTrainedConfig) and isinstance(value, Mapping):
            result[key] = edited(result.get(key) or {}, nested, value, f"{prefix}{key}.")
        elif _is_rotary(base, key):
            rotary[key] = value
        elif _is_setting(base, key, value):
            # config.json may have it under another of its names.
            for alias in [name for name, own in base.attribute_map.items() if own == key]:
                result.pop(alias, None)
            annotation = next((field.type for field in dataclasses.fields(base) if field.name == key), None)
            result[key] = _with_floats(value, annotation)
        else:
            known = [*base.to_dict(), *base.attribute_map, *base.get_text_config().to_dict()]
            nearest = difflib.get_close_matches(key, known, 1, cutoff=0)
            raise DataError(f"{prefix}{key} isn't a setting of {base.model_type}. The nearest is {nearest[0]}.")
    if rotary:
        # The older form's keys would overrule the result.
        result = {key: value for key, value in result.items() if not _is_rotary(base, key)}
        result[_ROPE] = _edited_rope(base, rotary, prefix)
    return result


def _with_text_settings_nested(base: PreTrainedConfig, changes: Mapping[str, Any], prefix: str) -> Json:
    """Return `changes` with those that only a multimodal model's text config knows moved under its key."""
    text_config = base.get_text_config()
    place = next((name for name, value in vars(base).items() if value is text_config), None)
    if place is None:
        return dict(changes)
    declared = {field.name for field in dataclasses.fields(base)}
    result = dict(changes)
    for key in [key for key in changes if key not in declared and key != "attn_implementation"]:
        if _is_rotary(text_config, key) or _is_setting(text_config, key, changes[key]):
            nested = result.get(place) or {}
            if key in nested:
                raise DataError(f"{prefix}{key} and {prefix}{place}.{key} are the same setting. Give only one.")
            result[place] = {**nested, key: result.pop(key)}
    return result


def _is_setting(config: PreTrainedConfig, key: str, value: Any) -> bool:
    """Return True if a config has this setting, or takes it as an older spelling of another."""
    from transformers import GenerationConfig

    if key in vars(config) or key in config.attribute_map or hasattr(type(config), key):
        return True
    # A config keeps an unknown setting as a new attribute, and drops one for generation.
    probe = _new_config(config, {key: value})
    return probe is not None and not hasattr(probe, key) and not hasattr(GenerationConfig(), key)


def _new_config(like: PreTrainedConfig, settings: Json) -> PreTrainedConfig | None:
    """Return a config of the same family with these settings, or None if transformers refuses them."""
    try:
        return type(like)(**settings)
    except Exception:
        return None


# The rotary settings. transformers keeps them in `rope_parameters`, which may have an entry for each type of layer.
# It reads the older keys, such as `rope_theta`, only where that lacks a value.


def _is_rotary(config: PreTrainedConfig, key: str) -> bool:
    if not vars(config).get(_ROPE):
        return False
    is_field = any(field.name == key for field in dataclasses.fields(config))
    is_older_key = not is_field and ("rope" in key or "rotary" in key) and bool(_places(config, key, _MARK))
    return key in (_ROPE, _SCALING, *_BESIDE_SCALING) or is_older_key


def _by_layer_type(parameters: Json) -> dict[str | None, Json]:
    """Return the entries of `rope_parameters` themselves. The only one of a model with one kind is under None."""
    entries: dict[str | None, Json] = {kind: entry for kind, entry in parameters.items() if isinstance(entry, dict)}
    return entries or {None: parameters}


def _places(config: PreTrainedConfig, key: str, marked_value: Any) -> list[tuple[str | None, str]]:
    """Return the layer types and the names in `rope_parameters` at which a family puts the mark in an older key."""
    marked = _new_config(config, {key: marked_value})
    entries = {} if marked is None else _by_layer_type(getattr(marked, _ROPE) or {})
    return [(kind, name) for kind, entry in entries.items() for name, value in entry.items() if value == _MARK]


def _edited_rope(base: PreTrainedConfig, changes: Json, prefix: str) -> Json:
    """Return the base's `rope_parameters` with the changes made. Another scaling leaves the base frequency as it is."""
    parameters = copy.deepcopy(getattr(base, _ROPE))
    entries = _by_layer_type(parameters)
    if changes.get(_ROPE) and changes.get(_SCALING):
        raise DataError(f"{prefix}{_SCALING} is the older name of {prefix}{_ROPE}. Give only one.")
    if _SCALING in changes or _ROPE in changes:
        key = _ROPE if changes.get(_ROPE) else _SCALING
        given = changes.get(key) or {"rope_type": "default"}
        if not isinstance(given, Mapping):
            raise DataError(f"{prefix}{key} is {given!r}. Give a mapping, such as {{rope_type: linear, factor: 2.0}}.")
        for kind, scaling in _by_layer_type(dict(given)).items():
            if kind not in (None, *entries):
                raise DataError(
                    f"{prefix}{key} has {kind}, and {base.model_type} has no such rotary table. Leave it out."
                )
            for own_kind in [kind] if kind is not None else _scaled_layer_types(base, entries):
                _check_scaling(entries[own_kind], scaling, f"{prefix}{key}")
                _set_scaling(entries[own_kind], scaling)
    for key, value in changes.items():
        if key not in (_ROPE, _SCALING):
            places = [(None, key)] if None in entries and key in _BESIDE_SCALING else _places(base, key, _MARK)
            if not places:
                raise DataError(f"{prefix}{key} has no effect on {base.model_type}. Set it in {prefix}{_ROPE}.")
            for kind, name in places:
                entries.get(kind, {})[name] = value
    for entry in entries.values():
        # For one that is null, transformers then takes the family's default.
        for name in _BESIDE_SCALING:
            if entry.get(name, 0) is None:
                del entry[name]
    return parameters


def _scaled_layer_types(base: PreTrainedConfig, entries: Mapping[str | None, Json]) -> list[str | None]:
    """Return the layer types that a family applies `rope_scaling` to."""
    marked = {"rope_type": "linear", "factor": 2.0, "rope_theta": _MARK}
    return [kind for kind, _ in _places(base, _SCALING, marked) if kind in entries] or list(entries)


def _check_scaling(entry: Json, scaling: Mapping[str, Any], key: str) -> None:
    """Refuse an unknown type of scaling, or a misspelt parameter, of which transformers would only log a warning."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    types = sorted({"default", entry.get("rope_type", "default"), *ROPE_INIT_FUNCTIONS})
    named = scaling.get("rope_type", scaling.get("type", "default"))
    if named not in types:
        raise DataError(f"{key} has the type {named!r}. Use one of {', '.join(types)}.")
    # Families add parameters of their own, so only one that is nearly a known one is surely wrong.
    known = {"type", *entry, *RopeParameters.__annotations__}
    if scaling.get("rope_type", scaling.get("type", entry.get("rope_type"))) == "default" and "factor" in scaling:
        raise DataError(f"{key}.factor has no effect without a scaling. Give a rope_type too, such as linear or yarn.")
    for name in scaling.keys() - known:
        for nearest in difflib.get_close_matches(str(name), known, 1, cutoff=0.85):
            raise DataError(f"{key}.{name} is no rotary parameter. The nearest is {nearest}.")


def _set_scaling(entry: Json, scaling: Mapping[str, Any]) -> None:
    """Change one entry of `rope_parameters`. A scaling that names its type replaces the one that was there."""
    from transformers.modeling_rope_utils import RopeParameters

    if "rope_type" in scaling or "type" in scaling:
        # What a family has added is no part of the scaling, such as a multimodal model's division of the frequencies.
        usual = {*RopeParameters.__annotations__, *_MORE_OF_SCALING}
        kept = {*_BESIDE_SCALING, *(name for name in entry if name not in usual or name.startswith("mrope"))}
        if "llama_4_scaling_beta" in kept:
            # The attention's own scaling, which that is the factor of, reads this too.
            kept.add("original_max_position_embeddings")
        for name in entry.keys() - kept:
            del entry[name]
    entry.update(scaling)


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
