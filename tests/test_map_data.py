"""Map-style data in our own order."""

import json
import multiprocessing
import os
import random
import tracemalloc
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulation import Readers, rehearse, rows_of, state_after
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, default_collate, get_worker_info
from toys import FIELDS, Rows, RowStream, sample

import ds_pipeline_data as dpd

layouts = st.sampled_from([(r, s, 12 // r // s) for r in (1, 2, 3, 4, 6) for s in (1, 2, 3) if 12 % (r * s) == 0])


@given(st.integers(1, 40), layouts, layouts, st.integers(0, 5))
def test_steps_and_their_noise_are_the_same_on_any_layout(count, before, after, stop):
    def make(_):
        return Rows(count, noisy=True)

    with Readers(make, 1, 12, 1) as whole, Readers(make, *before) as first:
        expected, steps = whole.steps(7), first.steps(stop)
        with Readers(make, *after, state=first.state()) as second:
            assert steps + second.steps(7 - stop) == expected


def test_draws_differ_by_sample_epoch_and_generator_and_leave_the_trainers_alone():
    def trainer_draws():
        return random.gauss(0, 1), np.random.normal(), torch.randn(()).item()

    def run(read):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(trainer_draws(), read()) for _ in range(9)]

    with Readers(lambda _: Rows(12, noisy=True)) as readers:
        mixed = run(lambda: readers.steps(1)[0])
    assert [draws for draws, _ in mixed] == [draws for draws, _ in run(list)]
    noise = [value for _, step in mixed for held in step for value in held[1:]]
    assert len(set(noise)) == len(noise) == 9 * 4 * 3


def test_literal_noise_never_moves():
    with Readers(lambda _: Rows(10, noisy=True), 1, 1, 1) as readers:
        assert readers.steps(1)[0][0] == pytest.approx((5, 0.86210375, 0.21928192, 0.24566954), abs=1e-7)


class RarelyNoisy(Rows):
    def __init__(self, count, draw):
        super().__init__(count)
        self.draw = draw

    def __getitem__(self, row):
        return {**sample(row), "noise": torch.tensor([self.draw() if row % 97 == 96 else 0.0] * 3, dtype=torch.float64)}


@pytest.mark.parametrize("draw", [random.random, np.random.normal])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_first_draws_late_gets_the_noise_that_it_gets_when_read_first(draw, workers):
    def make(_):
        return DataLoader(
            RarelyNoisy(200, draw),
            batch_size=2,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
        )

    with Readers(make) as readers:
        readers.steps(24)
        state, late = readers.state(), readers.steps(1)
    with Readers(make, state=state) as readers:
        assert readers.steps(1) == late
    assert late[0][0][1] != 0


def test_a_trillion_rows_start_and_resume_at_once_reading_no_consumed_row():
    state = state_after(Rows(10**12), 3)
    state["source"].update(position=9 * 10**11, next=None)
    dataset = Rows(10**12)
    tracemalloc.start()
    with rehearse(dataset) as run:
        run.load_state_dict(state)
        (step,) = rows_of(run, max_steps=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 2**20
    assert dataset.reads[:4] == step
    assert len(dataset.reads) == 8, "this step and the look-ahead"
    assert len(json.dumps(state)) < 1024


def test_4096_replicas_share_one_step_and_one_small_state():
    with Readers(lambda _: Rows(10**12), 4096, 1, 1) as many, Readers(lambda _: Rows(10**12), 1, 4096, 1) as one:
        assert many.rows(1) == one.rows(1)
        assert len(json.dumps(many.state()["source"])) < 300


def test_epochs_end_with_the_step_that_holds_their_last_sample():
    with rehearse(Rows(10)) as run:
        steps = [(step.number, step.epoch, step.ends_epoch, step.is_last) for step, _ in run.steps(epochs=2)]
        assert list(run.steps(epochs=2)) == []
    assert steps == [
        (1, 0, False, False),
        (2, 0, False, False),
        (3, 0, True, False),
        (4, 1, False, False),
        (5, 1, True, True),
    ]


def test_a_sampler_gives_only_shuffle_and_seed():
    def order(**settings):
        with rehearse(DataLoader(Rows(8), batch_size=2, **settings)) as run:
            return rows_of(run, epochs=1)

    assert order() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    seeded = order(shuffle=True, generator=torch.Generator().manual_seed(5))
    assert seeded == order(sampler=DistributedSampler(Rows(8), 4, 3, seed=5))
    assert seeded != order(sampler=DistributedSampler(Rows(8), 4, 3, seed=6))


class Opened(Rows):
    """Usable only after its worker's set-up."""

    def __getitem__(self, row):
        return {**sample(row), "noise": torch.tensor([self.worker, os.getpid(), 0.0], dtype=torch.float64)}


def open_in_worker(worker):
    get_worker_info().dataset.worker = worker + 1


def tenfold(samples):
    return {**(batch := default_collate(samples)), "row": batch["row"] * 10}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_loaders_settings_are_honoured_and_it_is_left_unchanged(method):
    generator = torch.Generator().manual_seed(1)
    settings = {"collate_fn": tenfold, "worker_init_fn": open_in_worker, "multiprocessing_context": method}
    loader = DataLoader(Opened(8), 2, True, num_workers=2, generator=generator, pin_memory=True, **settings)
    before, others = (dict(vars(loader)), generator.get_state()), set(multiprocessing.active_children())
    with Readers(lambda _: loader) as readers:
        seen = [held for step in readers.steps(2) for held in step]
        commands = [" ".join(psutil.Process(int(held[2])).cmdline()) for held in seen]
    assert sorted(held[0] for held in seen) == list(range(0, 80, 10))
    assert {held[1] for held in seen} == {1, 2}
    assert all(("spawn_main" in command) == (method == "spawn") for command in commands)
    assert vars(loader) == before[0]
    assert torch.equal(generator.get_state(), before[1])
    assert set(multiprocessing.active_children()) == others


class Bulk(Rows):
    def __getitem__(self, row):
        raise AssertionError("read one by one")

    def __getitems__(self, rows):
        return [sample(row, noisy=True) for row in rows]


def test_getitems_is_used_through_a_subset_but_a_subsets_own_loop_is_not():
    assert dpd.check_resume(lambda: Subset(Bulk(20), range(8)), micro_batch_size=2, **FIELDS).steps == 12
    with Readers(lambda _: Subset(Rows(20, True), range(8)), 1, 4, 1) as a:
        with Readers(lambda _: Subset(Rows(20, True), range(8)), 2, 1, 2) as b:
            assert a.steps(3) == b.steps(3)


def test_a_map_style_dataset_hears_each_samples_epoch():
    class ByEpoch(Rows):
        def set_epoch(self, epoch):
            self.first = 100 * epoch

    with rehearse(ByEpoch(3), size=4, per_step=1, shuffle=False) as run:
        assert rows_of(run, max_steps=2) == [[0, 1, 2, 100], [101, 102, 200, 201]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [8, 100_000])
def test_a_collate_fn_may_reuse_its_buffer(workers, width):
    buffer = torch.zeros(2, width)

    def into_buffer(samples):
        batch = default_collate(samples)
        return {**batch, "x": buffer.copy_(batch["row"][:, None].expand(2, width))}

    with rehearse(DataLoader(Rows(64), 2, collate_fn=into_buffer, num_workers=workers), per_step=4) as run:
        for _, batches in run.steps(epochs=1):
            assert all(inputs[0][:, -1].tolist() == inputs[1].tolist() for inputs, _ in batches)


def test_a_long_step_holds_few_file_descriptors():
    class Large(Dataset):
        def __len__(self):
            return 400

        def __getitem__(self, row):
            return torch.zeros(70_000), row

    before = psutil.Process().num_fds()
    with closing(dpd.Rehearsal(DataLoader(Large(), num_workers=1), micro_batch_size=1, micro_batches=200)) as run:
        for _ in run.steps(max_steps=1):
            assert psutil.Process().num_fds() < before + 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {**state, "format": 2}, "format 2.*Upgrade"),
        (lambda state: None, r"None, not what data.state_dict\(\).*restart"),
        (lambda state: {"epoch": 1}, "keys .'epoch'."),
        (lambda state: {name: value for name, value in state.items() if name != "seed"}, "damaged.*seed"),
        (lambda state: {**state, "source": {"kind": "indexed"}}, "damaged"),
        (lambda state: state_after(Rows(21), 1), "21 samples.*20 samples.*on_mismatch"),
        (lambda state: state_after(Rows(20), 1, shuffle=False), "in order.*shuffled"),
        (lambda state: state_after(DataLoader(RowStream(range(20)), 2), 1), "a stream, but.*map-style"),
    ],
)
def test_a_state_that_cannot_be_continued_is_refused_and_the_data_stays_put(change, message):
    with rehearse(Rows(20)) as whole, rehearse(Rows(20)) as run:
        expected, first = rows_of(whole, max_steps=4), rows_of(run, max_steps=2)
        with pytest.raises(dpd.ResumeError, match=message):
            run.load_state_dict(change(run.state_dict()))
        assert first + rows_of(run, max_steps=4) == expected


def test_on_mismatch_continues_at_the_offset_or_restarts():
    state = state_after(Rows(10), 3, shuffle=False)
    for choice, expected in [("continue", [2, 3, 4, 5]), ("restart", [0, 1, 2, 3])]:
        with rehearse(Rows(30), shuffle=False) as run:
            run.load_state_dict(state, on_mismatch=choice)
            assert rows_of(run, max_steps=4) == [expected]


@pytest.mark.parametrize("size", [1, 4])
def test_other_content_of_the_same_length_is_a_loud_warning(caplog, size):
    state = state_after(Rows(20, noisy=True), 2)
    for first, warned in [(0, False), (500, True)]:
        with rehearse(Rows(20, noisy=True, first=first), size=size, per_step=4 // size) as run:
            run.load_state_dict(state)
        assert ("THE DATA HAS CHANGED" in caplog.text) == warned


def test_a_resume_uses_the_saved_seed():
    with rehearse(Rows(20), seed=1) as whole, rehearse(Rows(20), seed=2) as run:
        run.load_state_dict(state_after(Rows(20), 2, seed=1))
        assert rows_of(run, max_steps=9) == rows_of(whole, max_steps=9)[2:]


class Spoilt(Rows):
    def __init__(self, count, error=OSError):
        super().__init__(count, noisy=True)
        self.error = error

    def __getitem__(self, row):
        if row == 7:
            raise self.error("a torn file")
        return None if row == 3 else super().__getitem__(row)


def test_a_bad_sample_gets_the_same_replacement_on_every_layout_and_after_a_resume():
    def make(_):
        return Spoilt(12)

    with Readers(make, 1, 4, 1, on_error="skip") as one, Readers(make, 2, 1, 2, on_error="skip") as two:
        expected = one.steps(9)
        assert two.steps(4) == expected[:4]
        with Readers(make, 4, 1, 1, state=two.state(), on_error="skip") as four:
            assert four.steps(5) == expected[4:]
    assert {held[0] for step in expected for held in step} == set(range(12)) - {3, 7}


def test_skips_are_logged_counted_looked_up_and_capped(caplog):
    with rehearse(Spoilt(12), shuffle=False, on_error="skip", max_skips=5) as run:
        steps = [
            (step, [row for inputs, _ in batches for row in inputs[1].tolist()])
            for step, batches in run.steps(epochs=1)
        ]
        state = run.state_dict()
        with pytest.raises(dpd.DataError, match="more than max_skips=5"):
            rows_of(run, epochs=9)
    assert steps[-1][0].skipped_samples == len(state["skipped_samples"]) >= 2
    assert "Step 2: row 7 is replaced by row" in caplog.text
    assert [[found.row for found in dpd.rows_of_step(state, step.number)] for step, _ in steps] == [r for _, r in steps]


@pytest.mark.parametrize("error", [MemoryError, TypeError, AttributeError, NameError, ImportError])
def test_programming_errors_are_never_skipped(error):
    with rehearse(Spoilt(12, error), on_error="skip") as run, pytest.raises(dpd.DataError, match=error.__name__):
        rows_of(run, epochs=1)


def test_a_replacement_stays_within_what_a_sampler_chose():
    with rehearse(DataLoader(Spoilt(1000), 2, sampler=range(8)), on_error="skip") as run:
        assert {row for step in rows_of(run, epochs=5) for row in step} == {0, 1, 2, 4, 5, 6}


def test_steps_per_epoch_needs_no_engine():
    assert dpd.steps_per_epoch(Rows(10), 4) == dpd.steps_per_epoch(lambda: Rows(12), 4) == 3
    assert dpd.steps_per_epoch(DataLoader(Rows(10), 2, sampler=DistributedSampler(Rows(10), 4, 0)), 4) == 3
    assert dpd.steps_per_epoch(DataLoader(Rows(99), 2, sampler=range(9)), 4) == 2
    for source, message in [(RowStream([1]), "can't be known"), (dpd.mix({"a": Rows(1)}, {"a": 1}), "no epochs")]:
        with pytest.raises(dpd.DataError, match=message):
            dpd.steps_per_epoch(source, 4)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Rows(0), {}, "is empty"),
        (Rows(2**62 + 1), {}, r"limit is 2\*\*62"),
        (DataLoader(Rows(8), 4), {}, "batch_size=4.*per_gpu is 2"),
        (DataLoader(Rows(8), 2), {"shuffle": True}, "bare Dataset"),
        (None, {}, "None on a rank that reads"),
        ("train.txt", {}, "is a str"),
        (Rows(8), {"shards": 4}, "function of the shard"),
        (Rows(8), {"on_error": "ignore"}, "'raise' or 'skip'"),
        (RowStream([1]), {"on_error": "skip"}, "stream.*can't skip"),
        (Rows(8), {"seed": 1.5}, "whole number"),
        (Rows(8), {"inputs": None}, "without inputs="),
        (Rows(8), {"pad": ["x"]}, "must map fields"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, message):
    with pytest.raises(dpd.DataError, match=message):
        rehearse(source, **options)
