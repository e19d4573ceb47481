"""Skipped steps, through loads, restarts, peeks and failures."""

import pytest
from simulation import Readers
from torch.utils.data import (
    DataLoader,
)
from toy_sources import batches
from toys import Rows, RowStream, sample

import ds_pipeline_data as dpd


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


def test_a_peek_past_skipped_steps_reads_a_stream_only_once():
    with Readers(lambda _: iter(batches(40)), sharded=False) as readers:
        readers.steps(1)
        readers.skip_steps(2, 3)
        assert [held[0] for held in readers.peek(0)] == [12, 13]
        assert readers.rows(1) == [12, 13, 14, 15]


def test_a_range_that_is_named_again_after_going_back_takes_the_place_of_the_first():
    with Readers(lambda _: DataLoader(Rows(99), 2)) as readers:
        start = readers.state()
        readers.skip_steps(1, 1)
        readers.steps(2)
        for _ in range(2):
            readers.load(start)
            readers.skip_steps(1, 2)
            assert readers.rows(1) == [8, 9, 10, 11]
