"""For `check`: what the run's objective will do, and a trial of its loss on real batches without the model."""

from typing import Any

import torch

import ds_pipeline_data as dpd

from ..models import SplitModel
from ..train.engine import stage_loss
from ..train.job.job import Job
from ..train.job.user_code import failure
from ..train.objectives.protocol import unit_of
from ..train.objectives.stage_loss import TermCounter
from .output import Report, plain

_STAND_IN_WIDTH = 4


def try_objective(job: Job, model: SplitModel, micro_batch: tuple[Any, tuple[torch.Tensor, ...]]) -> Report:
    """Take the loss and its gradient for a micro-batch, with a small random head in the model's place.

    Raises:
        DataError: If the objective fails, or its loss isn't finite, doesn't depend on the model, or is a mean.
    """
    _inputs, labels = micro_batch
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(*labels[0].flatten(0, -2).shape, _STAND_IN_WIDTH, generator=generator).requires_grad_()
    weight = torch.randn(model.skeleton.text_config.vocab_size, _STAND_IN_WIDTH, generator=generator)
    loss_fn = stage_loss(job, model)

    def loss_and_terms(copies: int) -> tuple[torch.Tensor, float]:
        """Return the loss and its count of terms, for a batch that holds the micro-batch this many times."""
        fields = tuple(torch.cat([field] * copies) for field in labels[:-1])
        states = torch.cat([hidden] * copies)
        if job.objective.needs_reference:
            loss_fn.stored_reference = lambda _: torch.zeros(len(fields[0]), 2)
        result = states[..., :1] if model.skeleton.scores else dpd.deferred_logits(states, weight)
        return loss_fn(result, (*fields, labels[-1])), float(TermCounter(job.objective)(fields))

    subject = f"objective.type is {job.config.objective.type}, and on the run's first data its loss"
    try:
        loss, terms = loss_and_terms(1)
        if loss.requires_grad:
            loss.backward()
        with torch.no_grad():
            doubled_loss, doubled_terms = loss_and_terms(2)
    except Exception as error:
        raise failure(subject, error) from None
    if hidden.grad is None:
        raise dpd.DataError(f"{subject} doesn't depend on the model. Compute it from `outputs`, and don't detach it.")
    if not (loss.isfinite() and hidden.grad.isfinite().all()):
        raise dpd.DataError(f"{subject} or its gradient isn't finite. Check it for a division by 0, or a log of 0.")
    if loss and doubled_terms > terms and torch.isclose(doubled_loss, loss, rtol=1e-3, atol=0):
        raise dpd.DataError(
            f"{subject} is the same for twice the rows, as a mean is, and so would depend on the micro-batch's size. "
            "Return the sum: the run divides by `loss_terms`."
        )

    metrics = list(loss_fn.take_metrics())
    facts = {"type": job.config.objective.type, "terms": unit_of(job.objective), "metrics": metrics, "reference": None}
    words = f"The objective is {facts['type']}, a mean over {facts['terms']}."
    if metrics:
        words += f" Its metrics are {', '.join(metrics)}."
    if job.has_reference_pass:
        facts["reference"] = "without_adapters"
        words += " Its reference is the model without the adapters."
    if job.stores_reference:
        facts["reference"] = "stored"
        words += " Its reference is the model that the run begins with, which scores every pair before the first step."
    return Report({"objective": facts}, [plain(f"{words}\n")])
