"""States of runs over corpora go on exactly, or with corrected rows from the same share of the epoch, or are refused.

The oracles are the rows that each release went on to give, and for corrected rows a fresh run with plain arithmetic.
"""

import json
from contextlib import closing

import first_rows
import pytest
import stored_corpora as corpora
from simulation import Readers
from stored_cases import STORED, logged_warnings, read_json
from stored_corpora import IN_FOLDERS, RECORDS, SOURCES, STEP_ROWS, STEPS, STOP, Files, rehearse, texts_of
from torch.utils.data import DataLoader

import ds_pipeline_data as dpd

RUNS = {number: read_json(STORED / f"format-{number}" / "corpus_states.json") for number in (1, 2)}
FIRST_RELEASE = read_json(STORED / "rows-1.json")
ALL = range(RECORDS)


def with_tests(folder, rewritten=()):
    return Files(folder, rewritten, in_folders=True, with_test_split=True)


def resume(name, files, state):
    """The rows up to `STEPS`, read with one more resume on the way; the last state; and the resumes' warnings."""
    texts, warnings = [], []
    for last in (STOP + 2, STEPS):
        with rehearse(name, files) as rehearsal, logged_warnings() as logged:
            rehearsal.load_state_dict(state)
            texts += texts_of(rehearsal, last)
            state = json.loads(json.dumps(rehearsal.state_dict()))
        warnings += logged
    return texts, state, warnings


@pytest.mark.parametrize("number", RUNS)
@pytest.mark.parametrize("run", [*SOURCES, *(f"{name} in folders" for name in IN_FOLDERS)])
def test_a_run_whose_rows_are_the_same_goes_on_exactly_and_silently(tmp_path, number, run):
    files = Files(tmp_path, in_folders=run.endswith("folders"))
    texts, _, warnings = resume(run.removesuffix(" in folders"), files, RUNS[number][run]["state"])
    assert (texts, warnings) == (RUNS[number][run]["after"], [])


@pytest.mark.parametrize("name", SOURCES)
def test_a_change_that_no_correction_explains_is_refused(tmp_path, name, quick_refusals):
    with rehearse(name, Files(tmp_path, rewritten=ALL)) as rehearsal, pytest.raises(dpd.ResumeError, match="changed"):
        rehearsal.load_state_dict(RUNS[1][name]["state"])


@pytest.mark.parametrize("name", ["prepared", "stream"])
def test_a_change_in_a_folder_whose_files_are_chosen_as_ever_is_refused(tmp_path, name, quick_refusals):
    files = Files(tmp_path, rewritten=ALL, in_folders=True)
    with rehearse(name, files) as rehearsal, pytest.raises(dpd.ResumeError, match="changed"):
        rehearsal.load_state_dict(RUNS[1][f"{name} in folders"]["state"])


def test_once_it_has_been_saved_again_no_correction_explains_a_change(tmp_path):
    _, state, _ = resume("prepared", with_tests(tmp_path), RUNS[1]["prepared with tests"]["state"])
    with rehearse("prepared", with_tests(tmp_path, rewritten=[5])) as rehearsal:
        with pytest.raises(dpd.ResumeError, match="another content key"):
            rehearsal.load_state_dict(state)


def of_corpus(texts, corpus):
    return [text for text in texts if text.startswith(corpus)]


@pytest.mark.parametrize("name", IN_FOLDERS)
def test_a_run_that_trained_on_its_test_set_goes_on_without_it_from_the_same_share_and_says_so_once(tmp_path, name):
    run = RUNS[1][f"{name} with tests"]
    files = with_tests(tmp_path)
    texts, _, warnings = resume(name, files, run["state"])
    with rehearse(name, files) as rehearsal:
        fresh = texts_of(rehearsal, 2 * STEPS)
    old_length = RECORDS + corpora.TEST_RECORDS
    for corpus in {text[0] for text in texts}:
        epoch, offset = divmod(len(of_corpus(run["before"], corpus)), old_length)
        # A stream's length isn't known, so it keeps its count of rows. A sampler moves by whole batches.
        offset = offset if "stream" in name else offset * RECORDS // old_length
        offset -= offset % 2 if name == "sampled" else 0
        found = of_corpus(texts, corpus)
        assert found == of_corpus(fresh, corpus)[epoch * RECORDS + offset :][: len(found)]
    assert all(int(text[1:-2]) < RECORDS for text in texts)
    assert len(texts) == (STEPS - STOP) * STEP_ROWS
    if name == "stream":
        # Its next batches are from train.jsonl and the same as ever, which is all that a stream's state shows.
        assert texts[:8] == run["after"][:8]
    (warning,) = warnings
    assert warning.startswith("Corrected rows")
    assert ("for a and b." if name == "mixture" else "for the source.") in warning


@pytest.mark.parametrize("name", ["prepared", "mixture"])
def test_the_history_tells_the_rows_of_steps_before_and_after_the_correction(tmp_path, name):
    run = RUNS[1][f"{name} with tests"]
    texts, state, _ = resume(name, with_tests(tmp_path), run["state"])

    def looked_up(steps, first_record):
        rows = [found for step in steps for found in dpd.rows_of_step(state, step)]
        return [f"{found.source or 'a'}{first_record(found.row)}=;" for found in rows]

    # The old rows began with those of test.jsonl.
    old_length = RECORDS + corpora.TEST_RECORDS
    assert looked_up(range(1, STOP + 1), lambda row: (row + RECORDS) % old_length) == run["before"]
    assert looked_up(range(STOP + 1, STEPS + 1), int) == texts


@pytest.mark.parametrize("name", ["prepared", "shards", "streamed shards"])
def test_two_replicas_go_on_with_the_same_corrected_rows_and_one_warning(tmp_path, name):
    state = RUNS[1][f"{name} with tests"]["state"]
    files = with_tests(tmp_path)
    expected, _, _ = resume(name, files, state)
    source, options = SOURCES[name](files)
    with logged_warnings() as warnings, Readers(lambda _: source, 2, 2, 1, state, **corpora.FIELDS, **options) as job:
        shares = job._on_all(lambda replica: texts_of(replica, STOP + 3))
    assert sorted(shares[0] + shares[1]) == sorted(expected[: 3 * STEP_ROWS])
    assert len(warnings) == 1


def test_a_correction_excuses_neither_another_order_nor_another_batch_size(tmp_path):
    files = with_tests(tmp_path)
    changes = [
        ("prepared", DataLoader(files.rows(), 2, shuffle=False), 2, "in order"),
        ("sampled", DataLoader(files.rows(), 4, sampler=range(RECORDS)), 4, "on_mismatch"),
        ("stream", files.stream(), 4, "on_mismatch"),
    ]
    for name, source, size, message in changes:
        with logged_warnings() as warnings, closing(dpd.Rehearsal(source, size, **corpora.FIELDS)) as rehearsal:
            with pytest.raises(dpd.ResumeError, match=message):
                rehearsal.load_state_dict(RUNS[1][f"{name} with tests"]["state"])
        assert not any("Corrected rows" in warning for warning in warnings)


def rows_of_first_release_case(rehearsal, last):
    return [row.tolist() for _, batches in rehearsal.steps(max_steps=last) for _, labels in batches for row in labels]


@pytest.mark.parametrize("name", [name for name in first_rows.SOURCES if name != "mixture"])
def test_a_run_of_the_first_release_goes_on_with_rows_that_all_have_answers(tmp_path, name):
    state = FIRST_RELEASE[name]["state"]
    source = first_rows.SOURCES[name](tmp_path, on_long="cut")
    with first_rows.rehearse(source) as rehearsal:
        fresh = rows_of_first_release_case(rehearsal, 8)
    with logged_warnings() as warnings, first_rows.rehearse(source) as rehearsal:
        rehearsal.load_state_dict(state)
        found = rows_of_first_release_case(rehearsal, 6)
    # That release recorded the length of neither a stream nor a sampler's dataset, so these keep their count.
    start = first_rows.STOP * 4
    if state["source"]["kind"] == "indexed":
        start = start * len(getattr(source, "dataset", source)) // state["source"]["length"]
    assert found == fresh[start : start + 12]
    assert all(max(labels) >= 0 for labels in found)
    assert sum(warning.startswith("Corrected rows") for warning in warnings) == 1


def test_a_mixture_of_the_first_release_names_its_corrected_parts_in_one_warning(tmp_path):
    source = first_rows.SOURCES["mixture"](tmp_path, on_long="cut")
    with logged_warnings() as warnings, first_rows.rehearse(source) as rehearsal:
        rehearsal.load_state_dict(FIRST_RELEASE["mixture"]["state"])
        parts = rehearsal.state_dict()["source"]["parts"]
    assert parts["rows"]["position"] == 6 * parts["rows"]["length"] // 37
    assert parts["stream"]["mark"][:2] == [0, 3]
    (warning,) = [warning for warning in warnings if warning.startswith("Corrected rows")]
    assert "for rows and stream." in warning
