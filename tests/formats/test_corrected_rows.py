"""Run folders of both releases resume, show and export; on the same rows, or on corrected ones from the same share.

tests/stored/cut-answers-1 has two runs of the first release after step 3. A quarter of their answers are cut off whole,
and such rows are dropped now. tests/stored/runs-2 has two of the second after step 4, each launched twice: `pairs`
relies on long examples being cut, and `articles` trained on its folder's test.jsonl too. Each expected.json has what
the release's own uninterrupted run gave.
"""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import stored_cases as cases
from commands import ask
from harness import launch
from transformers import AutoModelForCausalLM

import ds_pipeline_data as dpd
from ds_pipeline_data.train.main import main

FIRST = cases.read_json(cases.STORED / "cut-answers-1/expected.json")
SECOND = cases.read_json(cases.STORED / "runs-2/expected.json")


def resumes(root):
    first, second = root / "cut-answers-1", root / "runs-2"
    shutil.copytree(first / "prepared/checkpoints", first / "copied/checkpoints")
    shutil.copytree(second / "pairs-run", second / "own_config")
    return {
        "mixture": cases.run_yaml(first, "run.yaml", "train.steps=6"),
        "mixture again": cases.run_yaml(first, "run.yaml"),
        "prepared": cases.run_yaml(first, "prepared.yaml", "train.steps=5"),
        "prepared again": cases.run_yaml(first, "prepared.yaml"),
        "copied": cases.run_yaml(first, "prepared.yaml", "output_dir=copied"),
        "new": cases.run_yaml(first, "prepared.yaml", "output_dir=new", "data.sources.answers.on_long=cut"),
        "pairs": cases.run_yaml(second, "pairs.yaml", "train.steps=6"),
        "pairs again": cases.run_yaml(second, "pairs.yaml"),
        "own_config": cases.run_yaml(second, "own_config/config.yaml", "output_dir=own_config", "train.steps=8"),
        "articles": cases.run_yaml(second, "articles.yaml", "train.steps=6"),
        "articles again": cases.run_yaml(second, "articles.yaml"),
        "new articles": cases.run_yaml(second, "articles.yaml", "output_dir=new"),
    }


def copy_of_stored(root):
    for name in ("cut-answers-1", "runs-2"):
        shutil.copytree(cases.STORED / name, root / name)
    return root


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = copy_of_stored(tmp_path_factory.mktemp("stored"))
    return SimpleNamespace(root=root, found=launch(1, resumes, root, timeout=240).results[0])


@pytest.fixture
def stored(tmp_path):
    """The folders as the releases left them."""
    return copy_of_stored(tmp_path)


def corrections(run):
    return [text for text in run["warnings"] if "same share" in text]


def has_no_answer(row):
    return row.startswith("What do you get")


def shown(capsys, run, step):
    return [row["text"] for row in ask(capsys, "show", run, "--step", step)["rows"]]


@pytest.mark.parametrize("name", ["pairs-run", "own_config"])
def test_a_run_whose_rows_are_the_same_goes_on_exactly_and_keeps_cutting(runs, name):
    losses = [line["loss"] for line in cases.run_metrics(runs.root / "runs-2" / name)]
    assert losses == pytest.approx(SECOND["pairs"]["losses"], abs=1e-5)
    assert not [text for run in ("pairs", "pairs again", "own_config") for text in corrections(runs.found[run])]


def test_a_new_run_on_the_same_file_is_refused_for_its_long_examples(stored, monkeypatch, capsys):
    monkeypatch.chdir(stored / "runs-2")
    assert ask(capsys, "prepare", "pairs.yaml")["sources"]["pairs"]["truncated"] == 10
    assert "on_long" in ask(capsys, "prepare", "pairs.yaml", "output_dir=new", code=1)["error"]


def test_a_run_that_trained_on_its_test_set_goes_on_without_it_from_the_same_share(runs):
    assert any("for the test" in row for rows in SECOND["articles"]["rows"][4:] for row in rows)
    rows = runs.found["articles"]["rows"] + runs.found["articles again"]["rows"]
    # It had 16 of 32 rows behind it, and so has 12 of 24.
    assert rows == runs.found["new articles"]["rows"][12:28]
    assert all("for training" in row for row in rows)
    assert [len(corrections(runs.found[name])) for name in ("articles", "articles again")] == [1, 0]


@pytest.mark.parametrize("names", [("prepared", "prepared again"), ("copied",)], ids=["in its folder", "copied"])
def test_a_run_of_the_first_release_goes_on_with_the_corrected_rows_from_the_same_share(runs, names):
    assert any(map(has_no_answer, FIRST["prepared"]["rows"][12:]))
    rows = [row for name in names for row in runs.found[name]["rows"]]
    old, new = (
        dpd.find_checkpoint(root / "cut-answers-1/prepared/checkpoints").data_state()["source"]["length"]
        for root in (cases.STORED, runs.root)
    )
    assert new < old
    epoch, offset = divmod(12, old)
    start = epoch * new + offset * new // old
    assert rows == runs.found["new"]["rows"][start : start + 5 * 4]
    assert [len(corrections(runs.found[name])) for name in names] == [1, 0][: len(names)]


def test_a_mixture_with_a_stream_goes_on_with_the_corrected_rows_and_says_so_at_one_start(runs):
    first, second = runs.found["mixture"], runs.found["mixture again"]
    assert not any(map(has_no_answer, first["rows"] + second["rows"]))
    (warning,) = corrections(first)
    assert "for answers and streamed." in warning
    assert not corrections(second)
    metrics = cases.run_metrics(runs.root / "cut-answers-1/run")
    assert [line["step"] for line in metrics] == [line["step"] for line in FIRST["run"]["metrics"]]


def test_the_users_own_changes_are_not_taken_for_a_correction(stored):
    path = stored / "runs-2/pairs.jsonl"
    path.write_text(path.read_text().replace("Count to", "Count TO"))
    assert launch(1, resume_changed, stored).results == [[1, 1, 1, 0]]


def resume_changed(root):
    os.chdir(root / "runs-2")
    codes = [main(["pairs.yaml"]), main(["articles.yaml", "data.sequence_length=32"])]
    os.chdir(root / "cut-answers-1")
    shutil.copy("answers.jsonl", root)
    other, moved = "data.sources.answers.path=held_out.jsonl", f"data.sources.answers.path={root}/answers.jsonl"
    return [*codes, main(["prepared.yaml", other]), main(["prepared.yaml", moved])]


def test_show_gives_the_steps_of_each_launch_before_and_after_a_resume(runs, stored, monkeypatch, capsys):
    for root in (stored, runs.root):
        monkeypatch.chdir(root / "runs-2")
        assert [shown(capsys, "pairs-run", step) for step in range(1, 9)] == SECOND["pairs"]["rows"]
        assert ask(capsys, "show", "pairs-run", "--step", 3)["verified"]


def test_show_gives_the_corrected_rows_to_come_and_refuses_those_that_are_gone(runs, stored, monkeypatch, capsys):
    for root in (stored, runs.root):
        monkeypatch.chdir(root / "cut-answers-1")
        rows = [row.replace("<|end|>", "|") for row in shown(capsys, "prepared", 5)]
        assert rows == runs.found["prepared"]["rows"][4:8]
        assert "an upgrade has corrected" in ask(capsys, "show", "prepared", "--step", 2, code=1)["error"]


@pytest.mark.parametrize("run", ["cut-answers-1/prepared", "runs-2/pairs-run", "runs-2/articles-run"])
def test_a_stored_run_is_exported_and_left_as_it_was(stored, run, monkeypatch, capsys):
    folder = stored / run
    monkeypatch.chdir(folder.parent)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    ask(capsys, "status", folder)
    ask(capsys, "export", folder, "exported")
    assert AutoModelForCausalLM.from_pretrained("exported").generation_config.eos_token_id == 256
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_a_stored_run_without_its_origin_is_read_from_the_working_directory(stored, monkeypatch, capsys):
    monkeypatch.chdir(stored / "runs-2")
    (stored / "runs-2/pairs-run/origin.json").unlink()
    assert shown(capsys, "pairs-run", 3) == SECOND["pairs"]["rows"][2]
    assert ask(capsys, "export", "pairs-run", "exported")["step"] == 4


def test_the_next_launch_records_the_earlier_ones(runs):
    lines = (runs.root / "runs-2/pairs-run/launches.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [0, 2, 4, 6]
