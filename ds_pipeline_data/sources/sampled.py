"""A map-style dataset in the order of the user's own sampler. A resume replays indices, and loads no sample."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..order.keys import draw, key
from .digest import combine, digest
from .fetcher import Fetcher, Loading, as_item, row_evidence
from .nesting import OwnGenerators, announce_epoch, nested
from .passes import END, Mark, Short
from .protocol import Evidence, Item, Reading, Shard, State
from .samples import Request
from .seeding import Borrowed, seed_all
from .tape import Tape, Taped

# Batches drawn under one seeding. Part of the format: a sampler that draws lazily depends on it.
_BLOCK = 32


class _Indices(NamedTuple):
    rows: list[Any]
    block: list[list[Any]]


class SamplerPasses:
    kind = "sampled"
    cheap = True

    def __init__(self, loader: DataLoader[Any], reading: Reading) -> None:
        self._batched = loader.batch_sampler is not None
        self._sampler: Iterable[Any] = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
        self._parts = nested(self._sampler, skip=loader.dataset)
        self._size = None if reading.once else loader.batch_size
        self.settings = {"batch_size": loader.batch_size, "num_workers": None}
        if reading.once and type(sampler := loader.sampler) is DistributedSampler and loader.batch_size:
            # It would repeat some rows to even out the shards.
            own = range(sampler.rank, len(sampler.dataset), sampler.num_replicas)  # type: ignore[arg-type]
            self._sampler = torch.utils.data.BatchSampler(own, loader.batch_size, drop_last=False)
        elif reading.once and type(self._sampler) is torch.utils.data.BatchSampler:
            self._sampler = torch.utils.data.BatchSampler(self._sampler.sampler, self._sampler.batch_size, False)

    def open(self, seed: int, epoch: int, offset: int = 0, snapshot: Any = None) -> None:
        # The same on every shard: a sampler that shuffles and then takes its share needs them to agree.
        self._key = key(seed, "sampler", epoch)
        self._generators = OwnGenerators(self._parts, self._key)
        self._epoch, self._blocks = epoch, 0
        self._iterator: Iterator[Any] | None = None
        self._drawn: deque[Any] = deque()

    def next(self) -> Any:
        if not self._drawn:
            self._draw_block()
        if isinstance(item := self._drawn.popleft(), Exception):
            raise item
        return Short(len(item.rows)) if item is not END and len(item.rows) < (self._size or 0) else item

    def _draw_block(self) -> None:
        block: list[list[Any]] = []
        with Borrowed(), self._generators.in_place():
            seed_all(draw(self._key, self._blocks))
            self._blocks += 1
            if self._iterator is None:
                announce_epoch(self._parts, self._epoch)
                self._iterator = iter(self._sampler)
            try:
                for indices in itertools.islice(self._iterator, _BLOCK):
                    block.append(_plain(indices) if self._batched else [indices])
                ending: list[Any] = [END] if len(block) < _BLOCK else []
            except Exception as error:  # It waits for its turn.
                ending = [error]
        self._drawn.extend([*(_Indices(rows, block) for rows in block), *ending])

    def rows(self, item: _Indices) -> int | None:
        if self._batched:
            return len(item.rows)
        return len(item.rows[0]) if isinstance(item.rows[0], list) else None

    def digest(self, item: _Indices) -> int:
        return combine(item.rows) if all(type(row) is int for row in item.rows) else digest(tuple(item.rows))

    def snapshot(self) -> None:
        return None

    def reset(self) -> bool:
        return False

    def close(self, kill: bool = False) -> None:
        self._iterator = None


def _plain(indices: Any) -> list[Any]:
    """A copy, since a batch sampler may refill the list that it yielded."""
    return indices.tolist() if isinstance(indices, torch.Tensor | np.ndarray) else list(indices)


class Sampled(Taped):
    def __init__(
        self, loader: DataLoader[Any], loading: Loading, reading: Reading, name: str, shard: Shard | None
    ) -> None:
        self.name, self._loading, self._reading, self._shard = name, loading, reading, shard
        sampler = loader.sampler if loader.batch_size or loader.batch_sampler is None else loader.batch_sampler
        self.kind = f"DataLoader ordered by its {type(sampler).__name__}"
        self._tape = Tape(SamplerPasses(loader, reading), reading, name, shard, self._request)
        self._fetcher: Fetcher | None = None

    def describe(self) -> str:
        dataset = self._loading.dataset
        return f"{self.kind}, over {len(dataset):,} samples" if hasattr(dataset, "__len__") else self.kind

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        self.close()
        self._shared_seed, self._fresh = seed, state is None
        self._seed = seed if self._shard is None else key(seed, "shard", self._shard.index)
        self._failure: Item | None = None
        self._tape.start(seed, turns, state, lenient)
        keep = functools.partial(as_item, self._reading, self.name)
        worker_seed = key(self._seed, "workers", self._reading.replica, *(state["mark"] if state else ()))
        self._fetcher = Fetcher(self._loading, self._reading, self.name, self._requests(), keep, worker_seed)

    def _request(self, indices: _Indices, mark: Mark) -> Item:
        batch_key = draw(_pass_key(self._seed, mark.epoch), mark.offset)
        seeds = [draw(batch_key, index) for index in range(len(indices.rows) + 1)]
        request = Request(indices.rows, seeds, mark.offset * len(indices.rows), mark.epoch)
        if self._reading.skip_bad_samples:
            # Not from the whole dataset, of which the sampler may be keeping a part out of training.
            request.pool = [row for rows in indices.block for row in rows]
        return Item(request, indices.rows)

    def _requests(self) -> Iterator[Request]:
        while items := self._tape.take(1):
            if items[0].error:
                self._failure = items[0]
                return
            items[0].value.shared = items[0].shared
            yield items[0].value

    def take(self, count: int) -> list[Item]:
        assert self._fetcher is not None
        items = self._fetcher.take(count)
        return [*items, self._failure] if len(items) < count and self._failure else items

    def evidence(self, thorough: bool) -> list[Evidence]:
        shard = self._shard
        if not (self._reading.replicas > 1 if shard is None else shard.count > 1 and self._fresh):
            return []
        if not (digests := self._tape.digests(0, self._tape.depth)) or not self._tape.first.rows:
            return []
        row, *others = (row for rows in (self._tape.first.rows, *self._tape.first.block) for row in rows)
        other = next((other for other in others if digest(other) != digest(row)), None) if thorough else None
        fields = row_evidence(self._loading, self._reading, row, other if shard is None else None, self._shared_seed)
        if shard is None:
            return [Evidence(self.name, None, fields)]
        return [Evidence(self.name, shard.index, (combine([digests[0], *fields]), *digests[1:]))]

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()


@functools.lru_cache(maxsize=64)
def _pass_key(seed: int, epoch: int) -> int:
    return key(seed, "sample", epoch)
