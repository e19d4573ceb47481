"""Running real commands, as a user would from a shell."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from harness import ROOT

import ds_pipeline_data as dpd

BIN = Path(sys.executable).parent


def environment_in(tmp_path):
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
