"""Bad sources and options are refused at once."""

import pytest
from simulation import rehearse
from torch.utils.data import DataLoader
from toys import Rows, RowStream

import ds_pipeline_data as dpd


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Rows(0), {}, "is empty"),
        (Rows(2**62 + 1), {}, r"limit is 2\*\*62"),
        (DataLoader(Rows(8), 4), {}, "batch_size=4.*per_gpu is 2"),
        (DataLoader(Rows(8), 2), {"shuffle": True}, "bare Dataset"),
        (None, {}, "None on a rank that reads"),
        ("train.txt", {}, "is a str"),
        (Rows(8), {"shards": 4}, "function of the shard"),
        (Rows(8), {"on_error": "ignore"}, "'raise' or 'skip'"),
        (RowStream([1]), {"on_error": "skip"}, "stream.*can't skip"),
        (Rows(8), {"seed": 1.5}, "whole number"),
        (Rows(8), {"inputs": None}, "without inputs="),
        (Rows(8), {"pad": ["x"]}, "must map fields"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, message):
    with pytest.raises(dpd.DataError, match=message):
        rehearse(source, **options)
