"""Checkpoints are all or nothing."""

import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from harness import launch
from toys import FIELDS, Rows, error_of, losses, make_engine, rank, train

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint import commit
from ds_pipeline_data.checkpoint import folder as folders
from ds_pipeline_data.checkpoint.lineage import Lineage
from ds_pipeline_data.storage.locations import open_store

ZERO = {"zero_optimization": {"stage": 1}}


def fresh(stages=2, **options):
    engine = make_engine(stages, **options)
    return engine, dpd.wrap(Rows(64, noisy=True), engine, **FIELDS, seed=0)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing_saves(folder):
    engine, data = fresh(config=ZERO)
    train(engine, data, max_steps=1)
    data.save_checkpoint(folder, tag="best")
    before, found = snapshot(folder), {}
    train(engine, data, max_steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # 8 KB fails only at the recovery script that DeepSpeed copies from rank 0.
    for culprit, room in [(3, 100), (0, 100), (0, 8192)]:
        if rank() == culprit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        found[culprit, room] = error_of(data.save_checkpoint, folder, tag="best", keep=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    found["unwritable"] = error_of(data.save_checkpoint, folder / "latest" / "x" if rank() == 2 else folder)
    found["not shared"] = error_of(data.save_checkpoint, folder.with_name("elsewhere") if rank() == 1 else folder)
    found["unpicklable"] = error_of(data.save_checkpoint, folder, client_state={"f": lambda: 0})
    found["tags"] = error_of(data.save_checkpoint, folder, tag=f"rank{rank()}")
    found["path"] = error_of(data.save_checkpoint, folder, tag="../best")
    torch.distributed.barrier()
    unharmed = snapshot(folder) == before
    data.save_checkpoint(folder, tag="best")
    return found, unharmed


def test_a_save_that_fails_on_one_rank_raises_on_all_and_harms_nothing(tmp_path):
    results = launch(4, failing_saves, tmp_path / "run").results
    found = results[0][0]
    assert results == [(found, True)] * 4
    assert all(words in found[3, 100] for words in ("rank 3", "File too large", "earlier checkpoints are unharmed"))
    assert "File too large" in found[0, 100]
    assert "File too large" in found[0, 8192]
    assert "rank 2" in found["unwritable"]
    assert "folder that all hosts share" in found["not shared"]
    assert "pickle" in found["unpicklable"]
    assert "different tags" in found["tags"]
    assert "can't name a checkpoint" in found["path"]
    assert dpd.find_checkpoint(tmp_path / "run").step == 2


def killed_in_save(folder, tag, at):
    """Rank 0 dies at its `at`-th rename."""
    engine, data = fresh()
    data.load_checkpoint(folder)
    train(engine, data, max_steps=engine.global_steps + 1)
    left = [at]

    def fatal(function):
        def counted(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return counted

    if rank() == 0:
        os.rename, os.replace = fatal(os.rename), fatal(os.replace)
    data.save_checkpoint(folder, tag=tag, keep=1)


def saves(folder, tags, keep=None):
    engine, data = fresh()
    for step, tag in zip(data.steps(), tags, strict=False):
        engine.train_batch(data)
        data.save_checkpoint(folder, tag=tag, keep=keep, client_state={"at": step.number})


@pytest.mark.parametrize("tag", [None, "same"])
def test_a_kill_at_any_point_of_a_save_leaves_the_old_checkpoint_or_the_new(tmp_path, tag):
    launch(2, saves, tmp_path, [tag])
    steps = [1]
    for at in range(5):
        launch(2, killed_in_save, tmp_path, tag, at, may_fail=True)
        assert not any(checkpoint.problem() for checkpoint in dpd.list_checkpoints(tmp_path))
        steps.append(dpd.find_checkpoint(tmp_path).step)
    assert {after - before for before, after in itertools.pairwise(steps)} == {0, 1}
    launch(2, killed_in_save, tmp_path, tag, 99)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([tag or f"global_step{steps[-1] + 1}", "latest"])


@pytest.fixture(scope="module")
def three_saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    (folder / "notes").mkdir()
    launch(4, saves, folder, [None, "mine", None, None, None], 3)
    return folder


@pytest.fixture
def saved(three_saved, tmp_path):
    return Path(shutil.copytree(three_saved, tmp_path / "run"))


def goes_on_and_saves(folder):
    engine, data = fresh()
    data.load_checkpoint(folder)
    train(engine, data, max_steps=engine.global_steps + 1)
    data.save_checkpoint(folder, keep=1)


def test_keep_deletes_only_complete_checkpoints_that_we_named(saved):
    assert [checkpoint.tag for checkpoint in dpd.list_checkpoints(saved)] == [
        "mine",
        "global_step3",
        "global_step4",
        "global_step5",
    ]
    (saved / "global_step3/layer_00-model_states.pt").unlink()
    launch(2, goes_on_and_saves, saved)
    assert sorted(path.name for path in saved.iterdir()) == ["global_step3", "global_step6", "latest", "mine", "notes"]


def test_our_own_files_are_json(saved):
    assert {path.suffix for path in (saved / "mine" / folders.OURS).iterdir()} == {".json"}


def test_any_missing_or_truncated_file_is_found_before_loading(saved):
    files = [path for path in (saved / "global_step5").rglob("*") if path.is_file()]
    assert len(files) > 10
    for path in files:
        whole = path.read_bytes()
        for damage in (lambda: path.write_bytes(whole[:-1]), path.unlink):  # noqa: B023
            damage()
            assert dpd.find_checkpoint(saved).tag == "global_step4"
            with pytest.raises(dpd.ResumeError, match="incomplete"):
                dpd.find_checkpoint(saved, "global_step5")
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("latest", "expected"), [(b"\xef\xbb\xbfmine\r\n\r\n", "mine"), (b"", "global_step5"), (b"gone", "global_step5")]
)
def test_latest_may_be_edited_emptied_or_wrong(saved, latest, expected):
    (saved / "latest").write_bytes(latest)
    assert dpd.find_checkpoint(saved).tag == expected


def test_what_must_not_be_passed_over_is_refused(saved):
    with pytest.raises(dpd.ResumeError, match="with tag='mine'"):
        dpd.find_checkpoint(saved / "mine")
    with pytest.raises(dpd.DataError, match="isn't a checkpoint"):
        (saved / "notes/keep.txt").touch() or commit.prepare(open_store(saved), "notes", False, Lineage())
    manifest = saved / "global_step5" / folders.MANIFEST
    manifest.write_text(manifest.read_text().replace('"format":1', '"format":2,"new":0'))
    with pytest.raises(dpd.ResumeError, match=r"format 2.*upgrade"):
        dpd.find_checkpoint(saved)
    for manifest in saved.glob(f"*/{folders.MANIFEST}"):
        manifest.unlink()
    with pytest.raises(dpd.ResumeError, match="no other is complete"):
        dpd.find_checkpoint(saved)


def loads(folder):
    engine, data = fresh()
    found = {
        "missing": error_of(data.load_checkpoint, folder / "absent"),
        "ok": data.load_checkpoint(folder / "absent", missing_ok=True),
    }
    weights = [parameter.clone() for parameter in engine.module.parameters()]
    found["other data"] = error_of(dpd.wrap(Rows(65), engine, **FIELDS).load_checkpoint, folder)
    found["untouched"] = engine.global_steps == 0 and all(map(torch.equal, weights, engine.module.parameters()))
    found["fallback"] = data.load_checkpoint(folder), engine.global_steps
    client = {"global_steps": -1, "data_sampler": "mine", "note": torch.ones(2)}
    data.save_checkpoint(folder, client_state=client)
    after = losses(train(engine, data, max_steps=6))

    engine, data = fresh()
    found["client"] = repr(data.load_checkpoint(folder)) == repr(client) and engine.global_steps == 4
    state = data.state_dict()
    engine, data = fresh()
    found["plain client"] = engine.load_checkpoint(folder)[1]["note"].tolist()
    data.load_state_dict(state)
    found["plain"] = losses(train(engine, data, max_steps=6)) == after
    engine.save_checkpoint(folder)
    found["not ours"] = error_of(data.load_checkpoint, folder, missing_ok=True)
    return found


def test_loading_falls_back_refuses_and_stays_open_to_plain_deepspeed(saved):
    os.truncate(saved / "global_step5/mp_rank_01_model_states.pt", 100)
    job = launch(4, loads, saved)
    for found in job.results:
        assert "missing_ok=True" in found["missing"]
        assert found["ok"] is None
        assert "64 samples" in found["other data"]
        assert found["fallback"] == ({"at": 4}, 4)
        assert found["untouched"] is found["client"] is found["plain"] is True
        assert found["plain client"] == [1, 1]
        assert "wasn't saved by data.save_checkpoint" in found["not ours"]
    assert "global_step5, can't be loaded" in job.logs[0]
    assert "Falling back to the newest complete one, global_step4" in job.logs[0]
