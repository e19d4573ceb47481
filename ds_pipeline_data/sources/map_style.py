"""What the two sources of map-style data share: loading this reader's items, and probing the dataset."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import MismatchError
from ..log import log
from ..order.seeds import fingerprint_seed
from ..structure import row_count
from .context import ReadContext
from .digest import combine
from .protocol import Item, Tolerance
from .workers.fetcher import Fetcher
from .workers.function_guard import differing_fields, digests_by_field, unreachable_randomness
from .workers.samples import Answer, LoaderSettings, Request, SampleReader

# A private generator that takes one of two ways would pass for no noise once in 2**(this - 1) times.
_REREADS = 8


def open_fetcher(settings: LoaderSettings, context: ReadContext, requests: Iterator[Request], seed: int) -> Fetcher:
    """A fetcher for these requests. `seed` is torch's base seed for its workers."""
    reader = SampleReader(
        settings, context.name, context.skip_bad_samples, context.leniency, context.batch_maker.columns
    )
    return Fetcher(reader, requests, context.watchdog, seed)


def item_of(answer: Answer, context: ReadContext) -> Item:
    """The item for a fetcher's answer. Call it before the fetcher's next, which may reuse the batch's memory."""
    request = answer.request
    item = Item([], request.rows, context.name, answer.samples, answer.error, answer.replacements)
    if answer.error:
        return item
    if answer.suspicion is not None and context.confirms(answer.suspicion, answer.batch, request.batch_seed):
        item.error = answer.suspicion.error
        return item
    if answer.rival is not None:
        _warn_if_engine_sees_difference(answer, item, context)
    return context.fill(item, answer.batch, request.batch_seed, answer.owned)


def _warn_if_engine_sees_difference(answer: Answer, item: Item, context: ReadContext) -> None:
    """Two reads of a batch have differed. That is harmless in a field that isn't selected, such as a timestamp."""
    batches = (answer.batch, answer.rival)
    first, second = (context.trial_digest(batch, answer.request.batch_seed) for batch in batches)
    if first != second:
        fields = differing_fields(*(digests_by_field(batch, context.batch_maker.columns) for batch in batches))
        log.warning("%s: %s", item.place, unreachable_randomness("the dataset or its collate_fn", fields))


class OwnItems:
    """A reader's own items with their turns. It holds one item ahead, whose digest goes into the state."""

    def __init__(self, turns: Iterator[int], items: Iterator[Item]) -> None:
        self._turns = turns
        self._items = items
        # The number of the reader's next item; None if it has no more.
        self.turn = next(turns, None)
        # That item, once it has been read.
        self.upcoming: Item | None = None

    def read_upcoming(self) -> Item | None:
        """The reader's next item, which stays the next. None if it has no more."""
        if self.upcoming is None:
            self.upcoming = next(self._items, None)
        return self.upcoming

    def take_before(self, stop: int) -> Item | None:
        """The reader's next item, if its number is below `stop`."""
        if self.turn is None or self.turn >= stop:
            return None
        item = self.upcoming or self.read_upcoming()
        self.upcoming = None
        self.turn = next(self._turns, None)
        return item


def report_changed_data(place: str, error: str | None, context: ReadContext, tolerance: Tolerance) -> None:
    """Warn or raise, as `tolerance` says, that an upcoming batch has changed since the save, or can't be read."""
    if tolerance is Tolerance.IDENTICAL:
        raise MismatchError(f"{place} are not what they were when the state was saved.")
    if not context.logs:
        return
    if error is not None:
        log.warning("THE DATA MAY HAVE CHANGED: %s could be read when the state was saved, but now: %s", place, error)
        return
    log.warning(
        "THE DATA HAS CHANGED: %s give the engine something else than when the state was saved. The run goes on from "
        "its position. Other content, or another transform, collate_fn, prepare= or choice of fields, explains this; "
        "so does a generator that we can't seed.",
        place,
    )


class DatasetProber:
    """Reads a few samples for fingerprints, apart from the source's own reading and under a seed that all share."""

    def __init__(self, settings: LoaderSettings, context: ReadContext, seed: int) -> None:
        self._settings = settings.for_a_few()
        # A replacement would be no evidence about the row that was asked for.
        self._context = dataclasses.replace(context, skip_bad_samples=False)
        self._seed = fingerprint_seed(seed)

    def sample_digests(self, row: Any) -> tuple[int | None, ...]:
        """The digest of each field of a row; nothing if it can't be read."""
        reads = self._field_digests([row])
        return tuple(reads[0]) if reads else ()

    def telling_digests(self, row: Any, other_row: Any) -> tuple[int | None, ...]:
        """Like `sample_digests`, with None for each field that says nothing about the content.

        Those are the fields that change from read to read (a private generator, the clock), and the ones that
        `other_row` has too (a host's name).
        """
        reads = self._field_digests([row] * _REREADS + [other_row])
        if not reads:
            return ()
        of_other_row = reads.pop()
        digests: list[int | None] = []
        for field in zip(*reads, strict=False):
            is_telling = len(set(field)) == 1 and field[0] not in of_other_row
            digests.append(field[0] if is_telling else None)
        return tuple(digests)

    def batch_digest(self, batches: Sequence[Sequence[Any]]) -> int | None:
        """One digest of what the engine would be given for these batches of rows; None if one can't be read."""
        digests = []
        with self._fetcher([self._request(rows, collate=True) for rows in batches]) as fetcher:
            for answer in fetcher:
                if answer.error:
                    return None
                digests.append(self._context.comparable_digest(answer.batch))
        return combine(digests)

    def row_count(self, rows: Sequence[Any]) -> int | None:
        """The rows that the loader makes of these samples; None if they can't be read."""
        with self._fetcher([self._request(rows, collate=True)]) as fetcher:
            return row_count(next(fetcher).batch)

    def _field_digests(self, rows: list[Any]) -> list[list[int]]:
        with self._fetcher([self._request([row], collate=False) for row in rows]) as fetcher:
            answers = list(fetcher)
        if any(answer.error for answer in answers):
            return []
        return [answer.field_digests for answer in answers]

    def _request(self, rows: Sequence[Any], collate: bool) -> Request:
        return Request(rows, [self._seed] * len(rows), self._seed, [0] * len(rows), position=0, collate=collate)

    def _fetcher(self, requests: list[Request]) -> Fetcher:
        return open_fetcher(self._settings, self._context, iter(requests), self._seed)
