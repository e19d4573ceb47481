"""Making a step of a reader's next items, and agreeing on it with the other readers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..batches.content_hash import content_hash
from ..batches.loss import count_terms
from ..batches.micro_batch import MicroBatch
from ..batches.padding import Lengths, Padding, longer, longest
from ..errors import explain
from ..ranks.faults import Fault
from ..ranks.team import Team
from ..sources.digest import combine
from ..sources.fingerprints import different_data
from ..sources.protocol import Item, Span
from .options import Options
from .votes import Vote, merge_votes

_PLACES_SHOWN = 8


@dataclass
class Draft:
    """One reader's share of a step, as it came from the source."""

    # The reader's own. The source's failure, if there is one, comes last.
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
        """That of the first item which has one, with its place."""
        return next((f"{item.place}: {item.error}" for item in self.items if item.error), None)


class BuiltStep(NamedTuple):
    """A reader's micro-batches, and all readers' vote. If that has a fault, the rest means nothing."""

    batches: list[MicroBatch]
    # Of each micro-batch; empty without `loss_terms=`.
    loss_terms: list[float]
    vote: Vote


class StepBuilder:
    """Pads a step, checks it, counts its loss terms, and holds the readers' vote on it."""

    def __init__(self, options: Options, team: Team) -> None:
        self._team = team
        self._pads = bool(options.pad)
        self._padding = Padding(options.pad_side == "left", options.pad_multiple)
        self._count_terms = options.loss_terms
        self._hashes = options.digest

    def build(
        self, draft: Draft, vote: Vote, occasion: str, check: Callable[[list[MicroBatch]], None] | None = None
    ) -> BuiltStep:
        """Every reader calls this, and takes part to the end whatever goes wrong, so that none is left waiting.

        Args:
            draft: This reader's items.
            vote: What this reader's pipeline knows already, a fault included. The rest is filled in here.
            occasion: For messages, such as "step 7".
            check: Raises for padded micro-batches that the engine can't take.
        """
        layout = self._team.layout
        fault = vote.fault
        error = draft.first_error
        if fault is None and error is not None:
            fault = Fault(layout.rank, f"{layout.who}, {occasion}: {error}")
        batches = [batch for item in draft.items for batch in item.batches]
        if self._hashes:
            vote.content_sum = sum(map(content_hash, batches))

        lengths: Lengths = {}
        if self._pads:
            try:
                lengths = longest(batches)
            except Exception as problem:
                fault = fault or self._fault_in(draft, problem, occasion)
            lengths = self._team.among_readers(lengths, longer)

        loss_terms: list[float] = []
        if fault is None:
            try:
                if self._pads:
                    batches = [self._padding.apply(batch, lengths) for batch in batches]
                if check is not None:
                    check(batches)
                if self._count_terms is not None:
                    loss_terms = [count_terms(batch, self._count_terms) for batch in batches]
            except Exception as problem:
                fault = self._fault_in(draft, problem, occasion)

        vote.fault = fault
        vote.loss_terms = sum(loss_terms, 0.0)
        vote.step_digests = {source: combine(digests) for source, digests in draft.digests.items()}
        vote.replacements = tuple(replacement for item in draft.items for replacement in item.replacements)
        agreed = self._team.among_readers(vote, merge_votes)
        for source, digest in agreed.step_digests.items():
            if digest is None and agreed.fault is None:
                agreed.fault = Fault(0, f"{occasion}: {different_data(source)}{_ABOUT_UNUSED_FIELDS}")
        return BuiltStep(batches, loss_terms, agreed)

    def padded_alone(self, batch: MicroBatch) -> MicroBatch:
        """One micro-batch, padded to its own longest rows."""
        return self._padding.apply(batch, longest([batch]))

    def _fault_in(self, draft: Draft, error: Exception, occasion: str) -> Fault:
        """The fault for an error that can't be laid on one item."""
        places = [item.place for item in draft.items[:_PLACES_SHOWN]]
        if len(draft.items) > len(places):
            places.append("...")
        layout = self._team.layout
        return Fault(layout.rank, f"{layout.who}, {occasion} ({'; '.join(places)}): {explain(error)}")


_ABOUT_UNUSED_FIELDS = (
    " With prepare=, or a function in inputs= or labels=, replicas compare whole batches, so leave fields such as "
    "timestamps out of them."
)
