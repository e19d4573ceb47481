"""A trial of an objective's loss on real batches, without the model."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from numbers import Number
from typing import TYPE_CHECKING, Any

import torch

import ds_pipeline_data as dpd

from ..distributed.job import on_rank_zero
from ..log import log
from ..models import SplitModel
from .config.schema import NAMED_OBJECTIVES
from .engine import scores_pad_token
from .job.job import Job
from .job.token_checks import require_tokens
from .job.user_code import failure
from .objectives import Objective
from .objectives.stand_in import Call, Padding, StandIn

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# Gradients that differ by less than this share of their norm count as equal. It allows for a loss in bfloat16.
_TOLERANCE = 1e-2
_KEEP_NO_STATE = (
    "from one call to the next, so no resume could be exact. Keep no state in the objective: a schedule can read "
    "outputs.step. Draw random numbers only from the global generators of torch, numpy or `random`."
)
_DECLARE_DEPENDENCE = (
    "If rows are meant to depend on each other, give the class additive = False. It must still return a sum, which is "
    "then not checked."
)
_ALONE = ", which must take any rows alone unless the class has additive = False,"


def try_own_objective(job: Job, engine: PipelineEngine, data: dpd.PipelineData) -> None:
    """Try an objective of the user's on the first micro-batch, since a loss that is a mean would train silently.

    Call it on every rank.
    """

    def try_on_first_batch() -> None:
        try:
            inputs, labels = data.peek()
        except dpd.DataError:
            # The step that needs this batch reports that, unless the run is past it or skips it.
            return
        fields = labels if isinstance(labels, tuple) else (labels,)
        require_tokens(job, [(inputs, fields)], "the training data")
        try_objective(job, job.model, [field.to(engine.device) for field in fields])

    if job.config.objective.type not in NAMED_OBJECTIVES:
        on_rank_zero(try_on_first_batch)


def try_objective(job: Job, model: SplitModel, labels: list[torch.Tensor]) -> list[str]:
    """Take the loss and its gradient for a micro-batch's labels, with a small random head in the model's place.

    Returns:
        The names of the loss's metrics.

    Raises:
        DataError: If the objective fails or keeps state, or its loss isn't a sum over the rows.
    """
    stand_in = StandIn(job.objective, labels, model.skeleton.text_config.vocab_size, scores_pad_token(job, model))
    trial = _Trial(stand_in, f"objective.type is {job.config.objective.type}, and on the run's first data its loss")
    whole = trial.call_repeatably(job.objective)
    if not (math.isfinite(whole.loss) and whole.gradient.isfinite().all()):
        # No refusal, since the stand-in is far from any real model, and a run stops at a loss that isn't finite.
        log.warning(
            "%s or its gradient isn't finite with random logits or scores, so it can't be checked. Unless it overflows "
            "only far from the model's own, look for a division by 0 or a log of 0.",
            trial.subject,
        )
    elif not job.objective.additive:
        if job.config.train.micro_batch_size == 1:
            log.warning("The objective isn't additive, but with train.micro_batch_size=1 no row meets another.")
    elif whole.is_random or not trial.terms(trial.rows) or not whole.gradient.any():
        why = "draws random numbers" if whole.is_random else "has no gradient"
        log.warning("%s %s, so it can't be checked. See to it that it is a sum, and not a mean.", trial.subject, why)
    else:
        trial.require_sums(whole)
        trial.require_independent_rows(whole, job.config.data.group_rows)
        if job.config.data.regroup:
            trial.require_any_padding(whole, job.training_options()["pad"], job.config.data.sequence_length)
    return list(whole.metrics)


class _Trial:
    """Comparisons of an objective's gradient for one micro-batch with that for others made of the same rows."""

    def __init__(self, stand_in: StandIn, subject: str) -> None:
        self.rows = list(range(len(stand_in.batch["labels"])))
        self.subject = subject
        self._stand_in = stand_in

    def terms(self, rows: list[int]) -> float:
        try:
            terms, is_random = self._stand_in.terms(rows)
        except Exception as error:
            raise failure(f"{self.subject}_terms", error) from None
        if is_random:
            raise dpd.DataError(
                f"{self.subject}_terms draws random numbers. It runs where the data is read, so `loss` never draws the "
                "same. Return the number of terms before any are dropped."
            )
        return terms

    def call_repeatably(self, objective: Objective) -> Call:
        """Return the call for the whole micro-batch, if a second gives the same."""
        self.terms(self.rows)
        first = self._call(self.rows)
        # Only now, since the first call may fill a cache or move a constant to the device.
        before = _attributes(objective)
        again = self._call(self.rows)
        for name, value in _attributes(objective).items():
            if value != before.get(name):
                raise dpd.DataError(f"{self.subject} changes self.{name} {_KEEP_NO_STATE}")
        if _differ(again.gradient, first.gradient):
            raise dpd.DataError(f"{self.subject} changes {_KEEP_NO_STATE}")
        return first

    def require_sums(self, whole: Call) -> None:
        """Refuse a loss, a count of terms or a metric's sum that doesn't double with each row taken twice."""
        doubled = self._call(self.rows * 2)
        compared = [(doubled.gradient, whole.gradient)]
        # A loop over the rows may use the outputs once for each.
        if len(doubled.uses) == len(whole.uses):
            compared += zip(doubled.uses, whole.uses, strict=True)
        if any(_differ(found, 2 * once) for found, once in compared):
            raise dpd.DataError(
                f"{self.subject} isn't a sum over the rows: it doesn't double for twice the rows. It, or a part of it, "
                "depends on the micro-batch's size as a mean does. Return the sum: the run divides by `loss_terms`. "
                f"{_DECLARE_DEPENDENCE}"
            )
        terms, of_doubled = self.terms(self.rows), self.terms(self.rows * 2)
        if not _is_close(of_doubled, 2 * terms):
            raise dpd.DataError(
                f"{self.subject}_terms is {terms:g}, and {of_doubled:g} for twice the rows. Return a sum over the rows."
            )
        for name, (total, count) in whole.metrics.items():
            doubled_total, doubled_count = doubled.metrics.get(name, (0, 0))
            if total and count and _is_close(doubled_total, total) and _is_close(doubled_count, 2 * count):
                raise dpd.DataError(
                    f"{self.subject} gives the metric {name!r} as a mean and a count, so it would be divided twice. "
                    "Give it as (sum, count)."
                )

    def require_independent_rows(self, whole: Call, group_rows: int) -> None:
        """Refuse a loss in which a row's gradient depends on which other rows share its micro-batch."""
        groups = [self.rows[start : start + group_rows] for start in self.rows[::group_rows]]
        if len(groups) == 1:
            return
        alone = whole.gradient.clone()
        for group in groups:
            if self.terms(group):
                alone[group] = self._call(group, where=_ALONE).gradient[group]
        if _differ(alone, whole.gradient):
            raise dpd.DataError(
                f"{self.subject} isn't a sum over the rows: a row alone gets another gradient than among the others, "
                "so the run would depend on the micro-batch's size. Take no mean or other statistic across rows. "
                f"{_DECLARE_DEPENDENCE}"
            )

    def require_any_padding(self, whole: Call, fills: Mapping[str, Any], max_length: int) -> None:
        """Refuse a loss that depends on the padded length, which regrouping chooses anew on each layout."""
        length = self._stand_in.batch["labels"].shape[-1]
        # An objective may rely on the limit, as with a table of a weight for each position.
        added = min(length, max_length - length)
        if added <= 0 or not all(name in fills for name in self._stand_in.batch):
            return
        if _differ(self._call(self.rows, Padding(added, fills)).gradient, whole.gradient):
            raise dpd.DataError(
                f"{self.subject} changes with more padding, which under data.regroup depends on the layout. Divide by "
                "a row's trained tokens or by a constant, and not by its padded length as mean(-1) does."
            )

    def _call(self, rows: list[int], padding: Padding | None = None, where: str = "") -> Call:
        try:
            return self._stand_in.call(rows, padding)
        except Exception as error:
            raise failure(self.subject + where, error) from None


def _attributes(objective: Objective) -> dict[str, str]:
    """Return a snapshot of the objective's numbers, tensors and containers. Being text, no later call can alter it."""
    return {name: repr(value) for name, value in vars(objective).items() if isinstance(value, Number | Collection)}


def _differ(gradient: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((gradient - expected).norm() > _TOLERANCE * expected.norm())


def _is_close(number: float, expected: float) -> bool:
    return math.isclose(number, expected, rel_tol=_TOLERANCE)
