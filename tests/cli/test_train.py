"""The `train` command, which starts DeepSpeed's launcher."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from commands import QUICKSTART

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.main import main as command


@pytest.mark.slow
def test_train_runs_a_rank_for_each_stage_prints_only_its_own_lines_and_stops_on_a_signal(tmp_path, environment):
    arguments = [QUICKSTART, "train.steps=100000", "checkpoint.every=null", f"data.cache_dir={tmp_path}/cache"]
    command_line = [sys.executable, "-m", "ds_pipeline_data", "train", *arguments]
    metrics = tmp_path / "runs/quickstart/metrics.jsonl"
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(command_line, cwd=tmp_path, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        deadline = time.monotonic() + 200
        while not (metrics.exists() and metrics.stat().st_size) and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        process.terminate()
        code = process.wait(100)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    output = (tmp_path / "log").read_text()
    assert code == 0, output
    checkpoint = dpd.find_checkpoint(tmp_path / "runs/quickstart/checkpoints")
    assert (checkpoint.step, checkpoint.layout["stages"]) == (len(metrics.read_text().splitlines()), 2)
    assert f"Stopped at step {checkpoint.step}" in output
    assert [line for line in output.splitlines() if not line.startswith(("[ds_pipeline_data]", "step "))] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["train.stepz=2"], "The nearest valid key is train.steps"), (["--gpus", "3"], "is set by --gpus")],
)
def test_what_cannot_run_is_refused_before_any_rank_starts(arguments, words, tmp_path, capsys):
    assert command(["train", str(QUICKSTART), *arguments, f"output_dir={tmp_path}/run"]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_train_under_another_launcher_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert command(["train", str(QUICKSTART)]) == 2
    assert "a launcher has started this process" in capsys.readouterr().err
