"""The rows of short batches go into later batches, unless the loader has `drop_last=True`."""

import itertools
import os
import random
import time
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Readers, rehearse, rows_of, state_after
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import FIELDS, Rows, RowStream, StatefulRowStream, sample

import ds_pipeline_data as dpd


def own_collate(samples):
    return default_collate(samples)


IN_ORDER = {
    "bare stream": lambda rows, size: RowStream(range(rows), noisy=True),
    "stream with state": lambda rows, size: StatefulRowStream(range(rows), noisy=True),
    "loader": lambda rows, size: DataLoader(RowStream(range(rows), noisy=True), size, collate_fn=own_collate),
    "stateful loader": lambda rows, size: StatefulDataLoader(StatefulRowStream(range(rows), noisy=True), size),
    "stateful loader over a dataset": lambda rows, size: StatefulDataLoader(Rows(rows), size),
    "sampler": lambda rows, size: DataLoader(Rows(rows), size, sampler=range(rows)),
}


def rows_of_passes(source):
    """The rows that plain iteration gives, epoch after epoch."""
    dataset = getattr(source, "dataset", source)
    for epoch in itertools.count():
        if isinstance(dataset, RowStream):
            dataset.set_epoch(epoch)
        for held in source:
            yield from torch.as_tensor(held["row"]).flatten().tolist()


@settings(max_examples=80, deadline=None, derandomize=True)
@given(kind=st.sampled_from(sorted(IN_ORDER)), rows=st.integers(5, 23), size=st.integers(2, 5), stop=st.integers(0, 12))
def test_the_steps_are_the_passes_joined_end_to_end_also_after_a_resume(kind, rows, size, stop):
    def job(state=None):
        return Readers(lambda _: IN_ORDER[kind](rows, size), size=size, per_step=1, sharded=False, state=state)

    with job() as whole:
        steps = whole.steps(stop)
        state = whole.state()
        steps += whole.steps(12)
    expected = rows_of_passes(IN_ORDER[kind](rows, size))
    for step in steps:
        assert [held[0] for held in step] == sorted(itertools.islice(expected, size))
    with job(state) as resumed:
        assert resumed.steps(12) == steps[stop:]


@pytest.mark.parametrize(("loader", "stream"), [(DataLoader, RowStream), (StatefulDataLoader, StatefulRowStream)])
def test_every_workers_last_rows_are_trained_on_in_their_epoch(loader, stream, caplog):
    def make():
        return loader(stream(range(30), noisy=True), 4, num_workers=2)

    with rehearse(make(), 4, 1) as run:
        steps = rows_of(run, epochs=1)
        assert {row for step in steps for row in step} == set(range(30))
        steps += rows_of(run, max_steps=30)
    assert Counter(row for step in steps for row in step) == dict.fromkeys(range(30), 4)
    for stop in (6, 7, 8, 9, 12):
        with rehearse(make(), 4, 1) as run:
            run.load_state_dict(state_after(make(), stop, size=4, per_step=1))
            assert rows_of(run, max_steps=17) == steps[stop:17]
    assert "WARNING" not in caplog.text


def test_a_stream_with_state_is_not_replayed_in_a_pass_that_rows_were_carried_into():
    state = state_after(StatefulRowStream(range(401)), 150)
    stream = StatefulRowStream(range(401))
    with rehearse(stream) as run:
        run.load_state_dict(state)
        assert stream.reads == 8
        assert rows_of(run, max_steps=151) == [list(itertools.islice(rows_of_passes(RowStream(range(401))), 600, 604))]


def test_a_dataset_hears_the_epoch_of_each_row_of_a_straddling_batch():
    class Told(Rows):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, row):
            return sample(100 * self.epoch + row)

    with rehearse(DataLoader(Told(5), 4, sampler=range(5)), 4, 1) as run:
        assert rows_of(run, max_steps=3) == [[0, 1, 2, 3], [4, 100, 101, 102], [103, 104, 200, 201]]


class Listed(IterableDataset):
    """Each worker gives one of the lists of rows."""

    def __init__(self, lists):
        self.lists = lists

    def __iter__(self):
        worker = get_worker_info()
        return map(sample, self.lists[worker.id if worker else 0])


class SetUpInWorker(Listed):
    """Its `collate` adds 1,100 to each row, but only in a worker that has been set up and has begun to iterate."""

    from_init = from_iter = 0

    @staticmethod
    def init(_):
        get_worker_info().dataset.from_init = 1000

    def __iter__(self):
        self.from_iter = 100
        yield from super().__iter__()

    def collate(self, samples):
        return default_collate([sample(self.from_init + self.from_iter + held["row"]) for held in samples])


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_users_collator_joins_leftovers_without_leaving_its_worker(start_method, caplog):
    stream = SetUpInWorker([range(10)])
    settings = {"collate_fn": stream.collate, "worker_init_fn": stream.init, "multiprocessing_context": start_method}
    with rehearse(DataLoader(stream, 3, num_workers=1, **settings), 3, 1) as run:
        assert list(itertools.chain(*rows_of(run, max_steps=4))) == [*range(1100, 1110), 1100, 1101]
    assert "WARNING" not in caplog.text


class NoisyInWorker:
    """A `collate_fn` that draws from the global generators and from its own, and fails outside a worker."""

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, samples):
        batch = default_collate(samples)
        batch["noise"] += get_worker_info().id + torch.rand(()) + self.rng.random()
        return batch


@pytest.mark.parametrize(("loader", "stream"), [(DataLoader, RowStream), (StatefulDataLoader, StatefulRowStream)])
def test_batches_that_are_joined_in_workers_resume_exactly_at_every_position(loader, stream):
    def job(collate, state=None):
        source = loader(stream(range(19), noisy=True), 4, num_workers=2, collate_fn=collate)
        return Readers(lambda _: source, size=4, per_step=1, sharded=False, state=state)

    steps, states = [], []
    with job(NoisyInWorker()) as whole:
        for _ in range(19):
            states.append(whole.state())
            steps += whole.steps(1)
    rows = [held[0] for step in steps for held in step]
    assert Counter(rows) == dict.fromkeys(range(19), 4)
    with job(default_collate) as plain:
        assert rows == plain.rows(19)
    for stop in range(1, 11):
        with job(NoisyInWorker(), states[stop]) as resumed:
            assert resumed.steps(4) == steps[stop : stop + 4]


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(3), "worker.* died")]
)
def test_a_worker_that_fails_on_a_joined_batch_says_why(fault, message):
    def fails_on_rows_of_two_workers(samples):
        if len({held["row"] // 100 for held in samples}) > 1:
            fault()
        return default_collate(samples)

    loader = DataLoader(Listed([range(6), range(100, 106)]), 4, num_workers=2, collate_fn=fails_on_rows_of_two_workers)
    with rehearse(loader, 4, 1) as run, pytest.raises(dpd.DataError, match=message):
        rows_of(run, max_steps=3)


class Slow(RowStream):
    """In its second pass, the five batches of 2 rows that follow the first take 2.25 s together."""

    def __iter__(self):
        for row in self.rows:
            time.sleep(0.25 if self.epoch == 1 and 2 <= row < 11 else 0)
            yield sample(row)


def test_time_limits_start_again_with_each_prefetched_batch_that_a_join_waits_behind():
    loader = DataLoader(Slow(range(13)), 2, num_workers=1, collate_fn=own_collate, prefetch_factor=5, timeout=2)
    with rehearse(loader, 2, 1, stall_timeout=2, stall_warning=None) as run:
        assert rows_of(run, max_steps=7)[-1] == [12, 0]


def test_the_loaders_timeout_ends_a_join_that_is_stuck():
    def collate(samples):
        time.sleep(60 if [held["row"] for held in samples] == [2, 0] else 0)
        return default_collate(samples)

    until_error(DataLoader(Listed([range(3)]), 2, num_workers=1, collate_fn=collate, timeout=2), 2, "timeout of 2 s")


def test_a_collator_that_is_part_of_a_streams_state_in_a_worker_drops_leftovers_with_a_warning(caplog):
    class Collating(StatefulRowStream):
        def collate(self, samples):
            return default_collate(samples)

    stream = Collating(range(10))
    with rehearse(StatefulDataLoader(stream, 4, num_workers=1, collate_fn=stream.collate), 4, 1) as run:
        assert len(rows_of(run, epochs=2)) == 4
    assert caplog.text.count("short batch of 2 rows") == 1
    assert "because the collate_fn is a method of a stream" in caplog.text


def test_the_warning_on_dropped_rows_counts_those_of_all_workers_and_gives_its_cause(caplog):
    with rehearse(DataLoader(Listed([range(6), range(10, 17)]), 4, num_workers=2, drop_last=True), 4, 1) as run:
        rows_of(run, epochs=1)
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "2 short batches of 5 rows in all" in warning
    assert "because the loader has drop_last=True" in warning


@pytest.mark.parametrize("collate", [default_collate, own_collate])
@pytest.mark.parametrize(("sizes", "size"), [([0, 0, 7], 3), ([1, 1, 7], 4)])
def test_no_row_is_lost_behind_workers_that_have_few(sizes, size, collate):
    lists = [range(100 * worker, 100 * worker + count) for worker, count in enumerate(sizes)]

    def make():
        return DataLoader(Listed(lists), size, num_workers=3, collate_fn=collate)

    with rehearse(make(), size, 1) as run:
        steps = rows_of(run, max_steps=sum(sizes))
    assert Counter(itertools.chain(*steps)) == dict.fromkeys(itertools.chain(*lists), size)
    for stop in (2, 3, 4):
        with rehearse(make(), size, 1) as run:
            run.load_state_dict(state_after(make(), stop, size=size, per_step=1))
            assert rows_of(run, max_steps=6) == steps[stop:6]


class OwnShuffle(IterableDataset):
    """As a sampler it gives indices. Its generator goes on from pass to pass."""

    def __init__(self, read):
        self.rng, self.read = random.Random(0), read

    def __iter__(self):
        return map(self.read, self.rng.sample(range(7), 7))


@pytest.mark.parametrize("make", [lambda: OwnShuffle(sample), lambda: DataLoader(Rows(7), 3, sampler=OwnShuffle(int))])
def test_a_source_with_a_private_generator_resumes_at_a_straddling_batch(make):
    assert dpd.check_resume(make, 3, epochs=4, **FIELDS).steps == 10


class Growing(RowStream):
    def __iter__(self):
        return ({**sample(row), "x": torch.zeros(1 + self.epoch)} for row in self.rows)


class Counting:
    """A `collate_fn` with a state, which therefore runs only when its batch is taken."""

    def __call__(self, samples):
        return default_collate(samples)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def until_error(source, size, message):
    """The steps before an error that matches `message`, and the state after the last of them."""
    steps, states = [], []

    def train(run):
        for _, ((inputs, _),) in run.steps(max_steps=9):
            steps.append(inputs[1].tolist())
            states.append(run.state_dict())

    with rehearse(source, size, 1) as run, pytest.raises(dpd.DataError, match=message):
        train(run)
    return steps, states[-1]


@pytest.mark.parametrize("settings", [None, {"num_workers": 1, "collate_fn": own_collate}, {"collate_fn": Counting()}])
def test_passes_that_cannot_share_a_batch_are_refused_and_go_on_with_the_remedy(settings):
    source = Growing(range(7)) if settings is None else DataLoader(Growing(range(7)), 3, **settings)
    steps, state = until_error(source, 3, r"drop_last=True.*collation failed")
    with rehearse(DataLoader(Growing(range(7)), 3, drop_last=True, **settings or {}), 3, 1) as run:
        # With such a collator the state has digests of samples, and so of the batch that no longer comes.
        has_state = isinstance(getattr(source, "collate_fn", None), Counting)
        run.load_state_dict(state, on_mismatch="continue" if has_state else "raise")
        assert steps + rows_of(run, epochs=3) == [[0, 1, 2], [3, 4, 5]] * 3


@pytest.mark.parametrize(
    ("lists", "bad", "message"),
    [
        ([range(10)], [8, 9, 0, 1], "batch 0 of pass 1, to be joined with the last rows of pass 0.*drop_last=True"),
        ([range(10)], [2, 3, 4, 5], "batch 1 of pass 1.*joined from the rows of short batches"),
        ([range(6), range(10, 17)], [4, 5, 14, 15], "batch 3 of pass 0.*joined from the rows of short batches"),
    ],
)
def test_a_joined_batch_that_fails_is_an_error_and_comes_after_a_resume(lists, bad, message):
    def make(bad=None):
        def collate(samples):
            if [held["row"] for held in samples] == bad:
                raise OSError("transient")
            return default_collate(samples)

        return DataLoader(Listed(lists), 4, num_workers=2 if len(lists) > 1 else 0, collate_fn=collate)

    steps, state = until_error(make(bad), 4, f"{message}.*transient")
    with rehearse(make(), 4, 1) as run:
        run.load_state_dict(state)
        assert rows_of(run, max_steps=len(steps) + 1) == [bad]


@pytest.mark.parametrize("fault", ["in the look-ahead", "in the digest"])
def test_a_batch_that_was_read_but_never_given_comes_after_a_resume(fault):
    class Unreadable(dict):
        def __iter__(self):
            raise OSError("transient")

        items = keys = __iter__

    def batches(fault=None):
        for rows in ([0, 1], [2, 3], [4], [5, 6]):
            if rows == [5, 6] and fault == "in the look-ahead":
                raise OSError("transient")
            batch = default_collate([sample(row) for row in rows])
            yield {**batch, "more": Unreadable()} if rows == [4] and fault == "in the digest" else batch

    steps, state = until_error(lambda: batches(fault), 2, "transient")
    assert steps == [[0, 1], [2, 3]]
    assert state["source"]["mark"][:2] == [0, 2]


def test_an_error_in_opening_the_next_pass_names_that_pass():
    class Once(RowStream):
        def __iter__(self):
            if self.epoch:
                raise FileNotFoundError("epoch_1.jsonl")
            return super().__iter__()

    until_error(Once(range(6)), 4, r"batch 0 of pass 1, to be joined.*drop_last=True.*epoch_1\.jsonl")


def test_an_iterator_with_leftovers_ends_its_one_epoch_without_an_error():
    with rehearse(map(sample, range(7)), 3, 1, item="sample") as run:
        assert rows_of(run, epochs=1) == [[0, 1, 2], [3, 4, 5]]


def test_samples_that_cannot_be_pickled_are_dropped_with_a_warning(caplog):
    def call_each(samples):
        return default_collate([held() for held in samples])

    class Unsendable(IterableDataset):
        def __iter__(self):
            return (lambda row=row: sample(row) for row in range(10))

    with rehearse(DataLoader(Unsendable(), 4, collate_fn=call_each), 4, 1) as run:
        assert rows_of(run, max_steps=3) == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert "short batch of 2 rows" in caplog.text
    assert "because its samples can't be copied and pickled" in caplog.text


class Images(IterableDataset):
    """Each item could be one image with 4 channels, or a batch of 4."""

    def __iter__(self):
        return ({"x": torch.full((4, 8, 8), float(row)), "y": torch.zeros(4, 8, 8)} for row in range(8))


@pytest.mark.parametrize(("item", "shape"), [("sample", (4, 4, 8, 8)), ("micro_batch", (4, 8, 8))])
def test_items_that_could_be_samples_or_batches_have_to_be_declared(item, shape):
    with rehearse(Images(), 4, inputs="x", labels="y") as run:
        with pytest.raises(dpd.DataError, match='item="sample", or item="micro_batch"'):
            next(run.steps())
    with rehearse(Images(), 4, inputs="x", labels="y", item=item) as run:
        _, batches = next(run.steps())
    assert [inputs.shape for inputs, _ in batches] == [shape] * 2


@pytest.mark.parametrize("make", [list, lambda samples: lambda: (held for held in samples)])
def test_any_stream_may_be_declared_to_give_samples(make):
    report = dpd.check_resume(lambda: make([sample(row) for row in range(5)]), 2, item="sample", epochs=2, **FIELDS)
    assert report.steps == 5


@pytest.mark.parametrize(
    ("source", "item", "message"),
    [
        (RowStream(range(8)), "micro_batch", 'pass item="sample"'),
        (DataLoader(RowStream(range(8)), batch_size=None), "sample", "Give it a batch_size"),
    ],
)
def test_a_declaration_that_the_source_contradicts_is_refused(source, item, message):
    with pytest.raises(dpd.DataError, match=message), rehearse(source, item=item) as run:
        next(run.steps())
