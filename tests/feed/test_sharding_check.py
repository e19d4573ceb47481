"""The check that replicas hold the same data, or different data, as was claimed."""

import os

import pytest
import torch
from simulation import Readers
from torch.utils.data import (
    DataLoader,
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
