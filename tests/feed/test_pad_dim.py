"""`pad_dim=`, against torch's `pad_sequence`."""

from contextlib import closing

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import ds_pipeline_data as dpd

ROWS = [
    {"frames": torch.rand(length, 3) + 1, "labels": torch.full((length,), row)}
    for row, length in enumerate([5, 2, 7, 7, 1, 4, 3, 6])
]
PAD = {"inputs": "frames", "labels": "labels", "pad": {"frames": 0, "labels": -100}}


def first_step(source=None, size=2, **options):
    source = DataLoader(ROWS, size) if source is None else source
    with closing(dpd.Rehearsal(source, size, 8 // size, **{**PAD, **options})) as run:
        return next(run.steps())


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dims", [{"frames": 0}, {"inputs": -2, "labels": 0}])
def test_frames_are_padded_along_time(dims, side, size):
    step, batches = first_step(size=size, pad_dim=dims, pad_side=side)
    expected = pad_sequence([row["frames"] for row in ROWS], batch_first=True, padding_side=side)
    assert torch.equal(torch.cat([frames for frames, _ in batches]), expected)
    assert step.padding_share == 1 - 35 / 56


def padded(rows):
    fills = PAD["pad"]
    return {name: pad_sequence([row[name] for row in rows], True, fill) for name, fill in fills.items()}


@pytest.mark.parametrize("collate", [None, padded])
def test_regrouping_goes_by_that_dimension(collate):
    _, batches = first_step(DataLoader(ROWS, 2, collate_fn=collate), pad_dim={"frames": 0}, regroup=True)
    assert sorted(frames.shape[1] for frames, _ in batches) == [2, 4, 6, 7]
    for frames, labels in batches:
        rows = [ROWS[number] for number in labels[:, 0]]
        assert torch.equal(frames, padded(rows)["frames"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give the field the dimension 0 in pad_dim="),
        (
            {"pad_dim": {"frames": 1}},
            r"differ in their dimension 0, but 1 is the one that is padded. Pass pad_dim=\{'frames': 0\}",
        ),
        ({"pad_dim": {"frames": 2}}, "the dimension 2, but its rows have 2"),
        ({"pad_dim": {"frame": 0}}, r"pad_dim= names \['frame'\]"),
        ({"pad_dim": {"frames": 0}, "pad": {"labels": -100}}, "pad_dim= names 'frames', which pad= doesn't"),
        ({"pad_dim": {"frames": (0, 1)}}, "one dimension of a row"),
        ({"pad_dim": {"frames": 0}, "pad": None}, "does nothing without pad="),
        ({"pad": None}, "give the field the dimension 0 in pad_dim="),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(dpd.DataError, match=message):
        first_step(**options)
