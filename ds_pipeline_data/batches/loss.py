"""Counting loss terms, so that a step's loss is that of one big batch; and the causal-LM loss built on it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..errors import DataError
from .chunked_loss import IGNORED, DeferredLogits


def count_terms(labels: Any, loss_terms: Callable[[Any], Any]) -> float:
    """Return the user's `loss_terms` for a micro-batch's labels. Raises `DataError` unless the result is a count."""
    if labels is None:
        raise DataError("loss_terms= counts in the labels, but none are selected. Pass inputs= and labels= too.")
    terms = loss_terms(labels)
    try:
        count = float(terms)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise DataError(f"loss_terms returned {terms!r}. It must return one finite number, 0 or more.")
    return count


def loss_scale(micro_batches: int, terms: float) -> torch.Tensor:
    """Return the factor that undoes the engine's mean over all micro-batches, and divides by the step's terms.

    `micro_batches` and `terms` are counted over all replicas.
    """
    return torch.tensor(micro_batches / terms if terms else 0.0, dtype=torch.float32, device="cpu")


def causal_lm_terms(labels: torch.Tensor) -> int:
    """Return the number of tokens that `causal_lm_loss` predicts for these labels. Pass it as `loss_terms=`.

    Example:
        >>> causal_lm_terms(torch.tensor([[5, 8, -100, 2]]))
        2
    """
    return int((labels[..., 1:] != IGNORED).sum())


def causal_lm_loss(
    logits: torch.Tensor | DeferredLogits, labels_and_scale: tuple[torch.Tensor, torch.Tensor]
) -> torch.Tensor:
    """Return the next-token cross-entropy, as a PipelineModule's `loss_fn` with `loss_terms=causal_lm_terms`.

    A step's loss is then the mean over all its target tokens, however they fall among micro-batches and replicas.

    Args:
        logits: A tensor of the shape (rows, length, vocabulary); or what `deferred_logits` returns in their place.
        labels_and_scale: The labels and the loss scale, as `wrap` gives them. As in transformers, labels line up with
            the inputs, and -100 is ignored.

    Raises:
        DataError: There is no scale, because `loss_terms=` wasn't passed.

    Example:
        >>> module = PipelineModule(layers, num_stages=2, loss_fn=causal_lm_loss)
    """
    if not isinstance(labels_and_scale, tuple) or len(labels_and_scale) != 2:
        raise DataError("causal_lm_loss takes (labels, scale). Pass one labels tensor, and loss_terms=causal_lm_terms.")
    labels, scale = labels_and_scale
    targets = functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
    if isinstance(logits, DeferredLogits):
        return logits.cross_entropy(targets) * scale
    if not isinstance(logits, torch.Tensor):
        raise DataError(
            f"causal_lm_loss was given a {type(logits).__name__} in place of logits. Have the last layer return one "
            "tensor, or the result of deferred_logits as it is, from outside any checkpoint that you call yourself."
        )
    total = functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten().long(), reduction="sum")
    return total * scale
