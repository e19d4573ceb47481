"""YAML runs that release 29c6cda began on rows which are now corrected: a quarter of their answers were cut off whole.

tests/stored/cut-answers-1 has the two runs as that release left them after step 3, and in expected.json the rows of
their uninterrupted twins. `run` mixes a prepared source with a stream; `prepared` has only the first.
"""

import shutil
from types import SimpleNamespace

import pytest
import stored_cases as cases
from commands import ask
from harness import launch

import ds_pipeline_data as dpd

STORED = cases.STORED / "cut-answers-1"
EXPECTED = cases.read_json(STORED / "expected.json")
ROWS_BEFORE_RESUME = 3 * 4


def resumes(folder):
    return {
        "first": cases.run_yaml(folder, "run.yaml", "train.steps=6"),
        "second": cases.run_yaml(folder, "run.yaml"),
        "prepared": cases.run_yaml(folder, "prepared.yaml"),
        "new": cases.run_yaml(folder, "prepared.yaml", "output_dir=new", "data.sources.answers.on_long=cut"),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "runs")
    return SimpleNamespace(folder=folder, found=launch(1, resumes, folder).results[0])


def corrections(run):
    return [text for text in run["warnings"] if text.startswith("Corrected rows")]


def has_no_answer(row):
    return row.startswith("What do you get")


def test_a_mixed_run_goes_on_with_the_right_rows_and_says_so_once(runs):
    first, second = runs.found["first"], runs.found["second"]
    assert any(map(has_no_answer, EXPECTED["run"]["rows"][ROWS_BEFORE_RESUME:]))
    assert len(first["rows"] + second["rows"]) == 5 * 4
    assert not any(map(has_no_answer, first["rows"] + second["rows"]))
    (warning,) = corrections(first) + corrections(second)
    assert "for answers and streamed." in warning


def test_a_prepared_run_goes_on_from_the_same_share_of_its_epoch(runs):
    old, new = (
        dpd.find_checkpoint(folder / "prepared/checkpoints").data_state()["source"]["length"]
        for folder in (STORED, runs.folder)
    )
    assert new < old
    epoch, offset = divmod(ROWS_BEFORE_RESUME, old)
    start = epoch * new + offset * new // old
    assert runs.found["prepared"]["rows"] == runs.found["new"]["rows"][start : start + 5 * 4]
    assert (len(corrections(runs.found["prepared"])), corrections(runs.found["new"])) == (1, [])


def test_show_gives_the_rows_of_a_step_after_the_correction(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)
    shown = [row["text"].replace("<|end|>", "|") for row in ask(capsys, "show", "prepared", "--step", 4)["rows"]]
    assert shown == runs.found["prepared"]["rows"][:4]


def test_a_run_of_the_first_release_is_exported_with_its_end_token(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)
    ask(capsys, "export", "prepared", "exported")
    assert cases.read_json(runs.folder / "exported/generation_config.json")["eos_token_id"] == 256
