"""The doctor's time limits, layouts, version rules and folders, in one process."""

import contextlib
import subprocess
import sys
import threading

import pytest
import torch
from packaging.specifiers import SpecifierSet

from ds_pipeline_data.distributed.init.detection import Launch
from ds_pipeline_data.distributed.init.rank_names import ranks_in_words
from ds_pipeline_data.distributed.init.rendezvous import Rendezvous
from ds_pipeline_data.doctor import folder, tiny_model, training, versions
from ds_pipeline_data.doctor.main import main
from ds_pipeline_data.doctor.ranks import Ranks
from ds_pipeline_data.doctor.report import CheckFailed
from ds_pipeline_data.doctor.runner import Runner
from ds_pipeline_data.storage.locations import open_store


@pytest.fixture
def runner():
    return Runner(Ranks(Launch("none"), 60), is_verbose=False)


def test_work_that_hangs_is_named_and_the_next_runs(runner, capfd):
    is_mounted = threading.Event()

    def read_a_dead_mount():
        is_mounted.wait(600)

    assert runner.run(int, "") == {0: 0}
    runner.check_name = "folder"
    with pytest.raises(CheckFailed) as failure:
        runner.run(read_a_dead_mount, "Mount it again.", 1)
    assert "still waiting after 1 s" in failure.value.detail
    assert failure.value.remedy.startswith("Mount it again.")
    output = capfd.readouterr().err
    assert "Rank 0 is still waiting after 1 s in the check 'folder'" in output
    assert "in read_a_dead_mount" in output
    assert runner.run(int, "") == {0: 0}
    is_mounted.set()


@pytest.mark.parametrize(
    ("location", "words"),
    [("file/run", "could not be written"), ("nosuch://a/b", "fsspec doesn't know")],
)
def test_a_folder_that_cannot_be_used_is_named_and_nothing_is_left(runner, tmp_path, monkeypatch, location, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    scratch = folder.Scratch(runner, location)
    with pytest.raises(CheckFailed) as failure:
        scratch.check()
    assert words in failure.value.detail
    scratch.remove()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_password_in_the_url_is_refused_before_it_can_reach_a_report(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["s3://me:secret@a/b", f"--json-file={tmp_path / 'report.json'}"])
    said = capsys.readouterr().err
    assert "holds a password" in said
    assert "secret" not in said


def test_at_a_url_only_the_doctors_own_files_are_removed():
    store = open_store("memory://doctor/run")
    store.replace("latest", b"mine")
    store.replace(".doctor-1/resume/global_step2/weights", b"ours")
    folder._remove("memory://doctor/run/.doctor-1/", [])
    assert store.sizes() == {"latest": 4}
    assert store.folders() == []
    store.delete(["latest"])


def test_every_number_of_ranks_has_a_layout():
    expected = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 6: (3, 2), 7: (7, 1), 8: (4, 2), 35: (5, 7), 512: (4, 128)}
    assert {ranks: tiny_model.shape_for(ranks) for ranks in expected} == expected


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("ranks", [1, 13, 64])
def test_gradients_a_third_too_small_are_beyond_an_accelerators_tolerance(ranks, is_mixed):
    def too_small(parameters):
        parameters = list(parameters)
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient * 2 / 3)
        return tiny_model.sgd(parameters)

    recipe = tiny_model.Recipe(tiny_model.sgd, is_mixed)
    right = tiny_model.train_plainly(recipe, tiny_model.shape_for(ranks))
    wrong = tiny_model.train_plainly(tiny_model.Recipe(too_small, is_mixed), tiny_model.shape_for(ranks))
    tolerance = training._tolerance(recipe, torch.device("meta"))
    assert right.losses == sorted(right.losses, reverse=True)
    assert training._largest_difference(wrong.losses, right.losses) > 2 * tolerance.loss
    for layer, weight in right.after.items():
        assert (wrong.after[layer] - weight).norm() > tolerance.update * (weight - right.before[layer]).norm()


@pytest.mark.parametrize(
    ("version", "is_too_old"),
    [("2.5.1", True), (None, True), ("2.6.0a0+df5bbc0.nv24.12", False), ("2.13.0+cpu", False), ("3.1", False)],
)
def test_what_counts_as_too_old(version, is_too_old):
    assert versions.is_too_old(version, SpecifierSet(">=2.6,<3")) == is_too_old


@pytest.mark.parametrize(
    ("change", "words", "can_train"),
    [
        ({"rich": "99.0"}, None, True),
        ({"numpy": "2.0.0"}, "The ranks differ in numpy: .* for rank 0 on a; 2.0.0 for ranks 1-2 on b", True),
        ({"deepspeed": "99.0"}, "ranks 1-2 on b: deepspeed 99.0 is newer", True),
        ({"deepspeed": None}, "deepspeed isn't installed", False),
        ({"torch": "2.1.0"}, "torch 2.1.0 is too old", False),
    ],
)
def test_versions_on_another_host(change, words, can_train):
    ranks = Ranks(Launch("deepspeed", world_size=3), 1)
    ranks.rendezvous = Rendezvous(dict(enumerate("abb")))
    own = versions.installed_versions()
    by_rank = {0: own, 1: own | change, 2: own | change}
    assert versions.can_train(by_rank) == can_train
    with pytest.raises(CheckFailed, match=words) if words else contextlib.nullcontext():
        assert f"deepspeed {own['deepspeed']}" in versions.check_versions(ranks, by_rank)


def test_the_command_starts_without_importing_deepspeed():
    """An old one may fail to import, and a new one may hang in the GPU's driver. A check should report either."""
    program = "import sys, ds_pipeline_data.doctor.main; sys.exit('deepspeed' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_an_installed_package_has_its_requirements_from_its_metadata(tmp_path, monkeypatch):
    metadata = tmp_path / "ds_pipeline_data-0.1.0.dist-info/METADATA"
    metadata.parent.mkdir()
    lines = ["Name: ds_pipeline_data", "Requires-Dist: torch<3,>=2.6", 'Requires-Dist: s3fs; extra == "s3"']
    metadata.write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(versions, "__file__", str(tmp_path / "ds_pipeline_data/doctor/versions.py"))
    assert versions.requirements() == {"torch": SpecifierSet(">=2.6,<3")}


def test_many_ranks_take_few_words():
    assert ranks_in_words([*range(8, 16), 3]) == "ranks 3, 8-15"
    assert ranks_in_words(range(0, 40, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 12 more"
