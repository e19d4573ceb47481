"""A trial of an objective's loss on real batches, without the model."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

import ds_pipeline_data as dpd

from ..distributed.job import on_rank_zero
from ..global_generators import restoring_generators
from ..log import log
from ..models import SplitModel
from .config.schema import NAMED_OBJECTIVES
from .engine import stage_loss
from .job.job import Job
from .job.user_code import failure
from .objectives.outputs import Outputs
from .objectives.stage_loss import TermCounter, batch_of

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

_STAND_IN_WIDTH = 4
# Gradients that differ by less than this share of their norm count as equal. It allows for a loss in bfloat16.
_TOLERANCE = 1e-2


def try_own_objective(job: Job, engine: PipelineEngine, data: dpd.PipelineData) -> None:
    """Try an objective of the user's on the first micro-batch, since a loss that is a mean would train silently.

    Call it on every rank.
    """

    def try_on_first_batch() -> None:
        try:
            _inputs, labels = data.peek()
        except dpd.DataError:
            # The step that needs this batch reports that, unless the run is past it or skips it.
            return
        fields = labels if isinstance(labels, tuple) else (labels,)
        try_objective(job, job.model, [field.to(engine.device) for field in fields])

    if job.config.objective.type not in NAMED_OBJECTIVES:
        on_rank_zero(try_on_first_batch)


def try_objective(job: Job, model: SplitModel, labels: list[torch.Tensor]) -> list[str]:
    """Take the loss and its gradient for a micro-batch's labels, with a small random head in the model's place.

    Returns:
        The names of the loss's metrics.

    Raises:
        DataError: If the objective fails or keeps state, or its loss isn't finite or isn't a sum over the rows.
    """
    stand_in = _StandIn(job, model, labels)
    subject = f"objective.type is {job.config.objective.type}, and on the run's first data its loss"
    try:
        with restoring_generators():
            undisturbed = _next_draws(stand_in.device)
        first, again, doubled = (stand_in.call_objective(copies) for copies in (1, 1, 2))
    except Exception as error:
        raise failure(subject, error) from None
    finally:
        # Or they would count for the first step.
        metrics = list(stand_in.loss_fn.take_metrics())

    if not (first.loss.isfinite() and first.gradient.isfinite().all()):
        raise dpd.DataError(f"{subject} or its gradient isn't finite. Check it for a division by 0, or a log of 0.")
    if _differ(again.gradient, first.gradient):
        raise dpd.DataError(
            f"{subject} changes from one call to the next, so no resume could be exact. Keep no state in the "
            "objective, and draw random numbers only from the global generators of torch, numpy or `random`."
        )
    if not job.objective.additive:
        return metrics
    is_random = first.next_draws != undisturbed
    if is_random or not first.terms or not first.gradient.any():
        why = "draws random numbers" if is_random else "has no gradient"
        log.warning("%s %s, so it can't be checked. See to it that it is a sum, and not a mean.", subject, why)
    elif _differ(doubled.gradient * first.terms, first.gradient * doubled.terms):
        raise dpd.DataError(
            f"{subject} isn't a sum over the rows: for twice the rows it doesn't grow as `loss_terms` does. It, or a "
            "part of it, depends on the micro-batch's size as a mean does. Return the sum: the run divides by "
            "`loss_terms`. Or, if rows are meant to depend on each other, give the class additive = False."
        )
    return metrics


class _Call(NamedTuple):
    """What one call of the objective gave."""

    loss: torch.Tensor
    # For the stand-in's hidden states.
    gradient: torch.Tensor
    terms: float
    # What the global generators drew next, which shows whether the objective had drawn from them.
    next_draws: list[float]


class _StandIn:
    """Random hidden states and a random head, for one micro-batch's labels."""

    def __init__(self, job: Job, model: SplitModel, labels: list[torch.Tensor]) -> None:
        self.device = labels[0].device
        self.loss_fn = stage_loss(job, model)
        self._objective = job.objective
        self._labels = labels
        self._gives_scores = model.skeleton.scores
        generator = torch.Generator().manual_seed(0)
        self._hidden, self._weight = (
            torch.randn(*shape, _STAND_IN_WIDTH, generator=generator, device="cpu").to(self.device)
            for shape in (labels[0].flatten(0, -2).shape, [model.skeleton.text_config.vocab_size])
        )
        self._reference = None
        if job.objective.needs_reference:
            # Near the model's own, as in training. Far from them, a sigmoid would have no gradient to compare.
            own = Outputs(self._result(self._hidden), batch_of(job.objective, tuple(labels))).log_probs().sum(-1)
            self._reference = own + torch.randn(own.shape, generator=generator, device="cpu").to(self.device)

    def call_objective(self, copies: int) -> _Call:
        """Call it for a batch that holds the micro-batch this many times, and leave the generators as they were."""
        fields = tuple(torch.cat([field] * copies) for field in self._labels)
        hidden = self._hidden.clone().requires_grad_()
        if self._reference is not None:
            reference = torch.cat([self._reference] * copies)
            self.loss_fn.stored_reference = lambda _: reference
        with restoring_generators():
            loss = self.loss_fn(self._result(torch.cat([hidden] * copies)), (*fields, hidden.new_ones(())))
            (gradient,) = torch.autograd.grad(loss, hidden)
            terms = float(TermCounter(self._objective)(fields))
            return _Call(loss.detach(), gradient, terms, _next_draws(self.device))

    def _result(self, hidden: torch.Tensor) -> Any:
        return hidden[..., :1] if self._gives_scores else dpd.deferred_logits(hidden, self._weight)


def _next_draws(device: torch.device) -> list[float]:
    on_devices = [torch.rand((), dtype=torch.float64, device=where).item() for where in ("cpu", device)]
    return [random.random(), np.random.random(), *on_devices]


def _differ(gradient: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((gradient - expected).norm() > _TOLERANCE * expected.norm())
