"""YAML runs that the first release began on rows which are now corrected: a quarter of their answers are cut off whole.

tests/stored/cut-answers-1 has the two runs as that release left them after step 3, and in expected.json the rows and
the metrics of their uninterrupted twins. `run` mixes a prepared source with a stream; `prepared` has only the first.
"""

import json
import shutil
from types import SimpleNamespace

import pytest
import stored_cases as cases
from commands import ask
from harness import launch

from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.row_versions import VersionHistory, keep_row_versions

STORED = cases.STORED / "cut-answers-1"
EXPECTED = cases.read_json(STORED / "expected.json")
ROWS_BEFORE_RESUME = 3 * 4
REMEDY = ["data.sources.answers.row_version=2", "checkpoint.on_mismatch=restart"]


def resumes(folder):
    def run(config, *overrides):
        return cases.run_yaml(folder, config, *overrides)

    shutil.copytree(folder / "prepared", folder / "changed")
    shutil.copytree(folder / "prepared/checkpoints", folder / "copied/checkpoints")
    return {
        "first": run("run.yaml", "train.steps=6"),
        "second": run("run.yaml"),
        "changed": run("prepared.yaml", "output_dir=changed", "train.steps=5", *REMEDY),
        "after the change": run("prepared.yaml", "output_dir=changed", "data.sources.answers.on_bad=skip"),
        "new": run("prepared.yaml", "output_dir=new"),
    }


def going_back(folder):
    shutil.copytree(folder / "changed", folder / "back")
    (folder / "back/checkpoints/latest").write_text("global_step3")
    return {name: cases.run_yaml(folder, "prepared.yaml", f"output_dir={name}") for name in ("back", "copied")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "runs")
    found = {**launch(1, resumes, folder).results[0], **launch(1, going_back, folder).results[0]}
    return SimpleNamespace(folder=folder, found=found)


def told(run):
    return sorted(text.split()[4] for text in run["warnings"] if text.startswith("CORRECTED ROWS EXIST"))


def has_no_answer(row):
    return row.startswith("What do you get")


def test_a_run_goes_on_with_its_rows_in_their_order_and_each_start_says_once_that_others_exist(runs):
    rows = runs.found["first"]["rows"] + runs.found["second"]["rows"]
    cases.assert_same_but_for_leftovers(rows, EXPECTED["run"]["rows"][ROWS_BEFORE_RESUME:], first_leftover=16)
    assert any(map(has_no_answer, rows))
    metrics = cases.run_metrics(runs.folder / "run")
    for line, expected in zip(metrics[3:7], EXPECTED["run"]["metrics"][3:7], strict=True):
        assert line == pytest.approx(expected, abs=1e-4)
    for name in ("first", "second"):
        assert told(runs.found[name]) == ["answers.jsonl,", "held_out.jsonl,", "streamed.jsonl,"]


def test_a_new_run_gets_the_corrected_rows_and_records_their_version(runs):
    new = runs.found["new"]
    assert not any(map(has_no_answer, new["rows"]))
    assert not told(new)
    assert any("6 examples are dropped" in text and "answers.jsonl, line 3" in text for text in new["warnings"])
    assert json.loads((runs.folder / "new/origin.json").read_text())["row_versions"] == {"data.sources.answers": 2}


def test_the_remedy_begins_the_corrected_rows_and_is_needed_only_once(runs):
    rows = runs.found["changed"]["rows"] + runs.found["after the change"]["rows"]
    assert rows == runs.found["new"]["rows"][: 5 * 4]
    assert not told(runs.found["changed"]) + told(runs.found["after the change"])


@pytest.mark.parametrize("name", ["back", "copied"])
def test_a_checkpoint_keeps_its_rows_when_the_run_goes_back_to_it_or_it_is_copied(runs, name):
    assert runs.found[name]["rows"] == EXPECTED["prepared"]["rows"][ROWS_BEFORE_RESUME:]
    assert told(runs.found[name]) == ["answers.jsonl,"]


def test_show_gives_each_step_the_rows_of_its_own_version(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)

    def shown(run, step):
        return [row["text"].replace("<|end|>", "|") for row in ask(capsys, "show", run, "--step", step)["rows"]]

    assert shown("prepared", 5) == EXPECTED["prepared"]["rows"][16:20]
    assert shown("changed", 3) == EXPECTED["prepared"]["rows"][8:12]
    assert shown("changed", 4) == runs.found["changed"]["rows"][:4]


@pytest.mark.parametrize("command", ["check", "prepare"])
def test_check_and_prepare_see_the_rows_that_a_launch_would(command, runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)
    for overrides, expected in [([], (1, 0)), (["output_dir=changed"], (2, 6)), (["output_dir=absent"], (2, 6))]:
        source = ask(capsys, command, "prepared.yaml", *overrides)["sources"]["answers"]
        assert (source["row_version"], source["dropped"]) == expected
    assert not (runs.folder / "absent").exists()
    error = ask(capsys, command, "prepared.yaml", "data.sources.answers.on_long=skip", code=1)["error"]
    assert "set data.sources.answers.row_version=2" in error
    assert ask(capsys, command, "prepared.yaml", "data.sources.answers.on_long=skip", REMEDY[0])


@pytest.mark.parametrize("run", ["prepared", "back"])
def test_another_weight_does_not_tokenize_the_first_versions_rows_again(run, runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)
    before = set(runs.folder.glob("cache/tokens-*"))
    ask(capsys, "prepare", "prepared.yaml", f"output_dir={run}", "data.sources.answers.weight=3")
    assert set(runs.folder.glob("cache/tokens-*")) == before


def test_a_run_of_the_first_release_is_exported_with_its_end_token(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)
    ask(capsys, "export", "prepared", "exported")
    assert cases.read_json(runs.folder / "exported/generation_config.json")["eos_token_id"] == 256


def test_a_renamed_corpus_keeps_its_version_and_an_added_one_gets_the_newest():
    saved = load_config(STORED / "run/config.yaml")
    config = load_config(STORED / "run.yaml", ["data.sources.again={path: answers.jsonl, template: '{q}'}"])
    config.eval.sets["renamed"] = config.eval.sets.pop("held_out")
    keep_row_versions(config, saved, VersionHistory.from_origin({}, saved).present)
    assert [spec.row_version for spec in config.corpus_specs] == [1, 1, None, 1]
