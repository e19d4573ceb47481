"""Whether DeepSpeed starts, and each rank has a device of the same kind that computes."""

import os
import platform
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..distributed.init.detection import Launch
from ..distributed.init.joining import choose_device
from ..engines.accelerator import accelerator_with_streams
from .ranks import ranks_by_value
from .report import CheckFailed
from .runner import Runner
from .versions import install_remedy, is_too_old, requirements, unfit_version

_REMEDY = "Make `ds_report` run on that host, and check that torch's build matches the devices' driver."
# What the drivers of NVIDIA's and AMD's GPUs provide.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd")


def check_devices(runner: Runner, *, trusts_version: bool) -> dict[str, Any]:
    """Return what the ranks run on, for the report's `setup`. Raises `CheckFailed`.

    Args:
        runner: Imports DeepSpeed and uses the device, either of which may hang.
        trusts_version: Whether DeepSpeed's metadata has passed. What is imported must then be recent enough too.
    """
    try_device = partial(_try_device, runner.ranks.launch, trusts_version)
    found = runner.run(try_device, _REMEDY, runner.work_seconds)
    kinds = ranks_by_value({rank: device["accelerator"] for rank, device in found.items()})
    if len(kinds) > 1:
        listed = "; ".join(f"{kind} for {runner.ranks.describe(ranks)}" for kind, ranks in kinds.items())
        raise CheckFailed(
            f"the ranks have different accelerators: {listed}.",
            "Give every rank a device, and the same DS_ACCELERATOR if it is set.",
        )
    own = found[runner.ranks.launch.rank]
    return {
        "accelerator": own["accelerator"],
        "backend": own["backend"],
        "devices": sorted({device["name"] for device in found.values()}),
        "has_streams": all(device["has_streams"] for device in found.values()),
        "has_bf16": all(device["has_bf16"] for device in found.values()),
    }


def _try_device(launch: Launch, trusts_version: bool) -> dict[str, Any]:
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    wanted = requirements()["deepspeed"]
    if trusts_version and is_too_old(deepspeed.__version__, wanted):
        raise CheckFailed(
            f"{Path(deepspeed.__file__).parent} hides the installed DeepSpeed, and "
            f"{unfit_version('deepspeed', deepspeed.__version__, wanted)}",
            f"Take it off PYTHONPATH. {install_remedy(['deepspeed'])}",
        )
    accelerator = get_accelerator()
    kind = accelerator.device_name()
    if kind == "cpu":
        _refuse_unused_gpus()
        device = torch.device("cpu")
        name = platform.machine()
    else:
        index = choose_device(launch, accelerator.device_count())
        accelerator.set_device(index)
        device = torch.device(accelerator.device_name(index))
        name = _device_name(device)
    # A build that lacks kernels for the device fails only now.
    ones = torch.ones(8, 8, device=device)
    total = (ones @ ones).sum().item()
    if total != 8**3:
        raise CheckFailed(f"{device} computes {total} for 512.", "Have that device examined.")
    return {
        "accelerator": kind,
        "backend": accelerator.communication_backend_name(),
        "name": name,
        "has_streams": accelerator_with_streams() is not None,
        "has_bf16": bool(accelerator.is_bf16_supported()),
    }


def _device_name(device: torch.device) -> str:
    """Return a name such as "NVIDIA H100 80GB HBM3". DeepSpeed's accelerator has no way to ask."""
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return device.type if get_name is None else str(get_name(device.index))


def _refuse_unused_gpus() -> None:
    """Raise `CheckFailed` if the host has unused GPUs, since a pass on the CPU would be taken for one on them."""
    drivers = [path for path in _DRIVER_FILES if os.path.exists(path)]
    if drivers and os.environ.get("DS_ACCELERATOR") != "cpu":
        raise CheckFailed(
            f"this host has a GPU's driver ({drivers[0]}), but with torch {torch.__version__} DeepSpeed chose the CPU.",
            "Install a build of torch for that driver, and ask the scheduler for GPUs. To check the CPUs, set "
            "DS_ACCELERATOR=cpu.",
        )
