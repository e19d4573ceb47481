"""What each launcher's environment is taken for. tests/cluster/test_launchers.py runs the launchers themselves."""

import os
import re

import pytest
from harness import launch
from toys import Rows, error_of, make_engine

import ds_pipeline_data as dpd
from ds_pipeline_data.distributed.init.detection import Launch, detect_launch, first_host
from ds_pipeline_data.distributed.init.joining import choose_device
from ds_pipeline_data.distributed.init.tasks import refuse_lone_rank


def variables(*texts):
    return dict(pair.split("=", 1) for text in texts for pair in text.split())


# From SLURM 22.05 and Open MPI 4.1, cut down.
BATCH = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=gpu[03-04] SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = (
    f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[03-04] "
    "SLURM_PROCID=3 SLURM_LOCALID=1"
)
SRUN_OF_TWO = f"{SRUN} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
    "PMIX_RANK=3 PMIX_NAMESPACE=690290689"
)
MPIRUN = f"{OPEN_MPI} OMPI_MCA_orte_hnp_uri=690290688.0;tcp://10.77.0.1,10.78.0.1:42931"
TORCH = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500"
TORCHRUN = f"{TORCH} TORCHELASTIC_RUN_ID=7 GROUP_WORLD_SIZE=2"
DEEPSPEED = f"{TORCH} CROSS_RANK=1 CROSS_SIZE=2 LOCAL_SIZE=2"
HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1"


@pytest.mark.parametrize(
    ("environment", "launcher", "addresses"),
    [
        (TORCH, "environment", None),
        (TORCHRUN, "torchrun", None),
        (DEEPSPEED, "deepspeed", None),
        (f"{BATCH} {DEEPSPEED}", "deepspeed", None),
        (f"{SRUN_OF_TWO} {TORCHRUN}", "torchrun", None),
        (f"{SRUN_OF_TWO} {DEEPSPEED}", "deepspeed", None),
        (f"{SRUN_OF_TWO} {TORCH}", "environment", None),
        (f"{SRUN} {TORCHRUN} GROUP_WORLD_SIZE=1 DS_PIPELINE_DATA_INDEPENDENT_TASKS=1", "torchrun", None),
        (f"{HYDRA} {TORCH}", "environment", None),
        (SRUN, "srun", ("gpu03",)),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", "srun", ("127.0.0.1",)),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1 MASTER_ADDR=head", "srun", ("127.0.0.1",)),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", "srun", ("gpu03",)),
        (f"{SRUN} PMIX_RANK=3", "srun", ("gpu03",)),
        (f"{SRUN} RANK= WORLD_SIZE=4 MASTER_ADDR=head", "srun", ("head",)),
        (f"{SRUN} {TORCH}", "srun", ("head",)),
        (MPIRUN, "mpirun", ("10.77.0.1", "10.78.0.1")),
        (f"{SRUN_OF_TWO} {MPIRUN}", "mpirun", ("10.77.0.1", "10.78.0.1")),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", "mpirun", ("127.0.0.1",)),
        (f"{OPEN_MPI} MASTER_ADDR=head", "mpirun", ("head",)),
        (f"{BATCH} {OPEN_MPI}", "mpirun", ("gpu03",)),
    ],
)
def test_the_last_of_four_ranks_knows_its_place(environment, launcher, addresses):
    found = detect_launch(variables(environment), ["--local_rank=1"])
    place = (found.launch.launcher, found.launch.rank, found.launch.world_size, found.launch.local_rank)
    assert place == (launcher, 3, 4, 1)
    assert found.objection is None
    if addresses is None:
        assert (found.endpoint, found.launch.master_address, found.launch.master_port) == (None, "head", 29500)
    else:
        assert found.endpoint.addresses == addresses


@pytest.mark.parametrize(
    "environment",
    [
        "",
        "MASTER_ADDR=head MASTER_PORT=29500",
        "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0",
        "RANK= WORLD_SIZE=",
        BATCH,
        f"{BATCH} SLURM_STEP_ID=4294967290",
        f"{SRUN} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
        f"{SRUN} DS_PIPELINE_DATA_INDEPENDENT_TASKS=1",
        f"{MPIRUN} DS_PIPELINE_DATA_INDEPENDENT_TASKS=1",
        "PMI_RANK=0 PMI_SIZE=1",
    ],
)
def test_a_process_is_alone(environment):
    assert detect_launch(variables(environment), ["--local_rank=0"]).launch == Launch("none")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("WORLD_SIZE=4", "has WORLD_SIZE=4, but not RANK, LOCAL_RANK, MASTER_ADDR, MASTER_PORT"),
        ("LOCAL_RANK=1", "only half described"),
        (f"{TORCH} MASTER_ADDR=", "but not MASTER_ADDR."),
        (f"{TORCH} RANK=4", "RANK is 4, but WORLD_SIZE is 4"),
        (f"{TORCH} RANK=$SLURM_PROCID", "RANK is '$SLURM_PROCID', which isn't a whole number"),
        (f"{TORCH} MASTER_PORT=70000", "MASTER_PORT is 70000"),
        ("", "was given --local_rank 2, but the launcher's variables haven't reached it"),
        (HYDRA, "task 3 of 4 started by a PMI launcher"),
        (f"{SRUN} {HYDRA}", "task 3 of 4 started by a PMI launcher"),
        (f"{SRUN_OF_TWO} PMI_RANK=3 PMI_SIZE=4", "doesn't say where the other ranks are"),
        ("PMIX_RANK=0", "task 0 started by a PMIx launcher (PMIX_RANK is set)"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "MVAPICH"),
        (f"{HYDRA} {TORCH} RANK=0", "RANK is 0 in task 3 of 4"),
        (OPEN_MPI, "-x MASTER_ADDR=<the first host>"),
        (f"{SRUN} {TORCHRUN} GROUP_WORLD_SIZE=1", "torchrun is task 3 of 4 started by srun, but"),
        (f"{MPIRUN} {DEEPSPEED} CROSS_SIZE=1", "deepspeed is task 3 of 4 started by mpirun, but"),
        (f"{SRUN} SLURM_LOCALID=", "SLURM_LOCALID isn't set"),
        (f"{SRUN} DS_PIPELINE_DATA_INDEPENDENT_TASKS=yes", "Set it to 1 or 0"),
    ],
)
def test_a_launch_that_is_not_understood_is_refused(environment, message):
    with pytest.raises(dpd.DataError, match=re.escape(message)):
        detect_launch(variables(environment), ["--local_rank", "2"])


@pytest.mark.parametrize("tasks", [SRUN, MPIRUN])
@pytest.mark.parametrize(
    ("inherited", "message"),
    [
        ("RANK=0", "RANK is 0 in task 3 of 4"),
        ("WORLD_SIZE=1", "WORLD_SIZE is 1 in task 3 of 4"),
        (f"{TORCH} RANK=0 WORLD_SIZE=1", "RANK is 0 in task 3 of 4"),
        (f"{TORCH} RANK=0 WORLD_SIZE=8", "RANK is 0 in task 3 of 4"),
    ],
)
def test_a_contradiction_is_taken_to_the_other_ranks(tasks, inherited, message):
    found = detect_launch(variables(tasks, inherited))
    assert (found.launch.rank, found.launch.world_size) == (3, 4)
    assert message in found.objection


def test_the_ranks_of_a_job_look_for_each_other_on_ports_that_other_jobs_and_steps_dont_use():
    def ports(*changes):
        return detect_launch(variables(SRUN, *changes)).endpoint.ports

    assert ports("SLURM_PROCID=0 SLURM_LOCALID=0") == ports()
    for other in ("SLURM_JOB_ID=8", "SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1"):
        assert not set(ports(other)) & set(ports())
    assert ports("MASTER_PORT=1234")[0] == 1234


@pytest.mark.parametrize(
    ("host_list", "first"),
    [
        ("a", "a"),
        ("b,a[1-2]", "b"),
        ("gpu[03-05,9],login", "gpu03"),
        ("gpu[7,03-05]", "gpu7"),
        ("rack[1-2]-n[008-015].example,x", "rack1-n008.example"),
    ],
)
def test_the_first_host_of_slurms_list(host_list, first):
    assert first_host(host_list) == first


def test_a_task_that_sees_only_its_own_device_uses_that():
    assert [choose_device(Launch("srun", 5, 8, 3), devices) for devices in (None, 4, 1)] == [3, 3, 0]
    for launcher, devices in [("srun", 2), ("mpirun", 0), ("torchrun", 1), ("deepspeed", 1)]:
        with pytest.raises(dpd.DataError, match=f"rank 5 is number 3 on its host, but sees {devices} devices"):
            choose_device(Launch(launcher, 5, 8, 3), devices)


def joining_a_group_of_one():
    os.environ.update(variables(SRUN))
    refusals = [error_of(dpd.wrap, Rows(8), make_engine(1)), error_of(dpd.join_ranks)]
    os.environ["DS_PIPELINE_DATA_INDEPENDENT_TASKS"] = "1"
    return refusals, error_of(refuse_lone_rank), dpd.join_ranks().world_size


def test_a_job_of_one_rank_in_one_of_several_tasks_is_refused_unless_it_is_meant():
    refusals, error_when_meant, world_size = launch(1, joining_a_group_of_one).results[0]
    for refusal in refusals:
        assert "task 3 of 4 started by srun, but it has set up a job of one rank" in refusal
        assert "DS_PIPELINE_DATA_INDEPENDENT_TASKS=1" in refusal
    assert (error_when_meant, world_size) == (None, 1)
