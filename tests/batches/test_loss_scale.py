"""The scale that turns a mean of micro-batches into the mean of all terms."""

import pytest
import torch
from toy_batches import step_of

import ds_pipeline_data as dpd


def test_the_scale_makes_a_mean_of_micro_batches_the_mean_of_all_terms():
    labels = [torch.tensor(row).expand(2, 3) for row in ([5, 1, -100], [-100] * 3, [1, 2, 3])]
    logits = torch.randn(3, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    step = step_of(list(zip(logits, labels, strict=True)), 3, loss_terms=dpd.causal_lm_terms)
    expected = torch.nn.functional.cross_entropy(
        logits[:, :, :-1].reshape(-1, 8), torch.stack(labels)[..., 1:].flatten()
    )
    assert (sum(dpd.causal_lm_loss(*pair) for pair in step) / 3).item() == pytest.approx(expected.item())
    assert dpd.causal_lm_loss(*step_of([(logits[0], labels[1])], loss_terms=dpd.causal_lm_terms)[0]) == 0
