"""Of a batch sampler's global step, each replica loads only its own rows."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Readers
from torch.utils.data import DataLoader, default_collate
from toys import Rows

import ds_pipeline_data as dpd


class Counted(Rows):
    def __init__(self, reads, first=0, bad=()):
        super().__init__(400, first=first)
        self.counts, self.bad = reads, bad

    def __getitem__(self, index):
        self.counts[index] += 1
        if index in self.bad:
            raise OSError("torn")
        return {**super().__getitem__(index), "noise": torch.rand(1)}


def batches(sizes):
    rows = iter(random.Random(0).sample(range(400), 400))
    return [[next(rows) for _ in range(size)] for size in sizes]


def job(replicas, steps, reads=None, collate=None, first=0, bad=(), item="global_step", **options):
    reads = Counter() if reads is None else reads

    def make(_):
        return DataLoader(Counted(reads, first, bad), batch_sampler=steps, collate_fn=collate)

    return Readers(make, replicas, 2, 12 // 2 // replicas, item=item, sharded=False, **options)


@pytest.mark.parametrize("collate", [None, lambda samples: default_collate(samples)])
def test_each_row_is_loaded_once(collate):
    steps, reads = batches([12] * 30), Counter()
    with job(3, steps, reads, collate) as readers:
        assert [readers.rows(1) for _ in range(20)] == list(map(sorted, steps[:20]))
    # The first step's rows are read again for the checks.
    assert {reads[row] for step in steps[1:20] for row in step} == {1}


@settings(max_examples=25, deadline=None)
@given(
    item=st.sampled_from(["step", "global_step"]),
    sizes=st.lists(st.integers(6, 30), min_size=2, max_size=8),
    layouts=st.lists(st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(1, 4)), min_size=2, max_size=4),
)
def test_any_number_of_replicas_goes_on_with_the_same_samples(item, sizes, layouts):
    steps = batches([12, *sizes])
    options = {"item": item, "dynamic_shape": True, "on_error": "skip", "bad": {steps[1][3], steps[2][-1]}}
    with job(1, steps, **options) as readers:
        expected = readers.steps(sum(count for _, count in layouts))
        skipped = readers.state()["skipped_samples"]
    found, state = [], None
    for replicas, count in layouts:
        with job(replicas, steps, state=state, **options) as readers:
            found += readers.steps(count)
            state = readers.state()
    assert found == expected
    assert state["skipped_samples"] == skipped != []


def test_groups_stay_together():
    steps = [list(range(start, start + size)) for start, size in [(0, 12), (12, 18)]]
    with job(2, steps, group_rows=2, dynamic_shape=True) as readers:
        for _ in steps:
            for share in readers.step_by_replica():
                rows = [held[0] for held in share]
                assert [row + 1 for row in rows[::2]] == rows[1::2]
                assert not any(row % 2 for row in rows[::2])


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_changed_data_is_refused_on_any_layout(replicas):
    steps = batches([12] * 8)
    with job(2, steps) as readers:
        readers.rows(2)
        state = readers.state()
    with pytest.raises(dpd.ResumeError, match="other content"):
        job(replicas, steps, first=1000, state=state)


def test_a_step_that_cannot_be_cut_is_refused_on_every_reader():
    with job(2, batches([12, 15])) as readers:
        readers.rows(1)
        with pytest.raises(dpd.DataError, match="15 rows, which can't be cut evenly"):
            readers.rows(1)
