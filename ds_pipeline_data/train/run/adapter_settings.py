"""A run's LoRA settings, as its checkpoints record them.

The config doesn't say it all: those of `model.adapter` are in a folder that may be replaced or deleted.
"""

from typing import Any

from ..config.schema import Model

LoraSettings = dict[str, Any]


def lora_in_force(model: Model) -> LoraSettings | None:
    """peft's defaults, over them the settings of `model.adapter`, and over those `model.lora`. None without adapters.

    Raises:
        DataError: If a setting is wrong, or the adapter can't be read.
    """
    if model.lora is None and model.adapter is None:
        return None
    # These import torch, which `status` does without.
    from ...models.peft.adapter_files import AdapterFiles
    from ...models.peft.lora_settings import lora_config, plain_settings

    adapter = None if model.adapter is None else AdapterFiles(model.adapter)
    return plain_settings(lora_config(model.lora, adapter))


def scale_difference(saved: LoraSettings | None, model: Model) -> str | None:
    """Return how `model` would scale a checkpoint's adapters otherwise, which no shape shows; or else None."""
    if saved is None:
        return None
    now = lora_in_force(model)
    if now is None:
        return None
    from ...models.peft.lora_settings import SCALE_SETTINGS

    origin = "model.lora" if model.adapter is None else f"model.adapter, {model.adapter},"
    for key in SCALE_SETTINGS:
        if saved[key] != now[key]:
            return f"the adapters were trained with {key}={saved[key]!r}, but {origin} gives {now[key]!r}"
    return None
