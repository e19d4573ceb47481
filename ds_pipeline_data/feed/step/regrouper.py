"""A reader's part in regrouping a step: among its own rows, or where they are stored, among all replicas'."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...batches.micro_batch import MicroBatch
from ...batches.regrouping import Outline, Place, Regrouping, joined
from ...distributed.collectives import Communicator
from ...sources.map_style.stored_rows import ReadRows
from ...sources.protocol import Item


class PartBatch(NamedTuple):
    """A micro-batch, and the mixture's part that it belongs to; "" if there is no mixture."""

    part: str
    batch: MicroBatch
    # If it was joined of this reader's own rows: where each of them was before.
    places: Sequence[Place] | None = None


class _Offer(NamedTuple):
    """A micro-batch whose rows any reader can read."""

    outline: Outline
    part: str
    # The rows' indices in the part's dataset.
    rows: Sequence[int]


class Regrouper:
    """Regroups a step's rows by length.

    Only row indices and lengths pass between readers. Each reader then reads the rows that are assigned to it.

    Args:
        regrouping: The regrouping settings.
        comm: The reader's communicator.
        stored: By part, how to read its rows, for those parts that allow it. It is the same on every reader.
    """

    def __init__(self, regrouping: Regrouping, comm: Communicator, stored: Mapping[str, ReadRows]) -> None:
        self._regrouping = regrouping
        self._comm = comm
        self._stored = stored if comm.topology.replicas > 1 else {}

    def regroup(self, items: Sequence[Item], batches: list[PartBatch]) -> list[PartBatch]:
        """Regroup `batches` into as many micro-batches, still unpadded.

        Every reader calls this or `sit_out`, and none is left waiting.
        """
        offers = None
        try:
            by_rows = [PartBatch(part, self._regrouping.as_rows(batch)) for part, batch, _ in batches]
            outlines = [self._regrouping.outline(batch, part) for part, batch, _ in by_rows]
            offers = self._offers(items, outlines)
        finally:
            all_offers = self._pooled(offers)
        if all_offers is not None:
            return self._share_of(all_offers) or by_rows
        plan = self._regrouping.plan(outlines, replicas=1)
        if plan is None:
            return by_rows
        own = [one.batch for one in by_rows]
        return [PartBatch(by_rows[places[0].batch].part, joined(own, places), places) for places in plan[0]]

    def sit_out(self) -> None:
        """Join the collective with no rows to regroup, after a fault. The other readers keep their own rows."""
        self._pooled(None)

    def _offers(self, items: Sequence[Item], outlines: list[Outline]) -> list[_Offer] | None:
        """Return an offer for each micro-batch, or None unless any reader could read all of these rows."""
        if len(items) != len(outlines):
            return None
        offers = []
        for item, outline in zip(items, outlines, strict=True):
            if item.source not in self._stored or item.replacements or len(item.origin) != len(outline.lengths):
                return None
            offers.append(_Offer(outline, item.source, list(map(int, item.origin))))
        return offers

    def _pooled(self, own: list[_Offer] | None) -> list[_Offer] | None:
        """Return all readers' offers, or None unless every reader has made some."""
        if not self._stored:
            return None
        return self._comm.among_readers(own, _both)

    def _share_of(self, offers: list[_Offer]) -> list[PartBatch] | None:
        topology = self._comm.topology
        plan = self._regrouping.plan([offer.outline for offer in offers], topology.replicas)
        if plan is None:
            return None
        return [self._read(offers, places) for places in plan[topology.replica]]

    def _read(self, offers: list[_Offer], places: list[Place]) -> PartBatch:
        part = offers[places[0].batch].part
        batch = self._stored[part]([offers[place.batch].rows[place.row] for place in places])
        return PartBatch(part, self._regrouping.as_rows(batch))


def _both(one: list[_Offer] | None, other: list[_Offer] | None) -> list[_Offer] | None:
    return None if one is None or other is None else one + other
