"""Sources that each replica splits for itself, and fixed shards."""

import random
from collections import Counter

import pytest
from datasets.distributed import split_dataset_by_node
from resumes import resumes
from simulation import Readers
from torch.utils.data import (
    DataLoader,
    default_collate,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from toy_sources import noisy
from toys import Rows, RowStream, hub_stream, sample

import ds_pipeline_data as dpd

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


def shuffled_hub_shard(workers):
    def open_shard(shard):
        stream = hub_stream(40, 4).shard(shard.count, shard.index).shuffle(seed=0, buffer_size=8)
        return DataLoader(stream, 2, num_workers=workers)

    return lambda _: open_shard


def test_a_shuffled_hugging_face_shard_keeps_its_order_whatever_its_share_of_the_workers():
    with (
        Readers(shuffled_hub_shard(1), replicas=1, per_step=2, shards=2) as one,
        Readers(shuffled_hub_shard(1), replicas=2, per_step=1, shards=2) as two,
    ):
        assert one.steps(4) == two.steps(4)


def test_a_hugging_face_shard_that_was_saved_without_a_worker_goes_on_without_one():
    with Readers(shuffled_hub_shard(0), shards=2) as first:
        first.steps(2)
        with Readers(shuffled_hub_shard(1), shards=2, state=first.state()) as resumed:
            assert resumed.steps(3) == first.steps(3)
