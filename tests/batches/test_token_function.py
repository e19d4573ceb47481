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


def penalized(logits, log_probs):
    return logits.softmax(-1).amax(-1) * log_probs


def as_two(logits, log_probs):
    return torch.stack([logits.logsumexp(-1) * log_probs, log_probs], -1)


def of_the_field_alone(_logits, log_probs):
    return log_probs.square()


def in_place(logits, log_probs):
    logits[:, 1] = -1e9
    return logits.div_(2).logsumexp(-1) * log_probs.mul_(3)


@pytest.mark.parametrize("function", [penalized, as_two, of_the_field_alone, in_place])
@pytest.mark.parametrize("trains_head", [False, True])
def test_a_field_that_depends_on_the_model_gets_its_gradient(trains_head, function):
    tensors, labels = head_and_labels(trains_head)
    outputs = Outputs(dpd.deferred_logits(*tensors), {"labels": labels})
    found = outputs.per_token(function, outputs.log_probs()).square().sum()

    targets = labels.flatten(0, 1)[:, 1:]
    logits = functional.linear(*tensors)[:, :-1][targets != -100]
    log_probs = -functional.cross_entropy(logits, targets[targets != -100], reduction="none")
    expected = function(logits, log_probs).square().sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found, tensors), gradients(expected, tensors), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("trains_head", [False, True])
def test_a_captured_tensor_whose_gradient_would_be_lost_is_refused(trains_head):
    tensors, labels = head_and_labels(trains_head)

    def results():
        outputs = Outputs(dpd.deferred_logits(*tensors), {"labels": labels})
        total = outputs.cross_entropy()
        return total, outputs.per_token(lambda logits: logits.amax(-1) * total).sum()

    total, captures = results()
    with pytest.raises(ValueError, match=r"uses a tensor that depends on the model.*as a field"):
        (total + captures).backward()
    # As a metric it loses nothing.
    total, captures = results()
    assert gradients(total + captures.detach(), tensors)[0].any()


def masked(logits, mask):
    return logits.index_fill(1, torch.tensor([0]), mask).log_softmax(-1)


@pytest.mark.parametrize("mask", [0.0, -1e9, -torch.inf])
def test_a_function_that_gives_other_results_in_the_backward_pass_is_refused(mask):
    tensors, labels = head_and_labels(True)
    outputs = Outputs(dpd.deferred_logits(*tensors), {"labels": labels})
    total = 0
    for temperature in (1, 4):
        total += outputs.per_token(lambda logits: masked(logits / temperature, mask))[..., 1].sum()  # noqa: B023
    with pytest.raises(ValueError, match=r"gave other results.*functools.partial"):
        total.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_deferred", [False, True])
def test_each_cross_entropy_is_whole_whatever_became_of_an_earlier_one(is_deferred, mode):
    tensors, labels = head_and_labels(True)
    logits = dpd.deferred_logits(*tensors) if is_deferred else functional.linear(*tensors)
    outputs = Outputs(logits, {"labels": labels})
    with mode():
        assert not outputs.cross_entropy().requires_grad
    outputs.cross_entropy().mul_(2)
    found = outputs.cross_entropy()

    of_targets = functional.linear(*tensors)[:, :-1].transpose(1, 2)
    expected = functional.cross_entropy(of_targets, labels.flatten(0, 1)[:, 1:], reduction="sum")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found, tensors), gradients(expected, tensors))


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
