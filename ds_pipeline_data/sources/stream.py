"""A stream: any re-iterable of batches. A resume uses its own state if that checks out, and otherwise replays."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .. import upstream
from ..errors import DataError
from ..log import log
from ..order.keys import draw, key
from ..structure import describe, is_array, leaves, row_count
from .collation import DefaultCollate, collated
from .digest import digest
from .encoding import decode, encode
from .nesting import OwnGenerators, announce_epoch, from_webdataset, nested
from .passes import END, Mark, Short
from .protocol import Evidence, Item, Reading, Shard, State, finished
from .seeding import Borrowed, seed_all
from .tape import Tape, Taped, place_of
from .watch import Watch, WorkerSetup


@dataclass(frozen=True)
class _Seeds:
    """The seed under which each batch of a pass is made.

    A pass opens under a seed that all shards share, because a stream that shuffles its files and then takes
    its share needs them to agree. Later batches get the shard's own, so that their noise is independent.
    """

    opening: int
    later: int
    workers: int

    def of(self, offset: int) -> int:
        return draw(self.opening if offset < max(1, self.workers) else self.later, offset)


class _Batching:
    """A loader's `collate_fn` and `worker_init_fn` for one pass: marks short batches, and seeds the workers."""

    def __init__(self, collate: Callable[[Any], Any], size: int | None, seeds: _Seeds, offset: int) -> None:
        self._collate, self._size, self._seeds, self._offset = collate, size, seeds, offset
        self.setup: Callable[[int], None] | None = None

    def start_worker(self, worker: int) -> None:
        assert self.setup is not None
        self.setup(worker)
        self._offset += (worker - self._offset) % self._seeds.workers
        seed_all(self._seeds.of(self._offset))

    def __call__(self, samples: Any) -> Any:
        if self._size is not None and len(samples) < self._size:
            return Short(len(samples))
        batch = collated(self._collate, samples)
        if self._seeds.workers:
            self._offset += self._seeds.workers
            seed_all(self._seeds.of(self._offset))
        return batch


def _has_state(source: object) -> bool:
    return callable(getattr(source, "state_dict", None)) and callable(getattr(source, "load_state_dict", None))


def _iterates_like_torch(source: object) -> bool:
    return isinstance(source, DataLoader) and (
        type(source).__iter__ is DataLoader.__iter__ or type(source).__iter__.__module__.startswith("torchdata.")
    )


class StreamPasses:
    kind = "stream"
    cheap = False

    def __init__(self, source: Any, reading: Reading, shard: Shard | None, workers: int | None) -> None:
        self._source, self._reading, self._shard = source, reading, shard
        self._is_loader = _iterates_like_torch(source)
        own_workers = source.num_workers if self._is_loader else 0
        self.workers = own_workers if workers is None else min(workers, own_workers)
        self.settings = {
            "batch_size": getattr(source, "batch_size", None) if isinstance(source, DataLoader) else None,
            "num_workers": self.workers,
        }
        inner = nested(source)[1:]
        self._gives_samples = None if self._may_give_samples(inner) else False
        # What holds state in this process. A dataset's copies in workers are out of reach.
        holder = (None if self.workers else source.dataset) if self._is_loader else source
        self._holder = holder if _has_state(holder) else None
        self._pristine: Any = None
        self._storable = True
        self._live: Any = None
        self._iterator: Iterator[Any] | None = None

    def _may_give_samples(self, inner: list[Any]) -> bool:
        is_dataset = isinstance(self._source, IterableDataset)
        stages = [getattr(getattr(part, "f", None), "__name__", "") for part in inner if from_webdataset(part)]
        return is_dataset and "_batched" not in stages and not any(isinstance(part, DataLoader) for part in inner)

    def open(self, seed: int, epoch: int, offset: int = 0, snapshot: Any = None) -> None:
        self.close()
        opening = key(seed, "stream", epoch)
        later = opening if self._shard is None else key(opening, "shard", self._shard.index)
        self.seeds, self._offset = _Seeds(opening, later, self.workers), offset
        self._pending: tuple[int, Any] | None = epoch, snapshot

    def _begin(self, epoch: int, snapshot: Any) -> Iterator[Any]:
        if self._pristine is None and self._holder is not None:
            self._pristine = self._state_of(self._holder)
        announce_epoch(nested(self._source), epoch)
        if snapshot is not None:
            self._keeper().load_state_dict(decode(snapshot))
        iterator = iter(self._live)
        return iterator if self._gives_samples is False else self._batched(iterator)

    def next(self) -> Any:
        with Borrowed():
            seed_all(self.seeds.of(self._offset))
            if self._pending is not None:
                self._live = self._loader_for_pass() if self._is_loader else self._source
                self._generators = OwnGenerators(nested(self._live), self.seeds.opening)
            with self._generators.in_place():
                if (pending := self._pending) is not None:
                    self._pending = None
                    self._iterator = self._begin(*pending)
                assert self._iterator is not None
                item = next(self._iterator, END)
        Watch.defer_worker_deaths()
        self._offset += 1
        return item

    def _loader_for_pass(self) -> DataLoader[Any]:
        """A copy with workers of its own, since persistent ones would never hear of a new epoch."""
        loader, once = self._source, self._reading.once
        collate = DefaultCollate(self._reading.ragged) if loader.collate_fn is default_collate else loader.collate_fn
        batching = _Batching(collate, None if once else loader.batch_size, self.seeds, self._offset)
        batching.setup = WorkerSetup(loader.worker_init_fn)
        settings: dict[str, Any] = {"num_workers": self.workers, "persistent_workers": False, "in_order": True}
        if not self.workers:
            settings.update(timeout=0, prefetch_factor=None)
        if loader.batch_size is not None and loader.drop_last:
            # We drop short batches ourselves, to be able to say so; and evaluation keeps them.
            kept = type(loader.batch_sampler)(loader.sampler, loader.batch_size, False)
            settings.update(drop_last=False, batch_sampler=kept)
        return upstream.copy_loader(
            loader,
            collate_fn=batching,
            worker_init_fn=batching.start_worker,
            generator=torch.Generator(),
            pin_memory=False,
            **settings,
        )

    def _batched(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The batches of a bare IterableDataset, which gives samples unless they are batches already."""
        head = list(itertools.islice(iterator, 1))
        if head and self._gives_samples is None:
            self._gives_samples = not self._is_batch(head[0])
            if self._reading.replica == 0:
                found = "samples, and batched" if self._gives_samples else "ready-made batches"
                log.info("The items of %s are taken as %s.", type(self._source).__name__, found)
        items = itertools.chain(head, iterator)
        if not self._gives_samples:
            yield from items
            return
        collate, size = DefaultCollate(self._reading.ragged), self._reading.item_rows
        while samples := list(itertools.islice(items, size)):
            yield Short(len(samples)) if len(samples) < size and not self._reading.once else collated(collate, samples)

    def _is_batch(self, item: Any) -> bool:
        fields = [leaf for _, leaf in leaves(item)]
        sizes = {len(leaf) if leaf.ndim else None for leaf in fields if is_array(leaf)}
        if len(sizes) != 1 or sizes.pop() not in self._reading.full_sizes:
            return False
        if all(is_array(leaf) and leaf.ndim == 1 for leaf in fields):
            raise DataError(
                "an item of this IterableDataset could be one sample or a whole batch. Say which: "
                f"DataLoader(dataset, batch_size={self._reading.item_rows}) for samples, batch_size=None for batches."
                + describe(item)
            )
        return any(is_array(leaf) and leaf.ndim > 1 for leaf in fields)

    def rows(self, item: Any) -> int | None:
        knows_its_size = self.settings["batch_size"] and not self._reading.whole_steps
        return None if knows_its_size else row_count(item)

    def digest(self, item: Any) -> int:
        return digest(item)

    def _keeper(self) -> Any:
        return self._live if _has_state(self._live) else self._holder

    def snapshot(self) -> Any:
        keeper = self._keeper() if self._pending is None else None
        return None if keeper is None else self._state_of(keeper)

    def _state_of(self, keeper: Any) -> Any:
        if not self._storable:
            return None
        try:
            with Borrowed():
                return encode(keeper.state_dict())
        except Exception as error:
            # Some sources have no state before their first pass.
            if self._iterator is not None:
                self._storable = False
                log.warning(
                    "The state of %s can't be saved (%s), so a resume will replay.", type(keeper).__name__, error
                )
            return None

    def reset(self) -> bool:
        if self._holder is None or self._pristine is None:
            return False
        self.close()
        with Borrowed():
            self._holder.load_state_dict(decode(self._pristine))
        return True

    def close(self, kill: bool = False) -> None:
        upstream.stop_workers(self._iterator, kill=kill)
        if self._iterator is not None and not self._is_loader:
            for part in nested(self._source):
                if isinstance(part, DataLoader):
                    upstream.stop_persistent_workers(part)
        self._iterator = self._live = None


class Stream(Taped):
    def __init__(self, source: Any, reading: Reading, name: str, shard: Shard | None, workers: int | None) -> None:
        self.name, self._reading, self._shard = name, reading, shard
        inner = f" over {type(source.dataset).__name__}" if isinstance(source, DataLoader) else ""
        self.kind = f"stream ({type(source).__name__}{inner})"
        self._splits_by_worker = isinstance(getattr(source, "dataset", None), IterableDataset)
        self._passes = StreamPasses(source, reading, shard, workers)
        self._tape = Tape(self._passes, reading, name, shard, self._keep)

    def describe(self) -> str:
        return self.kind

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        self._fresh = state is None
        self._tape.start(seed, turns, state, lenient)

    def _keep(self, batch: Any, mark: Mark) -> Item:
        seed = draw(self._passes.seeds.later ^ 1, mark.offset)
        return finished(self._reading, Item(batch, place_of(mark), self.name), seed, False)

    def take(self, count: int) -> list[Item]:
        return self._tape.take(count)

    def evidence(self, thorough: bool) -> list[Evidence]:
        if self._fresh and self._splits_by_worker and (workers := self._passes.workers) > 1:
            digests = self._tape.digests(0, workers + 1)
            if len(set(digests[:workers])) == 1 and len(set(digests)) > 1:
                raise DataError(
                    f"all {workers} workers of {self.name or 'the loader'} give the same batches, so each row would be "
                    f"seen {workers} times a pass. Split the data by torch.utils.data.get_worker_info() in the "
                    "dataset's __iter__, or use num_workers=1."
                )
        if self._fresh and self._shard is not None and self._shard.count > 1:
            return [Evidence(self.name, self._shard.index, tuple(self._tape.digests(0, self._tape.depth)))]
        return []

    def close(self) -> None:
        self._tape.close()
