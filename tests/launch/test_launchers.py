"""The real launchers."""

import os
import signal

import psutil
from shell import ENDLESS, interrupted


def test_deepspeeds_launcher_signals_one_rank_at_a_time_and_all_save(tmp_path, environment):
    command = ["deepspeed", "--num_gpus", "2", "--master_port", environment["MASTER_PORT"], "scripts/train.py"]
    command += ["configs/quickstart.yaml", f"output_dir={tmp_path / 'run'}", *ENDLESS]
    log = interrupted(command, environment, tmp_path / "run", lambda job: job.children()[0].terminate())
    assert "because of SIGTERM on rank 0" in log


def test_torchrun_signals_all_ranks_and_all_save(tmp_path, environment):
    command = ["torchrun", "--nproc-per-node", "2", "--master-port", environment["MASTER_PORT"], "scripts/train.py"]
    command += ["configs/quickstart.yaml", f"output_dir={tmp_path / 'run'}", *ENDLESS]
    assert "because of SIGTERM" in interrupted(command, environment, tmp_path / "run", psutil.Process.terminate)


def test_the_slurm_script_saves_and_requeues(tmp_path, environment):
    # Stand-ins for SLURM's two commands; the launcher and the run are real.
    for name, body in [
        ("srun", 'exec "$@"'),
        ("scontrol", f'[ $1 = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path}/asked'),
    ]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment.update(SLURM_JOB_NODELIST="x", SLURM_NNODES="1", SLURM_GPUS_ON_NODE="1", SLURM_JOB_ID="7")
    environment["PATH"] = f"{tmp_path}{os.pathsep}{environment['PATH']}"
    command = [
        "bash",
        "scripts/slurm.sbatch",
        "configs/quickstart.yaml",
        str(tmp_path / "run"),
        "model.stages=1",
        *ENDLESS,
    ]
    assert "STOP" in interrupted(command, environment, tmp_path / "run", lambda job: job.send_signal(signal.SIGUSR1))
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
