"""A map-style dataset ordered by the library, whose position is a count of rows."""

import functools
import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import MismatchError
from ...log import log
from ...migration.data_state import Caveat
from ...order.seeds import batch_seeds, sample_seeds, shard_seed, worker_seed
from ...order.shuffle import Order
from ...state import lookup
from ...state.records import BatchCheck, IndexedState, SampleCheck, expect_kind
from ..context import ReadContext
from ..digest import combine
from ..epoch_announcer import accepts_epoch
from ..fingerprints import DataFingerprint, Probe
from ..protocol import Description, Item, SourceStart, Span, Tolerance
from ..walk import wrapper_chain
from ..workers.fetcher import Fetcher
from ..workers.samples import LoaderSettings, Request, uses_getitems
from .batch_checks import compare_batches, take_digests
from .bulk_read import can_read_in_bulk, read_in_bulk
from .loading import DatasetProber, OwnItems, Upcoming, item_of, open_fetcher, read_apart
from .sample_check import compare_sample

# Rows are computed a block at a time, which spreads numpy's cost for each call. Blocks start small and grow, so that
# the first comes soon. A mixture's parts share the largest size, so that none looks further ahead than the others.
_FIRST_BLOCK_ROWS = 8
_BLOCK_GROWTH = 4
_LARGEST_BLOCK_ROWS = 8192


class _Block(NamedTuple):
    """Positions in the run and the dataset's rows there, each with one line for each item."""

    positions: NDArray[np.int64]
    rows: NDArray[np.int64]


class IndexedSource:
    """A source whose item `n` holds the rows from position `n * item_rows` on, in one endless order.

    An item may straddle the end of an epoch. With `epochs`, the source ends after that many, with a short item if
    need be. A resume reads nothing that was trained on. `item_samples` is as in `IndexedState`.
    """

    def __init__(
        self,
        settings: LoaderSettings,
        context: ReadContext,
        *,
        length: int,
        item_rows: int,
        shuffle: bool,
        epochs: int | None = None,
        item_samples: int | None = None,
    ) -> None:
        self._settings = settings
        self._context = context
        self._length = length
        self._item_rows = item_rows
        self._shuffle = shuffle
        self._state = functools.partial(IndexedState, length, shuffle, settings.batched, item_samples=item_samples)
        self._end = None if epochs is None else epochs * length
        self.description = Description(
            kind="map-style dataset",
            text=f"map-style {_dataset_in_words(length, settings.batched, shuffle)}",
            epoch_items=Fraction(length, item_rows),
            epoch_samples=length if settings.batched else None,
        )
        self._has_warned_of_straddling = False
        # `reset` sets the attributes below. The run's seed is common to all shards, unlike that of the order.
        self._run_seed = 0
        self._largest_block_rows = _LARGEST_BLOCK_ROWS
        self._order = Order(length, 0, shuffle)
        self._origin = self._state(position=0)
        self._items_passed = 0
        self._position = 0
        self._own = OwnItems(iter(()), iter(()))
        self._fetcher: Fetcher | None = None

    def reset(self, start: SourceStart) -> None:
        self.close()
        self._run_seed = start.seed
        self._largest_block_rows = max(_FIRST_BLOCK_ROWS, int(_LARGEST_BLOCK_ROWS * start.share))
        self._order = Order(self._length, shard_seed(start.seed, self._context.shard_index), self._shuffle)
        self._origin = self._origin_of(start)
        self._items_passed = 0
        self._position = self._origin.position
        own_turns, turns_to_load = itertools.tee(self._turns_before_end(start.turns))
        if can_read_in_bulk(self._settings, self._context.batch_maker) and self._end is None:
            items_per_step = max(1, start.step_items // self._context.readers)
            self._own = OwnItems(own_turns, self._load_in_bulk(turns_to_load, items_per_step))
        else:
            self._own = OwnItems(own_turns, self._load(turns_to_load))
        if start.tolerance.compares_content:
            self._compare_with_origin(start.tolerance)
        if start.state is not None:
            self._warn_if_straddling_differs(expect_kind(start.state, IndexedState, self._context.name))

    def next(self, count: int) -> Span:
        own = self._own
        position = self._position
        state = functools.partial(self._state_at, position, own.read_upcoming())
        self._items_passed += count
        self._position = next_position = position + count * self._item_rows
        item = own.take_before(self._items_passed)
        if self._end is not None:
            return Span(state, item, is_last=next_position >= self._end)
        return Span(state, item, position // self._length, next_position // self._length)

    def state(self) -> IndexedState:
        return self._state_at(self._position, self._own.upcoming)

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
            self._fetcher = None

    # Loading

    def _position_of(self, number: int) -> int:
        """Return the position of an item's first row. Items are numbered from the last reset."""
        return self._origin.position + number * self._item_rows

    def _turns_before_end(self, turns: Iterator[int]) -> Iterator[int]:
        end = self._end
        if end is None:
            return turns
        return itertools.takewhile(lambda turn: self._position_of(turn) < end, turns)

    def _blocks(self, turns: Iterator[int]) -> Iterator[_Block]:
        block_rows = _FIRST_BLOCK_ROWS
        while True:
            numbers = list(itertools.islice(turns, max(1, block_rows // self._item_rows)))
            if not numbers:
                return
            first_positions = self._origin.position + np.array(numbers) * self._item_rows
            yield self._block_at(first_positions, self._item_rows)
            block_rows = min(block_rows * _BLOCK_GROWTH, self._largest_block_rows)

    def _block_at(self, first_positions: NDArray[np.int64], rows: int) -> _Block:
        positions = first_positions[:, None] + np.arange(rows)
        return _Block(positions, self._order.rows(positions))

    def _requests(self, block: _Block) -> Iterator[Request]:
        first_positions = block.positions[:, 0]
        lines = zip(
            first_positions.tolist(),
            block.rows.tolist(),
            sample_seeds(self._order.seed, block.positions).tolist(),
            batch_seeds(self._order.seed, first_positions).tolist(),
            (block.positions // self._length).tolist(),
            strict=True,
        )
        for position, rows, seeds, batch_seed, epochs in lines:
            if self._end is not None:
                rows = rows[: self._end - position]
            yield Request(rows, seeds, batch_seed, epochs, position, is_first=position == 0 and self._end is None)

    @property
    def _worker_seed(self) -> int:
        return worker_seed(self._order.seed, self._context.reader, self._origin.position)

    def _load(self, turns: Iterator[int]) -> Iterator[Item]:
        requests = (request for block in self._blocks(turns) for request in self._requests(block))
        self._fetcher = open_fetcher(self._settings, self._context, requests, self._worker_seed)
        return (item_of(answer, self._context) for answer in self._fetcher)

    def _load_now(self, block: _Block) -> list[Item]:
        """Return the items of a block, read apart from the source's own reading."""
        return list(read_apart(self._settings, self._context, self._requests(block), self._worker_seed))

    def _load_in_bulk(self, turns: Iterator[int], items_at_once: int) -> Iterator[Item]:
        context = self._context
        for block in self._blocks(turns):
            for first in range(0, len(block.rows), items_at_once):
                lines = slice(first, first + items_at_once)
                rows = block.rows[lines]
                items = read_in_bulk(self._settings.dataset, rows, context.name, context.batch_maker, context.watchdog)
                if items is None:
                    items = self._load_now(_Block(block.positions[lines], rows))
                yield from items

    # Saving and resuming

    def _state_at(self, position: int, upcoming: Upcoming | None) -> IndexedState:
        """Return the state at a position, given the reader's first item from there on."""
        taken = take_digests(upcoming, self._context)
        if taken is None and position == self._origin.position:
            # Nothing newer is known than what the loaded state says.
            return self._origin
        check = None
        if taken is not None:
            check = BatchCheck(self._position_of(taken.turn), self._item_rows, taken.digest, taken.fields)
        return self._state(position, check)

    def _origin_of(self, start: SourceStart) -> IndexedState:
        """Return the state to resume from, with only the checks that concern this dataset and rows still to come."""
        here = self._state
        if start.state is None:
            return here(position=0)
        saved = expect_kind(start.state, IndexedState, self._context.name)
        self._context.require_no_function_states(lookup.function_states(start.state), start.tolerance)
        if (saved.length, saved.shuffle, saved.batched) == (self._length, self._shuffle, self._settings.batched):
            check = saved.batch_check or saved.sample_check
            is_stale = check is not None and check.position < saved.position
            return here(saved.position) if is_stale else here(saved.position, saved.batch_check, saved.sample_check)
        problem = (
            f"the state was saved from a {_dataset_in_words(saved.length, saved.batched, saved.shuffle)}, "
            f"but {self._context.called} is a {self.description.text}"
        )
        if start.tolerance is not Tolerance.SAME_KIND:
            raise MismatchError(
                f'{problem}. Use the same dataset, or on_mismatch="continue" to keep the epoch and offset, '
                'or on_mismatch="restart" to begin the data afresh.'
            )
        log.warning("%s. Continuing at the same epoch and offset; some rows will be repeated or left out.", problem)
        epoch, offset = divmod(saved.position, saved.length)
        return here(epoch * self._length + min(offset, self._length))

    def _warn_if_straddling_differs(self, saved: IndexedState) -> None:
        """Warn once if batches with rows of two epochs are read otherwise than in the run that saved the state."""
        caveat = Caveat.GETITEMS_BY_EPOCH
        if caveat not in saved.digest_caveats or self._has_warned_of_straddling or not self._context.logs:
            return
        will_straddle = self._length % self._item_rows or self._origin.position % self._item_rows
        has_epochs = any(map(accepts_epoch, wrapper_chain(self._settings.dataset)))
        if will_straddle and has_epochs and uses_getitems(self._settings):
            self._has_warned_of_straddling = True
            log.warning(
                "%s keeps its position, but a batch that straddles two epochs may differ from here on: %s.",
                self._context.called,
                caveat.explanation,
            )

    def _compare_with_origin(self, tolerance: Tolerance) -> None:
        """Compare the data with whichever digests the loaded state has."""
        if self._origin.batch_check is not None:
            self._compare_batches(self._origin.batch_check, tolerance)
        elif self._origin.sample_check is not None:
            self._compare_sample(self._origin.sample_check, tolerance)

    def _compare_batches(self, check: BatchCheck, tolerance: Tolerance) -> None:
        """Read the batches that the state has digests of, at the size that they had then."""
        # The release that saved no `fields` gave `__getitems__` a straddling batch under the epoch of its first row.
        straddles = check.position % self._length + check.rows > self._length
        had_one_epoch = straddles and not check.fields and uses_getitems(self._settings)

        def read(distances: Iterator[int], attempt: int) -> Generator[Item, None, None]:
            positions = (np.array([check.position + distance * check.rows]) for distance in distances)
            requests = (request for first in positions for request in self._requests(self._block_at(first, check.rows)))
            if had_one_epoch:
                requests = (_in_first_epoch(request) for request in requests)
            return read_apart(self._settings, self._context, requests, self._worker_seed, attempt)

        turn, odd_rows = divmod(check.position - self._origin.position, self._item_rows)
        first_turn = turn if check.rows == self._item_rows and not odd_rows and not had_one_epoch else None
        kept = compare_batches(check, first_turn, self._own, read, self._settings, self._context, tolerance)
        self._origin = replace(self._origin, batch_check=kept, sample_check=None)

    def _compare_sample(self, check: SampleCheck, tolerance: Tolerance) -> None:
        if uses_getitems(self._settings) != (check.bulk_rows is not None):
            # The digest was taken of something else, so a difference would mean nothing.
            return
        (request,) = self._requests(self._block_at(np.array([check.position]), check.bulk_rows or 1))
        if not compare_sample(check.digest, _in_first_epoch(request), self._settings, self._context, tolerance):
            self._origin = replace(self._origin, sample_check=None)

    # Comparing readers

    def fingerprint(self, probe: Probe) -> DataFingerprint | None:
        """Return a fingerprint: of the next sample for unsharded data, or of two batches for a shard at its start."""
        context = self._context
        shard = context.shard
        if not self._length:
            return None
        prober = DatasetProber(self._settings, context, self._run_seed)
        if shard is None and context.readers > 1:
            position = self._origin.position + 2 * probe.attempt
            row, other_row = self._order.rows(np.array([position, position + 1])).tolist()
            digests = prober.telling_digests(row, other_row) if probe.thorough else prober.sample_digests(row)
            return DataFingerprint(context.name, None, digests)
        if shard is not None and shard.count > 1 and self._origin.position == 0:
            # By row and not by position, since each shard has a shuffle of its own.
            first_rows = np.array([0, self._length // 2]) + probe.attempt * self._item_rows
            batches = (first_rows[:, None] + np.arange(self._item_rows)) % self._length
            digest = prober.batch_digest(batches.tolist())
            digests = () if digest is None else (combine([self._length, digest]),)
            return DataFingerprint(context.name, shard.index, digests)
        return None


def _in_first_epoch(request: Request) -> Request:
    """Return a request for the same rows, all under the epoch of the first."""
    return replace(request, epochs=[request.epochs[0]] * len(request.rows))


def _dataset_in_words(length: int, batched: bool, shuffle: bool) -> str:
    unit = "samples" if batched else "ready-made batches"
    order = "shuffled" if shuffle else "in order"
    return f"dataset of {length:,} {unit}, {order}"
