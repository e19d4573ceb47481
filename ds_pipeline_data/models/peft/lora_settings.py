"""Building peft's `LoraConfig` from `model.lora` and `model.adapter`. Each setting works, or is refused by name."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import DataError
from .adapter_files import AdapterFiles
from .extras import import_extra


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list | tuple | set) and all(type(item) is kind for item in value)


def _is_one_or_list_of(kind: type, value: Any) -> bool:
    return type(value) is kind or _is_list_of(kind, value)


def _is_dict_of(is_valid: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(is_valid, value.values()))


def _are_tokens(value: Any) -> bool:
    return _is_list_of(int, value) and 0 < len(value) == len(set(value))


_SWITCH = (lambda value: isinstance(value, bool), "true or false")
_NAMES = (lambda value: _is_one_or_list_of(str, value), "a list of modules' names, or one regular expression")
# The settings that work, each with a test of its value and what that asks for. peft checks few values itself.
_SUPPORTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "r": (_is_rank, "a whole number above 0"),
    "lora_alpha": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "lora_dropout": (lambda value: _is_number(value) and 0 <= value < 1, "a number from 0 to below 1"),
    "target_modules": _NAMES,
    "target_parameters": (lambda value: _is_list_of(str, value), "a list of parameters' names"),
    "exclude_modules": _NAMES,
    "layers_to_transform": (lambda value: _is_one_or_list_of(int, value), "a list of layers' indices"),
    "layers_pattern": _NAMES,
    "rank_pattern": (lambda value: _is_dict_of(_is_rank, value), "a rank for each pattern"),
    "alpha_pattern": (lambda value: _is_dict_of(_is_number, value), "a number for each pattern"),
    "bias": (lambda value: value in ("none", "all", "lora_only"), "none, all or lora_only"),
    "modules_to_save": (lambda value: _is_list_of(str, value), "a list of modules' names"),
    "trainable_token_indices": (
        lambda value: _are_tokens(value) or _is_dict_of(_are_tokens, value),
        "a list of distinct tokens' ids, or one for each module",
    ),
    "init_lora_weights": (
        lambda value: isinstance(value, bool) or value in ("gaussian", "orthogonal"),
        "true, false, gaussian or orthogonal; the others need data, or change the base",
    ),
    "use_rslora": _SWITCH,
    "use_dora": _SWITCH,
    "lora_bias": _SWITCH,
    "ensure_weight_tying": _SWITCH,
    "fan_in_fan_out": _SWITCH,
    "task_type": (lambda value: value in ("CAUSAL_LM", "SEQ_CLS"), "CAUSAL_LM, or for a reward model SEQ_CLS"),
}
# What peft records about an adapter, which has no bearing on training it.
_RECORDS = ("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "runtime_config")
# These decide what an adapter's tensors mean, and no shape would show that they have changed.
SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")
_OTHER_TRAINERS_NAMES = {"rank": "r", "lora_r": "r", "lora_rank": "r", "alpha": "lora_alpha"}


def lora_config(lora: Any, adapter: AdapterFiles | None) -> Any:
    """Return a new `LoraConfig` with the adapter's settings, if there is one, overridden by those of `lora`.

    Args:
        lora: A mapping of settings, a `LoraConfig`, or None.
        adapter: The adapter to start from.

    Raises:
        DataError: If peft is missing; or a setting is unknown, wrong, can't be used, or contradicts the adapter.
    """
    peft = import_extra("peft", "model.lora" if adapter is None else "model.adapter")
    defaults = _as_settings(peft.LoraConfig())
    settings = given_settings(lora)
    _check(settings, defaults, "model.lora.")
    if adapter is not None:
        # peft saves every adapter for inference, and a newer one adds settings that are off.
        saved = {
            key: value
            for key, value in adapter.settings.items()
            if key != "inference_mode" and (key in defaults or value)
        }
        _check(saved, defaults, f"model.adapter is {adapter.name!r}, whose ")
        _check_same_scale(settings, {**defaults, **saved}, adapter.name)
        settings = {**saved, **settings}
    used = {key: value for key, value in settings.items() if key in _SUPPORTED and value is not None}
    try:
        return peft.LoraConfig(**{"task_type": "CAUSAL_LM", **used})
    except (ValueError, TypeError) as error:
        raise DataError(f"model.lora: peft refuses these settings. {error}") from None


def given_settings(lora: Any) -> dict[str, Any]:
    """Return the settings in a mapping, a `LoraConfig` or None as a new dict."""
    if lora is None:
        return {}
    if isinstance(lora, Mapping):
        return dict(lora)
    if type(lora) is import_extra("peft", "model.lora").LoraConfig:
        return _as_settings(lora)
    raise DataError(f"model.lora is {lora!r}. Give a LoraConfig or a mapping of its settings, such as {{'r': 8}}.")


def plain_settings(config: Any) -> dict[str, Any]:
    """Return the settings of a `LoraConfig` that bear on training, as JSON values."""
    settings = {key: value for key, value in _as_settings(config).items() if key in _SUPPORTED}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in settings.items()}


def _as_settings(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}


def _check(settings: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str) -> None:
    for key, value in settings.items():
        if key not in defaults:
            nearest = difflib.get_close_matches(str(key), _SUPPORTED, n=1, cutoff=0)[0]
            raise DataError(
                f"{prefix}{key} is no setting of this peft's LoraConfig. Did you mean "
                f"{_OTHER_TRAINERS_NAMES.get(key, nearest)}?"
            )
        if key in _RECORDS or value is None:
            continue
        if key in _SUPPORTED:
            is_valid, wanted = _SUPPORTED[key]
            if not is_valid(value):
                raise DataError(f"{prefix}{key} is {value!r}. Use {wanted}.")
        elif value != defaults[key] and (value or defaults[key]):
            raise DataError(f"{prefix}{key} is {value!r}, which a pipeline can't train with. Leave it out.")


def _check_same_scale(settings: Mapping[str, Any], saved: Mapping[str, Any], adapter_name: str) -> None:
    for key in SCALE_SETTINGS:
        if settings.get(key) is not None and settings[key] != saved[key]:
            raise DataError(
                f"model.lora.{key} is {settings[key]!r}, but {adapter_name} was trained with {saved[key]!r}. Set it "
                "to that, or leave it out."
            )
