"""Faults that were once silent, each with its right value, and with the other cases of its kind."""

import itertools
import json
import os
import random
import signal
import time

import pytest
import torch
from simulation import Readers, rehearse, rows_of, state_after
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import FIELDS, Rows, RowStream, StatefulRowStream, hub_stream, sample

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer
from ds_pipeline_data.signals import InstalledHandler

CHANGED = "THE DATA HAS CHANGED"


def resumes(make, positions, steps, **options):
    """An uninterrupted run's steps, and for each position its state and the steps that a fresh job gives from there."""
    with Readers(make, **options) as whole:
        expected, states = [], {}
        for position in range(steps):
            if position in positions:
                states[position] = whole.state()
            expected += whole.steps(1)
    found = {}
    for position, state in states.items():
        with Readers(make, state=state, **options) as resumed:
            found[position] = resumed.steps(steps - position)
    return expected, states, found


# A worker's seeds


class UnevenWorkers(IterableDataset):
    """Two workers hold 10 and 100 rows, and every 25th row draws."""

    position = 0

    def rows(self):
        return [range(10), range(100, 200)][get_worker_info().id]

    def __iter__(self):
        for row in self.rows()[self.position :]:
            self.position += 1
            yield sample(row, noisy=row % 25 == 24)


class UnevenWorkersWithState(UnevenWorkers):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(
    ("dataset", "interval", "replays"),
    [(UnevenWorkersWithState, 1, False), (UnevenWorkersWithState, 3, False), (UnevenWorkers, 1, True)],
)
def test_workers_of_uneven_length_draw_the_same_after_a_resume(dataset, interval, replays, caplog):
    def make(_):
        return StatefulDataLoader(dataset(), 2, num_workers=2, snapshot_every_n_steps=interval)

    expected, _, found = resumes(make, range(3, 21, 3), 26, sharded=False)
    assert sum(held[1] != 0 for step in expected for held in step) == 3
    assert found == {position: expected[position:] for position in found}
    assert ("Replayed" in caplog.text) == replays


@pytest.mark.parametrize(("position", "replays"), [(2, False), (9, True)])
def test_a_snapshot_without_the_workers_counts_is_used_only_while_they_took_strict_turns(position, replays, caplog):
    def make(_):
        return StatefulDataLoader(UnevenWorkersWithState(), 2, num_workers=2)

    expected, states, _ = resumes(make, [position], 26, sharded=False)
    del states[position]["source"]["snapshot"]["worker_batches"]
    with Readers(make, state=states[position], sharded=False) as resumed:
        assert resumed.steps(26 - position) == expected[position:]
    assert ("Replayed" in caplog.text) == replays


def test_inexact_state_in_workers_leads_to_the_replay(caplog):
    def make(_):
        return StatefulDataLoader(hub_stream(120, 4).shuffle(seed=0, buffer_size=16), 2, num_workers=2)

    expected, _, found = resumes(make, range(2, 20, 3), 22, sharded=False)
    assert found == {position: expected[position:] for position in found}
    assert caplog.text.count("did not bring back") == len(found)


def test_own_state_in_workers_that_we_cannot_seed_is_used_with_a_warning(caplog):
    class Wrapper:
        def __init__(self):
            self.loader = StatefulDataLoader(StatefulRowStream(range(80)), 2, num_workers=1)
            self.state_dict, self.load_state_dict = self.loader.state_dict, self.loader.load_state_dict

        def __iter__(self):
            return iter(self.loader)

    expected, _, found = resumes(lambda _: Wrapper(), [3], 6, sharded=False)
    assert found[3] == expected[3:]
    assert "in workers that it starts itself" in caplog.text


def test_a_shard_behind_a_random_sampler_keeps_its_order_whatever_its_share_of_the_workers():
    def make(_):
        return lambda shard: StatefulDataLoader(Rows(40, first=100 * shard.index), 2, shuffle=True, num_workers=1)

    with Readers(make, 1, 2, 2, shards=2) as one, Readers(make, 2, 2, 1, shards=2) as two:
        assert one.steps(5) == two.steps(5)


def test_such_a_shard_that_was_saved_without_a_worker_goes_on_without_one():
    def make(workers):
        return lambda _: lambda shard: StatefulDataLoader(Rows(40), 2, shuffle=True, num_workers=workers)

    expected, states, _ = resumes(make(0), [2], 14, shards=1)
    with Readers(make(1), state=states[2], shards=1) as resumed:
        assert resumed.steps(12) == expected[2:]


# What a resume checks


def in_a_mixture(weight):
    return lambda source: dpd.mix({"main": Rows(500, first=5000), "rare": source}, {"main": 9, "rare": weight})


def weighted(dataset):
    return DataLoader(dataset, 2, sampler=WeightedRandomSampler(range(1, 41), 40))


PLACES = {
    "alone": lambda dataset: dataset,
    "in a rare part": in_a_mixture(1),
    "behind a sampler": weighted,
    "behind a sampler in a rare part": lambda dataset: in_a_mixture(1)(weighted(dataset)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 3)])
def test_other_content_or_another_length_is_noticed_at_every_position(place, before, after, caplog):
    def job(replicas, dataset, state=None):
        return Readers(lambda _: PLACES[place](dataset), replicas, state=state, sharded=False)

    with job(before, Rows(40, noisy=True)) as readers:
        for _ in range(20):
            readers.steps(1)
            state = readers.state()
            for first, warnings in [(0, 0), (700, 1)]:
                caplog.clear()
                job(after, Rows(40, noisy=True, first=first), state).close()
                assert caplog.text.count(CHANGED) == warnings
            with pytest.raises(dpd.ResumeError, match=r"40 samples.*41 samples"):
                job(after, Rows(41, noisy=True), state)


def test_a_part_of_weight_0_keeps_its_check_through_saves(caplog):
    state = state_after(in_a_mixture(1)(Rows(40)), 9)
    with rehearse(in_a_mixture(0)(Rows(40))) as run:
        run.load_state_dict(state)
        rows_of(run, max_steps=12)
        state = run.state_dict()
    assert CHANGED not in caplog.text
    with rehearse(in_a_mixture(1)(Rows(40, first=700))) as run:
        run.load_state_dict(state)
    assert CHANGED in caplog.text


@pytest.mark.parametrize("make", [lambda: Rows(40), lambda: weighted(Rows(40)), lambda: RowStream(range(40))])
def test_another_prepare_is_noticed_too(make, caplog):
    with rehearse(make(), prepare=lambda batch: {**batch, "x": -batch["x"]}) as run:
        run.load_state_dict(state_after(make(), 3))
    assert CHANGED in caplog.text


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


# Wrappers


class ByEpoch(Rows):
    def set_epoch(self, epoch):
        self.first = 100 * epoch


class StreamByEpoch(RowStream):
    def own_rows(self):
        return [100 * self.epoch + row for row in self.rows]


class Wrapped(Rows):
    def __init__(self, dataset):
        self.dataset, self.count = dataset, len(dataset)

    def __getitem__(self, row):
        return self.dataset[row]


def first_of_stack(samples):
    return default_collate([held["first"] if isinstance(held, dict) else held[0] for held in samples])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConcatDataset([ByEpoch(4)]),
        lambda: Subset(ConcatDataset([Subset(ByEpoch(9), range(4))]), range(4)),
        lambda: Wrapped(ByEpoch(4)),
        lambda: DataLoader(ConcatDataset([ByEpoch(4)]), 2, num_workers=2),
        lambda: DataLoader(ConcatDataset([ByEpoch(4)]), 2, sampler=range(4)),
        lambda: DataLoader(StackDataset(ByEpoch(4), Rows(4)), 2, collate_fn=first_of_stack),
        lambda: DataLoader(StackDataset(first=ByEpoch(4)), 2, collate_fn=first_of_stack),
        lambda: ChainDataset([StreamByEpoch(range(4))]),
        lambda: ChainDataset((StreamByEpoch(range(4)),)),
    ],
)
def test_set_epoch_reaches_a_dataset_inside_any_wrapper(make):
    with Readers(lambda _: make(), sharded=False) as readers:
        assert readers.rows(3) == [100 * epoch + row for epoch in range(3) for row in range(4)]


def test_a_stream_in_a_tuple_that_was_saved_without_hearing_its_epoch_goes_on_in_that_order():
    deaf = ChainDataset((RowStream(range(12)),))
    deaf.datasets[0].set_epoch = None
    with rehearse(deaf) as whole:
        expected = rows_of(whole, max_steps=12)
    state = state_after(deaf, 4)
    del state["source"]["walks_all_containers"]
    for stop in (8, 12):
        with rehearse(ChainDataset((RowStream(range(12)),))) as run:
            run.load_state_dict(state)
            assert rows_of(run, max_steps=stop) == expected[stop - 4 : stop]
            state = run.state_dict()


def test_a_dataset_is_told_its_epoch_again_after_another_reader_has_told_it_theirs():
    dataset = ByEpoch(12)
    with rehearse(dataset, shuffle=False) as training:
        rows_of(training, max_steps=3)
        state_after(dataset, 1)
        assert [row for step in rows_of(training, max_steps=6) for row in step] == list(range(100, 112))


# The check of sharding


@pytest.mark.parametrize("seed", [-1, 2**70])
@pytest.mark.parametrize("load", [lambda dataset: dataset, lambda dataset: DataLoader(dataset, 2, sampler=range(8))])
def test_any_seed_leaves_the_check_on(seed, load):
    with Readers(lambda replica: load(Rows(8, first=8 * replica)), 2, seed=seed, sharded=False) as readers:
        with pytest.raises(dpd.DataError, match="hold different data"):
            readers.steps(1)
    with Readers(lambda _: load(Rows(8)), 2, seed=seed, sharded=True) as readers:
        with pytest.raises(dpd.DataError, match="begin with the same data"):
            readers.steps(1)


class BadStart(Rows):
    def __getitem__(self, row):
        if row < 5:
            raise OSError("a torn file")
        return super().__getitem__(row)


@pytest.mark.parametrize("load", [DataLoader, lambda dataset, size: DataLoader(dataset, size, sampler=range(40))])
@pytest.mark.parametrize(("apart", "sharded", "message"), [(40, False, "different data"), (0, True, "the same data")])
def test_rows_that_cannot_be_read_leave_the_check_on(load, apart, sharded, message):
    def make(replica):
        return load(BadStart(40, first=apart * replica), 2)

    with Readers(make, 2, sharded=sharded, on_error="skip") as readers, pytest.raises(dpd.DataError, match=message):
        readers.steps(1)


def test_a_check_that_finds_nothing_to_read_says_so(caplog):
    with Readers(lambda _: BadStart(4), 2) as readers, pytest.raises(dpd.DataError, match="a torn file"):
        readers.steps(1)
    assert "could not be checked" in caplog.text


def test_shards_that_are_the_same_are_refused_again_on_a_second_try_and_from_a_first_state():
    with Readers(lambda _: RowStream(range(16)), 2, sharded=True) as readers:
        for _ in range(2):
            with pytest.raises(dpd.DataError, match="begin with the same data"):
                readers.steps(1)
            readers.load(readers.state())


# Skipped steps


@pytest.mark.parametrize("sampler", [None, range(99)])
def test_skipped_steps_stay_skipped_after_going_back(sampler):
    with Readers(lambda _: DataLoader(Rows(99), 2, sampler=sampler), sharded=False) as readers:
        readers.steps(2)
        at_2 = readers.state()
        readers.skip_steps(4, 4)
        expected = readers.rows(3)
        at_5 = readers.state()
        readers.load(at_2)
        assert readers.rows(3) == expected == [*range(8, 12), *range(16, 24)]
    with Readers(lambda _: DataLoader(Rows(99), 2, sampler=sampler), state=at_5, sharded=False) as later:
        later.load(at_2)
        assert later.rows(3) == expected


def test_steps_to_skip_outlive_a_restart():
    with Readers(lambda _: DataLoader(Rows(99), 2)) as readers:
        readers.steps(1)
        readers.skip_steps(3, 3)
        readers.restart()
        assert readers.rows(2) == [*range(4), *range(8, 12)]


def test_one_readers_peek_past_skipped_steps_moves_nothing():
    with Readers(lambda _: DataLoader(Rows(99), 2), 2, 2, 1) as readers:
        readers.skip_steps(1, 1)
        before = readers.state()
        assert [held[0] for held in readers.peek(0)] == [4, 5]
        assert readers.state()["source"]["position"] == before["source"]["position"] == 0
        readers.resize(2)
        assert readers.rows(1) == list(range(8, 16))


def test_a_skip_that_fails_halfway_is_made_whole_on_the_next_try():
    class Flaky(RowStream):
        broken = True

        def __iter__(self):
            for row in self.rows:
                if row == 18 and Flaky.broken:
                    raise OSError("a torn file")
                yield sample(row)

    with Readers(lambda _: Flaky(range(99)), sharded=False) as readers:
        readers.steps(1)
        readers.skip_steps(2, 6)
        with pytest.raises(dpd.DataError, match="a torn file"):
            readers.steps(1)
        Flaky.broken = False
        assert readers.rows(1) == list(range(24, 28))


# Samples that look like batches


@pytest.mark.parametrize("chained", [False, True])
def test_a_text_stream_whose_rows_are_as_long_as_a_micro_batch_is_batched(tmp_path, chained):
    (tmp_path / "a.txt").write_text("some words to read\n" * 20)
    stream = TextStream(CorpusSpec(str(tmp_path / "a.txt"), streaming=True), load_tokenizer("bytes"), 8)
    with rehearse(ChainDataset([stream]) if chained else stream, 8, inputs="input_ids", labels="labels") as run:
        _, batches = next(run.steps())
    assert [inputs.shape for inputs, _ in batches] == [(8, 8)] * 2


# A single source that becomes a part

SINGLE = {
    "dataset": lambda first: Rows(50, noisy=True, first=first),
    "sampler": lambda first: weighted(Rows(40, noisy=True, first=first)),
    "stream": lambda first: StatefulRowStream(range(first, first + 50), noisy=True),
    "shards": lambda first: lambda shard: RowStream(range(first + shard.index, first + 96, shard.count), noisy=True),
}


@pytest.mark.parametrize("kind", SINGLE)
def test_a_single_source_keeps_its_place_as_a_part_among_others_like_it(kind):
    options = {"shards": 4} if kind == "shards" else {"sharded": False}

    def mixture(_):
        return dpd.mix({"new": SINGLE[kind](1000), "old": SINGLE[kind](0)}, {"new": 1, "old": 1})

    with Readers(lambda _: SINGLE[kind](0), 1, 2, 1, **options) as whole:
        whole.steps(3)
        state = whole.state()
        following = [held for step in whole.steps(40) for held in step]
    found = []
    for replicas in (2, 1, 4):
        with Readers(mixture, replicas, 2, 4 // replicas, state=state, **options) as readers:
            found += [held for step in readers.steps(4) for held in step]
            state = readers.state()
    old = sorted(held for held in found if held[0] < 1000)
    assert len(found) // 3 < len(old) < len(found)
    assert old == sorted(following[: len(old)])


def test_the_rows_of_steps_before_and_after_it_became_a_part_can_be_looked_up():
    with rehearse(Rows(50)) as run:
        steps = rows_of(run, max_steps=3)
        state = run.state_dict()
    with rehearse(dpd.mix({"new": Rows(9, first=1000), "old": Rows(50)}, {"new": 1, "old": 1})) as run:
        run.load_state_dict(state)
        steps += rows_of(run, max_steps=9)
        state = json.loads(json.dumps(run.state_dict()))
    first_row = {"new": 1000, "old": 0}
    looked_up = [[first_row[found.source] + found.row for found in dpd.rows_of_step(state, n)] for n in range(1, 10)]
    assert looked_up == steps


def test_a_single_source_that_is_no_part_or_could_be_several_is_refused():
    state = state_after(Rows(50), 3)
    with rehearse(dpd.mix({"a": Rows(9), "b": RowStream(range(9))}, {"a": 1, "b": 1})) as run:
        with pytest.raises(dpd.ResumeError, match=r"none of this mixture's parts.*restart"):
            run.load_state_dict(state)
    with rehearse(dpd.mix({"a": Rows(50, first=100), "b": Rows(50, first=200)}, {"a": 1, "b": 1})) as run:
        with pytest.raises(dpd.ResumeError, match=r"any of the parts \['a', 'b'\]"):
            run.load_state_dict(state)


def test_shards_that_stopped_at_different_places_are_refused_where_replicas_could_not_share_them():
    def mixture(per):
        return lambda _: dpd.mix({"a": SINGLE["shards"](0), "b": SINGLE["shards"](1000)}, {"a": 1, "b": 1}, per=per)

    with Readers(mixture("step"), 1, 2, 1, shards=4) as readers:
        readers.steps(2)
        state = readers.state()
    with Readers(mixture("micro_batch"), 1, 2, 1, state=state, shards=4) as readers:
        readers.steps(1)
        state = readers.state()
    with pytest.raises(dpd.ResumeError, match="Resume on the number of replicas that saved"):
        Readers(mixture("micro_batch"), 2, 2, 1, state=state, shards=4)


# Signal handlers


def handlers():
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_signal_handlers_are_given_back_in_whatever_order_sources_are_closed(order):
    # Torch installs a handler of its own with its first workers, and keeps it.
    list(DataLoader([0], num_workers=1))
    before = handlers()
    sources = [DataLoader(Rows(8), 2, num_workers=1), DataLoader(RowStream(range(8)), 2, num_workers=1), Rows(8)]
    runs = [dpd.Rehearsal(source, 2, **FIELDS) for source in sources]
    for run in runs:
        next(run.steps())
    for index in order:
        assert signal.getsignal(signal.SIGURG) != before[signal.SIGURG]
        runs[index].close()
    assert handlers() == before


def test_they_are_given_back_when_a_source_is_refused():
    before = handlers()
    with pytest.raises(dpd.DataError):
        dpd.Rehearsal(Rows(0), 2)
    assert handlers() == before


def test_a_handler_that_the_program_has_installed_since_stays():
    def programs_own(*_):
        pass

    before = signal.getsignal(signal.SIGUSR2)
    ours = InstalledHandler(signal.SIGUSR2, lambda *_: random.random())
    signal.signal(signal.SIGUSR2, programs_own)
    ours.give_back()
    assert signal.signal(signal.SIGUSR2, before) is programs_own
