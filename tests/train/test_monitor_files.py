"""The files of DeepSpeed's monitors, when their `output_path` isn't a plain path."""

import collections
import contextlib
import os
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import pytest
from commands import QUICKSTART, ask
from harness import launch
from stored_cases import logged_warnings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from yaml_runs import after_recording, run_here

from ds_pipeline_data.storage.locations import open_store
from ds_pipeline_data.storage.remote import RemoteStore
from ds_pipeline_data.storage.store import StorageError
from ds_pipeline_data.train.run import periodic_upload
from ds_pipeline_data.train.run.monitor_files import MonitorFiles

URL = "memory://bucket/run"
LOSS_FILE = "csv_monitor/Train_Samples_train_loss.csv"
SETTINGS = [
    "model.stages=1",
    "checkpoint.every=2",
    *(
        f"deepspeed.{name}={{enabled: true, output_path: '${{output_dir}}', job_name: {name}}}"
        for name in ("csv_monitor", "tensorboard")
    ),
]


def samples_in(csv):
    return [int(line.split(",")[0]) for line in csv.decode().split() if not line.startswith("step")]


def runs(folder):
    for name in ("cwd", "tmp", "home", "events"):
        (folder / name).mkdir()
    os.chdir(folder / "cwd")
    os.environ["HOME"] = str(folder / "home")
    tempfile.tempdir = str(folder / "tmp")
    # So that only checkpoints bring an upload.
    periodic_upload._LEAST_PAUSE_SECONDS = 3600
    store = open_store(URL)
    found = {"uploads": collections.Counter()}
    is_away = False

    def replace(self, name, data, real=RemoteStore.replace):
        if name.startswith(("csv_monitor/", "tensorboard/")):
            if is_away:
                raise StorageError("the server is away")
            found["uploads"][name] += 1
        real(self, name, data)

    def come_back():
        nonlocal is_away
        is_away = False

    def run(output_dir, steps):
        outcome = run_here(output_dir, *SETTINGS, f"train.steps={steps}", f"data.cache_dir={folder / 'cache'}")
        assert outcome.code == 0, outcome.log
        return outcome

    with mock.patch.object(RemoteStore, "replace", replace):
        with after_recording(3, lambda: found.update(after_first_save=store.read(LOSS_FILE))):
            run(URL, 4)
        found["uploads_in_first"] = set(found["uploads"].values())
        is_away = True
        with after_recording(7, come_back):
            found["resumed"] = run(URL, 8)
    found["csv"] = store.read(LOSS_FILE)
    for name in store.child("tensorboard").sizes():
        (folder / "events" / name).write_bytes(store.read(f"tensorboard/{name}"))
    run("~/run", 1)
    run(f"file://{folder}/by-url", 1)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("monitors")


@pytest.fixture(scope="module")
def found(folder):
    return launch(1, runs, folder).results[0]


def test_they_are_uploaded_before_each_checkpoint_and_not_at_each_step(found):
    assert samples_in(found["after_first_save"]) == [3, 6]
    assert found["uploads_in_first"] == {2}


def test_an_outage_costs_no_checkpoint_and_a_resumed_run_adds_to_what_is_there(found, folder):
    assert "the server is away" in found["resumed"].log
    assert found["resumed"].saved_steps[-2:] == [6, 8]
    every_step = list(range(3, 25, 3))
    assert samples_in(found["csv"]) == every_step
    events = EventAccumulator(str(folder / "events")).Reload().Scalars("Train/Samples/train_loss")
    assert [event.step for event in events] == every_step


def test_they_go_where_the_run_goes_and_no_other_folder_is_left(found, folder):
    assert (folder / "home/run" / LOSS_FILE).exists()
    assert (folder / "by-url" / LOSS_FILE).exists()
    assert not list((folder / "cwd").iterdir())
    assert not list((folder / "tmp").glob("ds_pipeline_data-*"))


@pytest.fixture
def mirrored(tmp_path, monkeypatch):
    """The monitors' files, the local file that a monitor would append to, and the store that has an earlier line."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(periodic_upload, "_LEAST_PAUSE_SECONDS", 0.01)
    store = open_store(f"memory://{uuid.uuid4().hex}")
    store.replace("loss.csv", b"1\n")
    with contextlib.closing(MonitorFiles(lambda: None)) as files:
        settings = files.redirect({"csv_monitor": {"enabled": True, "output_path": store.location}})
        yield files, Path(settings["csv_monitor"]["output_path"], "loss.csv"), store


def test_they_are_uploaded_between_checkpoints_too(mirrored):
    _, local, store = mirrored
    local.write_bytes(b"2\n")
    deadline = time.monotonic() + 10
    while store.read("loss.csv") == b"1\n" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert store.read("loss.csv") == b"1\n2\n"


def test_uploads_whose_answers_are_lost_repeat_no_line_and_leave_the_local_file(mirrored, monkeypatch):
    files, local, store = mirrored

    def replace(self, name, data, real=RemoteStore.replace):
        real(self, name, data)
        raise StorageError("the answer is lost")

    monkeypatch.setattr(RemoteStore, "replace", replace)
    local.write_bytes(b"2\n")
    files.flush()
    with logged_warnings() as warnings:
        files.close()
    assert store.read("loss.csv") == b"1\n2\n"
    assert local.exists()
    assert str(local.parent) in warnings[-1]


def test_a_path_is_written_to_directly_unless_it_cannot_append(tmp_path, monkeypatch):
    settings = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path)}}

    def open_unless_appending(path, mode="r", *arguments, real=Path.open, **options):
        if "a" in mode:
            raise PermissionError("this mount can't append")
        return real(path, mode, *arguments, **options)

    with contextlib.closing(MonitorFiles(lambda: None)) as files:
        assert files.redirect(settings) == settings
        monkeypatch.setattr(Path, "open", open_unless_appending)
        Path(files.redirect(settings)["csv_monitor"]["output_path"], "loss.csv").write_bytes(b"1\n")
        assert not list(tmp_path.iterdir())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"loss.csv": b"1\n"}


def test_an_unknown_scheme_is_refused_by_its_key(capsys):
    override = "deepspeed.tensorboard={enabled: true, output_path: 'bogus://bucket'}"
    assert "deepspeed.tensorboard.output_path: bogus://" in ask(capsys, "check", QUICKSTART, override, code=1)["error"]
