"""The YAML run's saves on the real engine, with storage that fails or can do little."""

import contextlib
import errno
import io
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from commands import QUICKSTART
from harness import launch
from toys import rank
from yaml_runs import after_recording, by_name, run_here

from ds_pipeline_data.cli.main import main as command
from ds_pipeline_data.storage.local import LocalStore
from ds_pipeline_data.storage.store import StorageError
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder


def before_each_write(action):
    write = LocalStore.write

    def watched(store, name, content):
        action(f"{store.location}/{name}")
        write(store, name, content)

    return mock.patch.object(LocalStore, "write", watched)


def failing(*parts, on_rank=1):
    """One rank can't write the files whose paths hold any of these parts."""

    def fail(path):
        if rank() == on_rank and any(part in path for part in parts):
            raise StorageError("the disk is full")

    return before_each_write(fail)


@contextlib.contextmanager
def bucket_mount(root):
    """Below `root`, nothing can be renamed or appended to."""

    def limited(function, is_refused):
        def call(path, *arguments, **options):
            if str(path).startswith(str(root)) and is_refused(*arguments):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return function(path, *arguments, **options)

        return call

    with (
        mock.patch.object(os, "rename", limited(os.rename, lambda *_: True)),
        mock.patch.object(os, "replace", limited(os.replace, lambda *_: True)),
        mock.patch.object(Path, "open", limited(Path.open, lambda mode="r", *_: "a" in mode)),
    ):
        yield


def saving_runs(root, cache):
    outcomes = {}

    def run(name, *overrides):
        outcomes[name] = run_here(root / name, cache, "checkpoint.every=1", "checkpoint.keep=null", *overrides)

    for name, background in [("background", "true"), ("foreground", "false")]:
        with failing("step1/", "step2/", "step4/", "step5/"):
            run(name, "train.steps=7", f"checkpoint.background={background}")
    with failing("step2/", "step3/", "step4/"):
        run("three fail", "train.steps=9")
    with failing("step2/"):
        run("last fails", "train.steps=2")

    # Step 1's save can end only once step 2 has been trained.
    trained_on = threading.Event()
    waits = []
    with (
        before_each_write(lambda path: "step1/layer" in path and rank() == 0 and waits.append(trained_on.wait(20))),
        after_recording(2, trained_on.set),
    ):
        run("overlap", "train.steps=3")
    outcomes["waits"] = waits

    with after_recording(2, (root / "asked/SAVE").touch):
        run("asked", "train.steps=5", "checkpoint.every=null")

    with bucket_mount(root / "mount"):
        run("mount", "train.steps=2")
        with contextlib.ExitStack() as outage:
            begin = after_recording(3, lambda: outage.enter_context(failing("metrics", on_rank=0)))
            with begin, after_recording(4, outage.close):
                run("mount", "train.steps=5")
        outcomes["export"] = rank() or command(["export", str(root / "mount"), str(root / "mount/model")])

    def refusal(folder):
        with contextlib.redirect_stderr(io.StringIO()) as log:
            code = main([str(QUICKSTART), f"output_dir={folder}", f"data.cache_dir={root / 'unused'}"])
        return code, log.getvalue()

    with failing("checkpoints/"):
        outcomes["read-only"] = refusal(root / "read-only")
    with mock.patch("ds_pipeline_data.train.run.folder._VISIBLE_WITHIN_SECONDS", 0):
        outcomes["unshared"] = refusal(root / f"host{rank()}")
    other_job = RunFolder(root / "taken")
    if rank() == 1:
        other_job.claim()
    dist.barrier()
    with mock.patch("ds_pipeline_data.train.run.folder._GRACE_SECONDS", 0):
        outcomes["taken"] = refusal(root / "taken")
    other_job.release()
    return outcomes


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("saving")


@pytest.fixture(scope="module")
def outcomes(root, cache):
    return by_name(launch(2, saving_runs, root, cache))


@pytest.mark.parametrize("name", ["background", "foreground"])
def test_a_failed_periodic_save_costs_only_itself(outcomes, name):
    assert [outcome.code for outcome in outcomes[name]] == [0, 0]
    outcome = outcomes[name][0]
    assert (outcome.steps, outcome.saved_steps) == ([1, 2, 3, 4, 5, 6, 7], [3, 6, 7])
    assert outcome.log.count("A save has failed, and training goes on") == 4
    assert [line["loss"] for line in outcome.metrics[:3]] == [line["loss"] for line in outcomes["overlap"][0].metrics]


def test_three_failed_saves_in_a_row_or_a_failed_last_save_fail_the_run(outcomes):
    for outcome in outcomes["three fail"] + outcomes["last fails"]:
        assert (outcome.code, outcome.saved_steps) == (1, [1])
        assert "the disk is full" in outcome.log
    assert "3 saves in a row have failed" in outcomes["three fail"][1].log


def test_training_goes_on_during_a_periodic_save(outcomes):
    assert set(outcomes["waits"][0]) == {True}
    assert outcomes["overlap"][0].saved_steps == [1, 2, 3]


def test_a_file_asks_for_one_save(outcomes, root):
    assert outcomes["asked"][0].saved_steps == [3, 5]
    assert not (root / "asked/SAVE").exists()


def test_a_mount_that_cannot_rename_or_append_works_and_no_checkpoint_is_ahead_of_the_metrics(outcomes, root):
    outcome = outcomes["mount"][0]
    assert (outcome.code, outcome.steps, outcome.saved_steps) == (0, [1, 2, 3, 4, 5], [1, 2, 4, 5])
    assert outcomes["export"][0] == 0
    assert (root / "mount/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("read-only", "can't hold the checkpoints of rank 1"),
        ("unshared", "rank 1 doesn't see what rank 0 writes"),
        ("taken", "another job is writing to"),
    ],
)
def test_a_folder_that_cannot_hold_the_run_is_refused_on_all_ranks_before_data_is_prepared(
    outcomes, root, name, message
):
    for code, log in outcomes[name]:
        assert code == 1
        assert message in log
    assert not (root / "unused").exists()
