"""Making a step of a reader's next items, and agreeing on it with the other readers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...batches.batch_fn import BatchFn, labels_in
from ...batches.content_hash import content_hash
from ...batches.loss import count_terms
from ...batches.micro_batch import MicroBatch
from ...batches.padding import Lengths, Padding, count_positions, longer, longest
from ...batches.regrouping import Place, Regrouping
from ...distributed.collectives import Communicator
from ...distributed.faults import Fault, LostContactError
from ...errors import DataError, Interrupted, explain
from ...sources.assembly import Leaf
from ...sources.digest import combine, digest
from ...sources.fingerprints import different_data
from ...sources.functions.guard import is_time_to_check
from ...sources.protocol import Item, Span
from ...sources.workers.seeding import borrowed_generators
from ..options import Options
from .metadata import StepMetadata, merge_metadata
from .regrouper import PartBatch, Regrouper

_PLACES_SHOWN = 8


@dataclass
class Draft:
    """One reader's share of a step, as it came from the source."""

    # The reader's own items. The source's failure, if there is one, comes last.
    items: list[Item] = field(default_factory=list)
    # By source, the digests of the items that all readers have read.
    digests: dict[str, list[int]] = field(default_factory=dict)

    @staticmethod
    def of(rounds: Sequence[Span]) -> "Draft":
        items = [span.item for span in rounds if span.item is not None]
        digests: dict[str, list[int]] = defaultdict(list)
        for span in rounds:
            for source, found in span.digests.items():
                digests[source] += found
        if rounds and rounds[-1].failure is not None:
            items.append(rounds[-1].failure)
        return Draft(items, digests)

    @property
    def first_error(self) -> str | None:
        """The error of the first item that has one, with that item's place in the source."""
        return next((f"{item.place}: {item.error}" for item in self.items if item.error), None)


class BuiltStep(NamedTuple):
    """A reader's micro-batches, and all readers' merged metadata. If the metadata has a fault, the rest is invalid."""

    batches: list[MicroBatch]
    # For each micro-batch: its part of the mixture, and its loss terms. The second list is empty without `loss_terms=`.
    parts: list[str]
    loss_terms: list[float]
    metadata: StepMetadata
    # For each micro-batch that was regrouped from this reader's own rows, where those were in the draft.
    places: Sequence[Sequence[Place] | None] = ()


class StepBuilder:
    """Regroups and pads a step, checks it, counts its loss terms, and all-reduces its metadata among the readers.

    Args:
        options: The user's options.
        comm: The reader's communicator.
        batch_fn: Returns the engine's batch function, if it has one.
        leaves: The leaves of the source that is trained on. An evaluation gives none.
    """

    def __init__(
        self,
        options: Options,
        comm: Communicator,
        batch_fn: Callable[[], BatchFn | None],
        leaves: Sequence[Leaf] | None = None,
    ) -> None:
        self._comm = comm
        self._batch_fn = batch_fn
        self._batch_fn_calls = 0
        self._pads = bool(options.pad)
        self._padding = Padding(options.pad_side == "left", options.pad_multiple)
        self._count_terms = options.loss_terms
        self._hashes = options.digest
        self._regrouper = None
        if options.regroup:
            # An evaluation weights each micro-batch by its rows, and training only by its loss terms.
            any_rows = leaves is None or options.loss_terms is not None
            stored = {leaf.part: leaf.read_rows for leaf in leaves or () if leaf.read_rows is not None}
            self._regrouper = Regrouper(Regrouping(self._padding, options.group_rows, any_rows), comm, stored)

    def build(
        self,
        draft: Draft,
        metadata: StepMetadata,
        occasion: str,
        check: Callable[[list[MicroBatch]], None] | None = None,
    ) -> BuiltStep:
        """Build a step from a draft.

        Every reader calls this, and joins every collective whatever goes wrong, so that none is left waiting.

        Args:
            draft: This reader's items.
            metadata: What this reader's pipeline knows already, a fault included. The rest is filled in here.
            occasion: The step's name in messages, such as "step 7".
            check: Raises for padded micro-batches that the engine can't take.
        """
        topology = self._comm.topology
        fault = metadata.fault
        error = draft.first_error
        if fault is None and error is not None:
            fault = Fault(topology.rank, f"{topology.who}, {occasion}: {error}")
        batches = [batch for item in draft.items for batch in item.batches]
        parts = [item.part for item in draft.items for _ in item.batches]
        if self._hashes:
            metadata.content_sum = sum(map(content_hash, batches))

        lengths: Lengths | None = None
        places: list[Sequence[Place] | None] = [None] * len(batches)
        if self._regrouper is not None and fault is not None:
            self._regrouper.sit_out()
        elif self._regrouper is not None:
            try:
                regrouped = self._regrouper.regroup(draft.items, list(map(PartBatch, parts, batches)))
                parts = [one.part for one in regrouped]
                batches = [one.batch for one in regrouped]
                places = [one.places for one in regrouped]
            except LostContactError:
                raise
            except (Exception, Interrupted) as problem:
                fault = self._fault_in(draft, problem, occasion)
        elif self._pads:
            lengths = {}
            try:
                lengths = longest(batches)
            except Exception as problem:
                fault = fault or self._fault_in(draft, problem, occasion)
            lengths = self._comm.among_readers(lengths, longer)

        loss_terms: list[float] = []
        if fault is None:
            try:
                if self._pads:
                    batches = self._padded(batches, lengths, metadata)
                if check is not None:
                    check(batches)
                if self._count_terms is not None:
                    loss_terms = [count_terms(self.labels_of(batch), self._count_terms) for batch in batches]
            except Exception as problem:
                fault = self._fault_in(draft, problem, occasion)

        metadata.fault = fault
        metadata.loss_terms = sum(loss_terms, 0.0)
        metadata.step_digests = {source: combine(digests) for source, digests in draft.digests.items()}
        metadata.replacements = tuple(replacement for item in draft.items for replacement in item.replacements)
        agreed = self._comm.among_readers(metadata, merge_metadata)
        for source, agreed_digest in agreed.step_digests.items():
            if agreed_digest is None and agreed.fault is None:
                agreed.fault = Fault(0, f"{occasion}: {different_data(source)}{_ABOUT_UNUSED_FIELDS}")
        return BuiltStep(batches, parts, loss_terms, agreed, places)

    def labels_of(self, batch: MicroBatch) -> Any:
        """Return a padded micro-batch's labels, as the loss function will get them before the scale is added."""
        batch_fn = self._batch_fn()
        if batch.skeleton is None or batch_fn is None:
            return batch.labels()
        if self._comm.topology.tensor_ranks > 1:
            raise DataError(
                "loss_terms= would call the engine's batch function on one tensor rank alone, where a broadcast in it "
                "would hang. Name the fields with inputs= and labels=, and the function is given that pair."
            )
        # On a copy, and without using up random numbers, so that this call leaves no trace.
        with borrowed_generators():
            self._batch_fn_calls += 1
            calls = 2 if is_time_to_check(self._batch_fn_calls) else 1
            labels, *again = (labels_in(batch_fn(batch.map(torch.clone).for_engine())) for _ in range(calls))
        if again and digest(labels, thin=False) != digest(again[0], thin=False):
            raise DataError(
                "the engine's batch function gave other labels for the same batch, so loss_terms= can't count those "
                "that the loss will get. Draw the random numbers in prepare=, which runs once and is seeded."
            )
        return labels

    def padded_alone(self, batch: MicroBatch) -> MicroBatch:
        """Return one micro-batch, padded to its own longest rows."""
        return self._padding.apply(batch, longest([batch]))

    def _padded(self, batches: list[MicroBatch], lengths: Lengths | None, metadata: StepMetadata) -> list[MicroBatch]:
        """Pad micro-batches to `lengths`, or if that is None each to its own longest rows.

        The amount of padding is recorded in `metadata`.
        """
        if lengths is None:
            padded = [self._padding.apply(batch, _at_least_one(longest([batch]))) for batch in batches]
        else:
            padded = [self._padding.apply(batch, lengths) for batch in batches]
        metadata.positions = count_positions(padded)
        metadata.padding = metadata.positions - count_positions(batches)
        return padded

    def _fault_in(self, draft: Draft, error: BaseException, occasion: str) -> Fault:
        """Return the fault for an error that can't be attributed to one item."""
        places = [item.place for item in draft.items[:_PLACES_SHOWN]]
        if len(draft.items) > len(places):
            places.append("...")
        topology = self._comm.topology
        return Fault(topology.rank, f"{topology.who}, {occasion} ({'; '.join(places)}): {explain(error)}")


def _at_least_one(lengths: Lengths) -> Lengths:
    """Return the lengths, raised to at least 1.

    Regrouping puts a step's empty rows together, and few models take a micro-batch of length 0.
    """
    return {index: max(1, length) for index, length in lengths.items()}


_ABOUT_UNUSED_FIELDS = (
    " With prepare=, or a function in inputs= or labels=, replicas compare whole batches, so leave fields such as "
    "timestamps out of them."
)
