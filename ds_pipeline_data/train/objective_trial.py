"""A trial of an objective's loss on real batches, without the model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

import ds_pipeline_data as dpd

from ..distributed.job import on_rank_zero
from ..models import SplitModel
from .config.schema import NAMED_OBJECTIVES
from .engine import stage_loss
from .job.job import Job
from .job.user_code import failure
from .objectives.stage_loss import TermCounter

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

_STAND_IN_WIDTH = 4


def try_own_objective(job: Job, engine: PipelineEngine, data: dpd.PipelineData) -> None:
    """Try an objective of the user's on the first micro-batch, since a loss that is a mean would train silently.

    Call it on every rank, before a checkpoint is loaded: the objective may draw random numbers.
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
        DataError: If the objective fails, or its loss isn't finite, doesn't depend on the model, or is a mean.
    """
    device = labels[0].device
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(*shape, _STAND_IN_WIDTH, generator=generator, device="cpu").to(device)
        for shape in (labels[0].flatten(0, -2).shape, [model.skeleton.text_config.vocab_size])
    )
    hidden.requires_grad_()
    loss_fn = stage_loss(job, model)

    def loss_and_terms(copies: int) -> tuple[torch.Tensor, float]:
        """Return the loss and its count of terms, for a batch that holds the micro-batch this many times."""
        fields = tuple(torch.cat([field] * copies) for field in labels)
        states = torch.cat([hidden] * copies)
        if job.objective.needs_reference:
            loss_fn.stored_reference = lambda _: torch.zeros(len(fields[0]), 2, device=device)
        result = states[..., :1] if model.skeleton.scores else dpd.deferred_logits(states, weight)
        return loss_fn(result, (*fields, hidden.new_ones(()))), float(TermCounter(job.objective)(fields))

    subject = f"objective.type is {job.config.objective.type}, and on the run's first data its loss"
    try:
        loss, terms = loss_and_terms(1)
        if loss.requires_grad:
            loss.backward()
        with torch.no_grad():
            doubled_loss, doubled_terms = loss_and_terms(2)
    except Exception as error:
        raise failure(subject, error) from None
    finally:
        # Or they would count for the first step.
        metrics = list(loss_fn.take_metrics())
    if hidden.grad is None:
        raise dpd.DataError(f"{subject} doesn't depend on the model. Compute it from `outputs`, and don't detach it.")
    if not (loss.isfinite() and hidden.grad.isfinite().all()):
        raise dpd.DataError(f"{subject} or its gradient isn't finite. Check it for a division by 0, or a log of 0.")
    if loss and doubled_terms > terms and torch.isclose(doubled_loss, loss, rtol=1e-3, atol=0):
        raise dpd.DataError(
            f"{subject} is the same for twice the rows, as a mean is, and so would depend on the micro-batch's size. "
            "Return the sum: the run divides by `loss_terms`."
        )
    return metrics
