"""What a resume notices about a state and its data, and what it lets pass."""

import os
import random
import time

import pytest
import torch
from simulation import Readers, rehearse, rows_of, state_after
from torch.utils.data import (
    DataLoader,
    default_collate,
)
from toy_sources import weighted
from toys import FIELDS, Rows, RowStream, StatefulRowStream, sample

import ds_pipeline_data as dpd


class Unseedable(RowStream):
    def own_rows(self):
        return random.SystemRandom().sample(self.rows, len(self.rows))


def test_a_source_that_cannot_be_reproduced_is_refused_and_on_mismatch_is_the_way_on():
    state = state_after(Unseedable(range(40)), 3)
    with rehearse(Unseedable(range(40))) as run:
        with pytest.raises(dpd.ResumeError, match=r"can't be resumed exactly.*batch 6 of pass 0.*on_mismatch"):
            run.load_state_dict(state)
        run.load_state_dict(state, on_mismatch="continue")
        assert len(rows_of(run, epochs=1)) == 7
    with rehearse(Unseedable(range(40))) as run:
        run.load_state_dict(state, on_mismatch="restart")
        assert len(rows_of(run, epochs=1)) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {**state, "format": 3}, "format 3.*Upgrade"),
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


CHANGED = "the data has changed.*on_mismatch"


@pytest.mark.parametrize("size", [1, 4])
def test_other_content_of_the_same_length_is_refused(caplog, size, quick_refusals):
    state = state_after(Rows(20, noisy=True), 2)
    with rehearse(Rows(20, noisy=True), size=size, per_step=4 // size) as run:
        run.load_state_dict(state)
    assert "WARNING" not in caplog.text
    with rehearse(Rows(20, noisy=True, first=500), size=size, per_step=4 // size) as run:
        with pytest.raises(dpd.ResumeError, match=CHANGED):
            run.load_state_dict(state)


def in_a_mixture(weight):
    return lambda source: dpd.mix({"main": Rows(500, first=5000), "rare": source}, {"main": 9, "rare": weight})


PLACES = {
    "alone": lambda dataset: dataset,
    "in a rare part": in_a_mixture(1),
    "behind a sampler": weighted,
    "behind a sampler in a rare part": lambda dataset: in_a_mixture(1)(weighted(dataset)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 3)])
def test_other_content_or_another_length_is_refused_at_every_position(place, before, after, caplog, quick_refusals):
    def job(replicas, dataset, state=None):
        return Readers(lambda _: PLACES[place](dataset), replicas, state=state, sharded=False)

    with job(before, Rows(40, noisy=True)) as readers:
        for _ in range(20):
            readers.steps(1)
            state = readers.state()
            job(after, Rows(40, noisy=True), state).close()
            assert "WARNING" not in caplog.text
            with pytest.raises(dpd.ResumeError, match=CHANGED):
                job(after, Rows(40, noisy=True, first=700), state)
            with pytest.raises(dpd.ResumeError, match=r"40 samples.*41 samples"):
                job(after, Rows(41, noisy=True), state)


def test_a_part_of_weight_0_keeps_its_check_through_saves(caplog, quick_refusals):
    state = state_after(in_a_mixture(1)(Rows(40)), 9)
    with rehearse(in_a_mixture(0)(Rows(40))) as run:
        run.load_state_dict(state)
        rows_of(run, max_steps=12)
        state = run.state_dict()
    assert "WARNING" not in caplog.text
    with rehearse(in_a_mixture(1)(Rows(40, first=700))) as run, pytest.raises(dpd.ResumeError, match=CHANGED):
        run.load_state_dict(state)


@pytest.mark.parametrize("make", [lambda: Rows(40), lambda: weighted(Rows(40)), lambda: RowStream(range(40))])
@pytest.mark.parametrize("change", [{"prepare": lambda batch: {**batch, "x": -batch["x"]}}, {"labels": "x"}])
def test_another_prepare_or_choice_of_fields_is_refused_too(make, change, caplog, quick_refusals):
    state = state_after(make(), 3)
    with rehearse(make()) as whole, rehearse(make(), **change) as run:
        with pytest.raises(dpd.ResumeError, match=CHANGED):
            run.load_state_dict(state)
        run.load_state_dict(state, on_mismatch="continue")
        assert rows_of(run, max_steps=6) == rows_of(whole, max_steps=6)[3:]
    assert caplog.text.count("THE DATA HAS CHANGED") == 1


def stamped(samples):
    return {**default_collate(samples), "read_at": torch.tensor([time.time_ns()] * len(samples))}


@pytest.mark.parametrize("options", [{}, {"prepare": dict}, {"inputs": lambda b: (b["x"], b["row"], b["noise"])}])
@pytest.mark.parametrize("dataset", [Rows(12), RowStream(range(12)), StatefulRowStream(range(12))])
def test_a_timestamp_that_is_not_selected_is_no_difference(dataset, options, caplog):
    report = dpd.check_resume(lambda: DataLoader(dataset, 2, collate_fn=stamped), 2, **{**FIELDS, **options})
    assert report.steps == 18
    assert "WARNING" not in caplog.text


def test_nor_is_it_between_replicas_unless_they_cannot_tell_what_is_selected():
    def make(_):
        return DataLoader(RowStream(range(16)), 2, collate_fn=stamped)

    with Readers(make, 2, sharded=False) as readers:
        assert sorted(readers.rows(2)) == list(range(16))
    with Readers(make, 2, sharded=False, prepare=dict) as readers, pytest.raises(dpd.DataError, match="timestamps"):
        readers.steps(1)


@pytest.mark.parametrize("dataset", [Rows(16), RowStream(range(16))])
def test_nor_does_it_hide_shards_that_are_the_same(dataset):
    with Readers(lambda _: DataLoader(dataset, 2, collate_fn=stamped), 2, sharded=True) as readers:
        with pytest.raises(dpd.DataError, match="begin with the same data"):
            readers.steps(1)


def test_noise_of_prepares_own_does_not_stop_a_stream_from_resuming():
    def private_noise(batch):
        return {**batch, "x": torch.tensor(list(os.urandom(8)))}

    with rehearse(RowStream(range(40))) as whole, rehearse(RowStream(range(40)), prepare=private_noise) as run:
        run.load_state_dict(state_after(RowStream(range(40)), 3, prepare=private_noise))
        assert rows_of(run, max_steps=6) == rows_of(whole, max_steps=6)[3:]


def test_a_loaded_state_that_lingers_is_noticed_though_each_pass_has_another_order():
    class Lingering(RowStream):
        start = position = 0

        def __iter__(self):
            for self.position, row in list(enumerate(self.own_rows(), 1))[self.start :]:  # noqa: B020
                yield sample(row)

        def state_dict(self):
            return {"position": self.position, "epoch": self.epoch}

        def load_state_dict(self, state):
            self.start = state["position"]

    assert dpd.check_resume(lambda: Lingering(range(16)), 2, **FIELDS).steps == 24
