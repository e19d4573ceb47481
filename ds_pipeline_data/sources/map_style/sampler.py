"""A map-style dataset in the order of the user's own sampler. A resume replays only the indices."""

import functools
import itertools
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import MismatchError
from ...log import log
from ...order.seeds import sampled_batch_seeds, shard_seed, share_seed, worker_seed
from ...order.step_shares import StepShare
from ...state import lookup
from ...state.records import Position, ReplayState, SampledBatchCheck, SamplerState, expect_kind
from ..context import ReadContext
from ..digest import combine, digest
from ..epochs import Batch, EpochCursor
from ..fingerprints import DataFingerprint, Probe
from ..iterable.replay import Digests, ReplayableSource, ReplaySettings
from ..protocol import Description, Item, SourceStart, Span, Tolerance
from ..workers.fetcher import Fetcher
from ..workers.samples import LoaderSettings, Request
from .batch_checks import compare_batches, take_digests
from .loading import DatasetProber, OwnItems, Upcoming, item_of, open_fetcher, read_apart
from .sampler_passes import Indices, SamplerPasses

# The first batches of indices are kept, for fingerprints to choose their rows from.
_BATCHES_FOR_PROBES = 32


class _PositionedIndices(NamedTuple):
    position: Position
    indices: Indices


class _IndexHandler:
    """A `BatchHandler` for batches of indices. Its items are not loaded: each holds `_PositionedIndices`."""

    def digests(self, batch: Batch) -> Digests:
        rows = batch.raw.rows
        if all(type(row) is int for row in rows):
            return Digests(combine(rows))
        return Digests(digest(tuple(rows)))

    def item(self, position: Position, batch: Batch) -> Item:
        return Item([_PositionedIndices(position, batch.raw)], batch.raw.rows)

    def prepared_digest(self, item: Item) -> None:
        return None


class SamplerSource:
    """A source in which every reader draws all the indices, and loads the samples only on its own turns.

    The indices are a source of their own, which runs ahead of this one so that workers have something to load.
    Of a batch that is a step of all readers, each loads only `SourceStart.own_rows`. `full_sizes` and `epochs` are as
    in `EpochCursor`.
    """

    def __init__(
        self,
        passes: SamplerPasses,
        settings: LoaderSettings,
        context: ReadContext,
        *,
        kind: str,
        batch_size: int | None,
        full_sizes: Collection[int],
        epochs: int | None,
    ) -> None:
        self._settings = settings
        self._context = context
        self._is_endless = epochs is None
        self._length = len(settings.dataset) if isinstance(settings.dataset, Sized) else None
        text = kind if self._length is None else f"{kind}, over {self._length:,} samples"
        self.description = Description(kind, text)
        self._indices = ReplayableSource(
            EpochCursor(passes, context.called, full_sizes, epochs, joiner=passes),
            _IndexHandler(),
            ReplaySettings(self.description, batch_size, num_workers=None, is_cheap=True),
            context,
        )
        # `reset` sets the attributes below.
        self._run_seed = 0
        self._own_rows: StepShare | None = None
        self._origin: SamplerState | None = None
        # One span of indices for each item that has been drawn and not yet passed.
        self._drawn: deque[Span] = deque()
        self._items_passed = 0
        self._first_batches: list[list[Any]] = []
        self._own = OwnItems(iter(()), iter(()))
        self._fetcher: Fetcher | None = None

    def reset(self, start: SourceStart) -> None:
        self.close()
        self._run_seed = start.seed
        self._own_rows = start.own_rows if self._settings.batched else None
        self._origin = self._origin_of(start)
        self._drawn = deque()
        self._items_passed = 0
        self._first_batches = []
        indices = None if self._origin is None else self._origin.indices
        self._indices.reset(replace(start, state=indices, turns=itertools.count()))
        own_turns, turns_to_load = itertools.tee(start.turns)
        requests = self._requests(turns_to_load, self._own_rows)
        self._fetcher = open_fetcher(self._settings, self._context, requests, self._worker_seed)
        self._own = OwnItems(own_turns, (item_of(answer, self._context) for answer in self._fetcher))
        if self._origin is not None and start.tolerance.compares_content:
            self._origin = replace(self._origin, batch_check=self._compare_batches(self._origin, start.tolerance))

    def next(self, count: int) -> Span:
        first = self._indices_of(self._items_passed)
        self._own.read_upcoming()
        span = Span(self._lazy_state(first), epoch=first.epoch, next_epoch=first.epoch)
        digests: list[int] = []
        for _ in range(count):
            indices = self._indices_of(self._items_passed)
            span.next_epoch = indices.next_epoch
            span.failure = indices.failure
            span.is_last = indices.is_last
            if indices.item is None:
                break
            self._drawn.popleft()
            self._items_passed += 1
            digests += indices.digests.get(self._context.name, ())
            if span.item is None:
                span.item = self._own.take_before(self._items_passed)
        if self._own_rows is not None and span.item is not None and span.item.step_samples:
            span.item.is_even = self._own_rows.is_even(span.item.step_samples)
        if self._context.shard is None:
            span.digests = {self._context.name: digests}
        return span

    def state(self) -> SamplerState:
        first = self._drawn[0] if self._drawn else Span(self._indices.state)
        return self._lazy_state(first)()

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
            self._fetcher = None
        self._indices.close()

    # Loading

    def _indices_of(self, number: int) -> Span:
        """Draw up to item `number` and return its span of indices, which is empty if the sampler ends or fails."""
        offset = number - self._items_passed
        while len(self._drawn) <= offset:
            if self._drawn and self._drawn[-1].item is None:
                return self._drawn[-1]
            span = self._indices.next(1)
            self._drawn.append(span)
            if span.item is not None and len(self._first_batches) < _BATCHES_FOR_PROBES:
                self._first_batches.append(list(span.item.origin))
        return self._drawn[offset]

    def _requests(self, turns: Iterator[int], share: StepShare | None) -> Iterator[Request]:
        seed = shard_seed(self._run_seed, self._context.shard_index)
        for turn in turns:
            item = self._indices_of(turn).item
            if item is None:
                return
            position, indices = item.batches[0]
            rows = indices.rows
            *seeds, batch_seed = sampled_batch_seeds(seed, position.epoch, position.offset, len(rows))
            later = indices.rows_of_next_pass
            epochs = [position.epoch] * (len(rows) - later) + [position.epoch + 1] * later
            request = Request(rows, seeds, batch_seed, epochs, position=position.offset * len(rows))
            request.is_first = self._is_endless and (position.epoch, position.offset) == (0, 0)
            if self._context.skip_bad_samples:
                # Replacements don't come from the whole dataset, of which the sampler may be keeping a part out of
                # training.
                request.replacement_pool = [row for drawn in indices.block for row in drawn]
            yield request if share is None else _share_of(request, share)

    @property
    def _worker_seed(self) -> int:
        position = () if self._origin is None else self._origin.indices.position
        return worker_seed(shard_seed(self._run_seed, self._context.shard_index), self._context.reader, *position)

    # Saving and resuming

    def _lazy_state(self, first: Span) -> "functools.partial[SamplerState]":
        """Return a function that gives the state at the current position, where the indices' next span is `first`."""
        return functools.partial(self._state_at, first, self._items_passed, self._own.upcoming)

    def _state_at(self, first: Span, number: int, upcoming: Upcoming | None) -> SamplerState:
        indices = expect_kind(first.state(), ReplayState, self._context.name)
        taken = take_digests(upcoming, self._context)
        check = None
        if taken is not None:
            check = SampledBatchCheck(taken.turn - number, taken.digest, taken.fields, self._own_rows)
        elif number == 0 and self._origin is not None:
            # Nothing newer is known than what the loaded state says.
            check = self._origin.batch_check
        return SamplerState(indices, self._length, check)

    def _origin_of(self, start: SourceStart) -> SamplerState | None:
        if start.state is None:
            return None
        saved = expect_kind(start.state, SamplerState, self._context.name)
        self._context.require_no_function_states(lookup.function_states(start.state), start.tolerance)
        if self._indices.has_other_batch_size(saved.indices):
            # The check is of a batch that no longer comes.
            saved = replace(saved, batch_check=None)
        if saved.length is None or self._length is None or saved.length == self._length:
            return saved
        problem = (
            f"the state was saved from a dataset of {saved.length:,} samples, but {self._context.called} is a "
            f"{self.description.text}"
        )
        if start.tolerance is not Tolerance.SAME_KIND:
            raise MismatchError(
                f'{problem}. Use the same dataset, or on_mismatch="continue" to keep the sampler\'s position, '
                'or on_mismatch="restart" to begin the data afresh.'
            )
        log.warning("%s. Continuing at the sampler's position.", problem)
        return replace(saved, batch_check=None)

    def _compare_batches(self, saved: SamplerState, tolerance: Tolerance) -> SampledBatchCheck | None:
        """Compare the batches that the state has digests of, on whichever reader. Return the check to keep."""
        check = saved.batch_check
        if check is None or self._indices.has_diverged:
            # Other indices have been reported already, and are bound to give other batches.
            return None

        def read(distances: Iterator[int], attempt: int) -> Generator[Item, None, None]:
            requests = self._requests((check.distance + distance for distance in distances), check.own_rows)
            return read_apart(self._settings, self._context, requests, self._worker_seed, attempt)

        first_turn = check.distance if check.own_rows == self._own_rows else None
        return compare_batches(check, first_turn, self._own, read, self._settings, self._context, tolerance)

    # Comparing readers

    def fingerprint(self, probe: Probe) -> DataFingerprint | None:
        """Return a fingerprint: of a sample for unsharded data, or of the first batches for a shard at its start."""
        context = self._context
        shard = context.shard
        is_at_start = self._origin is None or self._origin.indices.position == Position(0, 0)
        if shard is None and context.readers == 1:
            return None
        if shard is not None and (shard.count == 1 or not is_at_start):
            return None
        self._indices_of(max(self._items_passed, _BATCHES_FOR_PROBES - 1))
        batches = [rows for rows in self._first_batches if rows]
        if not batches:
            return None
        rows = batches[probe.attempt % len(batches)]
        prober = DatasetProber(self._settings, context, self._run_seed)
        if shard is not None:
            content = prober.batch_digest([rows])
            first, *later = self._indices.first_digests()
            digests = () if content is None else (combine([first, content]), *later)
            return DataFingerprint(context.name, shard.index, digests)
        row = rows[0]
        others = [other for batch in batches for other in batch if digest(other) != digest(row)]
        if probe.thorough and others:
            return DataFingerprint(context.name, None, prober.telling_digests(row, others[probe.attempt % len(others)]))
        return DataFingerprint(context.name, None, prober.sample_digests(row))


def _share_of(request: Request, share: StepShare) -> Request:
    """Return the request for one reader's rows. A step that can't be cut is loaded whole, and then says why not."""
    offsets = share.offsets(len(request.rows))
    if offsets is None:
        return request
    return replace(
        request,
        rows=[request.rows[offset] for offset in offsets],
        seeds=[request.seeds[offset] for offset in offsets],
        epochs=[request.epochs[offset] for offset in offsets],
        batch_seed=share_seed(request.batch_seed, share.reader),
        offsets=offsets,
        step_samples=len(request.rows),
    )
