"""Every kind of source resumes, moves to other replicas and hears its epoch, and its sharding is never guessed."""

import io
import itertools
import random
import tarfile

import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from deepspeed.utils import RepeatingLoader
from simulation import Readers, rehearse, rows_of
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from toy_sources import Buckets, batches, noisy
from toys import FIELDS, Rows, RowStream, StatefulRowStream, hub_stream, sample

import ds_pipeline_data as dpd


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
