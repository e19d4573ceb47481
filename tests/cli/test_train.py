"""The `train` command, which starts DeepSpeed's launcher."""

import subprocess
import sys

import pytest
from commands import QUICKSTART

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.main import main as command


@pytest.mark.slow
def test_train_runs_a_rank_for_each_stage_and_prints_only_its_own_lines(tmp_path, environment):
    arguments = [QUICKSTART, "train.steps=2", f"data.cache_dir={tmp_path}/cache"]
    command_line = [sys.executable, "-m", "ds_pipeline_data", "train", *arguments]
    result = subprocess.run(command_line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    checkpoint = dpd.find_checkpoint(tmp_path / "runs/quickstart/checkpoints")
    assert (checkpoint.step, checkpoint.layout["stages"]) == (2, 2)
    assert "step 2/2" in output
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
