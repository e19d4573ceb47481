"""The keys that a state may lack are written and read under their stored names, and each still does its work.

A key that is no longer found raises no error, since it is optional. So each is shown by what it alone brings about.
"""

import dataclasses

import pytest
import stored_cases as cases

import ds_pipeline_data as dpd

FOLDER = cases.STORED / "format-1" / "optional_keys"
CASES = cases.OPTIONAL_KEY_CASES


def stored(name, number=1):
    return cases.read_json(cases.STORED / f"format-{number}" / "optional_keys" / f"{name}.json")


def resume(name, state, **changes):
    """The steps that follow a state, and the warnings. `changes` replace fields of the case."""
    case = dataclasses.replace(CASES[name], **changes)
    with cases.logged_warnings() as warnings, cases.rehearse(case, cases.OTHER_SEED) as rehearsal:
        rehearsal.load_state_dict(state)
        steps = [cases.step_as_text(*step) for step in rehearsal.steps(max_steps=case.steps)]
    return steps, warnings


def samples_in(steps):
    """Each sample's row, and its noise as text."""
    words = [word.split(":") for step in steps for word in step.split() if ":" in word]
    return [(int(row), noise) for row, noise in words]


def test_no_stored_state_has_lost_its_case():
    assert {path.stem for path in FOLDER.iterdir()} == set(CASES)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_goes_on_with_the_stored_steps_and_no_warning(name, number):
    record = stored(name, number)
    assert record["states"]
    for state in record["states"]:
        assert resume(name, state) == (record["steps"][state["step"] :], [])


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("map", "next_batch"),
        ("sampler", "next_batch"),
        ("sampler", "length"),
        ("stream_with_a_timestamp", "next_batches"),
        ("stream_in_uneven_workers", "snapshot.worker_batches"),
        ("mix_with_an_original_part", "original_part"),
    ],
)
def test_a_fresh_run_writes_the_stored_key(name, path):
    def values(record):
        found = [state["source"] for state in record["states"]]
        for key in path.split("."):
            found = [value[key] for value in found]
        return found

    fresh, record = cases.run_case(CASES[name]), stored(name)
    assert fresh["steps"] == record["steps"]
    assert all(values(record))
    assert values(fresh) == values(record)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("map", {"make": lambda: cases.Rows(19, first=500)}),
        ("sampler", {"make": lambda: cases.weighted(cases.Rows(20, first=500))}),
        ("map", {"options": cases.PREPARE}),
        ("sampler", {"options": cases.PREPARE}),
        ("stream", {"options": cases.PREPARE}),
    ],
)
def test_other_data_or_another_prepare_is_refused(name, changes, quick_refusals):
    for state in stored(name)["states"]:
        with pytest.raises(dpd.ResumeError, match="the data has changed"):
            resume(name, state, **changes)


def test_another_length_behind_a_sampler_that_gives_the_same_indices_is_refused():
    def make():
        return cases.loader(cases.Rows(21), sampler=cases.weighted(cases.Rows(20)).sampler)

    with pytest.raises(dpd.ResumeError, match=r"20 samples.*21 samples"):
        resume("sampler", stored("sampler")["states"][0], make=make)


def test_a_stream_with_a_timestamp_is_recognised_by_its_selected_fields_alone():
    name = "stream_with_a_timestamp"
    record = stored(name)
    state = record["states"][0]
    assert resume(name, state) == (record["steps"][state["step"] :], [])
    state["source"]["next_batches"][-1] += 1
    with pytest.raises(dpd.ResumeError, match="can't be resumed exactly"):
        resume(name, state)


def test_uneven_workers_go_on_without_a_replay():
    name = "stream_in_uneven_workers"
    record = stored(name)
    state = record["states"][0]
    done = state["step"]
    fewer, more = state["source"]["snapshot"]["worker_batches"]
    assert more > fewer + 1, "the workers no longer take strict turns"
    cases.ROWS_READ[:] = [0] * len(cases.ROWS_READ)
    steps, _ = resume(name, state, steps=done + 2)
    assert steps == record["steps"][done : done + 2]
    assert all(cases.ROWS_READ[row] for row, _ in samples_in(steps))
    assert not any(cases.ROWS_READ[row] for row, _ in samples_in(record["steps"][:done]))


def test_a_stream_in_a_tuple_hears_its_epoch():
    steps, _ = resume("stream_in_a_tuple", stored("stream_in_a_tuple")["states"][0])
    second_pass = samples_in(step for step in steps if step.startswith("epoch 1"))
    assert [row for row, _ in second_pass] == cases.shuffled(range(20), 1)


def test_a_mixtures_original_part_keeps_the_order_and_the_noise_that_it_had_alone():
    name = "mix_with_an_original_part"
    record = stored(name)
    alone = samples_in(stored("map")["steps"])
    for state in record["states"]:
        steps = record["steps"][: state["step"]] + resume(name, state)[0]
        original = [(row, noise) for row, noise in samples_in(steps) if row < 100]
        assert len(alone) // 2 < len(original) < len(alone)
        assert original == alone[: len(original)]
