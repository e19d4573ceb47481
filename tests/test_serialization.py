"""Tensors as bytes, and back."""

import pytest
import torch

from ds_pipeline_data.serialization import LARGE_BYTES, Parcel, unpack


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
