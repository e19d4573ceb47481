"""Every launcher, for real, on two hosts."""

import functools
import json
import signal
import sys

import psutil
import pytest
import user_script
from harness import ROOT, launch
from runs import PATIENCE, Run


class Shell:
    """Runs command lines on the first host, in a folder that has `hostfile`, and `train.py` for `user_script`."""

    def __init__(self, hosts, folder):
        self._hosts = hosts
        self.folder = folder
        (folder / "hostfile").write_text("node-0 slots=1\nnode-1 slots=1\n")
        (folder / "train.py").symlink_to(user_script.__file__)
        (folder / "join.py").write_text("import ds_pipeline_data\nds_pipeline_data.join_ranks()\n")

    def __call__(self, line, *, fails=False):
        log = self.folder / "log"
        log.write_text("")
        job = self._hosts.first.start(["bash", "-ec", line], log, cwd=self.folder)
        try:
            code = job.wait(PATIENCE)
        except psutil.TimeoutExpired:
            pytest.fail(f"it hung:\n{log.read_text()[-5000:]}")
        assert bool(code) == fails, log.read_text()[-5000:]
        return log.read_text()

    def reports(self, folder="."):
        found = [json.loads(path.read_text()) for path in (self.folder / folder).glob("*.json")]
        return sorted(found, key=lambda report: report["rank"])


@pytest.fixture
def shell(slurm, hosts, tmp_path):
    return Shell(hosts, tmp_path)


@functools.cache
def losses_without_a_launcher(ranks):
    return launch(ranks, user_script.toy_losses).results[0]


def assert_one_job(reports, launcher, hosts):
    """`hosts` has the number of each rank's host."""
    expected = [
        (launcher, rank, len(hosts), hosts[:rank].count(host), f"node-{host}") for rank, host in enumerate(hosts)
    ]
    keys = ("launcher", "rank", "world_size", "local_rank", "host")
    assert [tuple(report[key] for key in keys) for report in reports] == expected
    assert [report["losses"] for report in reports] == [losses_without_a_launcher(len(hosts))] * len(hosts)


TORCHRUN = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node-0:29400"
LAUNCHES = {
    "deepspeed's SLURM back end": ("deepspeed --hostfile hostfile --launcher slurm --launcher_args=-N2", "srun"),
    "deepspeed's Open MPI back end": (
        "deepspeed --hostfile hostfile --launcher openmpi --launcher_args='--mca btl_tcp_if_include wire'",
        "mpirun",
    ),
    "torchrun under srun": (f"srun -N2 {TORCHRUN}", "torchrun"),
    "mpirun in an allocation": ("salloc -N2 mpirun python", "mpirun"),
    "srun with PMI": ("srun -N2 --mpi=pmi2 python", "srun"),
}


@pytest.mark.parametrize(("command", "launcher"), LAUNCHES.values(), ids=LAUNCHES)
def test_it_starts_one_job_on_two_hosts(shell, command, launcher):
    shell(f"{command} train.py .")
    assert_one_job(shell.reports(), launcher, [0, 1])


def test_srun_deals_four_ranks_round_the_hosts_and_deepspeed_is_told_where_they_are(shell):
    shell("srun -N2 -n4 --ntasks-per-node=2 --distribution=cyclic --gpus-per-task=1 python train.py .")
    assert_one_job(shell.reports(), "srun", [0, 1, 0, 1])
    told = [" ".join(report["environment"].values()) for report in shell.reports()]
    assert told == ["0 4 0 2 0 2", "1 4 0 2 1 2", "2 4 1 2 0 2", "3 4 1 2 1 2"]


def test_jobs_of_srun_and_mpirun_on_one_host_stay_apart_though_they_are_given_one_port(shell):
    shell("""
        mkdir a b
        export MASTER_PORT=29500
        srun -N1 -n2 -w node-0 python train.py a & first=$!
        mpirun --host node-0:2 --bind-to none python train.py b
        wait $first
    """)
    assert_one_job(shell.reports("a"), "srun", [0, 0])
    assert_one_job(shell.reports("b"), "mpirun", [0, 0])


def test_a_bare_process_in_an_allocation_is_one_rank(shell):
    shell("""
        sbatch --wait -N2 -n4 --output=/dev/null --wrap='python train.py .' & batch=$!
        salloc -N2 -n4 python train.py .
        wait $batch
    """)
    for report in shell.reports():
        assert_one_job([report], "none", [0])
    assert len(shell.reports()) == 2


def test_a_command_typed_into_sruns_shell_is_one_rank(shell):
    # `script` stands for the user's terminal.
    shell("echo 'python train.py . ; exit' | script --quiet --return --command 'srun -N2 -n4 --pty bash' /dev/null")
    assert_one_job(shell.reports(), "none", [0])


def test_tasks_that_are_meant_to_be_independent_are(shell):
    shell("DS_PIPELINE_DATA_INDEPENDENT_TASKS=1 mpirun --host node-0:2 --bind-to none python train.py .")
    for report in shell.reports():
        assert_one_job([report], "none", [0])
    assert len(shell.reports()) == 2


# Launches that are refused

IMPATIENT = "DS_PIPELINE_DATA_JOIN_SECONDS=3"


def test_an_inherited_rank_is_refused_by_every_task_even_the_one_that_it_fits(shell):
    output = shell("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 srun -N2 --label python join.py", fails=True)
    for task in (0, 1):
        assert f"{task}: ds_pipeline_data.errors.DataError: rank 1 refuses the launch: RANK is 0 in task 1" in output


def test_torchruns_that_ignore_each_other_are_refused(shell):
    output = shell("srun -N2 torchrun --standalone --nproc-per-node 1 join.py", fails=True)
    for task in (0, 1):
        assert f"torchrun is task {task} of 2 started by srun, but it has started a job that leaves out" in output


def test_a_task_that_never_joins_is_named(shell):
    output = shell(f"{IMPATIENT} srun -N2 bash -c '[ $SLURM_PROCID = 1 ] || python join.py'", fails=True)
    assert "rank 1 of 2 didn't join the job within 3 s" in output


def test_a_rank_that_cannot_find_rank_zero_says_where_it_looked(shell):
    output = shell(f"{IMPATIENT} srun -N2 bash -c '[ $SLURM_PROCID = 0 ] || python join.py'", fails=True)
    assert "rank 1 on node-1 didn't find rank 0 within 3 s, at node-0 (Connection refused)" in output


def test_mpirun_from_a_host_without_rank_zero_is_refused_and_the_remedy_works(shell):
    (shell.folder / "places").write_text("rank 0=node-1 slot=0\nrank 1=node-0 slot=0\n")
    command = "mpirun --hostfile hostfile --rankfile places"
    assert "With mpirun, add -x MASTER_ADDR=node-1." in shell(f"{command} python join.py", fails=True)
    shell(f"{command} -x MASTER_ADDR=node-1 python train.py .")
    assert_one_job(shell.reports(), "mpirun", [1, 0])


def test_a_wrong_interface_is_named_while_joining(shell):
    output = shell("GLOO_SOCKET_IFNAME=lo srun -N2 --kill-on-bad-exit python join.py", fails=True)
    assert "can't reach each other over gloo. Set GLOO_SOCKET_IFNAME on every host" in output


def test_deepspeed_on_a_port_that_is_taken_says_so(shell):
    # SLURM's controller has it.
    output = shell("deepspeed --num_gpus 1 --master_port 6817 join.py", fails=True)
    assert "rank 0 can't listen at 127.0.0.1:6817, because another program has that port" in output


# Signals


def stopped_by(hosts, tmp_path, launcher, find_target):
    """Starts a run, and sends SIGTERM to one of its processes after a few steps. Returns the log."""
    run = Run(tmp_path)
    before = hosts.first.processes()
    hosts.first.start([*launcher, ROOT / "scripts/train.py", run.config, f"output_dir={run.output}"], run.log)
    run.wait_for_step(3)
    family = [process for process in hosts.first.processes() if process not in before]
    (target,) = [process for process in family if find_target(process.cmdline())]
    target.send_signal(signal.SIGTERM)
    run.wait_until(lambda: set(hosts.first.processes()) <= set(before))
    assert run.saved_step() == len(run.losses())
    return run.text()


def test_deepspeeds_launcher_signals_one_rank_at_a_time_and_all_save(hosts, tmp_path):
    log = stopped_by(hosts, tmp_path, ["deepspeed", "--num_gpus", 2], lambda line: "deepspeed.launcher.launch" in line)
    assert "because of SIGTERM on rank 0" in log


def test_torchrun_signals_all_ranks_and_all_save(hosts, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    assert "because of SIGTERM" in stopped_by(hosts, tmp_path, torchrun, lambda line: "torch.distributed.run" in line)
