"""A YAML run whose `output_dir` is on S3, and the commands on its URL."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import s3fs
from commands import QUICKSTART, ask
from harness import launch
from transformers import AutoModelForCausalLM

from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder

SETTINGS = [
    "train.global_batch_size=6",
    "train.micro_batch_size=1",
    "data.sequence_length=32",
    "train.steps=6",
    "checkpoint.every=2",
    "deepspeed.zero_optimization.stage=1",
    "data.cache_dir=cache",
    "deepspeed.tensorboard={enabled: true, output_path: '${output_dir}', job_name: tensorboard}",
    "deepspeed.csv_monitor={enabled: true, output_path: '${output_dir}', job_name: csv}",
    "deepspeed.wandb.enabled=false",
    "deepspeed.wandb.group=${oc.env:AWS_SECRET_ACCESS_KEY}",
]


@dataclass
class OwnHost:
    """Gives each rank a working directory, a home, a temporary folder and so a cache that no other has."""

    root: Path

    def __call__(self, rank):
        host = self.root / str(rank)
        for variable in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
            (host / variable).mkdir(parents=True)
            os.environ[variable] = str(host / variable)
        tempfile.tempdir = None
        os.chdir(host)


def runs(*overrides_of_each):
    return [main([str(QUICKSTART), *SETTINGS, *overrides]) for overrides in overrides_of_each]


def test_a_2x2_run_on_s3_goes_on_as_3x1_on_hosts_that_share_no_folder_with_it(bucket, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"{bucket}/run"
    s3 = s3fs.S3FileSystem(use_listings_cache=False)
    s3.pipe_file(f"{url}/SAVE", b"")
    whole = [f"output_dir={tmp_path / 'whole'}", "checkpoint.every=null"]
    first = launch(4, runs, whole, [f"output_dir={url}", "train.steps=3"], before=OwnHost(tmp_path / "first"))
    assert first.results == [[0, 0]] * 4, first.log
    assert not s3.exists(f"{url}/SAVE")
    assert not list(tmp_path.rglob("s3:"))
    shutil.rmtree(tmp_path / "first")

    s3.pipe_file(f"{url}/STOP", b"")
    resumed = [f"output_dir={url}", "model.stages=3"]
    second = launch(3, runs, resumed, resumed, before=OwnHost(tmp_path / "second"))
    assert second.results == [[0, 0]] * 3, second.log
    assert f"because of the file {url}/STOP on rank 0" in second.log
    shutil.rmtree(tmp_path / "second")

    status = ask(capsys, "status", url, "--verify")
    expected = list(RunFolder(tmp_path / "whole").metrics())
    assert [step for step, _ in status["losses"]] == [1, 2, 3, 4, 5, 6]
    assert [loss for _, loss in status["losses"]] == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    assert [(found["step"], found["layout"]["stages"], found["checked"]) for found in status["checkpoints"]] == [
        (3, 2, "checksums"),
        (4, 3, "checksums"),
        (6, 3, "checksums"),
    ]
    rows = s3.cat_file(f"{url}/csv/Train_Samples_train_loss.csv").decode().split()
    assert [int(row.split(",")[0]) for row in rows if row[0].isdigit()] == [6, 12, 18, 24, 30, 36]
    assert len(s3.ls(f"{url}/tensorboard")) == 3
    shown = ask(capsys, "show", url, "--step", 5)
    assert shown["rows"] == ask(capsys, "show", tmp_path / "whole", "--step", 5)["rows"]
    assert ask(capsys, "check", f"{url}/config.yaml", "--steps", 1)["resume"]["exact"]

    assert ask(capsys, "export", url, f"{bucket}/model")["step"] == 6
    assert "isn't empty" in ask(capsys, "export", url, f"{bucket}/model", code=1)["error"]
    s3.get(f"{bucket}/model", str(tmp_path / "model"), recursive=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.num_hidden_layers == 4

    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    assert secret not in first.log + second.log
    assert [name for name in s3.find(bucket) if secret.encode() in s3.cat_file(name)] == []
    assert not list(tmp_path.rglob("s3:"))

    damaged = f"{url}/checkpoints/global_step6/layer_02-model_states.pt"
    s3.pipe_file(damaged, bytes(s3.size(damaged)))
    assert not ask(capsys, "status", url, "--verify", code=1)["checkpoints"][-1]["complete"]
