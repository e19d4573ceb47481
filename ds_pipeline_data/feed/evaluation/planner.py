"""A reader's part in an evaluation: finite sources through the step builder, cut into calls of the engine."""

import itertools
import math
import operator
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...batches.micro_batch import MicroBatch, TensorShape
from ...distributed.faults import Fault
from ...engines.protocol import Engine
from ...errors import DataError, explain
from ...order.seeds import part_seed
from ...sources.protocol import Item, Span
from ...structure import row_count
from ..options import Options
from ..reader import OpenSource
from ..step.builder import BuiltStep, Draft, StepBuilder
from ..step.metadata import StepMetadata
from ..step.sharding_check import check_sharding
from .outputs import ITEM_STRIDE, RowKeys

# A pipeline is idle as it fills and drains, so each call should have several micro-batches.
_LEAST_MICRO_BATCHES = 8


class EngineCall(NamedTuple):
    """Micro-batches of one shape, which the engine runs together."""

    micro_batches: int
    new_shapes: bool = False
    # Whether the call is made only because other replicas make one, on a micro-batch whose results are dropped.
    is_filler: bool = False


@dataclass(frozen=True)
class EvaluationStep:
    """The header of one evaluation step, which a reader sends to its pipeline."""

    calls: list[EngineCall] = field(default_factory=list)
    # What each micro-batch's loss is to be multiplied by.
    weights: list[float] = field(default_factory=list)
    # For each micro-batch: whether its labels are one tensor of the user's, put in a tuple with the loss scale.
    lone_labels: list[bool] = field(default_factory=list)
    # The rows in this step, over all replicas.
    all_rows: int = 0
    is_last: bool = False
    fault: Fault | None = None
    # For each micro-batch, with `outputs=`.
    row_keys: list[RowKeys] = field(default_factory=list)
    # The indices of the micro-batches that have no loss terms.
    without_terms: list[int] = field(default_factory=list)


class _Outlook(NamedTuple):
    """What the readers must agree on once a step is built."""

    # The most engine calls that any replica makes. All must make as many, since each call has collectives.
    calls: int
    rows: int
    source_has_ended: bool
    some_replica_is_idle: bool

    def plus(self, other: "_Outlook") -> "_Outlook":
        has_ended = self.source_has_ended and other.source_has_ended
        is_idle = self.some_replica_is_idle or other.some_replica_is_idle
        return _Outlook(max(self.calls, other.calls), self.rows + other.rows, has_ended, is_idle)


class _Claim(NamedTuple):
    """One reader's item of one round. Sorted, claims are in the source's own order."""

    round: int
    # A source's failure comes after the items that the round did give.
    is_failure: bool
    reader: int
    rows: int


class EvaluationPlanner:
    """Reads `sources` one after another, up to `limit` rows. `rows` and `loss_terms` count this reader's so far.

    With `adds_scale`, the labels end with a loss scale of 1, so that the loss function returns the sum of its terms.
    With `keeps_order`, each step says where its rows are in the source.
    """

    def __init__(
        self,
        sources: list[OpenSource],
        options: Options,
        engine: Engine,
        seed: int,
        limit: int | None,
        adds_scale: bool,
        keeps_order: bool,
    ) -> None:
        self.rows = 0
        self.loss_terms = 0.0
        self._sources = deque(sources)
        self._engine = engine
        self._comm = engine.communicator()
        self._seed = seed
        self._rows_left = limit
        self._counts_terms = options.loss_terms is not None
        self._adds_scale = adds_scale
        self._keeps_order = keeps_order
        # No item of a later step has a lower number, on any reader.
        self._first_item = 0
        self._regroups = options.regroup
        self._builder = StepBuilder(options, self._comm, engine.batch_fn_probe())
        self._micro_batches = max(engine.micro_batches, _LEAST_MICRO_BATCHES)
        # The most micro-batches in one call, if the engine has such a limit.
        self._call_size: int | None = None
        if engine.evaluates_whole_steps:
            self._call_size = engine.micro_batches
            self._micro_batches = math.ceil(self._micro_batches / self._call_size) * self._call_size
        self._source_is_started = False
        # The shapes that the engine's buffers are sized for; None at first, when they are sized for training.
        self._shapes: list[TensorShape] | None = None

    def plan(self) -> tuple[EvaluationStep, list[Any]]:
        """Return the next step, and its micro-batches as the engine takes them. Every reader calls this."""
        source = self._sources[0]
        rounds_per_step = source.prefetch.description.items_per_step(self._micro_batches)
        if not self._source_is_started:
            fault = self._start(source, rounds_per_step)
            if fault is not None:
                return EvaluationStep(fault=fault), []
        rounds = source.prefetch.peek(rounds_per_step)
        source.prefetch.drop(len(rounds))
        draft = self._draft_within_limit(rounds)
        built = self._builder.build(draft, StepMetadata(), "while evaluating", lambda _: self._check_regrouping(draft))
        if built.metadata.fault is not None:
            return EvaluationStep(fault=built.metadata.fault), []

        rows = [count for item in draft.items for count in _rows_of(item)]
        self.rows += sum(rows)
        batch_rows = [batch.row_count() for batch in built.batches] if self._regroups else rows
        self.loss_terms += sum(built.loss_terms)

        calls = self._calls_for(built.batches)
        own_outlook = _Outlook(len(calls), sum(rows), rounds[-1].is_last, some_replica_is_idle=not calls)
        outlook = self._comm.among_readers(own_outlook, _Outlook.plus)
        fillers = self._fillers(built.batches, outlook.calls - len(calls), outlook)
        calls += [self._calls_for([filler])[0]._replace(is_filler=True) for filler in fillers]
        calls += [EngineCall(0)] * (outlook.calls - len(calls))
        if outlook.source_has_ended:
            self._sources.popleft().prefetch.close()
            self._source_is_started = False
        is_last = not self._sources or self._rows_left == 0
        lone_labels = [
            self._adds_scale and not isinstance(self._builder.labels_of(batch), tuple) for batch in built.batches
        ]
        row_keys = self._row_keys(rounds, draft, built) if self._keeps_order else []
        self._first_item += rounds_per_step * self._comm.topology.replicas
        weights = self._weights(batch_rows, built.loss_terms)
        without_terms = [index for index, terms in enumerate(built.loss_terms) if self._counts_terms and not terms]
        step = EvaluationStep(
            calls, weights, lone_labels, outlook.rows, is_last, row_keys=row_keys, without_terms=without_terms
        )
        scale = torch.tensor(1.0, device="cpu") if self._adds_scale else None
        return step, [batch.for_engine(scale) for batch in built.batches + fillers]

    def _row_keys(self, rounds: list[Span], draft: Draft, built: BuiltStep) -> list[RowKeys]:
        """Return the keys of each of a step's micro-batches. The readers have taken the source's items in turn."""
        topology = self._comm.topology
        own_rounds = [number for number, span in enumerate(rounds) if span.item is not None]
        as_read = []
        # The draft ends sooner if it has reached the limit.
        for number, item in zip(own_rounds, draft.items, strict=False):
            first = (self._first_item + number * topology.replicas + topology.replica) * ITEM_STRIDE
            for batch, samples in zip(item.batches, _rows_of(item), strict=True):
                counts = (samples, row_count(batch.present_tensors()) or samples)
                as_read.append(RowKeys(range(first, first + max(counts)), counts))
                first += max(counts)
        return [
            RowKeys(list(keys.keys), keys.counts)
            if places is None
            else RowKeys([as_read[place.batch].keys[place.row] for place in places], (len(places),))
            for keys, places in zip(as_read, built.places, strict=True)
        ]

    def _check_regrouping(self, draft: Draft) -> None:
        """Raise `DataError` if regrouping would lose count of the samples.

        Without loss terms a micro-batch is weighted by its samples, which must then be its rows.
        """
        if not self._regroups or self._counts_terms:
            return
        for item in draft.items:
            rows = sum(batch.row_count() for batch in item.batches)
            if sum(_rows_of(item)) != rows:
                raise DataError(
                    f"{item.samples} samples were made into {rows} rows, so after regroup=True a micro-batch's samples "
                    "can't be counted. Pass loss_terms=, or leave out regroup=."
                )

    def _weights(self, rows: list[int], loss_terms: list[float]) -> list[float]:
        """Return the factor that turns each micro-batch's loss into a sum."""
        if self._adds_scale:
            return [1.0] * len(loss_terms)
        if self._counts_terms:
            return loss_terms
        return [float(count) for count in rows]

    def _fillers(self, batches: list[MicroBatch], count: int, outlook: _Outlook) -> list[MicroBatch]:
        """Return filler micro-batches for the calls where this replica has no rows, if the engine can't skip them."""
        if self._call_size is None or not outlook.calls:
            return []
        filler = batches[-1] if batches else None
        if outlook.some_replica_is_idle:
            # A copy, since pickling a view would take along all that it is a view of.
            offered = None if filler is None else filler.map(torch.clone)
            borrowed = self._comm.among_readers(offered, lambda one, other: one or other)
            filler = filler or borrowed
        assert filler is not None, "some replica makes a call"
        return [filler.map(torch.clone) for _ in range(count)]

    def _start(self, source: OpenSource, rounds_per_step: int) -> Fault | None:
        source.prefetch.move_to(part_seed(self._seed, source.name) if source.name else self._seed, None)
        source.prefetch.start(rounds_per_step)
        self._source_is_started = True
        return check_sharding(source.leaves, self._comm)

    def _draft_within_limit(self, rounds: list[Span]) -> Draft:
        """Return a draft of the rows before the limit, in the source's own order across all readers."""
        if self._rows_left is None:
            return Draft.of(rounds)
        reader = self._comm.topology.replica
        own: dict[_Claim, Item] = {}
        for number, span in enumerate(rounds):
            if span.item is not None:
                own[_Claim(number, False, reader, sum(_rows_of(span.item)))] = span.item
            if span.failure is not None:
                own[_Claim(number, True, reader, rows=0)] = span.failure
        items = []
        for claim in sorted(self._comm.among_readers(list(own), operator.add)):
            if claim in own and self._rows_left:
                items.append(_first_rows(own[claim], self._rows_left))
            self._rows_left -= min(claim.rows, self._rows_left)
        if self._rows_left:
            return Draft.of(rounds)
        # What lies beyond the limit needn't be readable, nor alike on all readers.
        return Draft(items)

    def _calls_for(self, batches: list[MicroBatch]) -> list[EngineCall]:
        calls = []
        for shapes, alike in itertools.groupby(batches, self._buffer_shapes):
            count = len(list(alike))
            call_size = self._call_size or count
            for start in range(0, count, call_size):
                calls.append(EngineCall(min(call_size, count - start), new_shapes=shapes != self._shapes))
                self._shapes = shapes
        return calls

    def _buffer_shapes(self, batch: MicroBatch) -> list[TensorShape]:
        return batch.shapes() if self._engine.fixed_shapes else []


def _rows_of(item: Item) -> list[int]:
    """Return the number of samples in each of an item's micro-batches."""
    if item.samples is not None and item.batches:
        return [item.samples]
    return [row_count(batch.present_tensors()) or 1 for batch in item.batches]


def _first_rows(item: Item, most: int) -> Item:
    """Return `item` truncated to at most `most` rows."""
    if sum(_rows_of(item)) <= most:
        return item
    batches = []
    rows_left = most
    for batch, rows in zip(item.batches, _rows_of(item), strict=True):
        try:
            if rows_left:
                batches.append(batch if rows <= rows_left else _first_samples(batch, rows, rows_left))
        except DataError as error:
            return replace(item, batches=[], error=explain(error))
        rows_left -= min(rows, rows_left)
    return replace(item, batches=batches, samples=None if item.samples is None else most)


def _first_samples(batch: MicroBatch, samples: int, most: int) -> MicroBatch:
    if batch.row_count() != samples:
        raise DataError(
            f"max_samples ends inside a batch whose {samples} samples were made into {batch.row_count()} rows, and "
            "those can't be told apart. Make it a multiple of the loader's batch size."
        )
    return batch.rows(0, most)
