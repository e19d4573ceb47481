"""Working out how this process was launched, from its environment and its arguments. Nothing here connects."""

import dataclasses
import hashlib
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import DataError
from .tasks import IF_INDEPENDENT, Task, find_task, read_number

LOOPBACK = "127.0.0.1"
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_ALL_FIVE = "RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT"
_LARGEST_PORT = 65535
# Below the ports that Linux gives to outgoing connections, and below 29400 and 29500, the launchers' defaults.
_PORTS = range(20000, 29000)
_PORTS_TRIED = 4


@dataclass(frozen=True)
class Launch:
    """How a process was started, and its place in the job.

    Attributes:
        launcher: "deepspeed", "torchrun", "srun", "mpirun", "environment" if something else has set torch's
            variables, or "none". `deepspeed --launcher slurm` gives "srun", and `--launcher openmpi` "mpirun".
        rank: This process's number in the job.
        world_size: The number of ranks.
        local_rank: Its number on its host.
        master_address: Where rank 0 keeps the job's store. None for a rank that is alone, and where the program has
            set up the process group itself.
        master_port: The store's port.
    """

    launcher: str
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    master_address: str | None = None
    master_port: int | None = None


@dataclass(frozen=True)
class Endpoint:
    """Where a job's ranks look for its store.

    Attributes:
        job: The prefix of the job's keys. Under srun and mpirun no other job has the same.
        addresses: The addresses of rank 0's host. One must be reachable.
        ports: The store is on the first of these that is free.
        host: The name of this rank's own host.
        is_single_host: Whether all tasks are on one host, so that the store listens on loopback only.
        is_guess: Whether the launcher only suggests the addresses, and may have put rank 0 elsewhere.
        is_served_by_launcher: Whether the launcher serves the store in place of rank 0, as torchrun does.
    """

    job: str
    addresses: tuple[str, ...]
    ports: tuple[int, ...]
    host: str
    is_single_host: bool = False
    is_guess: bool = False
    is_served_by_launcher: bool = False

    @classmethod
    def from_launch(cls, launch: Launch, environment: Mapping[str, str]) -> "Endpoint":
        """Return the endpoint of torch's `env://` rendezvous, for a launcher that has set its variables."""
        assert launch.master_address is not None
        assert launch.master_port is not None
        return cls(
            # torchrun's store outlives a restart of its ranks.
            _job_name(environment, "TORCHELASTIC_RESTART_COUNT"),
            (launch.master_address,),
            (launch.master_port,),
            socket.gethostname(),
            is_served_by_launcher=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )


@dataclass(frozen=True)
class Detection:
    """What one process can tell alone.

    Attributes:
        launch: If there is an `endpoint`, it still lacks the master's address and port.
        endpoint: Where to find the others, under a launcher that doesn't say.
        objection: Why this rank refuses the launch. It goes to the rendezvous, or the other ranks would wait in vain.
    """

    launch: Launch
    endpoint: Endpoint | None = None
    objection: str | None = None


def detect_launch(environment: Mapping[str, str], arguments: Sequence[str] = ()) -> Detection:
    """Read a process's environment and command line. Raises `DataError` for a launch that isn't understood."""
    # Job templates leave variables empty.
    environment = {name: value for name, value in environment.items() if value}
    task = find_task(environment)
    if task is None:
        return Detection(_without_tasks(environment, arguments))
    if _ranks_are_started_within(task, environment):
        return Detection(_from_torch_variables(environment))
    if task.launcher == "srun":
        return _as_rank(task, environment, "SLURM_LOCALID", _srun_endpoint(environment))
    if task.launcher == "mpirun":
        return _as_rank(task, environment, "OMPI_COMM_WORLD_LOCAL_RANK", _mpirun_endpoint(environment))
    return Detection(_under_another_launcher(task, environment))


def launcher_name(environment: Mapping[str, str]) -> str:
    """Return the name of the launcher that has set torch's variables, known by the other variables that it sets."""
    if "TORCHELASTIC_RUN_ID" in environment:
        return "torchrun"
    if "CROSS_SIZE" in environment and "LOCAL_SIZE" in environment:
        return "deepspeed"
    return "environment"


# Launchers that set torch's variables


def _without_tasks(environment: Mapping[str, str], arguments: Sequence[str]) -> Launch:
    if all(name in environment for name in _TORCH_VARIABLES):
        return _from_torch_variables(environment)
    # An address alone says nothing of other ranks, and many a shell profile exports one.
    alone = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}
    if any(name in environment and read_number(environment, name) != value for name, value in alone.items()):
        raise _half_set(environment)
    given = re.search(r"(?:^| )(--local[_-]rank[= ][1-9]\d*)(?: |$)", " ".join(arguments))
    if given:
        raise DataError(
            f"this process was given {given[1]}, but the launcher's variables haven't reached it. If a wrapper such as "
            f"sudo or a container stands between the two, pass on {_ALL_FIVE}. To run one rank, drop the argument."
        )
    return Launch("none")


def _from_torch_variables(environment: Mapping[str, str]) -> Launch:
    if not all(name in environment for name in _TORCH_VARIABLES):
        raise _half_set(environment)
    launch = Launch(
        launcher=launcher_name(environment),
        rank=read_number(environment, "RANK"),
        world_size=read_number(environment, "WORLD_SIZE"),
        local_rank=read_number(environment, "LOCAL_RANK"),
        master_address=environment["MASTER_ADDR"],
        master_port=_master_port(environment),
    )
    if launch.rank >= launch.world_size:
        raise DataError(
            f"RANK is {launch.rank}, but WORLD_SIZE is {launch.world_size}. Number the ranks from 0, and set "
            "WORLD_SIZE to their count on all hosts together."
        )
    return launch


def _half_set(environment: Mapping[str, str]) -> DataError:
    present = ", ".join(f"{name}={environment[name]}" for name in _TORCH_VARIABLES if name in environment)
    missing = ", ".join(name for name in _TORCH_VARIABLES if name not in environment)
    return DataError(
        f"the launch is only half described: the environment has {present}, but not {missing}. Set all five for each "
        "rank, or unset them and start the job with deepspeed, torchrun, srun or mpirun."
    )


def _master_port(environment: Mapping[str, str]) -> int:
    port = read_number(environment, "MASTER_PORT")
    if port > _LARGEST_PORT:
        raise DataError(f"MASTER_PORT is {port}. Set it to a port, at most {_LARGEST_PORT}.")
    return port


def _ranks_are_started_within(task: Task, environment: Mapping[str, str]) -> bool:
    """Return True if the task is itself a launcher, as in `srun torchrun`. Refuse one that ignores other tasks."""
    if not all(name in environment for name in _TORCH_VARIABLES) or task.count is None:
        return False
    inner = launcher_name(environment)
    if inner == "environment":
        # A program that spawns its own ranks gives each task an equal run of them.
        ranks_per_task, left_over = divmod(read_number(environment, "WORLD_SIZE"), task.count)
        if ranks_per_task < 2 or left_over:
            return False
        return read_number(environment, "RANK") // ranks_per_task == task.number
    hosts_variable = {"torchrun": "GROUP_WORLD_SIZE", "deepspeed": "CROSS_SIZE"}[inner]
    if environment.get(hosts_variable) == "1":
        raise DataError(
            f"{inner} is {task}, but it has started a job that leaves out the other tasks. Leave {inner} out, so that "
            f"each task is a rank, or use torchrun with --nnodes {task.count} and one --rdzv-endpoint. {IF_INDEPENDENT}"
        )
    return True


def _under_another_launcher(task: Task, environment: Mapping[str, str]) -> Launch:
    """Return the launch from torch's variables, which the user must set: this launcher doesn't locate rank 0."""
    if not all(name in environment for name in _TORCH_VARIABLES):
        raise DataError(
            f"this process is {task} ({task.variable} is set), which doesn't say where the other ranks are. Start each "
            f"task through a script that sets {_ALL_FIVE}, or use deepspeed, torchrun, srun or Open MPI's mpirun. "
            f"{IF_INDEPENDENT}"
        )
    launch = _from_torch_variables(environment)
    contradiction = _contradiction(task, environment)
    if contradiction is not None and launch.launcher == "environment":
        raise DataError(contradiction)
    return launch


# Launchers whose tasks are the ranks


def _as_rank(task: Task, environment: Mapping[str, str], local_variable: str, endpoint: Endpoint) -> Detection:
    assert task.count is not None, "srun and mpirun give it"
    local_rank = read_number(environment, local_variable)
    if "RANK" in environment and "LOCAL_RANK" in environment:
        # A script that translates the launcher's variables may have its own idea of which device is whose.
        local_rank = read_number(environment, "LOCAL_RANK")
    if "MASTER_ADDR" in environment and not endpoint.is_single_host:
        endpoint = dataclasses.replace(endpoint, addresses=(environment["MASTER_ADDR"],), is_guess=False)
    if "MASTER_PORT" in environment:
        endpoint = dataclasses.replace(endpoint, ports=(_master_port(environment), *endpoint.ports))
    if not endpoint.addresses:
        raise DataError(
            f"this process is {task} on several hosts, and nothing says which of them has rank 0. Add "
            "-x MASTER_ADDR=<the first host> to mpirun, or put that variable in .deepspeed_env."
        )
    launch = Launch(task.launcher, task.number, task.count, local_rank)
    return Detection(launch, endpoint, _contradiction(task, environment))


def _contradiction(task: Task, environment: Mapping[str, str]) -> str | None:
    for name, expected in (("RANK", task.number), ("WORLD_SIZE", task.count)):
        if name in environment and expected is not None and environment[name].strip() != str(expected):
            return (
                f"{name} is {environment[name]} in {task}. It may be inherited from your shell: unset RANK, "
                f"WORLD_SIZE and LOCAL_RANK there, or set them for each task. {IF_INDEPENDENT}"
            )
    return None


def _srun_endpoint(environment: Mapping[str, str]) -> Endpoint:
    is_single_host = read_number(environment, "SLURM_STEP_NUM_NODES") <= 1
    address = LOOPBACK if is_single_host else first_host(environment.get("SLURM_STEP_NODELIST", ""))
    job = _job_name(environment, "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
    host = environment.get("SLURMD_NODENAME", socket.gethostname())
    return Endpoint(job, (address,), _ports_for(job), host, is_single_host)


def _mpirun_endpoint(environment: Mapping[str, str]) -> Endpoint:
    addresses: tuple[str, ...] = ()
    is_single_host = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == environment["OMPI_COMM_WORLD_SIZE"]
    # Open MPI 4 gives the addresses of mpirun itself, whose host gets rank 0 if it gets any.
    own_addresses = re.search(r"tcp://([\d.,]+):", environment.get("OMPI_MCA_orte_hnp_uri", ""))
    if is_single_host:
        addresses = (LOOPBACK,)
    elif own_addresses:
        addresses = tuple(own_addresses[1].split(","))
    elif "SLURM_JOB_NODELIST" in environment:
        addresses = (first_host(environment["SLURM_JOB_NODELIST"]),)
    # The first has only 16 bits to tell jobs apart in Open MPI 4. The second is a random key for each job.
    job = _job_name(environment, "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
    return Endpoint(job, addresses, _ports_for(job), socket.gethostname(), is_single_host, is_guess=True)


def _job_name(environment: Mapping[str, str], *variables: str) -> str:
    """Return a name made of the variables' values. It is hashed, since Open MPI's key is a secret."""
    values = "/".join(environment.get(name, "") for name in variables)
    return f"ds_pipeline_data/{hashlib.sha256(values.encode()).hexdigest()}"


def _ports_for(job: str) -> tuple[int, ...]:
    """Return a few ports that depend on the job's name alone."""
    digests = [hashlib.sha256(f"{attempt} {job}".encode()).digest() for attempt in range(_PORTS_TRIED)]
    return tuple(_PORTS[int.from_bytes(digest) % len(_PORTS)] for digest in digests)


def first_host(host_list: str) -> str:
    """Return the first name in one of SLURM's lists of hosts: "gpu03" of "gpu[03-05,9],login"."""
    # `scontrol` would do this, but may be missing in a container.
    first_of_each_range = re.sub(r"\[(\w+)[^\]]*\]", r"\1", host_list)
    host = first_of_each_range.split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise DataError(f"SLURM's list of hosts is {host_list!r}. Pass srun's whole environment on to this process.")
    return host
