"""The length of an epoch, without an engine."""

import pytest
from torch.utils.data import DataLoader, DistributedSampler
from toys import Rows, RowStream

import ds_pipeline_data as dpd


def test_steps_per_epoch_needs_no_engine():
    assert dpd.steps_per_epoch(Rows(10), 4) == dpd.steps_per_epoch(lambda: Rows(12), 4) == 3
    assert dpd.steps_per_epoch(DataLoader(Rows(10), 2, sampler=DistributedSampler(Rows(10), 4, 0)), 4) == 3
    assert dpd.steps_per_epoch(DataLoader(Rows(99), 2, sampler=range(9)), 4) == 2
    for source, message in [(RowStream([1]), "can't be known"), (dpd.mix({"a": Rows(1)}, {"a": 1}), "no epochs")]:
        with pytest.raises(dpd.DataError, match=message):
            dpd.steps_per_epoch(source, 4)
