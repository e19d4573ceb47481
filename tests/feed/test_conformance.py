"""`check_resume` finds a source that can't be reproduced."""

import os

import pytest
import torch
from toys import FIELDS, Rows, sample

import ds_pipeline_data as dpd


def test_check_resume_catches_noise_that_we_cannot_seed():
    class Clocked(Rows):
        def __getitem__(self, row):
            return {**sample(row), "x": torch.tensor([float(os.urandom(1)[0])] * 6)}

    with pytest.raises(dpd.ResumeError, match="step 1 differs"):
        dpd.check_resume(lambda: Clocked(8), micro_batch_size=4, **FIELDS)
