"""What a launch would refuse because of the host that it runs on: its device, and its folders."""

import os
from pathlib import Path

from ...errors import DataError
from ...storage.locations import open_store
from .schema import Config


def check_host(config: Config) -> list[str]:
    """Raise `DataError` for what a launch on this host would. Nothing is written.

    Returns:
        On a host with no accelerator, such as a cluster's login node, a note for each setting that needs one. The
        run is taken to be meant for other hosts then.
    """
    from deepspeed.accelerator import get_accelerator

    _check_output_dir(config.output_dir)
    if get_accelerator().device_name() != "cpu":
        check_precision(config)
        return []
    notes = []
    try:
        check_precision(config)
    except DataError as error:
        notes.append(f"A launch on this host would fail: {error}")
    if config.model.attention == "flex_attention":
        notes.append("A launch on this host would fail: torch can't train with flex_attention on a CPU.")
    return notes


def check_precision(config: Config) -> None:
    """Raise `DataError` if this host's device lacks the half precision that the run asks for."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    is_supported = {
        "fp16": accelerator.is_fp16_supported,
        "bf16": accelerator.is_bf16_supported,
        "bfloat16": accelerator.is_bf16_supported,
    }
    for name, ask in is_supported.items():
        section = config.deepspeed.get(name)
        if isinstance(section, dict) and section.get("enabled") and not ask():
            raise DataError(
                f"deepspeed.{name} is enabled, which this host's {accelerator.device_name()} doesn't support. Set "
                f"deepspeed.{name}.enabled=false."
            )


def _check_output_dir(output_dir: str) -> None:
    """Refuse a local folder that can't be made or written to. Only a write could tell of a URL."""
    folder = open_store(output_dir).location
    if not isinstance(folder, Path):
        return
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise DataError(f"output_dir is {output_dir!r}, but {nearest} isn't a folder. Use another.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise DataError(f"output_dir is {output_dir!r}, but {nearest} can't be written to. Use another.")
