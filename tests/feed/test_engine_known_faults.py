"""Faults that people meet with other loaders, on a real 2x2 pipeline."""

import gc
import weakref

import pytest
import torch
from harness import launch
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from toys import FIELDS, Rows, RowStream, error_of, make_engine, rank, sample, samples_by_step, train, train_step

import ds_pipeline_data as dpd


def start(source, state=None, **options):
    engine = make_engine(2)
    data = dpd.wrap(source, engine, **FIELDS, **options)
    if state is not None:
        data.load_state_dict(state)
    return engine, data


def reweighted():
    trace, state = [], None
    for until, weight in [(3, 1), (6, 2)]:
        parts = {"a": DataLoader(Rows(99), 2), "b": DataLoader(Rows(99, first=100), 2)}
        engine, data = start(dpd.mix(parts, {"a": weight, "b": 1}), state)
        trace += train(engine, data, max_steps=until)
        state = data.state_dict()
    return trace


def other_worker_count():
    engine, data = start(DataLoader(RowStream(range(64)), 2, num_workers=2), sharded=False)
    with data:
        train(engine, data, max_steps=1)
        return error_of(start, DataLoader(RowStream(range(64)), 2, num_workers=3), data.state_dict(), sharded=False)


def reshuffled():
    return train(*start(DataLoader(Rows(16), 2, sampler=DistributedSampler(Rows(16), 4, rank()))), epochs=3)


def destroyed():
    source = [default_collate([sample(row), sample(row + 1)]) for row in range(0, 8, 2)]
    (engine, data), taken = start(source, sharded=False), []

    class Destroyer:
        def __next__(self):
            pair = next(data)
            copies = tuple(half and tuple(tensor.clone() for tensor in half) for half in pair)
            for tensor in (tensor for half in pair for tensor in half or ()):
                taken.append(weakref.ref(tensor.zero_()))
            return copies

    trace = [train_step(engine, Destroyer()) for _ in data.steps(epochs=3)]
    gc.collect()
    return trace, sum(tensor() is not None for tensor in taken[: len(taken) // 3])


def noise_and_dropout():
    engine, data = start(Rows(8, noisy=True))
    before = torch.get_rng_state()
    return train(engine, data, epochs=2), torch.equal(before, torch.get_rng_state())


CASES = [reweighted, other_worker_count, reshuffled, destroyed, noise_and_dropout]


def every_case():
    return {case.__name__: case() for case in CASES}


@pytest.fixture(scope="module")
def found():
    results = launch(4, every_case).results
    return {name: [result[name] for result in results] for name in results[0]}


def rows(traces, key="inputs"):
    return [row for step in samples_by_step(traces, key) for row in step]


def test_with_new_weights_each_part_goes_on_from_its_own_place(found):
    assert sorted(rows(found["reweighted"])) == [*range(12 + 16), *range(100, 100 + 12 + 8)]


def test_another_worker_count_names_both_on_every_rank(found):
    assert all("num_workers was 2 and is now 3" in error for error in found["other_worker_count"])


def test_a_sampler_for_all_four_ranks_gives_every_row_once_in_three_orders(found):
    epochs = [tuple(rows(found["reshuffled"])[start : start + 16]) for start in (0, 16, 32)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(16))] * 3
    assert len(set(epochs)) == 3


def test_a_consumer_that_zeroes_its_batches_harms_no_later_epoch_and_they_are_freed(found):
    traces, still_held = zip(*found["destroyed"], strict=True)
    assert rows(traces) == rows(traces[2:], "labels") == list(range(8)) * 3
    assert still_held == (0,) * 4


def test_draws_differ_by_sample_and_epoch_and_leave_dropouts_stream_alone(found):
    traces, untouched = zip(*found["noise_and_dropout"], strict=True)
    assert len({value for _, noise in rows(traces, "samples") for value in noise}) == 2 * 8 * 3
    assert all(untouched)
