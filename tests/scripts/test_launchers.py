"""The real launchers, two hosts, the scripts, and the installed package."""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from harness import ROOT, launch
from toys import FIELDS, Rows, error_of, losses, make_engine, train

import ds_pipeline_data as dpd

BIN = Path(sys.executable).parent


@pytest.fixture
def environment(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    changes = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path), "MASTER_PORT": port}
    return {**os.environ, **changes, "DS_ACCELERATOR": "cpu"}


def finished(command, environment, cwd=ROOT, timeout=400):
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def interrupted(command, environment, run, interrupt):
    """Starts a run, calls `interrupt` with its process after a few steps, and waits for all its processes to end."""
    metrics, log = run / "metrics.jsonl", run.with_suffix(".log")
    with log.open("w") as output:
        job = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    family = [job]
    try:
        deadline = time.monotonic() + 150
        while not metrics.exists() or metrics.read_text().count("\n") < 3:
            assert job.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        family += job.children(recursive=True)
        interrupt(job)
        assert not psutil.wait_procs(family, timeout=60)[1]
    finally:
        for process in [*family, *(job.children(recursive=True) if job.is_running() else [])]:
            if process.is_running():
                process.kill()
    steps = [json.loads(line)["step"] for line in metrics.read_text().splitlines()]
    assert steps == list(range(1, dpd.find_checkpoint(run / "checkpoints").step + 1))
    return log.read_text()


ENDLESS = ["train.steps=100000", "checkpoint.every=null"]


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


@pytest.mark.skipif(not Path(sys.prefix, ".installed").exists(), reason="needs the environment of scripts/test.sh")
def test_the_quickstart_script(tmp_path, environment):
    output = finished(["scripts/quickstart.sh"], {**environment, "DPD_VENV": sys.prefix, "DPD_RUNS": str(tmp_path)})
    assert "Steps 1 to 40 are equal bit for bit" in output
    (run,) = tmp_path.glob("quickstart-*/resumed/checkpoints")
    assert dpd.find_checkpoint(run).layout == {"stages": 1, "replicas": 2, "tensor_ranks": 1}


def test_a_few_kills_at_random_instants_lose_and_repeat_nothing(environment):
    output = finished([sys.executable, "scripts/chaos.py", "--kills", "6"], environment)
    assert "have the rows, losses and weights of the uninterrupted run" in output


def test_the_benchmark_runs(environment):
    output = finished(
        [sys.executable, "scripts/benchmark.py", "--quick", "tokens", "loaders", "save", "scale"], environment
    )
    assert "4x2048 tokens: ours / gather" in output


def test_the_wheel_runs_outside_the_checkout_and_the_import_is_light(tmp_path, environment):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "ds_pipeline_data", source / "ds_pipeline_data")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    finished([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source], environment)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/ds_pipeline_data/py.typed").exists()
    program = (
        "import sys, ds_pipeline_data as dpd\n"
        "print(dpd.__file__, [name for name in ('transformers', 'datasets', 'deepspeed') if name in sys.modules])\n"
        "from ds_pipeline_data.train.main import main\n"
        f"sys.exit(main([{str(ROOT / 'configs/quickstart.yaml')!r}, 'model.stages=1', 'train.steps=2']))"
    )
    output = finished([sys.executable, "-c", program], {**environment, "PYTHONPATH": str(tmp_path / "site")}, tmp_path)
    assert output.startswith(f"{tmp_path}/site/ds_pipeline_data/__init__.py []")
    assert dpd.find_checkpoint(tmp_path / "runs/quickstart/checkpoints").step == 2


@pytest.fixture(scope="module")
def two_hosts():
    names = [f"dpd{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"]
    for host, name in enumerate(names, 1):
        commands += [
            f"-n {name} {rest}"
            for rest in (f"addr add 10.77.0.{host}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield OnHost(names)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


class OnHost:
    """Ranks 0 and 3 on one host, 1 and 2 on the other: both pipelines and the readers' link cross the wire."""

    def __init__(self, names):
        self.names = names

    def __call__(self, rank):
        with open(f"/run/netns/{self.names[rank in (1, 2)]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"


def across_hosts(folder, until):
    engine = make_engine(2)
    with dpd.wrap(Rows(30, noisy=True), engine, **FIELDS, seed=0) as data:
        data.load_checkpoint(folder, missing_ok=True)
        trace = train(engine, data, max_steps=until)
        data.save_checkpoint(folder)
    return losses(trace)


def test_two_hosts_train_and_resume(tmp_path, two_hosts):
    pieces = [launch(4, across_hosts, tmp_path / "run", until, before=two_hosts).results[0] for until in (2, 5)]
    assert pieces[0] + pieces[1] == launch(4, across_hosts, tmp_path / "whole", 5).results[0]


def wrong_interface():
    engine = make_engine(2)
    # As under NCCL, where the engine is connected and gloo has yet to choose.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return error_of(dpd.wrap, Rows(8), engine)


def test_a_wrong_gloo_interface_fails_within_a_minute_with_the_remedy(two_hosts):
    for error in launch(4, wrong_interface, before=two_hosts, timeout=60).results:
        assert "Set GLOO_SOCKET_IFNAME on every host" in error
        assert "here it is lo" in error
