"""A YAML run that an earlier release began goes on from its folder, with the same rows."""

import itertools
import shutil

import pytest
import stored_cases as cases
from harness import launch

FOLDER = cases.STORED / "format-1"
EXPECTED = cases.read_json(FOLDER / "run" / "expected.json")
# That release dropped the last row of each pass over the streamed source. These are the places where such a row now
# first comes. The stored state is past the end of the first pass.
FIRST_LEFTOVER = 38
FIRST_LEFTOVER_AFTER_STOP = 62


@pytest.fixture
def folder(tmp_path):
    """A copy of the stored input files, configs, token cache and run folders."""
    return shutil.copytree(FOLDER / "run", tmp_path / "run")


def assert_same_metrics(found, expected):
    for line, expected_line in zip(found, expected, strict=True):
        assert line == pytest.approx(expected_line, abs=1e-4)


@pytest.mark.parametrize("name", cases.GENERATED_CORPORA)
def test_the_same_files_give_the_same_rows(name, tmp_path):
    assert cases.GENERATED_CORPORA[name](tmp_path) == cases.read_json(FOLDER / "corpora" / f"{name}.json")


def test_a_long_stream_gives_the_same_rows_from_its_start_and_from_a_stored_state(tmp_path):
    record = cases.read_json(FOLDER / "corpora" / "stream_of_two_windows.json")
    stream = cases.stream_of_two_windows(tmp_path)
    assert cases.hash_of_rows(itertools.islice(stream, cases.ROWS_BEFORE_STATE)) == record["before"]
    stream.load_state_dict(record["state"])
    assert cases.hash_of_rows(stream) == record["after"]


def test_show_reads_a_stored_run_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert cases.show_step("packed") == EXPECTED["shown"]


def test_the_stored_run_resumes_with_the_same_rows(folder):
    ranks = launch(2, cases.run_yaml, folder, "mixed/config.yaml", f"train.steps={cases.RUN_STEPS}").results

    before = EXPECTED["rows"][: cases.RUN_STOP * cases.RUN_ROWS_PER_STEP]
    cases.assert_same_but_for_leftovers(before + ranks[0]["rows"], EXPECTED["rows"], FIRST_LEFTOVER_AFTER_STOP)
    metrics = cases.run_metrics(folder / "mixed")
    assert metrics[: cases.RUN_STOP] == cases.run_metrics(FOLDER / "run" / "mixed")
    unchanged = slice(cases.RUN_STOP, FIRST_LEFTOVER_AFTER_STOP // cases.RUN_ROWS_PER_STEP)
    assert_same_metrics(metrics[unchanged], EXPECTED["metrics"][unchanged])
    (warning,) = [text for rank in ranks for text in rank["warnings"]]
    assert "They are now trained on" in warning


def contents_by_file_name(cache):
    return sorted((path.partition("/")[2], content) for path, content in cases.prepared_files(cache).items())


def test_a_fresh_run_prepares_the_same_files_and_gives_the_stored_steps(folder):
    shutil.rmtree(folder / "cache")
    ranks = launch(2, cases.run_yaml, folder, "mixed.yaml", "output_dir=fresh").results

    assert contents_by_file_name(folder / "cache") == contents_by_file_name(FOLDER / "run" / "cache")
    cases.assert_same_but_for_leftovers(ranks[0]["rows"], EXPECTED["rows"], FIRST_LEFTOVER)
    unchanged = slice(FIRST_LEFTOVER // cases.RUN_ROWS_PER_STEP)
    assert_same_metrics(cases.run_metrics(folder / "fresh")[unchanged], EXPECTED["metrics"][unchanged])
    # The seeds of each rank's dropout.
    assert [rank["torch_seed"] for rank in ranks] == EXPECTED["torch_seeds"]
