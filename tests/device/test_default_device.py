"""After `torch.set_default_device`, data and weights are what they are without it. "meta" stands in for a GPU."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler
from toy_models import config_of, saved_model
from toy_text import ragged_rows
from toys import FIELDS, Rows, RowStream

import ds_pipeline_data as dpd
from ds_pipeline_data.models import split_model
from ds_pipeline_data.models.weights.filling import FreshWeights, pretrained_weights
from ds_pipeline_data.serialization import Parcel, unpack

UNEVEN = ragged_rows(12)
WEIGHTED = WeightedRandomSampler([1.0] * 12, 12)
TEXT = {"inputs": "ids", "labels": "labels", "pad": {"ids": 0, "labels": -100}, "loss_terms": dpd.causal_lm_terms}
SOURCES = {
    "a dataset": (lambda: Rows(12, noisy=True), FIELDS),
    "workers": (lambda: DataLoader(Rows(12, noisy=True), 2, num_workers=1), FIELDS),
    "a sampler": (lambda: DataLoader(Rows(12), 2, sampler=RandomSampler(range(12), num_samples=20)), FIELDS),
    "a weighted sampler": (lambda: DataLoader(Rows(12), 2, sampler=WEIGHTED), FIELDS),
    "a stream": (lambda: DataLoader(RowStream(range(12), noisy=True), 2), FIELDS),
    "a stream's workers": (lambda: DataLoader(RowStream(range(12), noisy=True), 2, num_workers=1), FIELDS),
    "a mixture": (lambda: dpd.mix({"a": Rows(12), "b": RowStream(range(12))}, {"a": 1, "b": 1}), FIELDS),
    "prepare": (lambda: Rows(12), {**FIELDS, "prepare": lambda batch: {**batch, "x": torch.rand(2, 6)}}),
    "padding and the loss scale": (lambda: DataLoader(UNEVEN, 2), TEXT),
}


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def assert_same_on_any_default_device(make):
    expected = make()
    with default_device("meta"):
        found = make()
        assert torch.empty(1).is_meta
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=True)


@pytest.mark.parametrize("name", SOURCES)
def test_batches(name):
    make_source, options = SOURCES[name]

    def batches():
        with contextlib.closing(dpd.Rehearsal(make_source(), micro_batch_size=2, seed=0, **options)) as rehearsal:
            return [pairs for _step, pairs in rehearsal.steps(max_steps=4)]

    assert_same_on_any_default_device(batches)


def test_tensors_that_have_crossed_between_processes():
    parcel = Parcel()
    parcel.add([torch.ones(0, 3), torch.ones(3)])
    assert_same_on_any_default_device(lambda: unpack(parcel.skeletons[0], parcel.small, []))


def test_the_trial_fresh_and_pretrained_weights_and_the_skeletons_buffers(tmp_path):
    saved_model("llama", tmp_path)

    def tensors():
        split = split_model(config_of("llama"), packed=True)
        fills = [
            FreshWeights(split.skeleton, 0, torch.float32),
            pretrained_weights(split.skeleton, str(tmp_path), torch.float32),
        ]
        weights = [split.build(plan, fill).weights() for plan in split.plans for fill in fills]
        return weights, list(split.skeleton.model.buffers())

    assert_same_on_any_default_device(tensors)
