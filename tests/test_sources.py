"""Every kind of source behind the one protocol."""

import gc
import io
import itertools
import json
import os
import random
import sys
import tarfile
from collections import Counter, deque

import numpy as np
import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from deepspeed.utils import RepeatingLoader
from hypothesis import given
from hypothesis import strategies as st
from simulation import Readers, rehearse, rows_of, state_after
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import FIELDS, Rows, RowStream, StatefulRowStream, hub_stream, sample

import ds_pipeline_data as dpd
from ds_pipeline_data.state.json_values import decode, encode


class Buckets:
    """Batches of uneven size, shuffled by the global generator, with a length that is wrong."""

    def __len__(self):
        return 99

    def __iter__(self):
        batches = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10]]
        random.shuffle(batches)
        yield from batches


class PrivatelyShuffled:
    """Carries its own generator from pass to pass, and has neither set_epoch nor a length."""

    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        left = list(range(8))
        while left:
            yield left.pop(self.generator.randrange(len(left)))


class CountsItsPasses(RowStream):
    set_epoch = None

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


class StartsWhereLoaded(StatefulRowStream):
    """Begins every later pass at the loaded position too."""

    set_epoch, start = None, 0

    def __iter__(self):
        for position in range(self.start, len(self.rows)):
            self.position = position + 1
            yield sample(self.rows[position])

    def load_state_dict(self, state):
        self.start = state["position"]


class ForgetfulState(StatefulRowStream):
    def load_state_dict(self, state):
        self.position = state["position"] // 2


class ByRows(Rows):
    def __getitem__(self, rows):
        return default_collate([sample(row, noisy=True) for row in rows])


def batches(count, size=2):
    return [
        default_collate([sample(row) for row in range(start, min(start + size, count))])
        for start in range(0, count, size)
    ]


def generator():
    yield from batches(7)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    for shard in range(4):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for row in range(shard * 3, shard * 3 + 3):
                entry = tarfile.TarInfo(f"{row}.txt")
                entry.size = len(str(row))
                tar.addfile(entry, io.BytesIO(str(row).encode()))
    return [str(folder / f"{shard}.tar") for shard in range(4)]


def web(tars, nodesplitter=None):
    dataset = wds.WebDataset(tars, shardshuffle=4, detshuffle=True, seed=1, nodesplitter=nodesplitter)
    return dataset.compose(wds.detshuffle(4, 2)).map(lambda entry: sample(int(entry["txt"]), noisy=True))


def noisy(count=10):
    return Rows(count, noisy=True)


KINDS = {
    "dataset": lambda _: noisy(9),
    "shuffled loader with workers": lambda _: DataLoader(noisy(6), 2, shuffle=True, num_workers=2),
    "ready-made batches": lambda _: DataLoader(batches(8), batch_size=None, shuffle=True),
    "weighted sampler": lambda _: DataLoader(noisy(), 2, sampler=WeightedRandomSampler(range(1, 11), 9)),
    "sampler with a generator": lambda _: DataLoader(
        noisy(), 2, sampler=RandomSampler(range(10), True, 8, torch.Generator()), num_workers=1
    ),
    "buckets": lambda _: DataLoader(noisy(11), batch_sampler=Buckets()),
    "private generator": lambda _: DataLoader(noisy(), 2, sampler=PrivatelyShuffled()),
    "batch_size=None": lambda _: DataLoader(
        ByRows(9), batch_size=None, sampler=BatchSampler(RandomSampler(range(9)), 2, False)
    ),
    "bare stream": lambda _: RowStream(range(9), noisy=True),
    "stream": lambda _: DataLoader(RowStream(range(9), noisy=True), 2),
    "stream with persistent workers": lambda _: DataLoader(
        RowStream(range(9), noisy=True), 2, num_workers=2, persistent_workers=True
    ),
    "stream with state": lambda _: DataLoader(StatefulRowStream(range(11), noisy=True), 2),
    "stream with wrong state": lambda _: DataLoader(ForgetfulState(range(11)), 2),
    "stream with lingering state": lambda _: DataLoader(StartsWhereLoaded(range(12)), 2),
    "stream that counts its passes": lambda _: CountsItsPasses(range(8)),
    "list": lambda _: batches(7),
    "generator function": lambda _: generator,
    "RepeatingLoader": lambda _: RepeatingLoader(DataLoader(RowStream(range(8)), 2)),
    "Hugging Face": lambda _: DataLoader(hub_stream(12, 3), 2),
    "Hugging Face, shuffled": lambda _: hub_stream(12, 3).shuffle(seed=0, buffer_size=4),
    "Hugging Face with workers": lambda _: DataLoader(
        hub_stream(8, 4).shuffle(seed=0, buffer_size=2), 2, num_workers=2
    ),
    "torchdata, map-style": lambda _: StatefulDataLoader(noisy(9), 2, shuffle=True),
    "torchdata with workers": lambda _: StatefulDataLoader(StatefulRowStream(range(8), noisy=True), 2, num_workers=2),
    "WebDataset": lambda tars: web(tars),
    "WebDataset, batched": lambda tars: web(tars).batched(2, collation_fn=default_collate),
    "WebLoader": lambda tars: wds.WebLoader(web(tars[:2]), batch_size=2, num_workers=1, persistent_workers=True),
    "fn()": lambda _: noisy,
    "fn(shard)": lambda _: lambda shard: DataLoader(RowStream(range(shard.index, 8, shard.count), noisy=True), 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_resumes_from_every_position_and_again(kind, tars):
    report = dpd.check_resume(
        lambda: KINDS[kind](tars), micro_batch_size=2, micro_batches=2 if "ork" in kind else 1, **FIELDS
    )
    assert report.steps >= 5
    assert report.resumes == 2 * report.steps


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: lambda shard: StatefulRowStream(range(shard.index, 15, shard.count)), {"shards": 3}),
        (lambda: lambda shard: Rows(4 + shard.index, True, 10 * shard.index), {"shards": 2}),
        (lambda: DataLoader(noisy(), 6), {"item": "step"}),
        (lambda: batches(20, 6), {"item": "step"}),
        (lambda: DataLoader(noisy(), 2), {"prepare": lambda batch: {**batch, "x": torch.rand(2, 6)}}),
    ],
)
def test_options_resume_too(make, options):
    assert dpd.check_resume(make, micro_batch_size=2, micro_batches=3, **FIELDS, **options).steps >= 5


def mixture(per="micro_batch", weights=(3, 2, 1, 2)):
    parts = {
        "map": Rows(7, noisy=True),
        "stream": StatefulRowStream(range(100, 110), noisy=True),
        "sampled": DataLoader(Rows(6, first=200), 2, sampler=[5, 3, 1, 0]),
        "shards": lambda shard: RowStream(range(300 + shard.index, 324, shard.count)),
    }
    return dpd.mix(parts, dict(zip(parts, weights, strict=True)), per=per)


@pytest.mark.parametrize("per", ["micro_batch", "step"])
def test_a_mixture_of_every_kind_resumes_on_any_number_of_replicas(per):
    options = {"shards": 4, "sharded": False}
    assert (
        dpd.check_resume(
            lambda: mixture(per), micro_batch_size=2, micro_batches=3, max_steps=10, **FIELDS, **options
        ).steps
        == 10
    )
    with Readers(lambda _: mixture(per), 1, 2, 4, **options) as whole:
        expected = whole.steps(24)
    steps, state = [], None
    for replicas in (2, 4, 1, 2):
        with Readers(lambda _: mixture(per), replicas, 2, 4 // replicas, state=state, **options) as readers:
            steps += readers.steps(6)
            state = readers.state()
    assert steps == expected
    assert per == "micro_batch" or all(len({held[0] // 100 for held in step}) == 1 for step in steps)


def test_a_mixture_stopped_inside_a_pick_loses_no_shards_rows():
    def make(_):
        parts = {
            name: lambda shard, at=at: RowStream(range(at + shard.index, at + 400, 4))
            for name, at in [("a", 0), ("b", 1000)]
        }
        return dpd.mix(parts, {"a": 1, "b": 1})

    with Readers(make, 1, 1, 1, shards=4) as whole, Readers(make, 1, 1, 3, shards=4) as first:
        rows = first.rows(1)
        with Readers(make, 2, 1, 1, state=first.state(), shards=4) as second:
            assert sorted(rows + second.rows(20)) == sorted(whole.rows(43))


def test_weights_may_change_at_a_resume_and_each_part_goes_on_from_its_place():
    def make(a, b):
        return lambda _: dpd.mix(
            {"a": DataLoader(Rows(500), 2), "b": DataLoader(Rows(500, first=1000), 2)}, {"a": a, "b": b}
        )

    rows, state = [], None
    for a, b, from_a in [(1, 1, 24), (2, 1, 32), (0, 1, 0), (0.5, 0.5, 24)]:
        with Readers(make(a, b), 2, 2, 2, state=state) as readers:
            rows += (new := readers.rows(6))
            state = readers.state()
        assert sum(row < 1000 for row in new) == from_a
    assert sorted(rows) == [*range(80), *range(1000, 1112)]


def test_each_replica_reads_its_share_of_every_self_sharded_part():
    def make(replica):
        parts = {name: RowStream(range(at + replica, at + 16, 2)) for name, at in [("a", 0), ("b", 100)]}
        return dpd.mix(parts, {"a": 1, "b": 1})

    with Readers(make, 2, 2, 2, sharded=True) as readers:
        assert sorted(readers.rows(4)) == [*range(16), *range(100, 116)]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1}, "Give each one weight"),
        ({"a": -1, "b": 1}, "-1"),
        ({"a": 0, "b": 0}, "positive"),
        ({"a": np.nan, "b": 1}, "nan"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(dpd.DataError, match=message):
        dpd.mix({"a": Rows(1), "b": Rows(1)}, weights)


def test_a_mixture_has_no_epochs_and_misses_no_part():
    with rehearse(dpd.mix({"a": Rows(9)}, {"a": 1})) as run:
        with pytest.raises(dpd.DataError, match="mixture, which has none"):
            rows_of(run, epochs=1)
        with pytest.raises(dpd.ResumeError, match=r"\['b'\].*weight 0"):
            run.load_state_dict(state_after(dpd.mix({"a": Rows(9), "b": Rows(9)}, {"a": 1, "b": 1}), 1))


@pytest.mark.parametrize("kind", ["weighted sampler", "buckets", "stream", "stream with state", "list", "WebDataset"])
def test_unsharded_sources_move_to_any_number_of_replicas(kind, tars):
    def make(_):
        return KINDS[kind](tars)

    with Readers(make, 1, 2, 6, sharded=False) as whole, Readers(make, 3, 2, 2, sharded=False) as first:
        steps = first.steps(2)
        with Readers(make, 2, 2, 3, state=first.state(), sharded=False) as second:
            assert steps + second.steps(3) == whole.steps(5)


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind.startswith(("Web", "torchdata", "stream with p", "Hugging Face,"))]
)
def test_each_new_epoch_reaches_the_source(kind, tars):
    with rehearse(KINDS[kind](tars), per_step=1) as run:
        epochs = [tuple(row for step in rows_of(run, epochs=count) for row in step) for count in (1, 2, 3)]
    assert len(set(epochs)) == 3


def test_a_samplers_resume_loads_no_consumed_sample_and_keeps_the_users_generator(caplog):
    def make():
        return DataLoader(
            noisy(400), 2, sampler=RandomSampler(range(400), num_samples=300, generator=torch.Generator())
        )

    loader = make()
    generator, before = loader.sampler.generator, loader.sampler.generator.get_state()
    with rehearse(loader) as run:
        run.load_state_dict(state_after(make(), 50))
        (step,) = rows_of(run, max_steps=51)
    assert loader.dataset.reads[:4] == step
    assert len(loader.dataset.reads) == 8
    assert loader.sampler.generator is generator
    assert torch.equal(generator.get_state(), before)
    assert caplog.text.count("Replayed 100 batches of indices") == 1


@pytest.mark.parametrize("position", [5, 400])
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_with_exact_state_a_resume_reads_the_same_little_at_any_position(loader, position, caplog):
    dataset = StatefulRowStream(range(2000), noisy=True)
    with rehearse(loader(dataset, 2)) as run:
        run.load_state_dict(state_after(loader(StatefulRowStream(range(2000), noisy=True), 2), position))
    assert dataset.reads == 8
    assert "Replay" not in caplog.text


def test_a_lost_shuffle_buffer_is_noticed_and_the_pass_replayed(caplog, monkeypatch):
    class LosesItsBuffer(IterableDataset):
        read = 0

        def __iter__(self):
            buffer = []
            while self.read < 200:
                buffer.append(self.read)
                self.read += 1
                if len(buffer) == 16:
                    yield sample(buffer.pop(self.read % 16))

        def state_dict(self):
            return {"read": self.read}

        def load_state_dict(self, state):
            self.read = state["read"]

    monkeypatch.setattr("ds_pipeline_data.sources.replay._PROGRESS_SECONDS", 0)
    for make in (LosesItsBuffer, lambda: hub_stream(200, 4).shuffle(seed=0, buffer_size=16)):
        with rehearse(make()) as whole, rehearse(make()) as run:
            run.load_state_dict(state_after(make(), 10))
            assert rows_of(run, max_steps=40) == rows_of(whole, max_steps=40)[10:]
    assert "did not bring back" in caplog.text
    assert "Replaying the source: 10 of 20 batches" in caplog.text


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


def test_check_resume_catches_noise_that_we_cannot_seed():
    class Clocked(Rows):
        def __getitem__(self, row):
            return {**sample(row), "x": torch.tensor([float(os.urandom(1)[0])] * 6)}

    with pytest.raises(dpd.ResumeError, match="step 1 differs"):
        dpd.check_resume(lambda: Clocked(8), micro_batch_size=4, **FIELDS)


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_another_worker_count_for_a_stream_is_an_error_that_names_both(loader):
    state = state_after(loader(StatefulRowStream(range(40)), 2, num_workers=2), 2)
    with rehearse(loader(StatefulRowStream(range(40)), 2, num_workers=3)) as run:
        with pytest.raises(dpd.ResumeError, match="num_workers was 2 and is now 3"):
            run.load_state_dict(state)


@pytest.mark.parametrize(
    "source",
    [
        batches(7),
        RowStream(range(7)),
        DataLoader(RowStream(range(7)), 2, drop_last=True),
        DataLoader(Rows(7), 2, sampler=range(7)),
    ],
)
def test_a_short_last_batch_is_dropped_and_logged_once(source, caplog):
    with rehearse(source, per_step=1) as run:
        assert [len(step) for step in rows_of(run, epochs=3)] == [2] * 9
    assert caplog.text.count("short batch of 1 rows") == 1


def test_batches_of_uneven_size_are_all_kept():
    with rehearse(DataLoader(Rows(11), batch_sampler=Buckets()), per_step=1) as run:
        assert Counter(row for step in rows_of(run, epochs=8) for row in step) == dict.fromkeys(range(11), 8)


def test_a_one_shot_generator_gives_its_epoch_and_then_a_named_error():
    with rehearse(iter(batches(8))) as run:
        assert len(rows_of(run, epochs=1)) == 2
        with pytest.raises(dpd.DataError, match=r"exhausted.*Pass the function"):
            rows_of(run, epochs=2)


@pytest.mark.parametrize(
    ("source", "message"), [([], "is empty"), (RowStream([]), "is empty"), (RowStream([1]), "too few rows")]
)
def test_an_empty_pass_is_a_named_error(source, message):
    with rehearse(source) as run, pytest.raises(dpd.DataError, match=message):
        rows_of(run, max_steps=1)


def test_a_stream_that_every_worker_repeats_is_refused():
    class Unsplit(RowStream):
        def own_rows(self):
            return self.rows

    with rehearse(DataLoader(Unsplit(range(8)), 2, num_workers=2)) as run:
        with pytest.raises(dpd.DataError, match=r"all 2 workers.*get_worker_info"):
            rows_of(run, max_steps=1)


def test_a_consumer_and_prepare_may_destroy_their_batches():
    def destructive(batch):
        batch["x"].add_(1)
        return {name: batch.pop(name) for name in list(batch)}

    source = batches(8)
    for options in ({}, {"prepare": destructive}):
        with rehearse(dpd.mix({"a": source}, {"a": 1}), **options) as run:
            for _, step in run.steps(max_steps=6):
                for inputs, labels in step:
                    assert inputs[0].abs().sum() > 0
                    for tensor in (*inputs, *labels):
                        tensor.zero_()
    assert all(torch.equal(now["x"], fresh["x"]) for now, fresh in zip(source, batches(8), strict=True))


def test_memory_is_flat_over_100_000_micro_batches():
    pair = torch.zeros(1, 2), torch.zeros(1)
    parts = {"map": torch.utils.data.TensorDataset(*pair), "stream": [pair] * 50}
    parts["sampled"] = DataLoader(parts["map"], sampler=[0] * 50)
    with rehearse(dpd.mix(parts, {"map": 8, "stream": 1, "sampled": 1}), 1, 20, inputs=None, labels=None) as run:

        def blocks_after(steps):
            deque(run.steps(max_steps=steps), maxlen=0)
            gc.collect()
            return sys.getallocatedblocks()

        early = blocks_after(1000)
        # One block kept for each micro-batch would be 80,000; the blocks of computed positions come and go.
        assert blocks_after(5000) - early < 2000


SELF_SHARDED = {
    "stream": lambda index, count: DataLoader(RowStream(range(index, 24, count), noisy=True), 2),
    "sampler": lambda index, count: DataLoader(noisy(24), 2, sampler=range(index, 24, count)),
    "subsets": lambda index, count: DataLoader(Rows(24 // count, True, index * 12), 2, sampler=range(24 // count)),
    "dataset": lambda index, count: Rows(24 // count, True, index * 12),
    "Hugging Face, 3 files": lambda index, count: split_dataset_by_node(hub_stream(24, 3), index, count),
    "Hugging Face, 4 files": lambda index, count: split_dataset_by_node(hub_stream(24, 4), index, count),
}


@pytest.mark.parametrize("kind", SELF_SHARDED)
def test_a_self_sharded_source_gives_each_row_once_and_refuses_another_dp(kind):
    def make(replica):
        return SELF_SHARDED[kind](replica, 2)

    with Readers(make, 2, sharded=True) as readers:
        first, state, rest = readers.steps(1), readers.state(), readers.steps(2)
    assert sorted(held[0] for step in first + rest for held in step) == list(range(24))
    with Readers(make, 2, state=state, sharded=True) as readers:
        assert readers.steps(2) == rest
    with pytest.raises(dpd.ResumeError, match=r"2 shards.*into 3.*Resume on 2 replicas.*shards=2.*restart"):
        Readers(lambda replica: SELF_SHARDED[kind](replica, 3), 3, state=state, sharded=True)
    with Readers(lambda _: SELF_SHARDED[kind](0, 1), 2, sharded=True) as readers:
        with pytest.raises(dpd.DataError, match="shards 0 and 1 begin with the same data"):
            readers.steps(1)


def test_shards_share_their_opening_shuffle_but_not_their_noise():
    def make(replica):
        def rows():
            for row in random.sample(range(24), 24)[replica::2]:
                yield default_collate([sample(row, noisy=True)])

        return rows

    with Readers(make, 2, 1, 12, sharded=True) as readers:
        (step,) = readers.steps(1)
    assert [held[0] for held in step] == list(range(24))
    assert len({held[1] for held in step}) == 23, "all but the two first batches differ"


def test_replicas_that_hold_different_datasets_are_told_from_those_with_private_noise():
    class PrivateNoise(Rows):
        def __getitem__(self, row):
            return {**sample(row), "x": torch.tensor(list(os.urandom(8))), "host": id(self)}

    with Readers(lambda replica: Rows(8, first=replica * 8), 2) as readers:
        with pytest.raises(dpd.DataError, match="hold different data"):
            readers.steps(1)
    with Readers(lambda _: PrivateNoise(8), 2) as readers:
        assert readers.rows(1) == list(range(8))


def test_sharding_is_never_guessed_and_a_split_by_global_rank_is_refused(tars):
    with pytest.raises(dpd.DataError, match=r"sharded=False.*sharded=True.*global rank"):
        Readers(lambda _: RowStream(range(8)), 2)
    by_rank = [
        DataLoader(split_dataset_by_node(hub_stream(24, 4), 0, 4), 2),
        web(tars, wds.split_by_node),
        DataLoader(Rows(8), 2, sampler=type("Mine", (DistributedSampler,), {})(Rows(8), 4, 0)),
    ]
    for source, claim in itertools.product(by_rank, [True, False]):
        with pytest.raises(dpd.DataError, match=r"by global rank, into 4 parts, but only 2.*take part 0"):
            Readers(lambda _, source=source: source, 2, sharded=claim)


def test_uneven_shards_end_the_epoch_when_all_have_finished_a_pass():
    with Readers(
        lambda replica: RowStream(range(100 * replica, 100 * replica + 4 + 8 * replica)), 2, sharded=True
    ) as readers:
        rows = readers.rows(1)
        while not readers.last_step.ends_epoch:
            rows += readers.rows(1)
    assert Counter(rows) == {**dict.fromkeys(range(4), 3), **dict.fromkeys(range(100, 112), 1)}


@pytest.mark.parametrize("workers", [0, 2])
def test_fixed_shards_give_the_same_steps_on_every_dp_that_divides_them(workers):
    import multiprocessing

    opened, others = [], len(multiprocessing.active_children())

    def make(replica):
        def open_shard(shard):
            opened.append((replica, shard.index))
            return DataLoader(RowStream(range(shard.index, 50, shard.count), noisy=True), 2, num_workers=workers)

        return open_shard

    with Readers(make, 1, 2, 4, shards=4) as whole:
        expected = whole.steps(9)
        assert len(multiprocessing.active_children()) - others == workers
    steps, state = [], None
    for replicas in (2, 4, 1):
        opened.clear()
        with Readers(make, replicas, 2, 4 // replicas, state=state, shards=4) as readers:
            steps += readers.steps(3)
            state = readers.state()
        assert sorted(opened) == sorted((index % replicas, index) for index in range(4))
    assert steps == expected
    with pytest.raises(dpd.DataError, match="shards=4 can't be shared evenly by 3"):
        Readers(make, 3, shards=4)


@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize(
    "make",
    [lambda n: batches(32, n), lambda n: DataLoader(Rows(32), n), lambda n: DataLoader(Rows(32), n, sampler=range(32))],
)
def test_a_whole_step_may_be_one_replicas_or_all_of_theirs(make, rows):
    with Readers(lambda _: make(rows), 2, item="step", sharded=False) as readers:
        assert readers.rows(2) == list(range(16))
        with Readers(lambda _: make(rows), 2, item="step", sharded=False, state=readers.state()) as resumed:
            assert resumed.rows(3) == [*range(16, 32), *range(8)]


def test_a_whole_step_of_the_wrong_size_is_refused():
    with rehearse(batches(12, 6), item="step") as run, pytest.raises(dpd.DataError, match=r"must have 4 rows.*has 6"):
        rows_of(run, max_steps=1)


states = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=1) | st.integers() | st.just("$"), inner)
    ),
    max_leaves=12,
)


@given(states)
def test_a_streams_state_survives_json(state):
    assert decode(json.loads(json.dumps(encode(state), allow_nan=False))) == state


def test_arrays_survive_json_and_other_objects_mean_a_replay(caplog):
    state = [
        torch.arange(6).view(2, 3).t(),
        torch.ones(2, dtype=torch.bfloat16),
        np.arange(3.0),
        np.int32(4),
        deque([1], 2),
        {1},
    ]
    assert repr(decode(json.loads(json.dumps(encode(state))))) == repr(state)

    class Opaque(StatefulRowStream):
        def state_dict(self):
            return {"position": self.position, "lock": object()}

    assert dpd.check_resume(lambda: Opaque(range(6)), micro_batch_size=2, **FIELDS).steps == 9
    assert "can't be saved (a object can't be stored as JSON), so a resume will replay" in caplog.text
