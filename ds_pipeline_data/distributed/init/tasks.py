"""The tasks that srun, mpirun and their like start: which one this process belongs to, by its environment.

Such a launcher runs one command many times, and sets none of torch's variables. A program that overlooks it becomes
many jobs of one rank, each of which trains on all of the data.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch.distributed as dist

from ...errors import DataError

INDEPENDENT_TASKS = "DS_PIPELINE_DATA_INDEPENDENT_TASKS"
IF_INDEPENDENT = f"If each task is meant to be a job of its own, set {INDEPENDENT_TASKS}=1."

# SLURM numbers its own steps from here up: the batch script's, and the shell of salloc.
_FIRST_RESERVED_STEP = 0xFFFFFFF0
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}

# Launchers that we recognise only so as to refuse them: a name, and the variables with a task's number and the count.
_OTHER_LAUNCHERS = [
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("a PMI launcher, such as MPICH's or Intel MPI's", "PMI_RANK", "PMI_SIZE"),
    ("Cray PALS", "PALS_RANKID", None),
    ("aprun", "ALPS_APP_PE", None),
    ("a PMIx launcher", "PMIX_RANK", None),
]


@dataclass(frozen=True)
class Task:
    """One of the copies of a command that a launcher has started.

    Attributes:
        launcher: "srun", "mpirun" for Open MPI's, or a description of another.
        number: Which copy it is, from 0.
        count: How many there are, or None if the launcher doesn't say.
        variable: The environment variable that `number` is from.
    """

    launcher: str
    number: int
    count: int | None
    variable: str

    def __str__(self) -> str:
        out_of = "" if self.count is None else f" of {self.count}"
        return f"task {self.number}{out_of} started by {self.launcher}"


def find_task(environment: Mapping[str, str]) -> Task | None:
    """Return the task that this process belongs to, or None unless it is one of several that form a job."""
    if _are_independent(environment):
        return None
    task = _innermost_task(environment)
    if task is None or task.count == 1:
        return None
    return task


def refuse_lone_rank() -> None:
    """Raise `DataError` if this job has one rank, although its process is one of several tasks of a launcher."""
    if not dist.is_initialized() or dist.get_world_size() > 1:
        return
    task = find_task(os.environ)
    # Without a count, task 0 may be the only one. If it isn't, the others refuse.
    if task is None or (task.count is None and task.number == 0):
        return
    raise DataError(
        f"this process is {task}, but it has set up a job of one rank, so every task would train alone on the same "
        "data. Call ds_pipeline_data.join_ranks() first, in place of deepspeed.init_distributed() or "
        f"init_process_group(). {IF_INDEPENDENT}"
    )


def read_number(environment: Mapping[str, str], name: str) -> int:
    """Return the whole number in a launcher's variable. Raises `DataError` if it is missing or is no such number."""
    if name not in environment:
        raise DataError(
            f"{name} isn't set, though other variables of its launcher are. Pass the launcher's whole environment on "
            "to this process, or unset the rest."
        )
    text = environment[name].strip()
    if not (text.isascii() and text.isdigit()):
        raise DataError(f"{name} is {text!r}, which isn't a whole number. Correct it, or leave it to the launcher.")
    return int(text)


def _are_independent(environment: Mapping[str, str]) -> bool:
    value = environment.get(INDEPENDENT_TASKS, "")
    if value not in ("", "0", "1"):
        raise DataError(f"{INDEPENDENT_TASKS} is {value!r}. Set it to 1 or 0.")
    return value == "1"


def _innermost_task(environment: Mapping[str, str]) -> Task | None:
    """Return the task of the launcher that is nearest to this process, if there is one."""
    # Under SLURM an MPI starts its own daemons with srun, so its tasks also inherit the variables of a step.
    if "OMPI_COMM_WORLD_RANK" in environment:
        return _read_task(environment, "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    step_task = _srun_task(environment)
    for launcher, number_variable, count_variable in _OTHER_LAUNCHERS:
        if number_variable not in environment:
            continue
        if count_variable not in environment:
            count_variable = None
        task = _read_task(environment, launcher, number_variable, count_variable)
        # srun's own MPI plugins set such variables too. MPI_LOCALRANKID is from MPICH's launcher alone.
        repeats_step = (
            step_task is not None
            and task.number == step_task.number
            and task.count in (None, step_task.count)
            and "MPI_LOCALRANKID" not in environment
        )
        if not repeats_step:
            return task
    if step_task is not None and _is_typed_at_a_prompt(environment):
        return None
    return step_task


def _srun_task(environment: Mapping[str, str]) -> Task | None:
    """Return this process's task in a step of srun's, if it is in one."""
    # SLURM_PROCID and SLURM_NTASKS prove nothing: a batch script has them too, and runs once.
    if "SLURM_STEP_ID" not in environment or environment["SLURM_STEP_ID"].startswith("-"):
        return None
    if read_number(environment, "SLURM_STEP_ID") >= _FIRST_RESERVED_STEP:
        return None
    return _read_task(environment, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def _read_task(environment: Mapping[str, str], launcher: str, number_variable: str, count_variable: str | None) -> Task:
    number = read_number(environment, number_variable)
    if count_variable is None:
        return Task(launcher, number, None, number_variable)
    count = read_number(environment, count_variable)
    if number >= count:
        raise DataError(f"{number_variable} is {number}, but {count_variable} is {count}. Leave both to the launcher.")
    return Task(launcher, number, count, number_variable)


def _is_typed_at_a_prompt(environment: Mapping[str, str]) -> bool:
    """Return True if the task is the shell of `srun --pty bash`, whose commands no other task runs."""
    if "SLURM_PTY_PORT" not in environment:
        return False
    try:
        program, *arguments = psutil.Process(int(environment.get("SLURM_TASK_PID", ""))).cmdline()
    except (psutil.Error, ValueError):
        return False
    has_script = any(not argument.startswith("-") for argument in arguments)
    return Path(program).name.lstrip("-") in _SHELLS and not has_script
