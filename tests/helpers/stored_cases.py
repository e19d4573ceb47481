"""The sources and runs behind the files in `stored/`, shared by the tests in `formats/` and by their recorder.

The stored files were written by earlier code from exactly these definitions. So add cases, but change none: if a
test of them fails, it is the library that no longer goes on where a user's saved run stopped.

Only the library's public names are used. Samples are made of whole numbers and exact fractions, so that their
digests are the same on any processor.
"""

import collections
import contextlib
import hashlib
import io
import json
import logging
import math
import multiprocessing
import os
import random
import runpy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from toys import make_engine, train, train_step

import ds_pipeline_data as dpd

STORED = Path(__file__).parents[1] / "stored"
SEED = 11
# A resume must use the seed in the state, whichever one it is given.
OTHER_SEED = 12
FIELDS = {"inputs": ("x", "row", "noise"), "labels": ("y", "row")}
WIDTH = 4

# A flag for each row that has been read. It is in shared memory, so that reads in workers show too.
ROWS_READ = multiprocessing.RawArray("b", 1000)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def as_stored(value):
    """A value as it comes back from a JSON file."""
    return json.loads(json.dumps(value))


def short_hash(data):
    return hashlib.sha256(data).hexdigest()[:16]


@contextlib.contextmanager
def logged_warnings():
    """A list that collects the library's warnings for as long as the context lasts."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("ds_pipeline_data")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


# Samples


def draw_noise():
    """A number from each of the global generators: python's, numpy's and torch's."""
    fractions = [random.random(), np.random.random(), torch.rand(()).item()]
    return torch.tensor([int(fraction * 1000) for fraction in fractions])


def sample(row, noisy=True):
    """A sample that tells which row it is, and what the generators gave as it was read."""
    ROWS_READ[row % len(ROWS_READ)] = 1
    noise = draw_noise() if noisy else torch.zeros(3, dtype=torch.int64)
    x = torch.tensor([row % 17 * 64, *noise.tolist()]) / 1024
    return {"x": x, "y": x.flip(0), "row": row, "noise": noise}


def batch_of(rows):
    return default_collate([sample(row) for row in rows])


def add_noise(batch):
    return {**batch, "noise": batch["noise"] + draw_noise()}


def noisy_collate(samples):
    return add_noise(default_collate(samples))


class Image:
    """Like a PIL image, it is no array but can be read as one."""

    def __init__(self, shade):
        self._pixels = np.full((2, 3), shade, np.uint8)

    @property
    def __array_interface__(self):
        return self._pixels.__array_interface__


def fields_of_every_type(row):
    """One of each type that a digest treats in its own way, and sizes on both sides of each of its limits."""
    return {
        "text": f"row {row}, café",
        "bytes": bytes([row, 255]),
        "fraction": row / 4,
        "flag": True,
        "nothing": None,
        "short_list": [row] * 4,
        "long_list": [row] * 5,
        "nested": {"pair": (row, "b")},
        "nested_sorts_later": row + 1,
        "numpy_number": np.int32(row),
        "array": np.arange(6, dtype=np.int16).reshape(2, 3) + row,
        "objects": np.array([row, "a"], dtype=object),
        "image": Image(row),
        "bfloat16": torch.tensor([row], dtype=torch.bfloat16),
        "largest_read_whole": torch.arange(2 * 8192 - 1) + row,
        "smallest_thinned": torch.arange(2 * 8192).reshape(2, -1) + row,
        "large_array": np.arange(50_000, dtype=np.int32) + row,
    }


def collate_plain_fields(samples):
    return default_collate([{name: one[name] for name in ("x", "y", "row", "noise")} for one in samples])


# Map-style datasets


class Rows(Dataset):
    """`count` rows, numbered from `first`. `read` makes the sample of a row."""

    def __init__(self, count, first=0, read=sample):
        self.count = count
        self.first = first
        self.read = read

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(self.first + int(index))


class BulkRows(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class RowsWithEpochs(Rows):
    """The hundreds of a row's number tell the epoch that the dataset was told."""

    def set_epoch(self, epoch):
        self.first = 100 * epoch


class RowsByName(Dataset):
    def __getitem__(self, name):
        return sample(int(name.removeprefix("row-")))


class RowsWithWorkerNoise(Rows):
    """Its noise is what `draw_in_worker` drew as the worker started."""

    def __getitem__(self, index):
        return {**sample(index), "noise": self.worker_noise}


def draw_in_worker(_):
    get_worker_info().dataset.worker_noise = draw_noise()


def sometimes_bad(row):
    if row % 5 == 1:
        raise OSError("a damaged file")
    return None if row % 5 == 3 else sample(row)


def rarely_noisy(row):
    return sample(row, noisy=row == 7)


def ready_made_batch(number):
    return batch_of([2 * number, 2 * number + 1])


def sample_of_every_type(row):
    return {**sample(row), **fields_of_every_type(row)}


# Samplers


class LazySampler(Sampler):
    """Draws each index only when it is asked for, from all three global generators."""

    def __iter__(self):
        for _ in range(140):
            yield int(draw_noise().sum()) % 50


class RandomBatchSampler(Sampler):
    def __iter__(self):
        rows = random.sample(range(20), 20)
        return iter([rows[start : start + 2] for start in range(0, 20, 2)])


class SeededSampler(Sampler):
    """Shuffles by a seed and an epoch of its own."""

    def __init__(self, seed):
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(shuffled(range(20), self.seed + self.epoch))


class SamplerWithPrivateGenerator(Sampler):
    """Carries its generator from one epoch to the next."""

    def __init__(self):
        self._generator = random.Random(5)

    def __iter__(self):
        return iter(sorted(range(12), key=lambda _: self._generator.random()))


class TwoGeneratorSampler(Sampler):
    """Has a generator, and wraps a sampler that has another."""

    def __init__(self):
        self.generator = generator(1)
        self.sampler = RandomSampler(range(10), generator=generator(2))

    def __iter__(self):
        for index in self.sampler:
            yield 2 * index + int(torch.randint(2, (), generator=self.generator))


def generator(seed):
    return torch.Generator().manual_seed(seed)


def shuffled(rows, seed):
    own = random.Random(seed)
    return sorted(rows, key=lambda _: own.random())


def weighted(dataset, **settings):
    sampler = WeightedRandomSampler([1 + row % 3 for row in range(len(dataset))], num_samples=len(dataset))
    return loader(dataset, sampler=sampler, **settings)


def loader(dataset, batch_size=2, **settings):
    return DataLoader(dataset, batch_size=batch_size, **settings)


# Streams


class Stream(IterableDataset):
    """Split among workers, and in a new order each epoch."""

    def __init__(self, count, first=0, read=sample):
        self.rows = range(first, first + count)
        self.read = read
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def own_rows(self):
        rows = shuffled(self.rows, self.epoch)
        worker = get_worker_info()
        return rows[worker.id :: worker.num_workers] if worker else rows

    def __iter__(self):
        return (self.read(row) for row in self.own_rows())


class StreamWithState(Stream):
    position = 0

    def __iter__(self):
        rows = self.own_rows()
        while self.position < len(rows):
            self.position += 1
            yield self.read(rows[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StreamWithStateOfEveryType(StreamWithState):
    """Refuses a state unless each value in it has come back with its type."""

    @staticmethod
    def values():
        return [
            (1, "a", None, True, 0.5),
            {2},
            frozenset([3]),
            collections.deque([4], maxlen=7),
            {5: "a key that is no string"},
            {"$": "the key that marks a type"},
            b"\x00\xfb\xff",
            -math.inf,
            torch.tensor([[6, 7]], dtype=torch.bfloat16),
            np.array([[8], [9]], np.uint16),
            np.int8(10),
        ]

    def state_dict(self):
        return {**super().state_dict(), "values": self.values()}

    def load_state_dict(self, state):
        assert repr(state["values"]) == repr(self.values())
        super().load_state_dict(state)


class GloballyShuffledStream(Stream):
    def own_rows(self):
        return sorted(self.rows, key=lambda _: int(draw_noise().sum()))


class StreamWithGenerator(Stream):
    def __init__(self, count, first=0):
        super().__init__(count, first)
        self.generator = generator(3)

    def own_rows(self):
        return [self.rows[index] for index in torch.randperm(len(self.rows), generator=self.generator)]


class StreamWithWorkerNoise(Stream):
    """Its noise is what `draw_in_worker` drew as the worker started."""

    def __iter__(self):
        return ({**one, "noise": self.worker_noise} for one in super().__iter__())


class ShuffledThenSplitStream(Stream):
    """Shuffles all rows with a global generator, and takes its share. That needs the shards to agree."""

    def __init__(self, shard):
        super().__init__(32)
        self.shard = shard

    def own_rows(self):
        return sorted(self.rows, key=lambda _: random.random())[self.shard.index :: self.shard.count]


def batches_of_every_type():
    for number in range(8):
        yield {**ready_made_batch(number), **fields_of_every_type(number)}


def sample_of_uneven_length(row):
    return {**sample(row), "x": torch.arange(1 + row % 3)}


def stateful_loader(dataset, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=2, **settings)


def _rows_of_files(files):
    for rows in files:
        for row in rows:
            yield {"row": row}


def _sample_of_example(example):
    return sample(example["row"])


def hugging_face_stream():
    import datasets

    files = [list(range(first, first + 8)) for first in range(0, 80, 8)]
    rows = datasets.IterableDataset.from_generator(_rows_of_files, gen_kwargs={"files": files})
    return loader(rows.map(_sample_of_example))


# Shards and mixtures


def rows_of_shard(shard):
    return Rows(7 + shard.index, first=100 * shard.index)


def sampler_of_shard(shard):
    return weighted(Rows(8, first=100 * shard.index))


def distributed_sampler_of_shard(shard):
    rows = Rows(32)
    return loader(rows, sampler=DistributedSampler(rows, shard.count, shard.index, seed=4))


def stream_of_shard(shard):
    return loader(Stream(8, first=100 * shard.index))


def stream_with_state_of_shard(shard):
    return loader(StreamWithState(40, first=100 * shard.index))


def stream_with_generator_of_shard(shard):
    return loader(StreamWithGenerator(12, first=100 * shard.index))


def stream_in_workers_of_shard(shard):
    return loader(Stream(32, first=100 * shard.index), num_workers=2)


def map_mixture(weights=(5, 2, 1), read=sample, **settings):
    parts = {"books": Rows(14, read=read), "code": Rows(9, 100, read), "web": loader(Rows(5, 200, read))}
    return dpd.mix(parts, dict(zip(parts, weights, strict=True)), **settings)


def mixture_of_every_kind(**settings):
    parts = {"rows": Rows(9), "sampler": weighted(Rows(8, 100)), "stream": loader(StreamWithState(8, 200))}
    return dpd.mix(parts, {"rows": 0.5, "sampler": 0.3, "stream": 0.2}, **settings)


def mixture_with_shards():
    parts = {"rows": Rows(9, 500), "sharded_rows": rows_of_shard, "sharded_stream": stream_of_shard}
    return dpd.mix(parts, {"rows": 2, "sharded_rows": 1, "sharded_stream": 2})


# Data states, of one replica without an engine


@dataclass(frozen=True)
class Case:
    """A source that is run for `steps` steps, with its state saved after each of `stops`."""

    make: Callable
    options: dict = field(default_factory=dict)
    steps: int = 12
    stops: tuple = (3, 7)
    # None leaves the seed to the source.
    seed: int | None = SEED
    micro_batch_size: int = 2
    micro_batches: int = 2
    # A word of the one warning that this source earns even without a resume.
    usual_warning: str | None = None
    # Whether it has a state of its own, so that a resume needn't read the pass again.
    has_own_state: bool = False
    # Makes another source, on which the run spent three steps before its state was moved to this one.
    make_earlier: Callable | None = None


def with_own_state(make, **options):
    """For 80 rows. The first stop is far from both ends of the pass, and the second is in the next pass."""
    return Case(make, options, steps=24, stops=(7, 22), has_own_state=True)


def with_large_steps(make):
    """For about 4,096 rows, so that the epoch ends in the 21st step."""
    return Case(make, steps=23, stops=(19,), micro_batch_size=100)


def with_bad_samples(make, **settings):
    return Case(make, {"on_error": "skip"}, usual_warning="replace", **settings)


PREPARE = {"prepare": add_noise}
WHOLE_STEPS = {"item": "step"}
FOUR_SHARDS = {"shards": 4}

CASES = {
    # Map-style data in our order
    "map": Case(lambda: Rows(19)),
    "map_shorter_than_a_step": Case(lambda: Rows(3)),
    "map_of_4096": with_large_steps(lambda: Rows(4096)),
    "map_of_4097": with_large_steps(lambda: Rows(4097)),
    "map_of_a_power_of_4": Case(lambda: Rows(4**7)),
    "map_of_trillions": Case(lambda: Rows(2**42 + 5)),
    "map_unshuffled": Case(lambda: Rows(19), {"shuffle": False}),
    "map_loader": Case(lambda: loader(Rows(19), shuffle=True)),
    "map_loader_unshuffled": Case(lambda: loader(Rows(19))),
    "map_loader_in_2_workers": Case(lambda: loader(Rows(19), shuffle=True, num_workers=2), stops=(3,)),
    "map_of_ready_made_batches": Case(lambda: loader(Rows(9, read=ready_made_batch), None, shuffle=True)),
    "map_read_in_bulk": Case(lambda: BulkRows(19)),
    "map_subset": Case(lambda: Subset(Rows(40), range(1, 39, 2))),
    "map_with_set_epoch": Case(lambda: RowsWithEpochs(19)),
    "map_that_rarely_draws": Case(lambda: Rows(90, read=rarely_noisy), steps=48),
    "map_with_random_collate": Case(lambda: loader(Rows(19), shuffle=True, collate_fn=noisy_collate)),
    "map_with_random_prepare": Case(lambda: Rows(19), PREPARE),
    "map_with_every_type": Case(lambda: loader(Rows(19, read=sample_of_every_type), collate_fn=collate_plain_fields)),
    "map_with_bad_samples": with_bad_samples(lambda: Rows(19, read=sometimes_bad)),
    "map_in_bulk_with_bad_samples": with_bad_samples(lambda: BulkRows(19, read=sometimes_bad)),
    "map_of_whole_steps": Case(lambda: loader(Rows(19), 4, shuffle=True, collate_fn=noisy_collate), WHOLE_STEPS),
    # No stops: a resume starts workers with other seeds, so only the fresh run is promised.
    "map_with_worker_noise": Case(
        lambda: loader(RowsWithWorkerNoise(19), num_workers=1, worker_init_fn=draw_in_worker), stops=()
    ),
    # The user's samplers
    "sampler_weighted": Case(lambda: weighted(Rows(20))),
    "sampler_with_replacement": Case(
        lambda: loader(Rows(20), sampler=RandomSampler(range(20), replacement=True, generator=generator(1)))
    ),
    "sampler_with_2_generators": Case(lambda: loader(Rows(20), sampler=TwoGeneratorSampler())),
    "sampler_with_a_private_generator": Case(lambda: loader(Rows(12), sampler=SamplerWithPrivateGenerator())),
    "sampler_that_draws_lazily": Case(lambda: loader(Rows(50), sampler=LazySampler()), steps=38, stops=(15, 33)),
    "sampler_of_batches": Case(lambda: DataLoader(Rows(20), batch_sampler=RandomBatchSampler())),
    "sampler_of_names": Case(lambda: loader(RowsByName(), sampler=[f"row-{row}" for row in range(20)])),
    "sampler_of_ready_made_batches": Case(lambda: weighted(Rows(9, read=ready_made_batch), batch_size=None)),
    "sampler_with_a_short_batch": Case(lambda: weighted(Rows(19), drop_last=True), usual_warning="short"),
    "sampler_in_2_workers": Case(lambda: weighted(Rows(20), num_workers=2), stops=(3,)),
    "sampler_with_random_collate": Case(lambda: weighted(Rows(20), collate_fn=noisy_collate)),
    "sampler_with_random_prepare": Case(lambda: weighted(Rows(20)), PREPARE),
    "sampler_with_bad_samples": with_bad_samples(
        lambda: loader(Rows(50, read=sometimes_bad), sampler=LazySampler()), steps=38, stops=(15, 33)
    ),
    "sampler_of_whole_steps": Case(lambda: weighted(Rows(20), batch_size=4), WHOLE_STEPS),
    "sampler_with_worker_noise": Case(
        lambda: weighted(RowsWithWorkerNoise(20), num_workers=1, worker_init_fn=draw_in_worker), stops=()
    ),
    # Streams
    "stream_bare": Case(lambda: Stream(20)),
    "stream_of_ready_made_batches": Case(lambda: Stream(9, read=ready_made_batch), {"item": "micro_batch"}),
    "stream_loader": Case(lambda: loader(Stream(20))),
    "stream_with_a_short_batch": Case(lambda: loader(Stream(19), drop_last=True), usual_warning="short"),
    "stream_in_2_workers": Case(lambda: loader(Stream(32), num_workers=2), stops=(3,)),
    "stream_with_worker_noise": Case(
        lambda: loader(StreamWithWorkerNoise(32), num_workers=1, worker_init_fn=draw_in_worker), stops=(3,)
    ),
    "stream_with_state": with_own_state(lambda: loader(StreamWithState(80))),
    "stream_bare_with_state": with_own_state(lambda: StreamWithState(80)),
    "stream_with_state_of_every_type": with_own_state(lambda: loader(StreamWithStateOfEveryType(80))),
    "stream_stateful_loader": with_own_state(lambda: stateful_loader(StreamWithState(80))),
    "stream_stateful_loader_in_2_workers": with_own_state(lambda: stateful_loader(StreamWithState(80), num_workers=2)),
    "stream_of_hugging_face": with_own_state(hugging_face_stream),
    "stream_shuffled_globally": Case(lambda: loader(GloballyShuffledStream(20))),
    "stream_with_a_generator": Case(lambda: StreamWithGenerator(20)),
    "stream_loader_with_a_generator": Case(lambda: loader(StreamWithGenerator(20))),
    "stream_with_random_collate": Case(lambda: loader(Stream(20), collate_fn=noisy_collate)),
    "stream_with_random_prepare": Case(lambda: loader(Stream(20)), PREPARE),
    "stream_with_every_type": Case(lambda: batches_of_every_type),
    "stream_of_uneven_rows": Case(lambda: loader(Stream(20, read=sample_of_uneven_length)), {"pad": {"x": 0}}),
    "stream_of_whole_steps": Case(lambda: loader(Stream(20), 4), {**WHOLE_STEPS, **PREPARE}),
    # Shards
    "shards_of_maps": Case(lambda: rows_of_shard, FOUR_SHARDS),
    "shards_of_samplers": Case(lambda: sampler_of_shard, FOUR_SHARDS),
    "shards_of_a_distributed_sampler": Case(lambda: distributed_sampler_of_shard, FOUR_SHARDS),
    "shards_of_streams": Case(lambda: stream_of_shard, {**FOUR_SHARDS, **PREPARE}),
    "shards_of_streams_with_state": with_own_state(lambda: stream_with_state_of_shard, shards=2),
    "shards_of_streams_with_a_generator": Case(lambda: stream_with_generator_of_shard, {"shards": 2}),
    # Without shards=, so that the one replica's shard keeps both of its workers.
    "shard_in_2_workers": Case(lambda: stream_in_workers_of_shard, stops=(3,)),
    "shards_split_after_a_shuffle": Case(lambda: ShuffledThenSplitStream, FOUR_SHARDS),
    # Mixtures
    "mix": Case(map_mixture, steps=24),
    "mix_of_equal_weights": Case(lambda: map_mixture((1, 1, 1))),
    "mix_per_step": Case(lambda: map_mixture(per="step"), steps=24),
    "mix_with_weight_0": Case(lambda: map_mixture((2, 0, 1))),
    "mix_with_changed_weights": Case(lambda: map_mixture((0, 1, 3)), make_earlier=map_mixture),
    "mix_with_bad_samples": with_bad_samples(lambda: map_mixture(read=sometimes_bad)),
    "mix_of_every_kind": Case(mixture_of_every_kind, steps=24, stops=(3, 13)),
    "mix_of_every_kind_per_step": Case(lambda: mixture_of_every_kind(per="step"), steps=24, stops=(3, 13)),
    # A pick is four micro-batches here and a step is three, so all stops but the last are inside a pick.
    "mix_with_shards": Case(mixture_with_shards, FOUR_SHARDS, steps=24, stops=(1, 6, 11, 12), micro_batches=3),
    # The seed that is used when none is given
    "seed_of_the_loader": Case(lambda: loader(Rows(19), shuffle=True, generator=generator(21)), seed=None),
    "seed_of_the_sampler_before_that_of_the_loader": Case(
        lambda: loader(Rows(19), sampler=RandomSampler(range(19), generator=generator(22)), generator=generator(23)),
        seed=None,
    ),
    "seed_of_a_distributed_sampler": Case(
        lambda: loader(Rows(19), sampler=DistributedSampler(range(19), 1, 0, seed=24)), seed=None
    ),
    "seed_of_a_custom_sampler": Case(lambda: loader(Rows(20), sampler=SeededSampler(25)), seed=None),
    "seed_above_63_bits": Case(lambda: Rows(19), seed=2**64 - 1),
}


def rehearse(case, seed, make=None):
    """A context with a `Rehearsal` of a fresh copy of the case's source."""
    rehearsal = dpd.Rehearsal(
        (make or case.make)(),
        micro_batch_size=case.micro_batch_size,
        micro_batches=case.micro_batches,
        seed=seed,
        **FIELDS,
        **case.options,
    )
    return contextlib.closing(rehearsal)


def samples_as_text(samples):
    """`(row, noise)` pairs as `row:python,numpy,torch ...`. Of very many, the first few and a hash of all."""
    words = [f"{row}:{','.join(map(str, noise))}" for row, noise in samples]
    if len(words) > 16:
        words = [*words[:4], "hash", short_hash(" ".join(words).encode())]
    return " ".join(words)


def step_as_text(step, batches):
    samples = []
    for (_, rows, noise), _ in batches:
        samples += zip(rows.tolist(), noise.tolist(), strict=True)
    return f"epoch {step.epoch} | {samples_as_text(samples)}"


def run_case(case):
    """The uninterrupted run: `steps` has each step as text, and `states` the state after each stop."""
    steps = []
    states = []
    with rehearse(case, case.seed) as rehearsal:
        if case.make_earlier is not None:
            with rehearse(case, case.seed, case.make_earlier) as earlier:
                steps += [step_as_text(*step) for step in earlier.steps(max_steps=3)]
                rehearsal.load_state_dict(as_stored(earlier.state_dict()))
        for step, batches in rehearsal.steps(max_steps=case.steps):
            steps.append(step_as_text(step, batches))
            if step.number in case.stops:
                states.append(as_stored(rehearsal.state_dict()))
    return {"steps": steps, "states": states}


def assert_same_but_for_leftovers(rows, stored, first_leftover):
    """The rows of a mixture with one stream, whose short last batch the stored run dropped from each pass."""
    assert len(rows) == len(stored)
    assert rows[:first_leftover] == stored[:first_leftover]
    moved = [(now, then) for now, then in zip(rows, stored, strict=True) if now != then]
    leftover, _ = moved[0]
    assert leftover == rows[first_leftover]
    # The stream's later rows come in the same order, only later.
    later = iter([now for now, _ in moved[1:]])
    found = [then in later for _, then in moved]
    assert all(found[: len(found) // 2])


def looked_up_rows(state, steps):
    """What `rows_of_step` gives for each of the first `steps` steps, as `source/row@position ...`."""
    return [
        " ".join(f"{found.source}/{found.row}@{found.position}" for found in dpd.rows_of_step(state, number))
        for number in range(1, steps + 1)
    ]


# Data states with the keys that a state may lack. Those that are stored for `CASES` have none of them.


class UnevenWorkers(StreamWithState):
    """The first of two workers runs out after three batches, and its position stays at its end."""

    def __iter__(self):
        rows = [self.rows[:6], self.rows[6:]][get_worker_info().id]
        for row in rows[self.position :]:
            self.position += 1
            yield self.read(row)


def stamped_collate(samples):
    return {**default_collate(samples), "read_at": torch.tensor([time.time_ns()] * len(samples))}


def large_sample(row):
    """Its `x` is so large that a digest reads only a part of it."""
    return {**sample(row), "x": torch.arange(20_000) + row}


def mixture_around(original):
    return dpd.mix({"added": Rows(9, 100), "original": original}, {"added": 1, "original": 2})


OPTIONAL_KEY_CASES = {
    "map": Case(lambda: Rows(19)),
    "map_of_large_samples": Case(lambda: Rows(19, read=large_sample)),
    "sampler": Case(lambda: weighted(Rows(20))),
    "stream": Case(lambda: loader(Stream(20))),
    "stream_with_a_timestamp": Case(lambda: loader(Stream(20), collate_fn=stamped_collate)),
    "stream_in_a_tuple": Case(lambda: ChainDataset((Stream(20),))),
    "stream_in_uneven_workers": with_own_state(lambda: stateful_loader(UnevenWorkers(80), num_workers=2)),
    "mix_with_an_original_part": Case(lambda: mixture_around(Rows(19)), stops=(5, 8), make_earlier=lambda: Rows(19)),
}


# The model for the real engine


class Layer(nn.Module):
    """A small layer whose dropout draws on all three global generators, on the CPU whatever the device."""

    def __init__(self, index, dropout=0.0):
        super().__init__()
        values = (torch.arange(WIDTH * WIDTH) * (index + 3) % 11 - 5) / 16
        self.weight = nn.Parameter(values.reshape(WIDTH, WIDTH))
        self.dropout = dropout

    def forward(self, inputs):
        x = inputs[0] if isinstance(inputs, tuple) else inputs
        change = torch.tanh(x @ self.weight)
        if self.dropout:
            kept = torch.rand(change.shape) >= self.dropout
            change = change * kept.to(change.device) * (random.random() + np.random.random())
        return x + change


def mean_squared_error(output, labels):
    return nn.functional.mse_loss(output, labels[0])


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=0.02)


def steps_as_text(traces):
    """Each step's samples, from the `toys.train` traces of all ranks, sorted so that the layout doesn't show."""
    return [
        samples_as_text(sorted(one for rank in step for one in rank["samples"])) for step in zip(*traces, strict=True)
    ]


# Data states of two replicas, with a history that only the real engine can make


@dataclass(frozen=True)
class EngineCase:
    """A source on two replicas, which `make(replica)` builds. Its state is saved after `ENGINE_STOP` steps."""

    make: Callable
    options: dict = field(default_factory=dict)
    # Whether steps are skipped, and the batch size changed, before the stop; and more are still to be skipped.
    eventful: bool = False
    # Whether `rows_of_step` can answer for it.
    has_lookup: bool = False
    usual_warning: str | None = None


ENGINE_STEPS = 10
ENGINE_STOP = 6
SKIP_BAD = {"on_error": "skip", "seed": SEED}
SAME_ON_ALL = {"sharded": False, "seed": SEED}
OWN_ON_EACH = {"sharded": True, "seed": SEED}

ENGINE_CASES = {
    "history_of_a_map": EngineCase(
        lambda _: Rows(29, read=sometimes_bad), SKIP_BAD, eventful=True, has_lookup=True, usual_warning="replace"
    ),
    "history_of_a_mix": EngineCase(
        lambda _: map_mixture(read=sometimes_bad), SKIP_BAD, eventful=True, has_lookup=True, usual_warning="replace"
    ),
    "history_of_a_mix_per_step": EngineCase(
        lambda _: map_mixture(per="step"), {"seed": SEED}, eventful=True, has_lookup=True
    ),
    "history_of_every_kind": EngineCase(lambda _: mixture_of_every_kind(), SAME_ON_ALL, eventful=True),
    "map_of_each_replica": EngineCase(lambda replica: Rows(19, first=100 * replica), OWN_ON_EACH),
    "stream_of_each_replica": EngineCase(lambda replica: loader(Stream(28, first=100 * replica)), OWN_ON_EACH),
    "whole_steps_for_all_replicas": EngineCase(lambda _: loader(Stream(64), 8), {**SAME_ON_ALL, **WHOLE_STEPS}),
    "seed_of_torch": EngineCase(lambda _: Rows(29)),
}


def _wrap_engine_case(case, micro_batches):
    engine = make_engine(1, 2, micro_batches, layers=[Layer(0)], loss_fn=mean_squared_error, optimizer=adamw)
    torch.manual_seed(SEED + engine.global_rank)
    return engine, dpd.wrap(case.make(engine.global_rank), engine, **FIELDS, **case.options)


def run_engine_cases():
    """On each of two ranks: for every case, the trace of its uninterrupted run, and its state at the stop."""
    results = {}
    for name, case in ENGINE_CASES.items():
        engine, data = _wrap_engine_case(case, micro_batches=2)
        with data:
            if case.eventful:
                data.skip_steps(2, 3)
                data.skip_steps(8, 8)
            trace = []
            for step in data.steps(max_steps=ENGINE_STEPS):
                trace.append(train_step(engine, data))
                if step.number == 4 and case.eventful:
                    engine.set_train_batch_size(12)
                if step.number == ENGINE_STOP:
                    state = as_stored(data.state_dict())
        results[name] = {"trace": trace, "state": state}
    return results


def resume_engine_cases(states):
    """On each of two ranks: for every case, the trace that follows its state, and the warnings."""
    results = {}
    for name, state in states.items():
        case = ENGINE_CASES[name]
        engine, data = _wrap_engine_case(case, micro_batches=3 if case.eventful else 2)
        engine.global_steps = ENGINE_STOP  # As loading the engine's own checkpoint would.
        with data, logged_warnings() as warnings:
            data.load_state_dict(state)
            results[name] = {"trace": train(engine, data, max_steps=ENGINE_STEPS), "warnings": warnings}
    return results


def resume_case_on_two_replicas(name, state, steps):
    """On each of two ranks: the trace that follows a state of `CASES`, in steps of twice the size."""
    case = CASES[name]
    engine, data = _wrap_engine_case(EngineCase(lambda _: case.make(), case.options), case.micro_batches)
    engine.global_steps = state["step"]
    with data:
        data.load_state_dict(state)
        return train(engine, data, max_steps=state["step"] + steps)


# A checkpoint of two stages and two replicas, with ZeRO-1, over shards

CHECKPOINT_STOP = 3
CHECKPOINT_STEPS = 10
CLIENT_STATE = {"note": "the user's own", "global_steps": "a key that the engine has too"}


def _call_layer(layer, inputs):
    return layer(inputs)


def _decaying_rate(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 0.9**done)


def _wrap_checkpoint_run(stages, dropout, zero, seed):
    from deepspeed.pipe import TiedLayerSpec

    # DeepSpeed doesn't save a tied layer that is called only through a forward_fn, so it goes in a file of ours.
    tied = TiedLayerSpec("tied", Layer, 3, dropout, forward_fn=_call_layer)
    replicas = torch.distributed.get_world_size() // stages
    engine = make_engine(
        stages,
        2,
        6 // replicas,
        layers=[Layer(0, dropout), Layer(1, dropout), Layer(2, dropout), tied],
        loss_fn=mean_squared_error,
        optimizer=adamw,
        scheduler=_decaying_rate,
        config={"zero_optimization": {"stage": zero}},
    )
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(100 * seed + engine.global_rank)
    return engine, dpd.wrap(mixture_with_shards(), engine, shards=4, seed=seed, **FIELDS)


def run_with_checkpoint(folder=None, dropout_after_stop=True):
    """On each of four ranks: the trace of the uninterrupted run, which saves to `folder` on its way."""
    engine, data = _wrap_checkpoint_run(stages=2, dropout=0.25, zero=1, seed=SEED)
    with data:
        trace = train(engine, data, max_steps=CHECKPOINT_STOP)
        if folder is not None:
            data.save_checkpoint(folder, client_state=CLIENT_STATE)
        for layer in engine.module.modules():
            if isinstance(layer, Layer) and not dropout_after_stop:
                layer.dropout = 0.0
        return trace + train(engine, data, max_steps=CHECKPOINT_STEPS)


def resume_from_checkpoint(folder, stages, dropout, zero):
    """On each rank: the client state, the trace that follows the checkpoint, and the warnings."""
    engine, data = _wrap_checkpoint_run(stages, dropout, zero, OTHER_SEED)
    with data, logged_warnings() as warnings:
        client_state = data.load_checkpoint(folder)
        trace = train(engine, data, max_steps=CHECKPOINT_STEPS)
    return {"client_state": client_state, "trace": trace, "warnings": warnings}


# The YAML run

RUN_STOP = 5
RUN_STEPS = 16
RUN_ROWS_PER_STEP = 6
RUN_SEQUENCE_LENGTH = 48
_WORDS = "pipe stage rank shard token epoch row step seed loss café".split()


def words(number, most):
    """Text of up to `most` words, which depends only on `number`."""
    picks = hashlib.sha256(str(number).encode()).digest()
    return " ".join(_WORDS[pick % len(_WORDS)] for pick in picks[1 : 2 + picks[0] % most])


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def write_run_inputs(folder):
    """The text files, and two configs with relative paths: `mixed.yaml` streams a source, and `packed.yaml` none."""
    import yaml

    (folder / "prose.txt").write_text("\n\n".join(words(number, 12) for number in range(24)), encoding="utf-8")
    write_records(folder / "answers.jsonl", ({"q": words(n, 2), "a": words(-n, 2)} for n in range(30)))
    chats = (
        {"turns": [{"role": "user", "content": words(n, 1)}, {"role": "assistant", "content": words(-n, 2)}]}
        for n in range(16)
    )
    write_records(folder / "chats.jsonl", chats)
    for file in range(6):
        write_records(folder / f"web-{file}.jsonl", ({"text": words(100 * file + n, 9)} for n in range(6)))

    packed = {
        "prose": {"path": "prose.txt", "documents": "paragraph", "validation": 0.25, "weight": 2},
        "answers": {"path": "answers.jsonl", "prompt": "q", "completion": "a", "separator": "? ", "validation": 0.25},
        "chats": {"path": "chats.jsonl", "messages": "turns", "validation": 0.25},
    }
    streamed = {"web": {"path": "web-*.jsonl", "streaming": True, "validation": 0.25, "weight": 3}}
    model = {
        "model_type": "llama",
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "tie_word_embeddings": True,
        # Large weights, so that the loss depends clearly on each of them and on each token.
        "initializer_range": 0.5,
    }
    data = {"tokenizer": "bytes", "sequence_length": RUN_SEQUENCE_LENGTH, "cache_dir": "cache"}
    common = {
        "seed": SEED,
        "model": {"stages": 2, "config": model},
        "train": {
            "steps": RUN_STEPS,
            "global_batch_size": RUN_ROWS_PER_STEP,
            "micro_batch_size": 2,
            "lr": 0.01,
            "weight_decay": 0.1,
            "warmup_steps": 8,
        },
    }
    configs = {
        "mixed": {**data, "sources": {**packed, **streamed}, "shards": 2},
        "packed": {**data, "sources": packed},
    }
    for name, section in configs.items():
        config = {"output_dir": name, **common, "data": section}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


def run_yaml(folder, *arguments):
    """On each of two ranks: run the training command in `folder`, and note the rows that the model trains on."""
    from ds_pipeline_data.train.main import main

    rows = []

    def note_rows(module, inputs):
        if isinstance(module, nn.Embedding) and module.training and inputs[0].shape[-1] == RUN_SEQUENCE_LENGTH:
            # The skeleton also calls its own embedding, whose forward is a stub.
            if "forward" not in vars(module):
                rows.extend(inputs[0].tolist())

    os.chdir(folder)
    with nn.modules.module.register_module_forward_pre_hook(note_rows), logged_warnings() as warnings:
        assert main(list(arguments)) == 0
    return {"rows": [tokens_as_text(row) for row in rows], "warnings": warnings, "torch_seed": torch.initial_seed()}


def tokens_as_text(tokens):
    """Tokens of the bytes tokenizer, with `|` for the end of a document, and without padding."""
    return bytes(ord("|") if token == 256 else token for token in tokens).rstrip(b"\0").decode("latin-1")


def run_metrics(output_dir):
    """The lines of a run's metrics, as flat dicts, without the timings."""
    lines = []
    for text in (output_dir / "metrics.jsonl").read_text(encoding="utf-8").splitlines():
        line = json.loads(text)
        kept = {name: line[name] for name in ("step", "loss", "lr", "tokens")}
        for name, result in line.get("eval", {}).items():
            kept[f"{name} validation loss"] = result["loss"]
            kept[f"{name} validation samples"] = result["samples"]
        lines.append(kept)
    return lines


def show_step(output_dir):
    """The loss and the rows of step 4, as `python -m ds_pipeline_data show` prints them."""
    command = ["ds-pipeline-data", "show", str(output_dir), "--step", "4", "--json"]
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", command), contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
        runpy.run_module("ds_pipeline_data", run_name="__main__")
    report = json.loads(printed.getvalue())
    assert "error" not in report, report
    rows = [[row[name] for name in ("source", "row", "position", "text", "trained_on")] for row in report["rows"]]
    return {"loss": report["loss"], "rows": rows}


def prepared_files(cache):
    """A hash of each prepared file in a token cache. The digests of input files are left out: they go by path."""
    paths = sorted([*cache.glob("tokens-*/*"), *cache.glob("rows-*/*")])
    return {str(path.relative_to(cache)): short_hash(path.read_bytes()) for path in paths if path.suffix != ".json"}


# Corpora too large to store, which are generated. Only a hash of their rows is stored.


def hash_of_rows(rows):
    hashed = hashlib.sha256()
    count = 0
    for row in rows:
        count += 1
        for name in ("input_ids", "position_ids", "labels"):
            hashed.update(row[name].numpy().astype("<i8").tobytes())
    return f"{count} rows, {hashed.hexdigest()[:16]}"


def _prepared_rows(folder, length, **settings):
    from ds_pipeline_data.corpus import CorpusSpec, load_tokenizer, open_corpus

    corpus = open_corpus(CorpusSpec(**settings), load_tokenizer("bytes"), length, cache_dir=folder / "cache")
    return [hash_of_rows(part[row] for row in range(len(part))) for part in (corpus.train, corpus.validation)]


def one_long_document(folder):
    """It is cut into stretches, each of which is held out or not: at lines, at words, and failing that anywhere."""
    lines = "\n".join(words(number, 12) for number in range(700))
    text = "\n".join([lines, lines.replace("\n", " "), lines.replace("\n", "").replace(" ", "")])
    (folder / "long.txt").write_text(text, encoding="utf-8")
    return _prepared_rows(folder, 256, path=str(folder / "long.txt"), validation=0.5)


def more_examples_than_are_packed_at_once(folder):
    from ds_pipeline_data.corpus import TokenFileWriter

    with TokenFileWriter(folder / "many", 257) as writer:
        for number in range(51_001):
            writer.add([number % 251] * (1 + number * number % 13))
    return _prepared_rows(folder, 256, path=str(folder / "many.idx"), packing="best_fit", validation=0.01)


def examples_left_unpacked(folder):
    path = write_records(folder / "few.jsonl", ({"text": words(number, 12)} for number in range(40)))
    return _prepared_rows(folder, 32, path=path, packing="none", on_long="cut", validation=0.25)


def streamed_examples_in_shards(folder):
    """With fewer files than shards, the shards take turns at the records."""
    from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer

    path = write_records(folder / "few.jsonl", ({"q": words(n, 3), "a": words(-n, 3)} for n in range(60)))
    spec = CorpusSpec(path=path, prompt="q", completion="a", on_long="cut", streaming=True)
    tokenizer = load_tokenizer("bytes")
    return [hash_of_rows(TextStream(spec, tokenizer, 64, shard=dpd.Shard(index, 2))) for index in range(2)]


GENERATED_CORPORA = {
    make.__name__: make
    for make in (
        one_long_document,
        more_examples_than_are_packed_at_once,
        examples_left_unpacked,
        streamed_examples_in_shards,
    )
}


# The stored state of `stream_of_two_windows` follows this many rows, which is well into the second window.
ROWS_BEFORE_STATE = 680


def stream_of_two_windows(folder):
    """A `TextStream` over more text than it shuffles at once."""
    from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer

    path = write_records(folder / "long.jsonl", ({"text": str(number)} for number in range(17_000)))
    return TextStream(CorpusSpec(path=path, streaming=True), load_tokenizer("bytes"), 128, seed=SEED)


def in_format_1(state, **keys):
    """The state of one stream as an earlier release would have saved it, given the flags that it wrote."""
    return {**state, "format": 1, "source": {**state["source"], **keys}}
