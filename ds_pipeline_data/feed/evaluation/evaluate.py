"""Evaluation in which each row counts once, on any layout."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...batches.chunked_loss import DeferredLogits
from ...batches.selectors import Selector
from ...distributed.faults import Fault, first_fault
from ...distributed.transport.batches import BatchReceiver, BatchSender
from ...engines.accelerator import accelerator_with_streams
from ...engines.adapter import adapt
from ...engines.protocol import Engine
from ...engines.refusals import last_layer_computes_loss
from ...errors import DataError, NoLossTermsError
from ...progress_bar import ProgressBar
from ...ratios import Ratio, add_ratios
from ..opening import Opening, open_on_all_ranks
from ..options import Options, optional_whole_number
from ..reader import Reader
from ..step.device import SideStream
from .metrics import MetricsFunction, ratios_of
from .outputs import Entries, OutputsFunction, entries_of, joined, require_same_form
from .planner import EvaluationPlanner, EvaluationStep


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. It is the same on every rank.

    Attributes:
        loss: The mean over the rows, or with `loss_terms=` over the terms.
        samples: The number of rows that were evaluated.
        loss_terms: The number of loss terms in those rows, with `loss_terms=`.
        metrics: With `metrics=`: for each name, the total of its sums over the total of its counts; NaN if that is 0.
        outputs: With `outputs=`: for each name, the entries of all rows in the source's order, on the CPU.
    """

    loss: float
    samples: int
    loss_terms: float | None = None
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    outputs: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class _Totals:
    """The totals of one or more ranks: last stages have the losses and metrics, and readers the counts."""

    fault: Fault | None = None
    weighted_loss: float = 0.0
    rows: int = 0
    loss_terms: float = 0.0
    ratios: Mapping[str, Ratio] = field(default_factory=dict)
    entries: tuple[Entries, ...] = ()

    def plus(self, other: "_Totals") -> "_Totals":
        return _Totals(
            first_fault(self.fault, other.fault),
            self.weighted_loss + other.weighted_loss,
            self.rows + other.rows,
            self.loss_terms + other.loss_terms,
            add_ratios(self.ratios, other.ratios),
            self.entries + other.entries,
        )


class _Functions(NamedTuple):
    """The user's functions of each micro-batch's outputs and labels."""

    metrics: MetricsFunction | None
    outputs: OutputsFunction | None


def evaluate(
    engine: Any,
    source: Any,
    *,
    inputs: Selector | None = None,
    labels: Selector | None = None,
    metrics: MetricsFunction | None = None,
    outputs: OutputsFunction | None = None,
    max_samples: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Return the mean loss over one pass of `source`. Call it on every rank. It leaves training exactly as it was.

    Each row counts once, short batches included, and so does each part of a mixture that has weight. The model's loss
    function must return one number for a micro-batch, or a tuple that begins with one. With `loss_fn=None` the last
    layer must, and that number is its mean over the micro-batch's rows, or with `loss_terms=` over its terms.

    Args:
        engine: The pipeline engine, as for `wrap`.
        source: The data, as for `wrap`, with any batch size.
        inputs: The batch's fields for the first layer, as for `wrap`.
        labels: The batch's fields for the loss function, as for `wrap`.
        metrics: `fn(outputs, labels) -> {name: (sum, count)}`. The last stage calls it for each micro-batch, with the
            last layer's outputs and the labels as they were selected. It must change neither.
        outputs: `fn(outputs, labels) -> {name: tensor with one entry for each row}`, which is called as `metrics` is.
        max_samples: Stop after exactly this many rows.
        progress: Whether one rank shows a progress bar.
        **options: The other options of `wrap`, except `on_error`. By default the seed is 0, and `heartbeat` is as
            in the engine's last `wrap` or `evaluate`. A `prepare` that takes `step` gets the engine's last, or 1.

    Raises:
        DataError: On every rank, if the source can't be read or is empty, or if `metrics` or `outputs` fails.

    Example:
        >>> evaluate(engine, held_out_loader, inputs="x", labels="y").loss
    """
    chosen = Options.of({"seed": 0, **options, "inputs": inputs, "labels": labels})
    if chosen.on_error != "raise":
        raise DataError(
            'on_error="skip" would count some rows twice and others never. Fix or filter the evaluation set.'
        )
    if metrics is not None and not callable(metrics):
        raise DataError(f"metrics={metrics!r} isn't a function. Pass fn(outputs, labels) -> {{name: (sum, count)}}.")
    if outputs is not None and not callable(outputs):
        raise DataError(f"outputs={outputs!r} isn't a function. Pass fn(outputs, labels) -> {{name: tensor}}.")
    limit = optional_whole_number("max_samples", max_samples, 1)
    if limit is not None and limit % chosen.group_rows:
        raise DataError(
            f"max_samples={limit} would split rows that belong together. Use a multiple of "
            f"group_rows={chosen.group_rows}."
        )
    adapted = adapt(engine)
    comm = adapted.communicator()
    with comm.call("evaluate()"), comm.open(adapted.device, options.get("heartbeat")):
        with adapted.evaluating():
            opening = open_on_all_ranks(source, adapted, chosen, Reader.open_for_evaluation)
            try:
                # So that all replicas score one model, the one that a checkpoint exports.
                with adapted.first_replicas_buffers():
                    own_totals = _run(
                        adapted,
                        opening,
                        chosen,
                        limit,
                        _Functions(metrics, outputs),
                        progress and comm.topology.is_main_rank,
                    )
            finally:
                if opening.reader is not None:
                    opening.reader.close()
        totals = comm.agree(own_totals, _Totals.plus)
    if totals.fault is not None:
        raise totals.fault.error()
    if not totals.rows:
        raise DataError(f"the evaluation set ({opening.facts.text}) is empty. Check its path and its filters.")
    values = {name: ratio.value for name, ratio in totals.ratios.items()}
    entries = joined(totals.entries).tensors if totals.entries else {}
    if chosen.loss_terms is None:
        return Evaluation(totals.weighted_loss / totals.rows, totals.rows, metrics=values, outputs=entries)
    if not totals.loss_terms:
        raise NoLossTermsError(
            f"the {totals.rows} rows of the evaluation set have no loss terms. Check their labels, and loss_terms=."
        )
    return Evaluation(totals.weighted_loss / totals.loss_terms, totals.rows, totals.loss_terms, values, entries)


def _run(
    engine: Engine,
    opening: Opening,
    options: Options,
    limit: int | None,
    functions: _Functions,
    show_progress: bool,
) -> _Totals:
    """Run this rank's part of the whole evaluation, and return its totals."""
    adds_scale = options.loss_terms is not None and not last_layer_computes_loss(engine)
    planner = None
    if opening.reader is not None:
        if opening.reader.clock is not None:
            opening.reader.clock.step = max(1, engine.global_steps)
        keeps_order = functions.outputs is not None
        planner = EvaluationPlanner(
            opening.sources, options, engine, opening.facts.seed, limit, adds_scale, keeps_order
        )
    if adds_scale:
        engine.accept_scaled_batches()
    side_stream = None
    accelerator = accelerator_with_streams() if opening.facts.pin_memory else None
    if accelerator is not None and not engine.has_batch_fn:
        side_stream = SideStream(accelerator, engine.device, engine.topology)
    totals = _Totals()
    entries: list[Entries] = []
    expected_rows = _expected_rows(opening, limit)
    layout = "evaluating: {n}/{total} rows |{bar:16}| {remaining} left" if expected_rows else "evaluating: {n} rows"
    with ProgressBar(layout, total=expected_rows, visible=show_progress) as bar:
        for number, (step, pairs) in enumerate(_distributed_steps(engine, planner)):
            # Not at the end of the step before, so that the reader builds this one while the last stage finishes.
            if number and engine.communicator().agree(totals.fault, first_fault) is not None:
                break
            if side_stream is not None:
                pairs = side_stream.copy_all(pairs)
            totals = totals.plus(
                _run_step(engine, step, pairs, _Observer(functions, engine, step, adds_scale, entries))
            )
            bar.update(step.all_rows)
    if entries and engine.topology.tensor_rank == 0:
        totals = totals.plus(_Totals(entries=(joined(entries),)))
    if planner is not None:
        totals = totals.plus(_Totals(rows=planner.rows, loss_terms=planner.loss_terms))
    return totals


def _expected_rows(opening: Opening, limit: int | None) -> int | None:
    lengths = [description.epoch_samples for description in opening.facts.descriptions]
    if None in lengths:
        return limit
    rows = sum(length or 0 for length in lengths)
    return rows if limit is None else min(rows, limit)


def _distributed_steps(engine: Engine, planner: EvaluationPlanner | None) -> Iterator[tuple[EvaluationStep, list[Any]]]:
    """Yield the reader's steps on every rank, each with the pairs that this rank needs."""
    comm = engine.communicator()
    sender = BatchSender(comm)
    while True:
        if planner is not None:
            step, pairs = planner.plan()
            sender.send(step, pairs, everyone_listens=True, whole=engine.has_batch_fn)
            sender.flush()
        else:
            receiver = BatchReceiver(comm)
            step = receiver.header
            pairs = [receiver.popleft() for _ in range(len(receiver))]
        if step.fault is not None:
            raise step.fault.error()
        yield step, pairs
        if step.is_last:
            return


class _Observer:
    """Runs the user's functions on one step's micro-batches, in order. It adds up the metrics, and extends `entries`.

    An error becomes `fault`: raised inside the engine, it would leave the other stages waiting.
    """

    def __init__(
        self, functions: _Functions, engine: Engine, step: EvaluationStep, has_scale: bool, entries: list[Entries]
    ) -> None:
        self.ratios: dict[str, Ratio] = {}
        self.fault: Fault | None = None
        self._functions = functions
        self._entries = entries
        self._topology = engine.topology
        self._lone_labels = iter(step.lone_labels)
        self._row_keys = iter(step.row_keys)
        self._has_scale = has_scale

    def observe(self, outputs: Any, labels: Any) -> None:
        if self._functions == (None, None):
            return
        labels = self._without_scale(labels)
        for role, function in self._functions._asdict().items():
            if function is None or self.fault is not None:
                continue
            try:
                if isinstance(outputs, DeferredLogits):
                    outputs = outputs.logits()
                take = self._take_metrics if role == "metrics" else self._take_entries
                take(function(outputs, labels))
            except Exception as error:
                name = getattr(function, "__name__", type(function).__name__)
                self.fault = Fault.of(error, self._topology.rank, f"{self._topology.who}, in {role}={name}")

    def _take_metrics(self, returned: Any) -> None:
        self.ratios = add_ratios(self.ratios, ratios_of(returned))

    def _take_entries(self, returned: Any) -> None:
        entries = entries_of(returned, next(self._row_keys))
        if self._entries:
            require_same_form(self._entries[0], entries)
        self._entries.append(entries)

    def _without_scale(self, labels: Any) -> Any:
        if not self._has_scale:
            return labels
        return labels[0] if next(self._lone_labels) else tuple(labels[:-1])


def _run_step(engine: Engine, step: EvaluationStep, pairs: list[Any], meter: _Observer) -> _Totals:
    remaining = iter(pairs)
    losses = []
    for call in step.calls:
        if call.new_shapes:
            engine.reset_activation_shapes()
        own_pairs = list(itertools.islice(remaining, call.micro_batches))
        if call.is_filler:
            engine.micro_batch_losses(own_pairs, call.micro_batches, lambda outputs, labels: None)
        else:
            losses += engine.micro_batch_losses(own_pairs, call.micro_batches, meter.observe)
    topology = engine.topology
    if not topology.is_last:
        return _Totals()
    problem = _problem_with(losses, len(step.weights))
    fault = meter.fault if problem is None else Fault(topology.rank, problem)
    # Tensor ranks have all seen the same rows.
    if fault is not None or topology.tensor_rank != 0:
        return _Totals(fault)
    weighted = [loss.item() * weight for loss, weight in zip(losses, step.weights, strict=True)]
    for index in step.without_terms:
        # A mean of no terms isn't a number. Anything else counts, as in training, or the layout would matter.
        if math.isnan(weighted[index]):
            weighted[index] = 0.0
    return _Totals(weighted_loss=sum(weighted), ratios=meter.ratios)


def _problem_with(losses: list[Any], micro_batches: int) -> str | None:
    if len(losses) != micro_batches:
        return (
            "the engine's own eval_batch doesn't compute one loss for each micro-batch, so evaluate can't count each "
            "row once. Have it run engine.micro_batches of them, each with one ForwardPass or one call of loss_fn."
        )
    if not all(isinstance(loss, torch.Tensor) and loss.numel() == 1 for loss in losses):
        return (
            "evaluate needs the model's loss_fn to return one number for a micro-batch, or a tuple that begins with "
            "one. With loss_fn=None, the last layer must."
        )
    return None
