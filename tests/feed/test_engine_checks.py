"""What the readers compare, and what a resume keeps, on a real 2x2 pipeline."""

import signal
import time

import numpy as np
import pytest
import torch
from harness import launch
from torch.utils.data import ConcatDataset, DataLoader, default_collate
from toys import FIELDS, Rows, RowStream, error_of, make_engine, rank, sample, samples_by_step, train

import ds_pipeline_data as dpd


def rows(traces):
    return [row for step in samples_by_step(traces, "inputs") for row in step]


def going_back(folder):
    engine = make_engine(2)
    with dpd.wrap(Rows(99), engine, **FIELDS, shuffle=False) as data:
        train(engine, data, max_steps=2)
        data.save_checkpoint(folder / "back")
        data.skip_steps(4, 4)
        first = train(engine, data, max_steps=5)
        data.load_checkpoint(folder / "back")
        return first, train(engine, data, max_steps=5)


def becoming_a_mixture(folder):
    def stream(first):
        return lambda shard: RowStream(range(first + shard.index, first + 64, shard.count))

    engine = make_engine(2)
    with dpd.wrap(stream(0), engine, **FIELDS, shards=4) as data:
        trace = train(engine, data, max_steps=3)
        data.save_checkpoint(folder / "single")
    engine = make_engine(2)
    with dpd.wrap(
        dpd.mix({"new": stream(100), "old": stream(0)}, {"new": 1, "old": 1}), engine, **FIELDS, shards=4
    ) as data:
        data.load_checkpoint(folder / "single")
        return trace + train(engine, data, max_steps=13)


def stamped(samples):
    return {**default_collate(samples), "read_at": torch.tensor([time.time_ns()] * len(samples))}


def with_timestamps(folder):
    trace = []
    for until in (2, 4):
        engine = make_engine(2)
        with dpd.wrap(DataLoader(RowStream(range(32)), 2, collate_fn=stamped), engine, **FIELDS, sharded=False) as data:
            data.load_checkpoint(folder / "stamped", missing_ok=True)
            trace += train(engine, data, max_steps=until)
            data.save_checkpoint(folder / "stamped")
    return trace


def with_a_negative_seed(_):
    engine = make_engine(2)
    return error_of(train, engine, dpd.wrap(Rows(8, first=8 * (rank() % 2)), engine, **FIELDS, seed=-1), max_steps=1)


def with_a_batch_function(_):
    def arrays(first):
        return [{"row": np.array([row, row + 1])} for row in range(first, first + 40, 2)]

    def as_pair(batch):
        collated = default_collate([sample(row) for row in batch["row"].tolist()])
        return collated["x"], collated["y"]

    engine = make_engine(2)
    engine.set_batch_fn(as_pair)

    def one_step(data):
        data.restart()
        for _ in data.steps(max_steps=engine.global_steps + 1):
            engine.train_batch(data)

    own = arrays(100 * (rank() % 2))
    found = {said: error_of(one_step, dpd.wrap(own, engine, sharded=said)) for said in (True, False)}
    data = dpd.wrap(arrays(0), engine, sharded=False)
    one_step(data)
    found["changed"] = error_of(dpd.wrap(arrays(2), engine, sharded=False).load_state_dict, data.state_dict())
    return found


class Torn(RowStream):
    def __iter__(self):
        yield from map(sample, self.rows)
        raise OSError("a torn file")


def evaluating(_):
    engine, replica = make_engine(2), rank() % 2

    def attempt(source, **options):
        return error_of(dpd.evaluate, engine, source, **FIELDS, **options)

    return {
        "before the limit": attempt(Torn(range(2) if replica else range(100, 140)), sharded=True, max_samples=12),
        "beyond the limit": attempt(Torn(range(12)), sharded=False, max_samples=12),
        "one is empty": attempt(RowStream(range(40 * replica)), sharded=False),
    }


def between_evaluations(_):
    class ByEpoch(Rows):
        def set_epoch(self, epoch):
            self.first = 100 * epoch

    engine, dataset = make_engine(2), ByEpoch(24)
    with dpd.wrap(DataLoader(ConcatDataset([dataset]), 2), engine, **FIELDS) as data:
        trace = train(engine, data, max_steps=4)
        dpd.evaluate(engine, dataset, **FIELDS)
        return trace + train(engine, data, max_steps=6)


def closing_two(_):
    # Torch installs a handler of its own with its first workers, and keeps it.
    list(DataLoader([0], num_workers=1))
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    engine = make_engine(2)
    both = [dpd.wrap(DataLoader(Rows(8), 2, num_workers=1), engine, **FIELDS) for _ in range(2)]
    for data in both:
        data.stop_on(signals=["SIGUSR1"])
    train(engine, both[0], max_steps=1)
    dpd.evaluate(engine, DataLoader(Rows(8), 2, num_workers=1), **FIELDS)
    both[0].close()
    still_handled = callable(signal.getsignal(signal.SIGUSR1))
    both[1].close()
    return still_handled, [number for number, handler in before.items() if signal.getsignal(number) != handler]


# First, since the others leave their data open.
CASES = [closing_two, going_back, becoming_a_mixture, with_timestamps, with_a_negative_seed, with_a_batch_function]
CASES += [evaluating, between_evaluations]


def every_case(folder):
    return {case.__name__: case(folder) for case in CASES}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    results = launch(4, every_case, tmp_path_factory.mktemp("checks")).results
    return {name: [result[name] for result in results] for name in results[0]}


def test_skipped_steps_stay_skipped_after_loading_an_earlier_checkpoint(found):
    first, again = zip(*found["going_back"], strict=True)
    assert rows(first) == rows(again) == [*range(16, 24), *range(32, 48)]


def test_a_sharded_source_that_becomes_a_part_gives_each_row_once(found):
    trained = sorted(rows(found["becoming_a_mixture"]))
    assert trained[:64] == list(range(64))
    assert len(set(trained)) == len(trained) == 13 * 8


def test_a_stream_with_timestamps_is_shared_and_resumed(found):
    assert sorted(rows(found["with_timestamps"])) == list(range(32))


def test_a_negative_seed_leaves_the_check_of_sharding_on(found):
    assert all("hold different data" in error for error in found["with_a_negative_seed"])


def test_a_batch_functions_arrays_are_compared_like_tensors(found):
    for errors in found["with_a_batch_function"]:
        assert errors[True] is None
        assert "hold different data" in errors[False]
        assert "can't be resumed exactly" in errors["changed"]


def test_an_evaluation_fails_for_what_lies_before_its_limit_and_for_unequal_streams(found):
    for errors in found["evaluating"]:
        assert "a torn file" in errors["before the limit"]
        assert errors["beyond the limit"] is None
        assert "hold different data" in errors["one is empty"]


def test_an_evaluation_of_the_training_dataset_leaves_it_in_its_epoch(found):
    assert rows(found["between_evaluations"]) == [*range(24), *range(100, 124)]


def test_signal_handlers_are_given_back_by_the_last_to_close(found):
    assert found["closing_two"] == [(True, [])] * 4
