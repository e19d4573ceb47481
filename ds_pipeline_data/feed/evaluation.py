"""Evaluation in which each row counts once, on any layout."""

import copy
import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from .. import upstream
from ..batches.loss import count_terms
from ..batches.micro_batch import MicroBatch
from ..batches.selectors import Selector
from ..batches.shapes import Padding, longest
from ..checkpoint.generators import capture_generators, restore_generators
from ..errors import DataError
from ..ranks.delivery import Courier, Delivery
from ..ranks.faults import Fault, first_fault
from ..ranks.team import Team
from ..sources.claims import differing
from ..sources.protocol import Item
from ..structure import row_count
from .opening import open_source
from .options import Options, whole_number
from .reader import Reader
from .sharding_check import check_sharding
from .votes import Vote, merge

_LEAST_ROUND = 8


@dataclass(frozen=True)
class Evaluation:
    """The same on every rank."""

    loss: float
    samples: int
    loss_terms: float | None = None


class _Round(NamedTuple):
    """A reader's word to its pipeline. A call is (its micro-batches, whether their shapes are new)."""

    calls: list[tuple[int, bool]]
    # What each micro-batch's loss is to be multiplied by.
    weights: list[float]
    fault: Fault | None = None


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
    """The mean loss over one pass of `source`, weighted by rows, or by `loss_terms` if given. Call it on every rank.

    It takes the sources and options of `wrap`, and leaves training exactly as it was.
    """
    chosen = Options.of({"seed": 0, **options, "inputs": inputs, "labels": labels})
    if chosen.on_error != "raise":
        raise DataError(
            'on_error="skip" would count some rows twice and others never. Mend or filter the evaluation set.'
        )
    limit = None if max_samples is None else whole_number("max_samples", max_samples, 1)
    team = Team.of(engine)
    with _training_set_aside(engine):
        reader, facts = open_source(source, engine, chosen, team, once=True)
        shown = progress and team.layout.speaks
        total = min((n for n in (limit, reader and reader.known_rows) if n), default=None)
        with tqdm(total=total, desc="evaluating", unit="rows", leave=False, disable=not shown) as bar:
            try:
                planner = _Planner(reader, chosen, team, facts.seed, limit, engine, bar) if reader else None
                weighted = _run_rounds(engine, team, planner)
            finally:
                if reader is not None:
                    reader.close()
    counts = (planner.rows, planner.terms) if planner else (0, 0.0)
    fault, loss, rows, terms = team.agree(
        (*weighted, *counts), lambda a, b: (first_fault(a[0], b[0]), a[1] + b[1], a[2] + b[2], a[3] + b[3])
    )
    if fault is not None:
        raise fault.error()
    if not rows:
        raise DataError(f"the evaluation set ({facts.description}) is empty. Check its path and its filters.")
    if chosen.loss_terms is None:
        return Evaluation(loss / rows, rows)
    if not terms:
        raise DataError(
            f"the {rows} rows of the evaluation set have no loss terms. Check their labels, and loss_terms=."
        )
    return Evaluation(loss / terms, rows, terms)


@contextmanager
def _training_set_aside(engine: Any) -> Iterator[None]:
    module, monitor = engine.module, engine.monitor
    generators, modes = capture_generators(), [(part, part.training) for part in module.modules()]
    offset, monitored, micro_batches = module.micro_offset, monitor.enabled, engine.micro_batches
    # With a monitor on, eval_batch can't return the loss of each micro-batch.
    monitor.enabled = False
    try:
        yield
    finally:
        module.micro_offset, monitor.enabled, engine.micro_batches = offset, monitored, micro_batches
        for part, training in modes:
            part.training = training
        engine.reset_activation_shape()
        restore_generators(generators)


def _run_rounds(engine: Any, team: Team, planner: "_Planner | None") -> tuple[Fault | None, float]:
    """This rank's share of the weighted sum of losses."""
    courier, total, fault = Courier(team), 0.0, None
    while True:
        if planner is not None:
            plan, pairs = planner.next_round()
            courier.send(plan, pairs, everyone_listens=True, whole=engine.batch_fn is not None)
        else:
            delivery = Delivery(team)
            plan, pairs = delivery.notice, [delivery.popleft() for _ in range(len(delivery))]
        courier.flush()
        if plan.fault is not None:
            raise plan.fault.error()
        if not plan.calls:
            return fault, total
        remaining, losses = iter(pairs), []
        for count, new_shapes in plan.calls:
            if new_shapes:
                engine.reset_activation_shape()
            losses += _losses(engine, list(itertools.islice(remaining, count)), count)
        if not all(isinstance(loss, torch.Tensor) and loss.numel() == 1 for loss in losses):
            fault = Fault(
                team.layout.rank, "evaluate needs the model's loss_fn to return one number for a micro-batch."
            )
        elif team.layout.is_last and team.layout.tensor_rank == 0:
            total += sum(loss.item() * weight for loss, weight in zip(losses, plan.weights, strict=True) if weight)


def _losses(engine: Any, pairs: list[Any], count: int) -> list[Any]:
    if not count:
        upstream.sit_out_evaluation()
        return []
    run = count
    if upstream.is_dual_pipe(engine):
        # Its schedule has a least length, and its buffers go by the engine's count. The filling's losses are dropped.
        engine.micro_batches = run = max(count, 2 * engine.num_stages)
        pairs = pairs + [copy.deepcopy(pairs[0]) for _ in range(run - count) if pairs]
    losses = engine.eval_batch(iter(pairs), reduce_output=None, bcast_loss=False, num_micro_batches=run)
    return list(losses or ())[:count]


class _Planner:
    """The reader's side: cuts its share of the set into calls of `eval_batch` that each have one shape."""

    def __init__(
        self, reader: Reader, options: Options, team: Team, seed: int, limit: int | None, engine: Any, bar: Any
    ) -> None:
        self._reader, self._options, self._team, self._left, self._bar = reader, options, team, limit, bar
        self._padding = Padding(options.pad_side == "left", options.pad_multiple)
        self._fixed_shapes = team.layout.stages > 1 and not engine.dynamic_shape
        self._items = 1 if options.item == "step" else max(engine.micro_batches, _LEAST_ROUND)
        self._shapes: Any = None
        self.rows, self.terms = 0, 0.0
        reader.move_to(seed, None)
        self._fault = check_sharding(reader, team)

    def next_round(self) -> tuple[_Round, list[Any]]:
        if self._fault is not None or self._left == 0:
            return _Round([], [], self._fault), []
        reader, context = self._reader, f"{self._team.layout.who}, while evaluating"
        items = self._within_limit(reader.take(self._items))
        reader.used += self._items * reader.reading.replicas
        plan, rows = _Round([], []), sum(rows for _, rows in items)
        try:
            plan, pairs = self._cut(items)
            vote = Vote(terms=rows, witness=reader.source.witness(reader.used) if self._left != 0 else None)  # type: ignore[arg-type]
            reader.source.release(reader.used)
        except Exception as error:
            vote = Vote(fault=Fault.of(error, self._team.layout.rank, context))
        vote, calls = self._team.among_readers(
            (vote, len(plan.calls)), lambda a, b: (merge(a[0], b[0]), max(a[1], b[1]))
        )
        differ = [Fault(0, differing(name)) for name, seen in (vote.witness or {}).items() if seen is None]
        if fault := vote.fault or next(iter(differ), None):
            return _Round([], [], fault), []
        self.rows += rows
        self._bar.update(int(vote.terms))
        # All replicas make the same number of calls.
        return plan._replace(calls=plan.calls + [(0, False)] * (calls - len(plan.calls))), pairs

    def _within_limit(self, items: list[Item]) -> list[tuple[Item, int]]:
        """Each item with the number of its rows that count."""
        counts = [self._rows_in(item) for item in items]
        if self._left is None:
            return list(zip(items, counts, strict=True))
        replica, kept = self._team.layout.replica, []
        own = [(turn, replica, rows) for turn, rows in enumerate(counts)]
        for turn, owner, rows in sorted(self._team.among_readers(own, operator.add)):
            if owner == replica and self._left:
                kept.append((items[turn], min(rows, self._left)))
            self._left -= min(rows, self._left)
        return kept

    def _rows_in(self, item: Item) -> int:
        if item.error:
            return 0
        if isinstance(item.value, list):
            return sum(batch.row_count() for batch in item.value)
        return item.size or row_count(item.value.tensors) or 1

    def _cut(self, items: list[tuple[Item, int]]) -> tuple[_Round, list[Any]]:
        batches: list[MicroBatch] = []
        weights: list[float] = []
        for item, rows in items:
            if item.error:
                raise DataError(f"{item.place}: {item.error}")
            for batch in item.value if isinstance(item.value, list) else [item.value]:
                held = batch.row_count() if isinstance(item.value, list) else self._rows_in(item)
                if rows:
                    batches.append(batch if held <= rows else batch.rows(0, min(rows, batch.row_count())))
                    weights.append(min(held, rows))
                    rows -= min(held, rows)
        lengths = longest(batches)
        batches = [self._padding.apply(batch, lengths) for batch in batches]
        scale = None
        if (counter := self._options.loss_terms) is not None:
            terms = [count_terms(batch, counter) for batch in batches]
            self.terms += sum(terms)
            weights, scale = [float(count > 0) for count in terms], torch.tensor(1.0)
        calls = []
        for shapes, run in itertools.groupby(batches, self._buffer_shapes):
            calls.append((len(list(run)), shapes != self._shapes))
            self._shapes = shapes
        return _Round(calls, weights), [batch.for_engine(scale) for batch in batches]

    def _buffer_shapes(self, batch: MicroBatch) -> list[Any]:
        return batch.shapes() if self._fixed_shapes else []
