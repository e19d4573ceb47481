"""Whether the ranks reach each other over gloo, which carries the labels, and over the engine's own backend."""

import os
import socket
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..distributed.init.device import select_local_device
from ..distributed.init.joining import init_process_group
from .ranks import Ranks, ranks_by_value
from .report import CheckFailed, counted
from .runner import Runner

_GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
# Far more than one packet, so that a path that loses large packets shows.
_MESSAGE_NUMBERS = 2**18
_SETTINGS_SHOWN = 4
_FIREWALL = "The hosts must also reach each other on all TCP ports."


def check_gloo(runner: Runner) -> str:
    """Connect every rank to every other. Raises `CheckFailed`, with the interface that each host should use."""
    ranks = runner.ranks
    master = None if ranks.rendezvous.address is None else ranks.rendezvous.address[0]
    settings = runner.run(partial(_describe_interfaces, master), _FIREWALL)
    # A rank is given its place among those present, so that their links are checked even if another is missing.
    place = ranks.present.index(ranks.launch.rank)
    try:
        runner.run(_require_interfaces, _FIREWALL)
        runner.run(partial(_try_gloo, ranks.rendezvous.store, place, len(ranks.present), runner.timeout), _FIREWALL)
    except CheckFailed as failure:
        groups = list(ranks_by_value(settings).items())[:_SETTINGS_SHOWN]
        lines = [f"For {ranks.describe(group)}, {setting}." for setting, group in groups]
        raise CheckFailed(
            "\n".join([failure.detail, *lines]),
            f"Set {_GLOO_VARIABLE} on every host to the interface by which the hosts reach each other (`ip -br addr` "
            f"lists them). With a hostfile, put it in .deepspeed_env. {_FIREWALL}",
        ) from None
    return f"{counted(len(ranks.present), 'rank')} linked; {_gloo_setting()}"


def check_backend(runner: Runner, backend: str) -> str:
    """Start the process group as a run would, and use it as the engine does. Raises `CheckFailed`."""
    ranks = runner.ranks
    runner.run(partial(_try_backend, ranks), _backend_remedy(backend), 2 * runner.timeout)
    if ranks.launch.world_size == 1:
        return f"{backend} starts"
    return f"{backend} sums over all ranks, and sends from each to the next"


def _backend_remedy(backend: str) -> str:
    if backend != "nccl":
        return f"Check {backend}'s choice of network interface. {_FIREWALL}"
    return (
        "Run again with NCCL_DEBUG=INFO and --verbose. Set NCCL_SOCKET_IFNAME to the interface by which the hosts "
        "reach each other, and give each rank a GPU of its own and a /dev/shm of 1 GB or more. Under SLURM use "
        "--gpus-per-node, not --gpus-per-task or --gpu-bind. For InfiniBand, `ulimit -l` should be unlimited. If "
        "NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 makes it pass, that transport is at fault."
    )


def _try_backend(ranks: Ranks) -> None:
    init_process_group(ranks.launch, ranks.rendezvous)
    device = select_local_device()
    rank = dist.get_rank()
    size = dist.get_world_size()
    total = torch.full((_MESSAGE_NUMBERS,), rank + 1, dtype=torch.int32, device=device)
    dist.all_reduce(total)
    _require_all(total, size * (size + 1) // 2, "a sum over all ranks")
    # Even ranks send first and odd ones receive first, as a pipeline's stages do.
    for parity in (0, 1):
        if rank % 2 == parity and rank + 1 < size:
            dist.send(torch.full_like(total, rank), rank + 1)
        elif rank % 2 != parity and rank > 0:
            dist.recv(total, rank - 1)
            _require_all(total, rank - 1, f"a message from rank {rank - 1}")
    dist.all_reduce(total)
    # The device may have only queued its sends so far.
    total.cpu()


def _require_interfaces() -> None:
    interfaces = [name for _, name in socket.if_nameindex()]
    for name in filter(None, os.environ.get(_GLOO_VARIABLE, "").split(",")):
        if name not in interfaces:
            raise CheckFailed(f"there is no interface {name!r}, only {', '.join(interfaces)}.", "")


def _try_gloo(store: Any, rank: int, size: int, seconds: float) -> None:
    # A connection of its own, because a wait on the store blocks all else that uses the same one.
    own_store = dist.PrefixStore("doctor/gloo", store.clone())
    group: Any = dist.ProcessGroupGloo(own_store, rank, size, timedelta(seconds=seconds))
    # A number for each pair of ranks, because gloo may connect a pair only when it is first used.
    received = torch.empty(size, dtype=torch.int32)
    group.alltoall_base(received, torch.full_like(received, rank), [], []).wait()
    _require_all(received - torch.arange(size), 0, "an exchange among all ranks")
    total = torch.ones(_MESSAGE_NUMBERS, dtype=torch.int32)
    group.allreduce([total]).wait()
    _require_all(total, size, "a sum over all ranks")
    group.barrier().wait()


def _require_all(numbers: torch.Tensor, expected: int, what: str) -> None:
    wrong = int((numbers != expected).sum())
    if wrong:
        raise CheckFailed(
            f"{wrong:,} of the {numbers.numel():,} numbers in {what} arrived wrong.",
            "Don't train here until the network and the devices have been examined.",
        )


def _gloo_setting() -> str:
    return f"{_GLOO_VARIABLE} is {os.environ.get(_GLOO_VARIABLE) or 'not set'}"


def _describe_interfaces(master: str | None) -> str:
    """Return, in words, which interface gloo will use here, and which one is known to work."""
    words = _gloo_setting()
    if not os.environ.get(_GLOO_VARIABLE):
        # This is how gloo chooses.
        try:
            address = socket.gethostbyname(socket.gethostname())
        except OSError:
            address = "unknown"
        words += f", so gloo uses the address of the host's name, which is {address}"
    interface = None if master is None else _interface_towards(master)
    if interface is not None:
        words += f"; rank 0 is reached through {interface}"
    return words


def _interface_towards(host: str) -> str | None:
    """Return the interface that has the address from which this host talks to `host`, over IPv4."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            # Connecting a datagram socket chooses a route, and sends nothing.
            probe.connect((host, 1))
        except OSError:
            return None
        own_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own_address for each in addresses):
            return name
    return None
