"""`train`: starting DeepSpeed's launcher on this host, with a rank of the YAML run on each GPU."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import psutil

from ..errors import DataError
from ..train.config.checks import accumulation_steps, check_drivers
from ..train.config.errors import ConfigError
from ..train.config.loading import load_config
from .output import Report

_LOOPBACK = "127.0.0.1"
# Launchers set one of these for each process that they start, beside the number of processes.
_LAUNCHER_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


def train(path: str, overrides: Sequence[str], gpus: int | None) -> Report:
    """Train as the config at `path` says, on `gpus` ranks: by default one for each GPU, or on a CPU for each stage.

    If a rank fails, the launcher ends this process with that rank's exit code.

    Raises:
        DataError: If the config is wrong, or doesn't fit the ranks. Nothing has been started then.
    """
    for variable in _LAUNCHER_SIZES:
        if os.environ.get(variable, "1") != "1":
            raise ConfigError(
                f"{variable} is {os.environ[variable]}, so a launcher has started this process, and `train` would "
                "start another. Have that launcher run the module ds_pipeline_data.train instead."
            )
    config = load_config(path, overrides)
    check_drivers(config)
    devices = _devices(gpus, config.model.stages)
    try:
        accumulation_steps(config, len(devices))
    except DataError as error:
        raise ConfigError(f"{error} The number of ranks is set by --gpus.") from None
    _launch(devices, [path, *overrides], config.stop.signals)
    return Report({}, [])


def _devices(wanted: int | None, stages: int) -> list[str]:
    """Return the id of each rank's device, among those that the environment lets this process see."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return [str(rank) for rank in range(wanted or stages)]
    count = accelerator.device_count()
    if (wanted or 1) > count:
        raise ConfigError(f"{wanted or 1} GPUs are needed, but this process sees {count}. Pass fewer with --gpus.")
    # The launcher overwrites this variable with the ids that it is given, so those must be the variable's own.
    visible = os.environ.get(accelerator.visible_devices_envs()[0])
    ids = visible.split(",") if visible else [str(index) for index in range(count)]
    return ids[: wanted or count]


def _launch(devices: list[str], arguments: list[str], stop_signals: Sequence[str]) -> None:
    """Run the part of `deepspeed` that starts one host's ranks.

    The `deepspeed` command itself would read a hostfile in /job, ignore CUDA_VISIBLE_DEVICES once it is given a number
    of GPUs, and leave the ranks running when it gets SIGTERM.
    """
    from deepspeed.accelerator import get_accelerator
    from deepspeed.launcher import launch
    from deepspeed.launcher.runner import encode_world_info

    sys.argv = [
        "deepspeed",
        f"--world_info={encode_world_info({'localhost': devices})}",
        f"--master_addr={_LOOPBACK}",
        f"--master_port={_free_port()}",
        # It would log each rank's command line, with any secret among the overrides.
        "--log_level=critical",
        "--module",
        "ds_pipeline_data.train",
        *arguments,
    ]
    # Or each rank would repeat DeepSpeed's warning that it has found no accelerator.
    if get_accelerator().device_name() == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    if Path.cwd() != Path(__file__).parents[2]:
        # `python -m` searches the working directory first, where a clone or the cache may have the package's name.
        os.environ["PYTHONSAFEPATH"] = "1"
    numbers = [signal.Signals[name] for name in stop_signals]
    _pass_on_to_ranks(numbers)
    # On SIGTERM and SIGINT the launcher would kill ranks that take over 30 s to save, and exit with 1 in any case.
    launch.signal = SimpleNamespace(
        SIGINT=signal.SIGINT,
        SIGTERM=signal.SIGTERM,
        signal=lambda number, handler: number in numbers or signal.signal(number, handler),
    )
    launch.main()


def _pass_on_to_ranks(numbers: Sequence[signal.Signals]) -> None:
    """Send each of these signals on to the ranks, which then save and stop. A second Ctrl-C kills them."""
    received: set[int] = set()

    def pass_on(number: int, _frame: object) -> None:
        is_impatient = number == signal.SIGINT and number in received
        received.add(number)
        ranks = psutil.Process().children(recursive=is_impatient)
        if not ranks:
            sys.exit(128 + number)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGKILL if is_impatient else number)

    for number in numbers:
        signal.signal(number, pass_on)


def _free_port() -> int:
    """Return a port that nothing listens on, so that two runs can share a host."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
