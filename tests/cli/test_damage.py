"""`status` and `export` on checkpoints that are damaged, aren't finite, or have no checksums."""

import math
import shutil

import pytest
import torch
from commands import ask
from harness import ROOT, launch
from toys import FIELDS, Rows, make_engine, train
from yaml_runs import run_here

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.main import main as command


def save_runs(root):
    run_here(root / "run", f"data.cache_dir={root / 'cache'}", "model.stages=1", "train.steps=2", "checkpoint.every=1")
    engine = make_engine(1)
    with dpd.wrap(Rows(30), engine, **FIELDS) as data:
        train(engine, data, max_steps=1)
        data.save_checkpoint(root / "plain")
        train(engine, data, max_steps=2)
        next(engine.module.parameters()).data.fill_(math.nan)
        data.save_checkpoint(root / "plain")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    launch(1, save_runs, root)
    return root


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved / "run", tmp_path / "run")


@pytest.fixture
def run_without_checksums(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/format-1/run/mixed", tmp_path / "old")


def completeness(capsys, *arguments, code):
    return [checkpoint["complete"] for checkpoint in ask(capsys, "status", *arguments, code=code)["checkpoints"]]


def test_a_changed_bit_fails_verify_and_export(run, tmp_path, capsys):
    assert command(["status", str(run), "--verify"]) == 0
    assert "Every file matches its checksum in global_step1, global_step2" in capsys.readouterr().out
    file = run / "checkpoints/global_step2/layer_02-model_states.pt"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert completeness(capsys, run, code=0) == [True, True]
    assert completeness(capsys, run, "--verify", code=1) == [True, False]
    assert completeness(capsys, run / "checkpoints", "--verify", code=1) == [True, False]
    assert file.name in ask(capsys, "export", run, tmp_path / "new/model", code=1)["error"]
    assert not (tmp_path / "new").exists()
    assert ask(capsys, "export", run, tmp_path / "new/model", "--tag", "global_step1")["step"] == 1


@pytest.mark.parametrize("name", ["state.json", "index.json", "manifest.json"])
def test_a_zeroed_file_spoils_only_its_checkpoints_line(run, capsys, name):
    file = run / "checkpoints/global_step1/ds_pipeline_data" / name
    file.write_bytes(bytes(file.stat().st_size))
    assert completeness(capsys, run, code=1) == [False, True]


def test_status_shows_a_checkpoint_that_is_not_finite(saved, capsys):
    assert [found["finite"] for found in ask(capsys, "status", saved / "plain")["checkpoints"]] == [True, False]
    command(["status", str(saved / "plain")])
    assert "FINITE" in capsys.readouterr().out


def test_verify_says_when_it_checked_only_sizes(run_without_checksums, capsys):
    assert command(["status", str(run_without_checksums), "--verify"]) == 0
    assert "Only sizes were checked, for want of checksums, in global_step5" in capsys.readouterr().out


def test_export_looks_at_the_weights_of_a_checkpoint_without_checksums(run_without_checksums, tmp_path, capsys):
    file = run_without_checksums / "checkpoints/global_step5/layer_02-model_states.pt"
    weights = next(iter(torch.load(file).values())).flatten()
    spoilt = torch.full_like(weights, math.nan)
    file.write_bytes(file.read_bytes().replace(weights.numpy().tobytes(), spoilt.numpy().tobytes()))
    assert "aren't finite" in ask(capsys, "export", run_without_checksums, tmp_path / "new/model", code=1)["error"]
    assert not (tmp_path / "new").exists()
