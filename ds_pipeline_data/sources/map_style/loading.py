"""What the two sources of map-style data share: loading this reader's items, and probing the dataset."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from ...log import log
from ...order.seeds import fingerprint_seed
from ..context import ReadContext
from ..digest import combine
from ..functions.guard import differing_fields, digests_by_field, unreachable_randomness
from ..protocol import Item
from ..workers.fetcher import Fetcher
from ..workers.samples import Answer, LoaderSettings, Request, SampleReader

# A private generator that takes one of two ways would pass for no noise once in 2**(this - 1) times.
_REREADS = 8


def open_fetcher(settings: LoaderSettings, context: ReadContext, requests: Iterator[Request], seed: int) -> Fetcher:
    """Return a fetcher for these requests. `seed` is torch's base seed for its workers."""
    reader = SampleReader(
        settings, context.name, context.skip_bad_samples, context.leniency, context.batch_maker.columns, context.probes
    )
    return Fetcher(reader, requests, context.watchdog, seed)


def read_apart(
    settings: LoaderSettings, context: ReadContext, requests: Iterator[Request], seed: int, attempt: int = 0
) -> Generator[Item, None, None]:
    """Yield the items of some requests, from a fetcher of their own. `attempt` is as in `batch_checks.ReadBatches`."""
    settings = settings.for_rereads() if attempt else settings.for_a_few()
    # A function whose hidden state was lost at the resume mustn't pass for a random one.
    reading = dataclasses.replace(context, probes=True) if attempt else context
    with open_fetcher(settings, reading, requests, seed ^ attempt) as fetcher:
        for answer in fetcher:
            with context.probing() if attempt else nullcontext():
                item = item_of(answer, context)
            yield item


def item_of(answer: Answer, context: ReadContext) -> Item:
    """Return the item for a fetcher's answer. Call this before the next answer, which may reuse the batch's memory."""
    request = answer.request
    item = Item([], request.rows, context.name, answer.samples, answer.error, answer.replacements, hint=request.hint)
    item.step_samples = request.step_samples
    if answer.error:
        return item
    if answer.suspicion is not None and context.confirms(answer.suspicion, answer.batch, request.batch_seed):
        item.error = answer.suspicion.error
        return item
    if answer.rival is not None:
        _warn_if_engine_sees_difference(answer, item, context)
    return context.fill(item, answer.batch, request.batch_seed, answer.owned)


def _warn_if_engine_sees_difference(answer: Answer, item: Item, context: ReadContext) -> None:
    """Warn if two reads of a batch differ in what the engine is given.

    A difference in a field that isn't selected, such as a timestamp, is harmless.
    """
    batches = (answer.batch, answer.rival)
    first, second = (context.trial_digest(batch, answer.request.batch_seed) for batch in batches)
    if first != second:
        fields = differing_fields(*(digests_by_field(batch, context.batch_maker.columns) for batch in batches))
        log.warning("%s: %s", item.place, unreachable_randomness("the dataset or its collate_fn", fields))


@dataclasses.dataclass(slots=True)
class Upcoming:
    """One of a reader's items with its number, and a link to the reader's next item once that has been read.

    A position is saved long after it was passed, and finds by the links what has been read ahead in the meantime.
    """

    turn: int
    item: Item
    following: "Upcoming | None" = None

    def onwards(self) -> Iterator[tuple[int, Item]]:
        """Yield the number and the item of this link, and of all that have been read after it."""
        link: Upcoming | None = self
        while link is not None:
            yield link.turn, link.item
            link = link.following


class OwnItems:
    """A reader's own items with their turns. It holds one or more items ahead, whose digests go into the state."""

    def __init__(self, turns: Iterator[int], items: Iterator[Item]) -> None:
        self._turns = turns
        self._items = items
        # The number of the first item that hasn't been read; None if there is none.
        self._unread_turn = next(turns, None)
        self._last_read: Upcoming | None = None
        # The reader's next item, once it has been read.
        self.upcoming: Upcoming | None = None

    def read_upcoming(self) -> Upcoming | None:
        """Return the reader's next item without consuming it, or None if there are no more."""
        if self.upcoming is None:
            self._read()
        return self.upcoming

    def read_ahead(self, last_turn: int, most: int) -> dict[int, Item]:
        """Read up to `most` more items whose numbers don't exceed `last_turn`. Return all held items, by number."""
        for _ in range(most):
            if self._unread_turn is None or self._unread_turn > last_turn:
                break
            self._read()
        return {} if self.upcoming is None else dict(self.upcoming.onwards())

    def take_before(self, stop: int) -> Item | None:
        """Consume and return the reader's next item, if its number is below `stop`."""
        upcoming = self.upcoming or self.read_upcoming()
        if upcoming is None or upcoming.turn >= stop:
            return None
        self.upcoming = upcoming.following
        return upcoming.item

    def _read(self) -> None:
        item = next(self._items, None)
        if item is None or self._unread_turn is None:
            return
        read = Upcoming(self._unread_turn, item)
        self._unread_turn = next(self._turns, None)
        if self._last_read is not None:
            self._last_read.following = read
        self._last_read = read
        if self.upcoming is None:
            self.upcoming = read


class DatasetProber:
    """Reads a few samples for fingerprints, apart from the source's own reading and under a seed that all share."""

    def __init__(self, settings: LoaderSettings, context: ReadContext, seed: int) -> None:
        self._settings = settings.for_a_few()
        # A replacement would be no evidence about the row that was asked for.
        self._context = dataclasses.replace(context, skip_bad_samples=False)
        self._seed = fingerprint_seed(seed)

    def sample_digests(self, row: Any) -> tuple[int | None, ...]:
        """Return the digest of each field of a row; an empty tuple if the row can't be read."""
        reads = self._field_digests([row])
        return tuple(reads[0]) if reads else ()

    def telling_digests(self, row: Any, other_row: Any) -> tuple[int | None, ...]:
        """Return `sample_digests(row)`, with None for each field that says nothing about the content.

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
        """Return one digest of what the engine would be given for these batches of rows; None if one can't be read."""
        digests = []
        with self._fetcher([self._request(rows, collate=True) for rows in batches]) as fetcher:
            for answer in fetcher:
                if answer.error:
                    return None
                digests.append(self._context.comparable_digest(answer.batch))
        return combine(digests)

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
