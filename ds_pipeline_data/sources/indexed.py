"""A map-style dataset in our own order, whose state is a count."""

import itertools
from collections import deque
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, MismatchError
from ..log import log
from ..order.keys import draws, key
from ..order.shuffle import MAX_ROWS, Order
from .digest import combine
from .fetcher import Fetcher, Loading, as_item, row_evidence
from .protocol import Evidence, Item, Reading, Shard, State, expect_kind
from .samples import Answer, Request

# Small at first, for a quick start; then large enough to spread numpy's cost per call.
_FIRST_BLOCK_ROWS = 8
_BLOCK_ROWS = 8192

# Positions, and the rows there, with one line for each micro-batch.
Block = tuple[NDArray[np.int64], NDArray[np.int64]]


class Indexed:
    kind = "map-style dataset"

    def __init__(
        self, loading: Loading, reading: Reading, name: str, shard: Shard | None, *, rows: int, shuffle: bool
    ) -> None:
        self.name, self._loading, self._reading, self._shard = name, loading, reading, shard
        self._rows, self._shuffle = rows, shuffle and not reading.once
        self.length = checked_length(loading.dataset, name, may_be_empty=reading.once)
        self.counts_samples = loading.batched
        self.epoch_items = Fraction(self.length, rows)
        self._fetcher: Fetcher | None = None
        # The digest of one sample a step, as (position, digest), and the one that a loaded state expects.
        self._digests: deque[tuple[int, int]] = deque()
        self._expected: State | None = None

    def describe(self) -> str:
        unit = "samples" if self._loading.batched else "ready-made batches"
        return f"{self.kind} of {self.length:,} {unit}, {'shuffled' if self._shuffle else 'in order'}"

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        self.close()
        self._position = 0 if state is None else self._resumed_position(state, lenient)
        self._shared_seed, self._fresh = seed, state is None
        self._seed = seed if self._shard is None else key(seed, "shard", self._shard.index)
        self._order = Order(self.length, self._seed, self._shuffle)
        self._digests.clear()
        worker_seed = key(self._seed, "workers", self._reading.replica, self._position)
        requests = self._requests(self._blocks_to_request(self._blocks(turns)))
        self._fetcher = Fetcher(self._loading, self._reading, self.name, requests, self._keep, worker_seed)
        self._bulk_rows = self._rows if self._fetcher.reader.reads_in_bulk else None
        expected = state.get("next") if state and state["length"] == self.length else None
        self._expected = expected if expected and expected["bulk_rows"] == self._bulk_rows else None

    def _resumed_position(self, state: State, lenient: bool) -> int:
        expect_kind(state, "indexed", self.name)
        saved = state["length"], state["shuffle"], state["batched"]
        if saved == (self.length, self._shuffle, self._loading.batched):
            return int(state["position"])
        problem = (
            f"the state was saved from a dataset of {saved[0]:,} {'samples' if saved[2] else 'ready-made batches'}, "
            f"{'shuffled' if saved[1] else 'in order'}, but {self.name or 'the source'} is a {self.describe()}"
        )
        if not lenient:
            raise MismatchError(
                f'{problem}. Use the same dataset, or on_mismatch="continue" to keep the epoch and offset, '
                'or on_mismatch="restart" to begin the data afresh.'
            )
        log.warning("%s. Continuing at the same epoch and offset; some rows will be repeated or left out.", problem)
        epoch, offset = divmod(state["position"], state["length"])
        return int(epoch * self.length + min(offset, self.length))

    def _blocks(self, turns: Iterator[int]) -> Iterator[Block]:
        block = _FIRST_BLOCK_ROWS
        while self.length and (numbers := list(itertools.islice(turns, max(1, block // self._rows)))):
            block = min(block * 4, _BLOCK_ROWS)
            positions = (self._position + np.array(numbers) * self._rows)[:, None] + np.arange(self._rows)
            yield positions, self._order.rows(positions)

    def _blocks_to_request(self, blocks: Iterator[Block]) -> Iterator[Block]:
        return blocks

    def _requests(self, blocks: Iterator[Block]) -> Iterator[Request]:
        sample_key, batch_key, made = key(self._seed, "sample"), key(self._seed, "batch"), 0
        for positions, block in blocks:
            seeds = np.column_stack([draws(sample_key, positions), draws(batch_key, positions[:, 0])]).tolist()
            for start, rows, row_seeds in zip(positions[:, 0].tolist(), block.tolist(), seeds, strict=True):
                epoch, offset = divmod(start, self.length)
                request = Request(rows, row_seeds, start, epoch)
                if self._reading.once:
                    if epoch:
                        return
                    request.rows = rows[: self.length - offset]
                elif offset + self._rows > self.length:
                    request.edge = self.length - offset, self.length
                if made % self._reading.items_per_step == 0:
                    request.probes = [0]
                if self._expected and 0 <= (index := self._expected["position"] - start) < self._rows:
                    request.probes = sorted({*request.probes, index})
                made += 1
                yield request

    def _keep(self, request: Request, answer: Answer, ours: bool) -> Item:
        for index, fields in zip(request.probes, answer.digests, strict=False):
            self._note(request.position + index, combine(fields))
        return as_item(self._reading, self.name, request, answer, ours)

    def _note(self, position: int, digest: int) -> None:
        # A row that is read again, seeded this time, replaces its first digest.
        while self._digests and self._digests[-1][0] >= position:
            self._digests.pop()
        self._digests.append((position, digest))

    def take(self, count: int) -> list[Item]:
        assert self._fetcher is not None
        items = self._fetcher.take(count)
        if self._expected is not None:
            self._compare_with_saved(self._expected)
        return items

    def _compare_with_saved(self, expected: State) -> None:
        digest = dict(self._digests).get(expected["position"])
        if digest is not None:
            self._expected = None
            if digest != expected["digest"]:
                log.warning(
                    "THE DATA HAS CHANGED: row %d of %s differs from what it was when the state was saved. The length "
                    "is the same, so the run goes on from its position. Other content, or another transform, explains "
                    "this; so does a generator that we can't seed.",
                    self._row_at(expected["position"]),
                    self.name or "the dataset",
                )

    def _row_at(self, position: int) -> int:
        return int(self._order.rows(np.array([position]))[0])

    def epoch(self, used: int) -> int:
        return (self._position + used * self._rows) // self.length

    def state(self, used: int) -> State:
        position = self._position + used * self._rows
        ahead = next(((at, digest) for at, digest in self._digests if at >= position), None)
        return {
            "kind": "indexed",
            "length": self.length,
            "shuffle": self._shuffle,
            "batched": self._loading.batched,
            "position": position,
            "next": ahead and {"position": ahead[0], "digest": ahead[1], "bulk_rows": self._bulk_rows},
        }

    def release(self, used: int) -> None:
        while self._digests and self._digests[0][0] < self._position + used * self._rows:
            self._digests.popleft()

    def evidence(self, thorough: bool) -> list[Evidence]:
        def of_row(row: int, other: int | None = None) -> tuple[int | None, ...]:
            return row_evidence(self._loading, self._reading, row, other, self._shared_seed)

        if self.length and self._shard is None and self._reading.replicas > 1:
            other = self._row_at(self._position + 1) if thorough else None
            return [Evidence(self.name, None, of_row(self._row_at(self._position), other))]
        if self.length and self._shard is not None and self._shard.count > 1 and self._fresh:
            if fields := of_row(0) + of_row(self.length // 2):
                return [Evidence(self.name, self._shard.index, (combine([self.length, *fields]),))]
        return []

    def witness(self, used: int) -> dict[str, int]:
        return {}

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()


def checked_length(dataset: object, name: str, may_be_empty: bool = False) -> int:
    what = f"{name or 'the dataset'} ({type(dataset).__name__})"
    if not hasattr(dataset, "__len__"):
        raise DataError(f"{what} has no __len__, so it can't be ordered. Add one, or give its DataLoader a sampler.")
    length = int(dataset.__len__())
    if length > MAX_ROWS:
        raise DataError(f"{what} has {length:,} rows, and the limit is 2**62. Use a subset of it.")
    if length <= 0 and not may_be_empty:
        raise DataError(f"{what} is empty. Check its path and its filters.")
    return length
