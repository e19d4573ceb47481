"""Evaluation in which each row counts once, on any layout."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from ..batches.selectors import Selector
from ..engines.accelerator import accelerator_with_streams
from ..engines.adapter import adapt
from ..engines.protocol import Engine
from ..errors import DataError
from ..ranks.delivery import Courier, Delivery
from ..ranks.faults import Fault, first_fault
from .device import SideStream
from .evaluation_planner import EvaluationPlanner, EvaluationStep
from .opening import Opening, open_on_all_ranks
from .options import Options, optional_whole_number
from .reader import Reader


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. It is the same on every rank.

    Attributes:
        loss: The mean over the rows, or with `loss_terms=` over the terms.
        samples: The rows that were evaluated.
        loss_terms: Their terms, with `loss_terms=`.
    """

    loss: float
    samples: int
    loss_terms: float | None = None


class _Totals(NamedTuple):
    """What some ranks contribute: last stages have the losses, and readers the counts."""

    fault: Fault | None = None
    weighted_loss: float = 0.0
    rows: int = 0
    loss_terms: float = 0.0

    def plus(self, other: "_Totals") -> "_Totals":
        return _Totals(
            first_fault(self.fault, other.fault),
            self.weighted_loss + other.weighted_loss,
            self.rows + other.rows,
            self.loss_terms + other.loss_terms,
        )


def evaluate(
    engine: Any,
    source: Any,
    *,
    inputs: Selector | None = None,
    labels: Selector | None = None,
    max_samples: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """The mean loss over one pass of `source`. Call it on every rank. It leaves training exactly as it was.

    Each row counts once, short batches included, and so does each part of a mixture that has weight. The model's loss
    function must return one number for a micro-batch.

    Args:
        engine: As for `wrap`.
        source: As for `wrap`, with any batch size.
        inputs: As for `wrap`.
        labels: As for `wrap`.
        max_samples: Stop after exactly this many rows.
        progress: Whether one rank shows a progress bar.
        **options: The others of `wrap`, but for `on_error`. The seed is 0 by default.

    Raises:
        DataError: On every rank, if the source can't be read or is empty.

    Example:
        >>> evaluate(engine, held_out_loader, inputs="x", labels="y").loss
    """
    chosen = Options.of({"seed": 0, **options, "inputs": inputs, "labels": labels})
    if chosen.on_error != "raise":
        raise DataError(
            'on_error="skip" would count some rows twice and others never. Mend or filter the evaluation set.'
        )
    limit = optional_whole_number("max_samples", max_samples, 1)
    adapted = adapt(engine)
    team = adapted.team()
    with team.call("evaluate()"):
        with adapted.evaluating():
            opening = open_on_all_ranks(source, adapted, chosen, Reader.open_for_evaluation)
            try:
                own_totals = _run(adapted, opening, chosen, limit, show_progress=progress and team.layout.speaks)
            finally:
                if opening.reader is not None:
                    opening.reader.close()
        totals = team.agree(own_totals, _Totals.plus)
    if totals.fault is not None:
        raise totals.fault.error()
    if not totals.rows:
        raise DataError(f"the evaluation set ({opening.facts.text}) is empty. Check its path and its filters.")
    if chosen.loss_terms is None:
        return Evaluation(totals.weighted_loss / totals.rows, totals.rows)
    if not totals.loss_terms:
        raise DataError(
            f"the {totals.rows} rows of the evaluation set have no loss terms. Check their labels, and loss_terms=."
        )
    return Evaluation(totals.weighted_loss / totals.loss_terms, totals.rows, totals.loss_terms)


def _run(engine: Engine, opening: Opening, options: Options, limit: int | None, show_progress: bool) -> _Totals:
    """This rank's part of the whole evaluation."""
    planner = None
    if opening.reader is not None:
        planner = EvaluationPlanner(opening.sources, options, engine, opening.facts.seed, limit)
    side_stream = None
    accelerator = accelerator_with_streams() if opening.facts.pin_memory else None
    if accelerator is not None and not engine.has_batch_fn:
        side_stream = SideStream(accelerator, engine.device, engine.layout)
    totals = _Totals()
    expected_rows = _expected_rows(opening, limit)
    with tqdm(total=expected_rows, desc="evaluating", unit="rows", leave=False, disable=not show_progress) as bar:
        for step, pairs in _delivered_steps(engine, planner):
            if side_stream is not None:
                pairs = side_stream.copy_all(pairs)
            totals = totals.plus(_run_step(engine, step, pairs))
            bar.update(step.all_rows)
    if planner is not None:
        totals = totals.plus(_Totals(rows=planner.rows, loss_terms=planner.loss_terms))
    return totals


def _expected_rows(opening: Opening, limit: int | None) -> int | None:
    lengths = [description.epoch_samples for description in opening.facts.descriptions]
    if None in lengths:
        return limit
    rows = sum(length or 0 for length in lengths)
    return rows if limit is None else min(rows, limit)


def _delivered_steps(engine: Engine, planner: EvaluationPlanner | None) -> Iterator[tuple[EvaluationStep, list[Any]]]:
    """On every rank, the reader's steps, each with the pairs that this rank needs."""
    team = engine.team()
    courier = Courier(team)
    while True:
        if planner is not None:
            step, pairs = planner.plan()
            courier.send(step, pairs, everyone_listens=True, whole=engine.has_batch_fn)
            courier.flush()
        else:
            delivery = Delivery(team)
            step = delivery.notice
            pairs = [delivery.popleft() for _ in range(len(delivery))]
        if step.fault is not None:
            raise step.fault.error()
        yield step, pairs
        if step.is_last:
            return


def _run_step(engine: Engine, step: EvaluationStep, pairs: list[Any]) -> _Totals:
    remaining = iter(pairs)
    losses = []
    for call in step.calls:
        if call.new_shapes:
            engine.reset_activation_shapes()
        losses += engine.micro_batch_losses(list(itertools.islice(remaining, call.micro_batches)), call.micro_batches)
    layout = engine.layout
    if not all(isinstance(loss, torch.Tensor) and loss.numel() == 1 for loss in losses):
        # Raised at the end, since the other ranks go on calling the engine.
        return _Totals(Fault(layout.rank, "evaluate needs the model's loss_fn to return one number for a micro-batch."))
    if not layout.is_last or layout.tensor_rank != 0:
        return _Totals()
    # A micro-batch of weight 0 may have a loss that isn't a number.
    weighted = [loss.item() * weight for loss, weight in zip(losses, step.weights, strict=True) if weight]
    return _Totals(weighted_loss=sum(weighted))
