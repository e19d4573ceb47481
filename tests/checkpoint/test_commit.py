"""A commit that is cut short at any of its operations leaves the old checkpoint or the new, and the next clears up."""

import itertools
import json
import shutil
from collections import Counter

import pytest

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint import commit, names
from ds_pipeline_data.checkpoint.lineage import Lineage, new_id
from ds_pipeline_data.checkpoint.manifest import Manifest
from ds_pipeline_data.checkpoint.writing import StoreWriter
from ds_pipeline_data.storage.local import LocalStore
from ds_pipeline_data.storage.locations import identity, open_store
from ds_pipeline_data.storage.remote import RemoteStore


class Killed(BaseException):
    pass


def save(root, step, tag, lineage=None, keep=1):
    """With files that only say their step. Without a lineage, as a job does that has loaded the latest checkpoint."""
    if lineage is None:
        latest = dpd.find_checkpoint(root.location)
        lineage = Lineage() if latest is None else Lineage.after_loading(latest, identity(root), list)
    place = commit.prepare(root, tag or f"global_step{step}", tag is None, lineage)
    writer = StoreWriter(root.child(place.folder_name))
    for name in (names.STATE, names.INDEX, "layer_00-model_states.pt"):
        writer.write_bytes(name, json.dumps({"step": step}).encode())
    run = lineage.run_in(identity(root))
    manifest = Manifest(
        place.sequence, step, {}, 1, place.tag, tag is None, True, new_id(), run, lineage.ancestors, writer.sums
    )
    commit.commit(root, place, manifest, lineage, move_latest=True)
    commit.tidy(root, lineage, keep, {})


def kill_after(operations, monkeypatch):
    left = [operations]

    def fatal(method):
        def counted(*arguments):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
            return method(*arguments)

        return counted

    for kind, name in itertools.product([LocalStore, RemoteStore], ["write", "replace", "copy", "delete"]):
        monkeypatch.setattr(kind, name, fatal(getattr(kind, name)))


@pytest.mark.parametrize("tag", [None, "same"])
@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_kill_between_any_two_operations(tmp_path, scheme, tag):
    outcomes = []
    for operations in itertools.count():
        root = open_store(f"{scheme}{tmp_path}/{operations}")
        save(root, 1, tag)
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_after(operations, patch)
                save(root, 2, tag)
            break
        except Killed:
            pass
        assert [checkpoint.verify() for checkpoint in dpd.list_checkpoints(root.location)] in ([None], [None] * 2)
        latest = dpd.find_checkpoint(root.location)
        assert latest.data_state() == {"step": latest.step}
        outcomes.append(latest.step)
        save(root, 3, tag)
        assert {name.partition("/")[0] for name in root.sizes()} == {tag or "global_step3", "latest"}
        assert len(root.sizes()) == 5
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}


@pytest.mark.parametrize("was_replaced", [False, True])
def test_what_a_killed_save_of_format_1_left_is_cleared_up(tmp_path, was_replaced):
    root = open_store(tmp_path)
    save(root, 1, "same")
    (tmp_path / "same").rename(tmp_path / ".replaced-same")
    if was_replaced:
        save(open_store(tmp_path / "elsewhere"), 2, "same")
        (tmp_path / "elsewhere/same").rename(tmp_path / "same")
        (tmp_path / "elsewhere/latest").unlink()
    (tmp_path / ".saving/same").mkdir(parents=True)
    assert dpd.find_checkpoint(tmp_path).step == 1 + was_replaced
    save(root, 3, None)
    assert [(found.tag, found.verify()) for found in dpd.list_checkpoints(tmp_path)] == [
        ("same", None),
        ("global_step3", None),
    ]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_save_makes_as_many_requests_after_forty_others_as_after_three(tmp_path, monkeypatch, scheme):
    root = open_store(f"{scheme}{tmp_path}")
    requests = Counter()

    def counting(name, method):
        def counted(*arguments, **options):
            requests[name] += 1
            return method(*arguments, **options)

        return counted

    for name in ("folders", "sizes", "stamp", "link_target", "read", "write", "replace", "delete"):
        monkeypatch.setattr(type(root), name, counting(name, getattr(type(root), name)))
    lineage = Lineage()
    by_step = {}
    for step in range(1, 42):
        requests.clear()
        save(root, step, None, lineage, keep=None)
        by_step[step] = dict(requests)
    assert by_step[41] == by_step[4]
    assert [checkpoint.sequence for checkpoint in dpd.list_checkpoints(root.location)] == list(range(1, 42))


def test_what_others_do_to_the_folder_between_two_saves_is_noticed(tmp_path):
    root = open_store(tmp_path)
    lineage = Lineage()
    for step, tag in enumerate(["best", None, None, None, None], 1):
        save(root, step, tag, lineage, keep=None)
    shutil.rmtree(tmp_path / "global_step2")
    (tmp_path / "global_step2").mkdir()
    (tmp_path / "global_step2/notes.txt").write_text("mine")
    save(root, 9, "other", Lineage(), keep=None)
    save(root, 10, "best", Lineage(), keep=None)
    save(root, 2, None, lineage, keep=None)
    found = dpd.list_checkpoints(tmp_path)
    assert [(each.tag, each.sequence) for each in found[-3:]] == [("other", 6), ("best", 7), ("global_step2-2", 8)]
    assert set(json.loads((tmp_path / names.ABANDONED).read_text())) == {each.id for each in found[-3:-1]}


def test_a_bare_folder_that_a_kill_left_of_a_replacement_is_removed_and_the_users_stays(tmp_path):
    for name in (".incoming-global_step3", "mine"):
        (tmp_path / name).mkdir()
    commit.tidy(open_store(tmp_path), Lineage(), keep=None, scripts={})
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
