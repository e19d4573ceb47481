"""Samplers, streams and mixtures on the real engine, and every shape of engine."""

import json

import pytest
import torch
from datasets.distributed import split_dataset_by_node
from harness import launch
from torch.utils.data import DataLoader, WeightedRandomSampler, default_collate
from toys import (
    FIELDS,
    Rows,
    RowStream,
    StatefulRowStream,
    error_of,
    hub_stream,
    losses,
    make_engine,
    rank,
    sample,
    samples_by_step,
    train,
    train_step,
)

import ds_pipeline_data as dpd

HAS_DUAL_PIPE = hasattr(pytest.importorskip("deepspeed").pipe, "DualPipeVModule")


def sources(replica, replicas):
    def stateful():
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(StatefulRowStream(range(20), noisy=True), 2, num_workers=2, prefetch_factor=4)

    def mixture():
        parts = {"map": Rows(9, True), "own": RowStream(range(100 + replica, 116, replicas))}
        return dpd.mix(parts, {"map": 2, "own": 1})

    return {
        "weighted": (lambda: DataLoader(Rows(20, True), 2, sampler=WeightedRandomSampler(range(1, 21), 20)), False),
        "own sampler per replica": (lambda: DataLoader(Rows(22, True), 2, sampler=range(replica, 22, replicas)), True),
        "stream with workers": (
            lambda: DataLoader(RowStream(range(20), True), 2, num_workers=2, prefetch_factor=1),
            False,
        ),
        "a stream per replica": (
            lambda: StatefulRowStream(range(100 * replica, 100 * replica + 8 + 4 * replica), True),
            True,
        ),
        "shuffle buffer": (lambda: hub_stream(20, 2).shuffle(seed=0, buffer_size=16), False),
        "3 files by replica": (lambda: split_dataset_by_node(hub_stream(24, 3), replica, replicas), True),
        "4 files by replica": (lambda: split_dataset_by_node(hub_stream(24, 4), replica, replicas), True),
        "torchdata": (stateful, False),
        "mixture": (mixture, True),
    }


def every_kind(folder, until, through_client_state=False):
    traces = {}
    for kind, (make, sharded) in sources(rank() % 2, 2).items():
        torch.manual_seed(rank())
        engine = make_engine(2, dropout=0.2)
        with dpd.wrap(make, engine, **FIELDS, seed=1, sharded=sharded) as data:
            if not through_client_state:
                data.load_checkpoint(folder / kind, missing_ok=True)
            elif (found := engine.load_checkpoint(folder / kind)[1]) is not None:
                data.load_state_dict(json.loads(found["data"]))
            traces[kind] = train(engine, data, max_steps=until)
            if through_client_state:
                engine.save_checkpoint(folder / kind, client_state={"data": json.dumps(data.state_dict())})
            else:
                data.save_checkpoint(folder / kind)
    return traces


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return launch(4, every_kind, tmp_path_factory.mktemp("whole"), 11).results


@pytest.mark.parametrize("through_client_state", [False, True])
def test_every_kind_resumes_three_times_in_a_row_and_inside_the_third_epoch(
    tmp_path, uninterrupted, through_client_state
):
    sessions = [launch(4, every_kind, tmp_path, until, through_client_state).results for until in (1, 3, 7, 11)]
    # DeepSpeed's own checkpoint holds no generators, so there dropout differs.
    compared = ["samples", "labels"] + ["loss"] * (not through_client_state)
    for place, whole in enumerate(uninterrupted):
        for kind, expected in whole.items():
            pieces = [step for session in sessions for step in session[place][kind]]
            assert [[step[key] for key in compared] for step in pieces] == [
                [step[key] for key in compared] for step in expected
            ], kind
            assert [step["step"].epoch for step in pieces] == [step["step"].epoch for step in uninterrupted[0][kind]]


def run_dry():
    engine = make_engine(3, 1, 4)
    replica = rank() % 2
    even = dpd.wrap(DataLoader(RowStream(range(20)), 1), engine, **FIELDS, sharded=False)
    found = {"even": train(engine, even, max_steps=8)}
    uneven = dpd.wrap(RowStream(range(100 * replica, 100 * replica + 3 + 7 * replica)), engine, **FIELDS, sharded=True)
    uneven.restart()
    found["uneven"] = train(engine, uneven, epochs=1)
    batches = [default_collate([sample(row)]) for row in range(12)]
    for name, source, sharded in [("one shot", iter(batches), False), ("empty", batches * (1 - replica), True)]:
        data = dpd.wrap(source, engine, **FIELDS, sharded=sharded)
        data.restart()
        found[name] = error_of(train, engine, data)
    return found


def test_ranks_never_run_dry_apart():
    results = launch(6, run_dry).results
    for found in results:
        assert [step["step"].epoch for step in found["even"]] == [0, 0, 0, 1, 1, 2, 2, 2]
        assert [step["step"].ends_epoch for step in found["uneven"]] == [False, False, True]
        assert "exhausted" in found["one shot"]
        assert "(replica 1)" in found["empty"]
        assert "is empty" in found["empty"]
    rows = {row for step in samples_by_step([found["uneven"] for found in results], "inputs") for row in step}
    assert rows == {*range(3), *range(100, 110)}


def false_claims():
    engine, replica = make_engine(2), rank() % 2

    def attempt(source, **options):
        return error_of(lambda: train(engine, dpd.wrap(source, engine, **FIELDS, **options), max_steps=9))

    built = []
    state = dpd.wrap(lambda: built.append(1) or Rows(8), engine, **FIELDS).state_dict()
    return {
        "built": bool(built),
        "unstated": attempt(RowStream(range(8))),
        "same": attempt(RowStream(range(8), noisy=True), sharded=True),
        "ignores its shard": attempt(lambda shard: Rows(8), shards=4),
        "different": attempt(RowStream(range(replica, 16, 2)), sharded=False),
        "different sampler": attempt(DataLoader(Rows(8), 2, sampler=range(replica, 8, 2)), sharded=False),
        "different length": attempt(Rows(8 + replica)),
        "different rows": attempt(Rows(8, first=8 * replica)),
        "global rank": attempt(split_dataset_by_node(hub_stream(24, 4), rank(), 4), sharded=True),
        "two states": error_of(dpd.wrap(Rows(8), engine, **FIELDS).load_state_dict, {**state, "seed": replica}),
        "steps so far": engine.global_steps,
        "differs later": attempt(
            [default_collate([sample(row + replica * (row > 9))] * 2) for row in range(20)], sharded=False
        ),
    }


def test_false_claims_are_refused_on_every_rank():
    for place, found in enumerate(launch(4, false_claims).results):
        assert found["built"] == (place < 2)
        assert "say how it is shared" in found["unstated"]
        assert "begin with the same data" in found["same"]
        assert "begin with the same data" in found["ignores its shard"]
        assert all("hold different data" in error for case, error in found.items() if case.startswith("differ"))
        assert "step 3" in found["differs later"]
        assert "into 4 parts, but only 2" in found["global rank"]
        assert "given different states" in found["two states"]
        assert found["steps so far"] == 0


def hub_shards(folder, until):
    replicas = torch.distributed.get_world_size()
    engine, opened = make_engine(1, 2, 4 // replicas), []

    def open_shard(shard):
        opened.append(shard.index)
        return DataLoader(split_dataset_by_node(hub_stream(96, 8), shard.index, shard.count), 2, num_workers=1)

    with dpd.wrap(open_shard, engine, **FIELDS, shards=8) as data:
        data.load_checkpoint(folder, missing_ok=True)
        trace = train(engine, data, max_steps=until)
        data.save_checkpoint(folder)
    assert opened == list(range(rank(), 8, replicas))
    return trace


def test_a_stream_of_8_files_saved_at_dp_2_loses_and_repeats_nothing_at_4_and_1(tmp_path):
    whole = launch(2, hub_shards, tmp_path / "whole", 12).results
    sessions = [launch(dp, hub_shards, tmp_path / "moved", until).results for dp, until in [(2, 3), (4, 8), (1, 12)]]
    steps = [step for session in sessions for step in samples_by_step(session, "inputs")]
    assert steps == samples_by_step(whole, "inputs")
    assert sorted(row for step in steps for row in step) == list(range(96))
    assert [loss for session in sessions for loss in losses(session[0])] == pytest.approx(losses(whole[0]), abs=1e-5)
    files = {path.name for path in (tmp_path / "moved/global_step8/ds_pipeline_data").glob("reader-*")}
    assert files == {f"reader-{replica}.json" for replica in range(4)}


def shaped(folder, until, stages, whole_steps=False, raw=False, **shape):
    torch.manual_seed(0)
    world = torch.distributed.get_world_size()
    engine = make_engine(stages, 1, 8 * stages * shape.get("tensor_ranks", 1) // world, **shape)
    dataset, fields = Rows(21, noisy=True), FIELDS
    if raw:
        engine.set_batch_fn(lambda batch: (batch["x"], batch["y"]))
        fields = {}
    loader = DataLoader(dataset, engine.micro_batches if whole_steps else 1, shuffle=True)
    with dpd.wrap(loader, engine, **fields, seed=2, item="step" if whole_steps else "micro_batch") as data:
        data.load_checkpoint(folder, missing_ok=True)
        trace = [
            {"loss": engine.train_batch(data).item()} if raw else train_step(engine, data)
            for _ in data.steps(max_steps=until)
        ]
        data.save_checkpoint(folder)
    return trace, bool(dataset.reads), dpd.evaluate(engine, Rows(5), **fields).loss


@pytest.mark.parametrize(
    ("world", "stages", "shape"),
    [
        (4, 2, {"tensor_ranks": 2}),
        (2, 1, {"tensor_ranks": 2}),
        pytest.param(4, 2, {"dual": True}, marks=pytest.mark.skipif(not HAS_DUAL_PIPE, reason="needs DualPipeV")),
        (4, 2, {"whole_steps": True}),
        (3, 3, {"raw": True}),
    ],
)
def test_every_engine_shape_trains_resumes_and_evaluates_like_one_process(tmp_path, world, stages, shape):
    ((expected, _, evaluated),) = launch(1, shaped, tmp_path / "alone", 5, 1).results
    first, second = (launch(world, shaped, tmp_path / "run", until, stages, **shape).results for until in (2, 5))
    for before, after in zip(first, second, strict=True):
        assert losses(before[0] + after[0]) == pytest.approx(losses(expected), abs=1e-5)
        assert after[2] == pytest.approx(evaluated, abs=1e-5)
    assert sum(read for _, read, _ in second) == world // stages // shape.get("tensor_ranks", 1)


def large_labels(bare):
    engine = make_engine(
        3, loss_fn=lambda output, labels: output.sum() * 0 + (labels[0].mean(1) - labels[1]).abs().sum()
    )

    def prepare(batch):
        return {**batch, "wide": batch["row"][:, None].expand(2, 2**17).float(), "small": torch.zeros(2, 2000)}

    data = dpd.wrap(Rows(16), engine, inputs="x", labels=("wide", "row", "small"), prepare=prepare)
    return [engine.train_batch(data).item() for _ in (range(4) if bare else data.steps(max_steps=4))]


@pytest.mark.parametrize("bare", [False, True])
def test_large_labels_arrive_whole_and_in_order(bare):
    assert launch(3, large_labels, bare).results == [[0.0] * 4] * 3


def destructive_batch_function():
    engine = make_engine(2, per_step=4, loss_fn=lambda output, labels: output.sum() * 0 + labels.mean())

    def consume(batch):
        pair = batch["x"], batch["wide"].clone()
        batch.pop("wide").zero_()
        return pair

    engine.set_batch_fn(consume)
    data = dpd.wrap([{"x": torch.ones(2, 6), "wide": torch.ones(2, 2**20)}], engine, sharded=False)
    return [engine.train_batch(data).item() for _ in range(3)]


def test_a_batch_function_may_destroy_what_is_still_being_sent():
    assert launch(2, destructive_batch_function).results == [[1.0] * 3] * 2


def resized_mixture():
    engine = make_engine(2)
    parts = {
        "a": DataLoader(Rows(99), 2),
        "b": [default_collate([sample(row), sample(row + 1)]) for row in range(100, 300, 2)],
    }
    data, trace = dpd.wrap(dpd.mix(parts, {"a": 1, "b": 1}, per="step"), engine, **FIELDS, sharded=False), []
    for total in (8, 8, 12, 4, 16, 8):
        engine.set_train_batch_size(total)
        trace.append(train_step(engine, data))
    return trace


def test_a_mixture_per_step_follows_set_train_batch_size():
    steps = samples_by_step(launch(4, resized_mixture).results, "inputs")
    assert [len(step) for step in steps] == [8, 8, 12, 4, 16, 8]
    for first in (0, 100):
        rows = [row for step in steps if first <= step[0] < first + 100 for row in step]
        assert rows == list(range(first, first + len(rows)))
