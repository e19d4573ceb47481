"""Reading the user's stream, seeded, one pass at a time."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ... import upstream
from ...errors import DataError
from ...log import log
from ...migration.data_state import Caveat
from ...order.seeds import StreamSeeds
from ...state.json_values import decode, encode
from ...state.records import Position, ReplayState, StreamSnapshot
from ...structure import private_copy, row_count
from ..context import ReadContext
from ..epoch_announcer import EpochAnnouncer, accepts_epoch
from ..epochs import Batch
from ..integrations import torchdata as torchdata_loaders
from ..integrations.torch import iterates_like_torch
from ..specs import StreamSpec
from ..walk import wrapper_chain
from ..workers.collation import DefaultCollate, collated
from ..workers.seeding import PassGenerators, borrowed_generators, seed_all
from .adapters import adapter_for
from .generators import StreamGenerators
from .items import is_sample
from .leftovers import why_leftovers_are_dropped
from .loader import Collated, Seeding, ShortBatches, has_other_order_in_a_worker, loader_for_pass
from .own_state import OwnState, has_state


class _Place(NamedTuple):
    """A stream's position after giving a batch: digests of that batch, and of the stream's state."""

    batch: int
    state: int | None

    def resembles(self, other: "_Place") -> bool:
        return self.batch == other.batch or (self.state is not None and self.state == other.state)


class StreamPasses:
    """A `PassCursor` and `Joiner` over a DataLoader, a bare IterableDataset or any other iterable.

    Args:
        spec: The user's stream.
        context: The source's read context.
        batch_sizes: The row counts of a full batch. A bare stream's samples are batched by the first.
        is_training: Whether short batches are joined or dropped. An evaluation takes them as they are.
    """

    def __init__(self, spec: StreamSpec, context: ReadContext, batch_sizes: tuple[int, ...], is_training: bool) -> None:
        source = spec.source
        most_workers = spec.most_workers
        self._adapter = adapter_for(source, context.shard, batch_sizes[0], each_row_once=not is_training)
        if self._adapter is not None:
            source = self._adapter.source
        # The datasets that their library splits among the shards.
        self.wholes = () if self._adapter is None else self._adapter.wholes
        self._source = source
        self._stated_length = spec.stated_length if is_training else None
        self._context = context
        self._batch_sizes = batch_sizes
        self._is_training = is_training
        # Only for such a loader can the library start the workers, and seed them for each batch.
        self._drives_loader = iterates_like_torch(source)
        self.workers: int = source.num_workers if self._drives_loader else 0
        self._library_chose_workers = most_workers is not None
        if most_workers is not None:
            self.workers = min(self.workers, most_workers)
        self.batch_size: int | None = source.batch_size if isinstance(source, DataLoader) else None
        self.must_split_among_workers = isinstance(getattr(source, "dataset", None), IterableDataset)
        self.is_one_shot = isinstance(source, Iterator) and not isinstance(source, IterableDataset)
        self.has_unseeded_workers = any(loader.num_workers for loader in self._loaders_inside())
        # Whether the stream gives samples; None until the first item shows it.
        self._gives_samples = spec.gives_samples
        self._item = spec.item
        self._why_dropped = why_leftovers_are_dropped(source) if self._drives_loader else None
        self._own_state = OwnState(self._state_holder())
        # Where the first batch after a loaded snapshot left the stream; see `_first_batch`.
        self._place_after_load: _Place | None = None
        self._may_linger = False
        # `reset` sets the attributes below.
        self._epoch = 0
        self._seeds = StreamSeeds(0, 0, self.workers)
        self._snapshot: StreamSnapshot | None = None
        self._offset = 0
        self._worker_batches: list[int] = []
        self._last_worker: int | None = None
        # The number of rows that the short batches of this pass have lacked.
        self._missing_rows = 0
        self._iterable: Any = None
        self._iterator: Iterator[Any] | None = None
        self._generators = PassGenerators([], 0)
        self._held_generators = StreamGenerators(None, warns=False)
        self._announcer = EpochAnnouncer([])
        self._is_reading = False
        self._carried = 0

    @property
    def began_at_snapshot(self) -> bool:
        """Whether the present pass began from the stream's own state."""
        return self._snapshot is not None

    def is_affected_by(self, caveat: Caveat) -> bool:
        """Return True if the stream holds what `caveat` is about, so that any of its batches may differ."""
        stream = self._source.dataset if self._drives_loader else self._source
        match caveat:
            case Caveat.SEEDED_TRANSFORMS:
                return bool(StreamGenerators(self._source, warns=False).found)
            case Caveat.UNSEEDED_GENERATORS:
                return bool(StreamGenerators(stream, warns=False).unseeded)
            case Caveat.NESTED_EPOCHS:
                in_lists = set(map(id, wrapper_chain(stream, all_containers=False)))
                return any(accepts_epoch(part) for part in wrapper_chain(stream) if id(part) not in in_lists)
        return False

    def keep_to(self, saved: ReplayState) -> None:
        """Read as the run that saved the state did, wherever the library's choice decides the order."""
        decides_order = self._library_chose_workers and has_other_order_in_a_worker(self._source)
        if decides_order and self.workers and saved.num_workers == 0:
            self.workers = 0
            self._own_state = OwnState(self._state_holder())

    def usable(self, snapshot: StreamSnapshot | None) -> StreamSnapshot | None:
        """Return a saved snapshot, or None if resuming from it wouldn't be exact."""
        if snapshot is None:
            return None
        if self._adapter is not None and not self._adapter.accepts(decode(snapshot.state)):
            return None
        return snapshot if len(snapshot.worker_batches or ()) == self.workers else None

    def reset(self, seed: int, epoch: int, snapshot: StreamSnapshot | None) -> None:
        self._epoch = epoch
        self._seeds = StreamSeeds.of_pass(seed, epoch, self._context.shard_index, self.workers)
        self._snapshot = snapshot
        self._carried = 0
        self._rewind()

    def carry(self, rows: int) -> bool:
        # A library that resumes from a count of samples needs every batch before that position to be full.
        can_carry = self._why_dropped is None and (self._adapter is None or not self._adapter.counts_samples)
        self._carried = rows if can_carry else 0
        return can_carry

    def join(self, samples: list[Any], seed: int) -> Batch:
        if not self._drives_loader:
            with borrowed_generators():
                seed_all(seed)
                return self._batch_of(Collated(collated(DefaultCollate(self._context.leniency), samples)), seed)
        self._is_reading = True
        try:
            made = self._iterable.collate_fn.join(
                samples, seed, self._iterable, self._last_worker, self._context.watchdog.progress
            )
        except DataError:
            # The worker has answered, so it isn't stuck.
            self._is_reading = False
            raise
        self._is_reading = False
        return self._batch_of(made, seed)

    def next(self) -> Batch | None:
        if self._iterator is None:
            return self._first_batch()
        return self._read()

    def state(self, position: Position) -> StreamSnapshot | None:
        if self._iterator is None:
            return None
        if self._adapter is not None:
            state = self._adapter.state(self._samples_in_whole_rounds())
            return (
                None if state is None else StreamSnapshot(position, encode(state), tuple(self._worker_batches) or None)
            )
        keeper = self._state_keeper()
        if keeper is None:
            return None
        state = self._own_state.take(keeper)
        if state is None:
            return None
        if not self.workers:
            return StreamSnapshot(position, state)
        if not torchdata_loaders.resumes_without_rereading(keeper, state):
            return None
        return StreamSnapshot(position, state, tuple(self._worker_batches))

    def close(self) -> None:
        self._end_pass()
        if self._adapter is not None:
            self._adapter.close()
        self._own_state.restore_original()
        self._may_linger = False

    # The user's objects

    def _loaders_inside(self) -> list[DataLoader[Any]]:
        """Return the DataLoaders that the user's own code iterates."""
        if self._drives_loader:
            return []
        return [part for part in wrapper_chain(self._source) if isinstance(part, DataLoader)]

    def _state_holder(self) -> Any:
        """Return the user's object whose `state_dict` is the stream's position, or None if an adapter handles that."""
        return self._read_here() if self._adapter is None else None

    def _read_here(self) -> Any:
        """Return the user's object that a pass may change in this process. Copies in workers are out of reach."""
        if not self._drives_loader:
            return self._source
        return None if self.workers else self._source.dataset

    def _state_keeper(self) -> Any:
        """Return the object that saves and loads the current pass's state: the loader if it can, else the dataset."""
        return self._iterable if has_state(self._iterable) else self._own_state.holder

    # Counting samples

    @property
    def batch_rows(self) -> int:
        """The dataset's items in a full batch."""
        if self._gives_samples:
            return self._batch_sizes[0]
        return self.batch_size or 1

    def _samples_in_whole_rounds(self) -> int | None:
        """Return the number of samples read in this pass, if every worker has given as many, in full batches.

        New workers take their turns from the first one on, so only from such a position do they continue the order.
        """
        if self._missing_rows or len(set(self._worker_batches)) > 1:
            return None
        return self._offset * self.batch_rows

    def _check_length(self) -> None:
        """Check the rows that were read against the dataset's stated length. Call this at the end of a pass."""
        batches_samples = self._gives_samples or self._drives_loader
        if self._stated_length is not None and batches_samples:
            rows = self._offset * self.batch_rows - self._missing_rows
            self._stated_length.check(rows, slack=max(self.workers, 1))

    # A pass

    def _rewind(self) -> None:
        """Make the next read the first since `reset`."""
        self._end_pass()
        self._offset = 0
        self._missing_rows = 0
        self._worker_batches = [0] * self.workers
        if self._snapshot is not None:
            self._offset = self._snapshot.position.offset
            self._worker_batches = list(self._snapshot.worker_batches or ())

    def _end_pass(self) -> None:
        # After a read that didn't return, the workers may be stuck.
        self._context.watchdog.stop_workers(self._iterator, may_be_stuck=self._is_reading)
        if self._iterator is not None:
            for loader in self._loaders_inside():
                upstream.stop_persistent_workers(loader)
        if self._adapter is not None:
            self._adapter.end_pass()
        self._iterator = None
        self._iterable = None
        self._is_reading = False

    def _first_batch(self) -> Batch | None:
        """Return the first batch of a pass.

        Some streams begin every later pass where a loaded state left them. Such a pass is begun again, afresh.
        """
        batch = self._read()
        if self._own_state.holder is None:
            return batch
        if self.began_at_snapshot:
            self._may_linger = True
            self._place_after_load = self._place_after(batch)
        elif self._may_linger:
            self._may_linger = False
            if self._begins_where_loaded(batch) and self._own_state.restore_original():
                self._rewind()
                return self._read()
        return batch

    def _place_after(self, batch: Batch | None) -> _Place | None:
        if batch is not None and batch.samples is not None and batch.rows == self.batch_rows:
            batch = self.join(private_copy(batch.samples), batch.seed)
        if batch is None or batch.is_short:
            return None
        return _Place(self._context.comparable_digest(batch.raw), self._own_state.place_digest())

    def _begins_where_loaded(self, first: Batch | None) -> bool:
        place = self._place_after(first)
        if place is None:
            return True
        return self._place_after_load is not None and place.resembles(self._place_after_load)

    def _read(self) -> Batch | None:
        self._is_reading = True
        with borrowed_generators():
            seed_all(self._seeds.in_reader(self._offset))
            if self._iterator is None:
                self._iterator = self._begin_pass()
            elif not self.workers:
                # An evaluation may have set the same dataset to its own epoch. Workers' copies aren't affected by that.
                self._announcer.announce(self._epoch)
            with self._generators.in_place(), self._held_generators.seeded(self._seeds.of_batch(self._offset)):
                given = next(self._iterator, _END)
            self._held_generators.warn_of_unseeded()
        self._is_reading = False
        # One full batch may take several reads: of short batches, of the pass's end, and of the next pass.
        self._context.watchdog.progress()
        self._context.watchdog.defer_worker_deaths()
        if given is _END:
            self._check_length()
            return None
        seed = self._seeds.of_batch(self._offset)
        self._offset += 1
        if not isinstance(given, Collated):
            return Batch(given, row_count(given), seed)
        self._last_worker = given.worker
        if given.worker is not None:
            self._worker_batches[given.worker] += 1
        if given.short_rows is not None:
            self._missing_rows += self.batch_rows - given.short_rows
            if given.samples is None:
                return Batch.dropped(given.short_rows, given.why_dropped)
            return Batch.short(given.short_rows, pickle.loads(given.samples), seed)
        return self._batch_of(given, seed)

    def _batch_of(self, given: Collated, seed: int) -> Batch:
        if given.suspicion is not None and self._context.confirms(given.suspicion, given.batch, seed):
            raise DataError(given.suspicion.error)
        return Batch(given.batch, row_count(given.batch), seed)

    def _begin_pass(self) -> Iterator[Any]:
        self._iterable = self._source
        warns = self._epoch == 0 and self._context.logs
        if self._drives_loader:
            seeding = Seeding(warns, self._context.batch_maker.columns, self._context.probes)
            self._iterable = loader_for_pass(
                self._source,
                self._seeds,
                tuple(self._worker_batches),
                short=self._short_batches(),
                leniency=self._context.leniency,
                seeding=seeding,
            )
        self._generators = PassGenerators(wrapper_chain(self._iterable), self._seeds.opening)
        with self._generators.in_place():
            self._own_state.remember_original()
            self._announcer = EpochAnnouncer(wrapper_chain(self._source))
            self._announcer.announce(self._epoch)
            iterator = self._iterate(warns)
        if self._gives_samples is False:
            return iterator
        return self._batches_of(iterator)

    def _short_batches(self) -> ShortBatches:
        batches_samples = self._gives_samples or self.batch_size is not None
        least_rows = self.batch_rows if self._is_training and batches_samples else None
        return ShortBatches(least_rows, self._why_dropped, self._carried)

    def _iterate(self, warns: bool) -> Iterator[Any]:
        """Return the items of the present pass, from the snapshot if there is one."""
        state = None if self._snapshot is None else decode(self._snapshot.state)
        if self._snapshot is not None and self._adapter is None:
            self._state_keeper().load_state_dict(state)
        # Search after loading the state, which may have replaced the objects that hold the generators.
        self._held_generators = StreamGenerators(self._read_here(), warns=warns)
        if self._adapter is not None:
            return self._adapter.begin_pass(self._iterable, self._epoch, self.workers, state)
        return iter(self._iterable)

    def _batches_of(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of a stream that may give samples."""
        # A dataset that is its own iterator, as LitData's is, would begin again each time that itertools takes it.
        items = _advanced_only(items)
        first = list(itertools.islice(items, 1))
        if first and self._gives_samples is None:
            self._gives_samples = is_sample(first[0], self._item, self._batch_sizes)
            if self._context.reader == 0:
                taken_as = "samples, and batched" if self._gives_samples else "ready-made batches"
                log.info("The items of %s are taken as %s.", type(self._source).__name__, taken_as)
        items = itertools.chain(first, items)
        if not self._gives_samples:
            yield from items
            return
        collate = DefaultCollate(self._context.leniency)
        short = self._short_batches()
        for number in itertools.count():
            samples = list(itertools.islice(items, self.batch_rows - (short.carried if number == 1 else 0)))
            if not samples:
                return
            if short.is_short(samples, is_first=number == 0):
                yield Collated.short(samples, None, short.why_dropped)
            else:
                yield Collated(collated(collate, samples))


def _advanced_only(items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items` without calling their `__iter__` again."""
    while True:
        item = next(items, _END)
        if item is _END:
            return
        yield item


# None won't do for the end of a pass, since a stream may yield it.
_END = object()
