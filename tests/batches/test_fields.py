"""From a loader's batch to the engine's pair."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from toy_batches import A, B, C, Y, step_of
from transformers import BatchEncoding

import ds_pipeline_data as dpd

Named = namedtuple("Named", "a y")


@dataclass
class Record:
    a: torch.Tensor
    inner: dict


def codes(half):
    return tuple(map(codes, half)) if type(half) is tuple else None if half is None else int(half.flatten()[0])


@pytest.mark.parametrize(
    ("batch", "options", "expected"),
    [
        ((A, Y), {}, (0, 3)),
        ([[A, B], Y], {}, ((0, 1), 3)),
        ((A, None), {}, (0, None)),
        ((A, B, Y, C), {"inputs": (0, 1, 2, 3), "labels": 2}, ((0, 1, 3, 2), 3)),
        ([[A, B], Y], {"inputs": ("0.1", "0.0"), "labels": (-1,)}, ((1, 0), (3,))),
        ({"a": A, "text": ["x", "y"]}, {"inputs": "a"}, (0, None)),
        ({"in": {"a": A, "b": B}, "y": Y}, {"inputs": ["in.b", "in.a"], "labels": "y"}, ((1, 0), 3)),
        ({"in.a": B, "in": {"a": A}}, {"inputs": "in.a"}, (1, None)),
        (BatchEncoding({"input_ids": A, "labels": Y}), {"inputs": "input_ids", "labels": "labels"}, (0, 3)),
        (Record(A, {"y": Y}), {"inputs": "a", "labels": "inner.y"}, (0, 3)),
        (Named(A, Y), {"inputs": "y", "labels": 0}, (3, 0)),
        ((A.numpy()[::-1], Y.numpy().astype(">i4")), {}, (0, 3)),
        (
            {"a": A},
            {"inputs": lambda batch: (batch["a"] + 1, batch["a"]), "labels": lambda batch: batch["a"] + 3},
            ((1, 0), 3),
        ),
        (A, {"prepare": lambda batch: (batch + 2, batch + 3)}, (2, 3)),
    ],
)
def test_every_structure_maps_to_the_engines_pair(batch, options, expected):
    assert codes(step_of([batch], **options)[0]) == expected


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ((A, B, Y, C), {}, r"(?s)tuple of 4.*drop the last 2.*inputs=\(0, 1, 2\), labels=3.*0: int64\[2, 3\]"),
        (A, {}, r"(?s)bare tensor.*first two rows.*int64\[2, 3\]"),
        ({"ids": A, "labels": Y}, {}, r"(?s)dict.*inputs='ids', labels='labels'.*ids: int64"),
        (({"a": A}, Y), {}, r"(?s)'0' is dict.*\('0.a',\).*0.a: int64"),
        (((A, None), Y), {}, r"(?s)'0.1' is None.*Leave it out.*0.1: None"),
        (((A, "text"), Y), {}, "'0.1' is str"),
        (((A, (B, C)), Y), {}, r"'0.1' is tuple of 2.*'0.1.0', '0.1.1'"),
        ((A, (Y, None)), {}, "'1.1' is None"),
        ((A, {"y": Y}), {}, r"'1' is dict.*'1.y'"),
        (((), Y), {}, "inputs are empty"),
        ({"a": A, "name": ["x", "y"]}, {"inputs": ("a", "name")}, r"(?s)'name' is list of 2.*a: int64"),
        ({"a": A, "y": None}, {"inputs": "a", "labels": "y"}, "'y' is None"),
        ({"a": A, "y": Y}, {"inputs": "b"}, r"(?s)names 'b', which the batch lacks.*a: int64.*y: int64"),
        ({"a": np.array(["x"])}, {"inputs": "a"}, "'a' is <U1"),
        ({"a": A.to_sparse()}, {"inputs": "a"}, "dense tensor"),
        ({"ids": list(torch.zeros(5, 2))}, {"inputs": "ids"}, "list of 5 tensors.*with_format"),
        ({"a": A}, {"inputs": "a", "prepare": lambda batch: None}, "prepare returned None"),
        ({"a": A}, {"inputs": lambda batch: batch["b"]}, r"(?s)KeyError: 'b'.*Traceback"),
        ({"a": A}, {"inputs": "a", "pad": {"b": 0}}, r"pad= names \['b'\].*\['a'\]"),
        ({"a": A[0]}, {"inputs": "a", "pad": {"a": 0}}, "last dimension is its rows"),
        ({"a": A.byte()}, {"inputs": "a", "pad": {"a": -100}, "pad_multiple": 8}, "uint8 can't hold"),
        ((A, Y), {"loss_terms": lambda labels: labels}, "one finite number"),
        ((A, None), {"loss_terms": len}, "none are selected"),
    ],
)
def test_what_the_engine_would_mishandle_is_refused_with_the_structure_and_the_remedy(batch, options, message):
    with pytest.raises(dpd.DataError, match=message):
        step_of([batch], **options)


def test_what_is_held_is_contiguous_and_has_no_gradient():
    ((inputs, _),) = step_of([(torch.ones(3, 2, requires_grad=True).t(), Y)])
    assert inputs.is_contiguous()
    assert not inputs.requires_grad
