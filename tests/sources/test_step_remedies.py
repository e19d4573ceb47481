"""What the errors about whole steps of map-style data say to do is right."""

import pytest
from simulation import Readers
from torch.utils.data import DataLoader, DistributedSampler, Subset, default_collate
from toys import Rows, RowStream, sample

import ds_pipeline_data as dpd


class OwnOrder(DistributedSampler):
    pass


def sampled(size):
    return DataLoader(Rows(80), size, sampler=OwnOrder(Rows(80), 1, 0))


@pytest.mark.parametrize("loader", [sampled, lambda size: DataLoader(RowStream(range(80)), size)])
def test_both_remedies_for_another_batch_size_go_on_with_the_next_row(loader, caplog):
    def job(replicas, size):
        return Readers(lambda _: loader(size), replicas, per_step=size // 2, item="step", sharded=False)

    with job(2, 4) as first:
        first.steps(3)
        state = first.state()
        expected = first.rows(2)
    with job(1, 8) as larger:
        with pytest.raises(dpd.ResumeError, match=r"set it back.*gradient_accumulation_steps as they were.*continue"):
            larger.load(state)
        larger.load(state, on_mismatch="continue")
        assert larger.rows(2) == expected
    assert "Continuing after sample 24 of pass 0, of which 24 were trained on" in caplog.text
    assert "CHANGED" not in caplog.text
    with job(1, 4) as set_back:
        set_back.load(state)
        assert sorted(set_back.rows(4)) == sorted(expected)


def test_a_batch_size_that_does_not_divide_the_samples_repeats_a_few_and_says_so(caplog):
    with Readers(lambda _: DataLoader(RowStream(range(80)), 2), sharded=False) as first:
        first.steps(2)
        state = first.state()
    with Readers(lambda _: DataLoader(RowStream(range(80)), 3), size=3, sharded=False) as resumed:
        resumed.load(state, on_mismatch="continue")
        assert resumed.rows(1) == sorted(int(held["row"]) for held in list(RowStream(range(80)))[6:12])
    assert "after sample 6 of pass 0, of which 8 were" in caplog.text


def test_a_bare_dataset_of_steps_is_told_to_go_into_a_loader():
    rows = [range(4), range(4, 10), range(10, 15), range(15, 22)]
    steps = Subset([default_collate([sample(row) for row in step]) for step in rows], range(4))
    with Readers(lambda _: steps, item="step", dynamic_shape=True) as bare:
        with pytest.raises(dpd.DataError, match=r"whole step, pass DataLoader\(dataset, batch_size=None\)"):
            bare.steps(1)
    with Readers(lambda _: DataLoader(steps, batch_size=None), item="step", dynamic_shape=True) as mended:
        assert mended.rows(4) == list(range(22))
