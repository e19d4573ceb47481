"""A resume refuses changed data, and tells it from randomness that we can't seed."""

import itertools
import json
import os
import random
import time

import pytest
import torch
from harness import launch
from simulation import Readers, rehearse, rows_of, state_after
from torch.utils.data import DataLoader, default_collate, get_worker_info
from toy_sources import weighted
from toys import FIELDS, Rows, RowStream, make_engine, sample, train

import ds_pipeline_data as dpd

CHANGED = "the data has changed.*on_mismatch"
IN_ORDER = range(64)
REVERSED = IN_ORDER[::-1]


class Listed(Rows):
    """The given rows, with `draw()` in the field `noise`. Those in `bad` can't be read."""

    def __init__(self, rows=IN_ORDER, draw=float, bad=()):
        super().__init__(len(rows))
        self.rows, self.draw, self.bad = rows, draw, bad

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.bad:
            raise OSError("a bad block")
        return {**sample(self.rows[index]), "noise": torch.tensor([self.draw()], dtype=torch.float64)}


class Counting:
    """A collator with state."""

    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return default_collate(samples)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def unseedable():
    return random.SystemRandom().random()


def in_a_mixture(dataset, weight=1):
    return dpd.mix({"other": Rows(50, first=500), "part": dataset}, {"other": 1, "part": weight})


def in_shards(dataset):
    return lambda shard: dataset if shard.index else Listed(range(500, 564))


PLACES = {
    "alone": (lambda dataset: dataset, {"sharded": False}),
    "behind a sampler": (weighted, {"sharded": False}),
    "in a mixture": (lambda dataset: dpd.mix({"a": Listed(range(500, 550)), "b": dataset}, {"a": 1, "b": 1}), {}),
    "in a shard": (in_shards, {"shards": 2}),
    "before a collator with state": (lambda dataset: DataLoader(dataset, 2, collate_fn=Counting()), {}),
    "in whole steps": (lambda dataset: DataLoader(dataset, 8), {"item": "step"}),
}


def job(place, dataset, state=None):
    put, options = PLACES[place]
    return Readers(lambda _: put(dataset), 2, state=state, **options)


def saved(place, dataset):
    with job(place, dataset) as readers:
        readers.steps(3)
        return readers.state()


@pytest.mark.parametrize("place", PLACES)
def test_reordered_rows_are_refused_with_nothing_changed_and_on_mismatch_is_the_way_on(place, caplog, quick_refusals):
    state = saved(place, Listed())
    with job(place, Listed(REVERSED)) as whole, job(place, Listed(REVERSED)) as readers:
        expected = whole.steps(5)
        assert readers.steps(1) == expected[:1]
        with pytest.raises(dpd.ResumeError, match=CHANGED):
            readers.load(state)
        assert readers.steps(1) == expected[1:2]
    with job(place, Listed(REVERSED)) as readers:
        readers.load(state, on_mismatch="continue")
        job(place, Listed(REVERSED), readers.state()).close()
        assert readers.steps(2) == expected[3:]
    assert caplog.text.count("WARNING") == caplog.text.count("THE DATA HAS CHANGED") == 1
    with job(place, Listed(REVERSED)) as readers:
        readers.load(state, on_mismatch="restart")
        assert readers.steps(2) == expected[:2]


@pytest.mark.parametrize("place", PLACES)
def test_noise_that_we_cannot_seed_is_no_mismatch_and_hides_none(place, caplog, quick_refusals):
    state = saved(place, Listed(draw=unseedable))
    caplog.clear()
    job(place, Listed(draw=unseedable), state).close()
    assert caplog.text.count("WARNING") == caplog.text.count("Unseeded randomness") == 1
    with pytest.raises(dpd.ResumeError, match=CHANGED):
        job(place, Listed(REVERSED, draw=unseedable), state)


def test_nor_is_noise_that_fired_at_the_save_and_seldom_does():
    state = state_after(Listed(draw=lambda: 1.0), 3)
    reads = itertools.count(1)
    with rehearse(Listed(draw=lambda: float(next(reads) % 200 == 0))) as run:
        run.load_state_dict(state)


def test_nor_is_a_clock_that_counts_seconds():
    state = state_after(Listed(draw=lambda: int(time.time()) - 60), 3)
    with rehearse(Listed(draw=lambda: int(time.time()))) as run:
        run.load_state_dict(state)


@pytest.mark.parametrize("draw", [lambda: get_worker_info().seed % 2**32, lambda: get_worker_info().id])
def test_nor_is_what_depends_on_the_worker(draw):
    def loader(draw):
        return DataLoader(Listed(draw=draw), 2, num_workers=2, multiprocessing_context="fork")

    with rehearse(loader(draw)) as run:
        run.load_state_dict(state_after(loader(lambda: 3), 3))


@pytest.mark.parametrize("dataset", [Rows(40), RowStream(range(40))])
@pytest.mark.parametrize("role", ["prepare", "labels"])
def test_nor_is_a_coin_that_a_function_tosses(dataset, role):
    def toss(batch):
        return torch.tensor([os.urandom(1)[0] % 2] * 2)

    options = {"labels": toss} if role == "labels" else {"prepare": lambda batch: {**batch, "y": toss(batch)}}
    for steps in range(1, 6):
        with rehearse(dataset, **options) as run:
            run.load_state_dict(state_after(dataset, steps, **options))


@pytest.mark.parametrize(("size", "per_step"), [(1, 8), (4, 2)])
def test_a_change_in_the_last_row_of_the_next_step_is_refused(size, per_step, quick_refusals):
    state = state_after(Listed(), 1, size=1, per_step=8, shuffle=False)
    assert len(json.dumps(state)) < 1024
    swapped = [*range(15), 63, *range(16, 63), 15]
    with rehearse(Listed(swapped), size, per_step, shuffle=False) as run:
        with pytest.raises(dpd.ResumeError, match=r"changed: for dataset rows \[15\]"):
            run.load_state_dict(state)


def test_on_the_same_layout_the_check_costs_no_read_and_the_state_stays_small_with_many_fields():
    options = {"size": 1, "per_step": 32, "inputs": ("x", "row", "noise") * 20}
    state = state_after(Rows(10**12), 2, **options)
    assert len(json.dumps(state)) < 1024
    dataset = Rows(10**12)
    with rehearse(dataset, **options) as run:
        run.load_state_dict(state)
        rows_of(run, max_steps=3)
    assert len(dataset.reads) == 64, "this step and the look-ahead"


def test_a_batch_that_can_no_longer_be_read_is_refused(caplog):
    state = state_after(Listed(), 1, shuffle=False)
    with rehearse(Listed(bad=[4]), shuffle=False) as run:
        with pytest.raises(dpd.ResumeError, match=r"rows \[4, 5\] could be read.*on_mismatch.*a bad block"):
            run.load_state_dict(state)
        run.load_state_dict(state, on_mismatch="continue")
        run.load_state_dict(run.state_dict())
    assert caplog.text.count("WARNING") == 1


def test_so_is_a_stream_whose_field_has_gone():
    with rehearse(RowStream(range(40)), labels="gone") as run:
        with pytest.raises(dpd.ResumeError, match=r"could be read.*on_mismatch.*gone"):
            run.load_state_dict(state_after(RowStream(range(40)), 3))


@pytest.mark.parametrize(("before", "after"), [((), [4]), ([4], ()), ([4], [4])])
def test_a_sample_that_is_skipped_is_no_mismatch_and_hides_none(before, after, quick_refusals):
    options = {"shuffle": False, "on_error": "skip", "per_step": 2}
    state = state_after(Listed(bad=before), 1, **options)
    with rehearse(Listed(bad=after), **options) as run:
        run.load_state_dict(state)
    with rehearse(Listed(REVERSED, bad=after), **options) as run, pytest.raises(dpd.ResumeError, match=CHANGED):
        run.load_state_dict(state)


def test_a_part_of_weight_0_keeps_the_digests_of_the_data_that_was_accepted(quick_refusals):
    state = state_after(in_a_mixture(Rows(40)), 5)
    with rehearse(in_a_mixture(Rows(40, first=100), weight=0)) as run:
        run.load_state_dict(state, on_mismatch="continue")
        rows_of(run, max_steps=8)
        state = run.state_dict()
    with rehearse(in_a_mixture(Rows(40, first=100))) as run:
        run.load_state_dict(state)
    with rehearse(in_a_mixture(Rows(40))) as run, pytest.raises(dpd.ResumeError, match=CHANGED):
        run.load_state_dict(state)


@pytest.mark.parametrize("dataset", [Rows(40), weighted(Rows(40)), RowStream(range(40))])
def test_going_back_within_a_run_is_not_refused_for_what_was_changed_in_it(dataset):
    settings = {"scale": 1}
    with rehearse(dataset, prepare=lambda batch: {**batch, "x": batch["x"] * settings["scale"]}) as run:
        rows_of(run, max_steps=2)
        settings["scale"] = 2
        with pytest.raises(dpd.ResumeError, match="format 3"):
            run.load_state_dict({**run.state_dict(), "format": 3})
        assert len(rows_of(run, max_steps=4)) == 2


def test_other_indices_are_reported_once(caplog):
    def loader(rows):
        return DataLoader(Rows(64), 2, sampler=list(rows))

    with rehearse(loader(REVERSED)) as run:
        run.load_state_dict(state_after(loader(IN_ORDER), 3), on_mismatch="continue")
    assert caplog.text.count("WARNING") == 1


def test_a_changed_stream_is_logged_whichever_replicas_turn_is_next(caplog):
    def readers(**options):
        parts = {"rare": RowStream(range(40)), "other": Rows(50, first=500)}
        return Readers(lambda _: dpd.mix(parts, {"rare": 1, "other": 3}), 4, per_step=1, sharded=False, **options)

    with readers(prepare=dict) as first:
        first.steps(2)
        state = first.state()
    with readers(prepare=lambda batch: {**batch, "x": -batch["x"]}) as second:
        second.load(state, on_mismatch="continue")
    assert caplog.text.count("THE DATA HAS CHANGED") == 2, "once for each part"


def load_reordered(folder):
    engine = make_engine(2)
    with dpd.wrap(Listed(), engine, **FIELDS, shuffle=False) as data:
        train(engine, data, max_steps=2)
        data.save_checkpoint(folder)
    engine = make_engine(2)
    weights = [parameter.clone() for parameter in engine.module.parameters()]
    with dpd.wrap(Listed(REVERSED), engine, **FIELDS, shuffle=False) as data:
        with pytest.raises(dpd.ResumeError, match=CHANGED):
            data.load_checkpoint(folder)
        assert (engine.global_steps, data.state_dict()["step"]) == (0, 0)
        assert all(map(torch.equal, weights, engine.module.parameters()))
        data.load_checkpoint(folder, on_mismatch="continue")
        return train(engine, data, max_steps=3)


def test_on_the_engine_every_rank_refuses_and_nothing_is_loaded(tmp_path):
    (step,), _ = launch(2, load_reordered, tmp_path).results
    assert step["inputs"] == [55, 54, 53, 52]
