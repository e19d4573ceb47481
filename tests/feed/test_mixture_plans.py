"""Mixtures by epochs, and weights that change with the step or count tokens."""

import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Readers, rehearse, rows_of
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from toys import Rows

import ds_pipeline_data as dpd

APART = 10_000


def parts(*lengths):
    return {
        name: Rows(length, first=APART * index)
        for index, (name, length) in enumerate(zip("abc", lengths, strict=False))
    }


def by_part(rows):
    return Counter("abc"[row // APART] for row in rows)


# By epochs


@pytest.mark.parametrize("per", ["micro_batch", "step"])
def test_each_row_comes_exactly_as_often_as_its_part_says(per):
    mixture = dpd.mix(parts(16, 48, 8), epochs={"a": 3, "b": 1, "c": 0}, per=per)
    with rehearse(mixture) as run:
        steps = list(run.steps(epochs=2))
    assert len(steps) == 2 * run.epoch_steps == 2 * dpd.steps_per_epoch(mixture, 4) == 48
    assert [step.number for step, _ in steps if step.ends_epoch] == [24, 48]
    assert [step.epoch for step, _ in steps] == [0] * 24 + [1] * 24
    assert steps[-1][0].is_last
    for epoch in (steps[:24], steps[24:]):
        rows = [row for _, batches in epoch for inputs, _ in batches for row in inputs[1].tolist()]
        assert Counter(rows) == dict.fromkeys(range(16), 3) | dict.fromkeys(range(APART, APART + 48), 1)
        assert all(abs(by_part(rows[:end])["a"] - end / 2) <= 4 for end in range(len(rows)))


@settings(max_examples=60, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=3),
    passes=st.lists(st.sampled_from([1, 3, 0.5, 0.1, 2.25]), min_size=3, max_size=3),
    size=st.integers(1, 4),
    epochs=st.integers(1, 6),
)
def test_no_row_is_missed_and_none_piles_up_whatever_the_lengths(lengths, passes, size, epochs):
    sources = parts(*lengths)
    mixture = dpd.mix(sources, epochs=dict(zip(sources, passes, strict=False)))
    with rehearse(mixture, size=size, per_step=1) as run:
        steps = rows_of(run, epochs=epochs)
    counts = by_part(row for step in steps for row in step)
    for name, length, count in zip(sources, lengths, passes, strict=False):
        assert counts[name] == size * math.ceil(epochs * Fraction(str(count)) * length / size)
    with rehearse(mixture, size=size, per_step=3) as run:
        assert len(rows_of(run, epochs=1)) == math.ceil(run.epoch_steps)
        assert math.ceil(run.epoch_steps) == dpd.steps_per_epoch(mixture, 3 * size, micro_batch_size=size)


def test_the_counts_hold_through_other_layouts_and_batch_sizes():
    def make(_):
        return dpd.mix(parts(24, 72), epochs={"a": 3, "b": 1})

    rows, state = [], None
    for replicas, size, per_step, steps in [(2, 2, 3, 5), (1, 1, 4, 9), (3, 1, 2, 14), (1, 1, 12, 9)]:
        with Readers(make, replicas, size, per_step, state=state) as readers:
            planned = readers.state()
            for number in range(planned["step"] + 1, planned["step"] + steps + 1):
                found = readers.rows(1)
                assert found == sorted(
                    APART * "ab".index(name) + row for name, row, _ in dpd.rows_of_step(planned, number)
                )
                rows += found
            state = readers.state()
    assert Counter(rows) == dict.fromkeys(range(24), 6) | dict.fromkeys(range(APART, APART + 72), 2)
    assert (readers.last_step.epoch, readers.last_step.ends_epoch) == (1, True)


def test_epochs_that_are_edited_at_a_resume_count_the_passes_that_are_done():
    with rehearse(dpd.mix(parts(8, 16), epochs={"a": 1, "b": 1}), per_step=1) as run:
        rows = rows_of(run, max_steps=17)
        state = run.state_dict()
    with rehearse(dpd.mix(parts(8, 16, 6), epochs={"a": 4, "b": 1, "c": 1}), per_step=1) as run:
        run.load_state_dict(state)
        rows += rows_of(run, epochs=2)
    assert by_part(row for step in rows for row in step) == {"a": 8 + 32, "b": 32, "c": 6}


@pytest.mark.parametrize("sampled", [False, True])
def test_a_single_source_keeps_its_epoch_when_it_becomes_a_part(sampled):
    def first():
        return DataLoader(Rows(8), 2, sampler=RandomSampler(range(8), True)) if sampled else Rows(8)

    with rehearse(first(), per_step=1) as run:
        rows = rows_of(run, max_steps=5)
        state = run.state_dict()
    with rehearse(dpd.mix({"a": first(), "b": Rows(4, first=APART)}, epochs={"a": 1, "b": 1}), per_step=1) as run:
        run.load_state_dict(state)
        rows += rows_of(run, epochs=2)
    assert by_part(row for step in rows for row in step) == {"a": 16, "b": 4}


def test_a_tiny_share_of_a_pass_costs_no_search():
    with rehearse(dpd.mix(parts(10, 7), epochs={"a": 1, "b": 1e-12})) as run:
        assert by_part(row for step in rows_of(run, max_steps=20) for row in step) == {"a": 78, "b": 2}


def test_the_steps_of_bare_datasets_may_need_the_micro_batch_size():
    mixture = dpd.mix(parts(101, 101, 101), epochs={"a": 1, "b": 1, "c": 1})
    with pytest.raises(dpd.DataError, match="Pass micro_batch_size="):
        dpd.steps_per_epoch(mixture, 8)
    assert dpd.steps_per_epoch(mixture, 8, micro_batch_size=2) == 39
    # Micro-batches of 1 or 2 rows would give 1 step, and larger ones 2.
    with pytest.raises(dpd.DataError, match="Pass micro_batch_size="):
        dpd.steps_per_epoch(dpd.mix(parts(2, 6), epochs={"a": 1, "b": 1}), 8)


class Endless(IterableDataset):
    def __iter__(self):
        return iter(Rows(10**6))


@pytest.mark.parametrize(
    ("part", "cause"), [(DataLoader(Endless(), 2), "which has none"), (lambda shard: Rows(8), "which is sharded")]
)
def test_a_part_without_a_length_is_refused_by_name(part, cause):
    with pytest.raises(dpd.DataError, match=f"needs the length of the part 'web'.*{cause}"):
        rehearse(dpd.mix({"books": Rows(8), "web": part}, epochs={"books": 1, "web": 1}))
    with pytest.raises(dpd.DataError, match="the part 'web'"):
        dpd.steps_per_epoch(dpd.mix({"books": Rows(8), "web": part}, epochs={"books": 1, "web": 1}), 4)
    with rehearse(dpd.mix({"books": Rows(8), "web": part}, epochs={"books": 1, "web": 0})) as run:
        assert sorted(row for step in rows_of(run, epochs=1) for row in step) == list(range(8))


# Weights that change

PHASES = {1: (3, 1, 0), 4: (1, 1, 0), 5: (0, 1, 200), 9: (1, 0, 0)}


def scheduled(phases=PHASES, per="micro_batch"):
    weights = {name: {step: found[index] for step, found in phases.items()} for index, name in enumerate("abc")}
    return lambda _: dpd.mix(parts(11, 13, 17), weights, per=per)


@pytest.mark.parametrize("per", ["micro_batch", "step"])
@pytest.mark.parametrize(("replicas", "per_step"), [(1, 6), (3, 2)])
def test_a_schedule_gives_what_stopping_to_change_the_weights_does(per, replicas, per_step):
    expected, state = [], None
    for first, following in zip(PHASES, [*list(PHASES)[1:], 13], strict=True):
        with Readers(scheduled({1: PHASES[first]}, per), 1, 2, 6, state=state) as readers:
            expected += readers.steps(following - first)
            state = readers.state()
    with Readers(scheduled(per=per), replicas, 2, per_step) as readers:
        at_start = readers.state()
        assert readers.steps(12) == expected
    for number, step in enumerate(expected, 1):
        rows = dpd.rows_of_step(at_start, number)
        assert sorted(APART * "abc".index(name) + row for name, row, _ in rows) == [held[0] for held in step]


def test_weights_go_by_the_step_that_trains_through_skips_and_resizes():
    with Readers(scheduled({1: (1, 0, 0), 4: (0, 1, 0), 7: (0, 0, 1)}), 2, 2, 2) as readers:
        readers.skip_steps(2, 4)
        planned = readers.state()
        steps = [readers.rows(1) for _ in range(4)]
        assert [
            sorted(APART * "abc".index(name) + row for name, row, _ in dpd.rows_of_step(planned, number))
            for number in (1, 2, 3, 4)
        ] == steps
        readers.resize(5)
        steps += [readers.rows(1) for _ in range(4)]
    assert ["".join(by_part(step)) for step in steps] == list("aaabbbcc")


def test_future_weights_may_be_edited_and_past_steps_keep_their_rows():
    with Readers(scheduled({1: (1, 0, 0), 3: (0, 1, 0), 9: (1, 0, 0)})) as readers:
        readers.rows(4)
        state = readers.state()
    with Readers(scheduled({1: (0, 1, 0), 6: (0, 0, 1)}), state=state) as readers:
        assert ["".join(by_part(readers.rows(1))) for _ in range(2)] == ["b", "c"]
        state = readers.state()
    assert [dpd.rows_of_step(state, step)[0].source for step in (1, 3, 5, 6, 10**15)] == list("abbcc")


def test_a_part_that_comes_in_very_late_or_goes_out_costs_no_search():
    with Readers(scheduled({1: (1, 1, 0), 2: (1, 0, 0), 10**15: (0, 0, 1)})) as readers:
        readers.rows(1)
        assert set(by_part(readers.rows(5))) == {"a"}
        assert {row.source for row in dpd.rows_of_step(readers.state(), 10**15)} == {"c"}


def test_weights_that_change_at_every_step_keep_their_shares():
    ramp = {step: (step, 1000 - step, 0) for step in range(1, 1000)}
    with Readers(scheduled(ramp), size=1, per_step=4) as readers:
        counts = by_part(readers.rows(500))
    assert counts["a"] == pytest.approx(4 * sum(range(501)) / 1000, rel=0.05)


def test_weights_may_count_tokens():
    with rehearse(dpd.mix(parts(9, 9), {"a": 1, "b": 1}, row_tokens={"a": 700, "b": 100})) as run:
        assert by_part(row for step in rows_of(run, max_steps=40) for row in step) == {"a": 20, "b": 140}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either weights or epochs="),
        ({"weights": {"a": 1, "b": 1}, "epochs": {"a": 1, "b": 1}}, "either weights or epochs="),
        ({"epochs": {"a": 1}}, r"epochs for \['a'\]"),
        ({"epochs": {"a": 1, "b": -1}}, r"epochs\['b'\] is -1"),
        ({"epochs": {"a": 0, "b": 0}}, "nothing to draw from"),
        ({"epochs": {"a": 1, "b": 1}, "row_tokens": {"a": 1, "b": 1}}, "by epochs= has none"),
        ({"weights": {"a": 1, "b": 1}, "row_tokens": {"a": 1, "b": 0}}, r"row_tokens\['b'\] is 0"),
        ({"weights": {"a": 1, "b": {50: 2}}}, "'b' is .* doesn't say what it is at first"),
        ({"weights": {"a": 1, "b": {"1": 2}}}, "has the key '1'"),
        ({"weights": {"a": 0, "b": {0: 2, 7: 0}}}, "nothing to draw from at step 7"),
        ({"weights": {"a": 1, "b": {1: 2, 7: math.nan}}}, "'b' at step 7 is nan"),
    ],
)
def test_unclear_proportions_are_refused(arguments, message):
    with pytest.raises(dpd.DataError, match=message):
        dpd.mix(parts(4, 4), **arguments)
