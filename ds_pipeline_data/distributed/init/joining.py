"""Making this process a rank of the job that its launcher has started."""

import dataclasses
import logging
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from ... import upstream
from ...errors import DataError
from ..transport.connecting import backend_failure
from .detection import Detection, Endpoint, Launch, detect_launch, launcher_name
from .device import select_local_device
from .rank_names import ranks_in_words
from .rendezvous import Rendezvous, cause_of, leave, port_in_use_error, rendezvous
from .tasks import find_task, read_number, refuse_lone_rank

_JOIN_SECONDS_VARIABLE = "DS_PIPELINE_DATA_JOIN_SECONDS"
# Ranks that import torch from a busy network file system can start minutes apart.
_JOIN_SECONDS = 600

# By default process group. Joining changes the environment, so the launch can't be detected a second time.
_launches: dict[Any, Launch] = {}


def join_ranks() -> Launch:
    """Make this process a rank of the job that its launcher has started, and choose its device.

    Call it on every rank, in place of `deepspeed.init_distributed()`. It understands `deepspeed`, `torchrun`, `srun`
    and Open MPI's `mpirun`. Without a launcher, the process is the only rank. A process group that exists is kept.
    Afterwards RANK, WORLD_SIZE and LOCAL_RANK are set, the last to the index of this rank's device.

    Returns:
        The launcher's name, and this rank's place in the job.

    Raises:
        DataError: If the launch isn't understood, or the ranks don't meet.

    Example:
        >>> launch = join_ranks()
        >>> model = PipelineModule(layers, num_stages=launch.world_size)
    """
    if dist.is_initialized() and dist.group.WORLD in _launches:
        return _launches[dist.group.WORLD]
    detection = _detect()
    # Where the launcher has set torch's variables, the process group's own `env://` rendezvous is all that is needed.
    arrived = None if detection.endpoint is None else _wait_for_all_tasks(detection)
    return init_process_group(detection.launch, arrived)


def init_process_group(launch: Launch, arrived: Rendezvous | None) -> Launch:
    """Select this rank's device and start DeepSpeed's process group. Return `launch` with the store's address.

    Args:
        launch: This rank's place in the job.
        arrived: The rendezvous of all ranks, whose server the process group will share. srun and mpirun need one.
    """
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    accelerator = get_accelerator()
    devices = _device_count()
    if devices is None:
        upstream.skip_shared_memory_op()
    if launch.master_address is None and arrived is not None and arrived.address is not None:
        launch = dataclasses.replace(launch, master_address=arrived.address[0], master_port=arrived.address[1])
        _export_rendezvous(launch, list(arrived.hosts.values()))
    _export_place(launch, choose_device(launch, devices))
    if devices is None:
        _share_cores_among_local_ranks(launch)
    select_local_device()

    if launch.launcher == "none" and not dist.is_initialized():
        # A store in memory needs no port.
        dist.init_process_group(accelerator.communication_backend_name(), store=dist.HashStore(), rank=0, world_size=1)
    try:
        deepspeed.init_distributed(auto_mpi_discovery=False)
    except dist.DistBackendError as error:
        # DeepSpeed gives torch the device, so NCCL connects already here.
        raise backend_failure(launch.rank, error) from None
    except dist.DistError as error:
        raise _failure_to_connect(launch, error, has_server=arrived is not None) from None
    except RuntimeError as error:
        # Gloo's failures have no class of their own. They are what is left between the rendezvous and a process group.
        if accelerator.communication_backend_name() != "gloo" or dist.is_initialized():
            raise
        raise DataError(
            f"rank {launch.rank} has found rank 0, but the ranks can't reach each other over gloo. Set "
            f"GLOO_SOCKET_IFNAME on every host to the interface that joins them. Gloo said: {error}"
        ) from None
    _launches[dist.group.WORLD] = launch
    return launch


def find_launch() -> Launch:
    """Return this process's launcher, rank and world size without joining. Raises as `join_ranks` does."""
    if dist.is_initialized() and dist.group.WORLD in _launches:
        return _launches[dist.group.WORLD]
    return _detect().launch


def choose_device(launch: Launch, devices: int | None) -> int:
    """Return the index of a rank's device among the `devices` that it sees. None stands for the shared CPU."""
    if devices is None or launch.local_rank < devices:
        return launch.local_rank
    # Each task may see its own device alone. That isn't refused, since NCCL fails only if a cgroup hides the others.
    if devices == 1 and launch.launcher in ("srun", "mpirun"):
        return 0
    raise DataError(
        f"rank {launch.rank} is number {launch.local_rank} on its host, but sees {devices} devices. Start one rank for "
        "each device, and let every rank see all of the job's devices on its host: check CUDA_VISIBLE_DEVICES, and "
        "under SLURM use --gpus-per-node."
    )


def _detect() -> Detection:
    if not dist.is_initialized():
        return detect_launch(os.environ, sys.argv[1:])
    # The program has set up the process group itself, perhaps with no variables at all.
    refuse_lone_rank()
    launcher = launcher_name(os.environ)
    local_variable = "LOCAL_RANK"
    task = find_task(os.environ)
    if launcher == "environment" and task is not None and task.launcher in ("srun", "mpirun"):
        launcher = task.launcher
        if "LOCAL_RANK" not in os.environ:
            local_variable = {"srun": "SLURM_LOCALID", "mpirun": "OMPI_COMM_WORLD_LOCAL_RANK"}[launcher]
    if local_variable in os.environ:
        local_rank = read_number(os.environ, local_variable)
    elif dist.get_world_size() == 1:
        local_rank = 0
    else:
        raise DataError("the process group is set up, but LOCAL_RANK isn't set. Set it to this rank's device index.")
    return Detection(Launch(launcher, dist.get_rank(), dist.get_world_size(), local_rank))


def _device_count() -> int | None:
    """Return the number of devices that this process sees, or None if it runs on the CPU."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    return None if accelerator.device_name() == "cpu" else int(accelerator.device_count())


def _wait_for_all_tasks(detection: Detection) -> Rendezvous:
    """Return the rendezvous of all tasks. If one is missing or objects, raise `DataError` on all that have arrived."""
    launch = detection.launch
    try:
        choose_device(launch, _device_count())
    except DataError as error:
        detection = dataclasses.replace(detection, objection=detection.objection or str(error))
    seconds = _JOIN_SECONDS
    if os.environ.get(_JOIN_SECONDS_VARIABLE):
        seconds = max(1, read_number(os.environ, _JOIN_SECONDS_VARIABLE))
    arrived = rendezvous(detection, seconds, _JOIN_SECONDS_VARIABLE)
    missing = set(range(launch.world_size)) - set(arrived.hosts)
    if arrived.refusal is None and not missing:
        return arrived
    leave(arrived.store, launch.rank, arrived.hosts)
    raise DataError(
        arrived.refusal
        or f"{ranks_in_words(missing)} of {launch.world_size} didn't join the job within {seconds:g} s. Look at their "
        "output. Every task must run this program and reach rank 0's host. If they only start slowly, raise "
        f"{_JOIN_SECONDS_VARIABLE}."
    )


def _export_rendezvous(launch: Launch, host_of_rank: list[str]) -> None:
    """Set what DeepSpeed's own launcher would have, since torch and DeepSpeed read these."""
    own_host = host_of_rank[launch.rank]
    hosts = list(dict.fromkeys(host_of_rank))
    os.environ.update(
        MASTER_ADDR=str(launch.master_address),
        MASTER_PORT=str(launch.master_port),
        LOCAL_SIZE=str(host_of_rank.count(own_host)),
        LOCAL_WORLD_SIZE=str(host_of_rank.count(own_host)),
        CROSS_RANK=str(hosts.index(own_host)),
        CROSS_SIZE=str(len(hosts)),
    )


def _export_place(launch: Launch, device: int) -> None:
    # DeepSpeed takes LOCAL_RANK for the device's index, and asserts that Open MPI's variable is the same.
    os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.world_size), LOCAL_RANK=str(device))
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(device)


def _failure_to_connect(launch: Launch, error: dist.DistError, *, has_server: bool) -> DataError:
    """Return the error to raise when torch's rendezvous has failed. `has_server` says that the job has its port."""
    if isinstance(error, dist.DistNetworkError) and launch.rank == 0 and launch.master_port and not has_server:
        endpoint = Endpoint.from_launch(launch, os.environ)
        # torch's error has no errno, so the port is tried again.
        in_use = port_in_use_error(endpoint.addresses[0], launch.master_port)
        if in_use is not None and not endpoint.is_served_by_launcher:
            return in_use
    return DataError(
        f"rank {launch.rank} of {launch.world_size} couldn't join the others at {launch.master_address}:"
        f"{launch.master_port}: {cause_of(error)}. Check that every rank has started, and that all hosts reach that "
        "address."
    )


def _share_cores_among_local_ranks(launch: Launch) -> None:
    """Keep the ranks on one host from each starting a thread for every core, unless the user has chosen a number."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    # torchrun sets the first, and DeepSpeed's launcher the second.
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    threads = torch.get_num_threads() // local_ranks
    if launch.launcher in ("srun", "mpirun"):
        # These may have bound the task to its share already, and torch counts only the cores that it may use.
        threads = min(torch.get_num_threads(), (os.cpu_count() or 1) // local_ranks)
    torch.set_num_threads(max(1, threads))
