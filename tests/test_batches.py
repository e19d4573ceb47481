"""From a loader's batch to the engine's pair."""

from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from transformers import BatchEncoding

import ds_pipeline_data as dpd
from ds_pipeline_data.batches.fields import FieldSelector
from ds_pipeline_data.batches.shapes import Shapes, require_one_shape
from ds_pipeline_data.serialization import LARGE_BYTES, Parcel, unpack

A, B, C, Y = (torch.full((2, 3), value) for value in range(4))
Named = namedtuple("Named", "a y")


@dataclass
class Record:
    a: torch.Tensor
    inner: dict


def step_of(source, per_step=1, **options):
    with closing(dpd.Rehearsal(source, micro_batch_size=2, micro_batches=per_step, **options)) as run:
        return next(run.steps(max_steps=1))[1]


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


@given(st.lists(st.integers(1, 12), min_size=6, max_size=6), st.sampled_from(["left", "right"]), st.integers(1, 8))
def test_uneven_rows_are_padded_to_the_steps_longest(lengths, side, multiple):
    rows = [{"ids": torch.arange(1, length + 1)} for length in lengths]
    options = {"pad": {"ids": 0, "labels": -100}, "pad_side": side, "pad_multiple": multiple}
    step = step_of(DataLoader(rows, 2), 3, inputs="ids", labels="ids", **options)
    width = -(-max(lengths) // multiple) * multiple
    for half, fill in enumerate([0, -100]):
        for length, row in zip(lengths, torch.cat([pair[half] for pair in step]).tolist(), strict=True):
            real, filling = list(range(1, length + 1)), [fill] * (width - length)
            assert row == (filling + real if side == "left" else real + filling)


def test_uneven_rows_without_pad_name_the_field_and_the_rows():
    rows = [{"ids": torch.zeros(length), "mask": torch.zeros(length)} for length in (5, 9)]
    with pytest.raises(dpd.DataError, match=r"'ids' is float32\[9\] in row 1 but float32\[5\] in row 0.*pad="):
        step_of(DataLoader(rows, 2), inputs="ids")
    with pytest.raises(dpd.DataError, match=r"'mask' is rows of.*Add it to pad="):
        step_of(DataLoader(rows, 2), inputs=("ids", "mask"), pad={"ids": 0})


def test_only_the_shapes_of_inputs_that_are_not_varying_must_agree():
    def shapes(varying):
        fields = FieldSelector(("ids", "frames"), "y", None, {}, varying)
        batches = [fields.make({"ids": A, "frames": torch.zeros(2, n), "y": torch.zeros(n)}, 0, True) for n in (5, 9)]
        require_one_shape(batches)
        return Shapes.of(batches[0])

    assert shapes(["frames"]).names == ("ids",)
    with pytest.raises(
        dpd.DataError, match=r"'frames' is float32\[2, 5\].*float32\[2, 9\].*pad=.*dynamic_shape.*varying"
    ):
        shapes([])


def test_the_scale_makes_a_mean_of_micro_batches_the_mean_of_all_terms():
    labels = [torch.tensor(row).expand(2, 3) for row in ([5, 1, -100], [-100] * 3, [1, 2, 3])]
    logits = torch.randn(3, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    step = step_of(list(zip(logits, labels, strict=True)), 3, loss_terms=dpd.causal_lm_terms)
    expected = torch.nn.functional.cross_entropy(
        logits[:, :, :-1].reshape(-1, 8), torch.stack(labels)[..., 1:].flatten()
    )
    assert (sum(dpd.causal_lm_loss(*pair) for pair in step) / 3).item() == pytest.approx(expected.item())
    assert dpd.causal_lm_loss(*step_of([(logits[0], labels[1])], loss_terms=dpd.causal_lm_terms)[0]) == 0


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.float64, torch.complex64]
)
def test_tensors_cross_in_a_parcel_unchanged(dtype):
    tensors = [
        torch.tensor(1),
        torch.zeros(0, 3),
        torch.arange(6).view(2, 3).t(),
        torch.ones(3),
        torch.ones(LARGE_BYTES),
    ]
    parcel = Parcel()
    parcel.add({"text": "stays", "tensors": [tensor.to(dtype) for tensor in tensors]})
    arrived = unpack(parcel.skeletons[0], parcel.small, parcel.large)
    assert (arrived["text"], len(parcel.large)) == ("stays", 1)
    torch.testing.assert_close(arrived["tensors"], [tensor.to(dtype) for tensor in tensors])
