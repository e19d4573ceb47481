"""A function of each token's logits, in chunks, against autograd on the full logits."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import ds_pipeline_data as dpd
from ds_pipeline_data.batches import chunked_loss
from ds_pipeline_data.train.objectives import Outputs

VOCABULARY = 50


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CHUNK_LOGITS", 3 * VOCABULARY)


def head_and_labels(trains_head, dtype=torch.float32, length=9):
    torch.manual_seed(0)
    hidden = torch.randn(4, length, 6).to(dtype).requires_grad_()
    weight, bias = (torch.randn(shape).to(dtype).requires_grad_(trains_head) for shape in ((VOCABULARY, 6), VOCABULARY))
    labels = torch.randint(VOCABULARY, (2, 2, length)).masked_fill(torch.rand(2, 2, length) < 0.3, -100)
    return (hidden, weight, bias), labels


def capped(logits):
    return (logits / 2).tanh_() * 2


def gradients(loss, tensors):
    return torch.autograd.grad(loss, [tensor for tensor in tensors if tensor.requires_grad])


@pytest.mark.parametrize("form", ["deferred", "capped", "on_all_positions", "whole"])
@pytest.mark.parametrize("trains_head", [False, True])
def test_any_loss_of_the_tokens_results_has_autograds_value_and_gradients(trains_head, form):
    tensors, labels = head_and_labels(trains_head)
    others = torch.randint(VOCABULARY, (*labels.shape, 3))
    after_head = capped if form == "capped" else None
    logits = (after_head or torch.clone)(functional.linear(*tensors))

    all_log_probs = logits.log_softmax(-1).unflatten(0, (2, 2))[:, :, :-1]
    is_trained = labels[..., 1:] != -100
    of_labels = all_log_probs.gather(-1, labels[..., 1:, None].clamp(0))[..., 0] * is_trained
    of_others = all_log_probs.gather(-1, others[:, :, 1:]) * is_trained[..., None]
    expected = (of_labels.sum(-1) / 9).sigmoid().prod() + of_others.square().mean() - of_labels.sum() / 7

    chunking = dpd.Chunking(after_head, skips_ignored=form != "on_all_positions")
    outputs = Outputs(logits if form == "whole" else dpd.deferred_logits(*tensors, chunking), {"labels": labels})
    log_probs = outputs.log_probs()
    gathered = outputs.per_token(lambda logits, ids: logits.log_softmax(-1).gather(-1, ids), others)
    outputs.per_token(lambda logits: logits.mean(-1))  # Unused, so it must add nothing.
    found = (log_probs.sum(-1) / 9).sigmoid().prod() + gathered[:, :, 1:].square().mean() + outputs.cross_entropy() / 7

    torch.testing.assert_close(log_probs, functional.pad(of_labels, (1, 0)))
    torch.testing.assert_close(found, expected)
    kept = torch.autograd.grad(expected, [tensor for tensor in tensors if tensor.requires_grad], retain_graph=True)
    torch.testing.assert_close(gradients(found, tensors), kept)


@pytest.mark.parametrize(("trains_head", "passes"), [(False, 1), (True, 2)])
def test_logits_exist_only_for_a_chunk_of_trained_tokens_and_a_frozen_heads_only_once(trains_head, passes):
    tensors, labels = head_and_labels(trains_head)
    sizes = []

    def largest(logits):
        sizes.append(len(logits))
        return logits.amax(-1)

    Outputs(dpd.deferred_logits(*tensors), {"labels": labels}).per_token(largest).sum().backward()
    assert max(sizes) == 3
    assert sum(sizes) == passes * (labels[..., 1:] != -100).sum()


@pytest.mark.parametrize("trains_head", [False, True])
def test_a_random_function_gets_the_gradient_of_what_it_drew(trains_head):
    tensors, labels = head_and_labels(trains_head)
    drawn = []

    def noisy(logits):
        drawn.append(torch.rand_like(logits) * random.random() * np.random.random())
        return (logits * drawn[-1]).sum(-1)

    found = Outputs(dpd.deferred_logits(*tensors), {"labels": labels}).per_token(noisy).sum()
    logits = functional.linear(*tensors)[:, :-1][labels.flatten(0, 1)[:, 1:] != -100]
    expected = (logits * torch.cat(drawn)).sum()
    # Other draws come between the two passes, and the second pass must not set them back.
    torch.rand(1)
    state = torch.get_rng_state()
    torch.testing.assert_close(gradients(found, tensors), gradients(expected, tensors))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("trains_head", [False, True])
def test_a_micro_batch_without_labels_gives_zeros(trains_head):
    tensors, labels = head_and_labels(trains_head)
    outputs = Outputs(dpd.deferred_logits(*tensors, dpd.Chunking(capped)), {"labels": torch.full_like(labels, -100)})
    log_probs = outputs.log_probs()
    assert log_probs.equal(torch.zeros(labels.shape))
    assert not any(gradient.any() for gradient in gradients(log_probs.sum(), tensors))


def test_a_heads_gradient_in_bfloat16_is_summed_over_many_chunks_without_loss():
    tensors, labels = head_and_labels(True, torch.bfloat16, length=1000)
    labels = labels.clamp(max=1)
    exact = [tensor.detach().float().requires_grad_() for tensor in tensors]
    found = gradients(Outputs(dpd.deferred_logits(*tensors), {"labels": labels}).log_probs().sum(), tensors)
    expected = gradients(Outputs(functional.linear(*exact), {"labels": labels}).log_probs().sum(), exact)
    assert all((one - other).norm() < 0.01 * other.norm() for one, other in zip(found, expected, strict=True))
