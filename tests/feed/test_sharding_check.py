"""The check that replicas hold the same data, or different data, as was claimed."""

import os

import pytest
import torch
from simulation import Readers
from torch.utils.data import (
    DataLoader,
    Subset,
)
from toys import Rows, RowStream, sample

import ds_pipeline_data as dpd


def test_replicas_that_hold_different_datasets_are_told_from_those_with_private_noise():
    class PrivateNoise(Rows):
        def __getitem__(self, row):
            return {**sample(row), "x": torch.tensor(list(os.urandom(8))), "host": id(self)}

    with Readers(lambda replica: Rows(8, first=replica * 8), 2) as readers:
        with pytest.raises(dpd.DataError, match="hold different data"):
            readers.steps(1)
    with Readers(lambda _: PrivateNoise(8), 2) as readers:
        assert readers.rows(1) == list(range(8))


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


# Shards that show their split only by their lengths

PARTS = {
    "sampler": lambda dataset, rows: DataLoader(dataset, 2, sampler=rows),
    "Subset": Subset,
    "Subset in a loader": lambda dataset, rows: DataLoader(Subset(dataset, rows), 2, shuffle=True),
}


@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize(("stages", "replicas"), [(2, 1), (2, 2), (3, 2), (2, 3)])
def test_one_global_ranks_part_is_refused_and_a_replicas_part_works(kind, stages, replicas):
    def split_into(count, rows):
        return lambda replica: PARTS[kind](Rows(rows), range(replica, rows, count))

    for rows in range(48, 54):
        with pytest.raises(dpd.DataError, match=f"of {rows} rows, as if .* Split them into {replicas} parts"):
            Readers(split_into(stages * replicas, rows), replicas, stages=stages, sharded=True)
    with Readers(split_into(replicas, 48), replicas, stages=stages, sharded=True) as readers:
        assert sorted(readers.rows(12 // replicas)) == list(range(48))


@pytest.mark.parametrize("kind", PARTS)
def test_a_subset_that_is_meant_is_let_be(kind):
    with Readers(lambda replica: PARTS[kind](Rows(48), range(replica, 40, 2)), 2, sharded=True) as readers:
        assert sorted(readers.rows(5)) == list(range(40))
    # Half of the rows on 2 stages looks like a split by global rank, unless it is chosen first.
    half = Subset(Rows(48), range(24))
    with Readers(lambda replica: PARTS[kind](half, range(replica, 24, 2)), 2, sharded=True) as readers:
        assert sorted(readers.rows(3)) == list(range(24))


class SizedStream(RowStream):
    def __init__(self, rows, length):
        super().__init__(rows)
        self.length = length

    def __len__(self):
        return self.length


@pytest.mark.parametrize("load", [lambda stream: stream, lambda stream: DataLoader(stream, 2)])
def test_a_stream_that_gives_one_global_ranks_part_of_its_length_is_refused(load):
    def split_into(count, length):
        return lambda replica: load(SizedStream(range(replica, 42, count), length))

    with Readers(split_into(4, 42), 2, sharded=True) as readers:
        with pytest.raises(dpd.DataError, match="gives 11 of 42 rows, as if they were split by global rank"):
            readers.steps(4)
    for count, length in [(2, 42), (2, 21), (4, 11)]:
        with Readers(split_into(count, length), 2, sharded=True) as readers:
            assert {row % count for row in readers.rows(8)} == {0, 1}


def test_a_stream_that_begins_again_in_its_iter_gives_each_row_once():
    class OwnIterator(RowStream):
        def __iter__(self):
            self.left = list(self.rows)
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return sample(self.left.pop(0))

    with Readers(lambda _: OwnIterator(range(8)), sharded=False) as readers:
        assert readers.rows(2) == list(range(8))
