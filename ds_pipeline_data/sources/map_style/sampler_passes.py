"""Drawing batches of indices from the user's sampler, seeded, one pass at a time."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...order.seeds import sampler_block_seed, sampler_pass_seed
from ...state.records import Position, StreamSnapshot
from ..epoch_announcer import announce_epoch
from ..epochs import Batch
from ..integrations.torch import CarryingBatchSampler
from ..walk import wrapper_chain
from ..workers.seeding import PassGenerators, borrowed_generators, seed_all

# The batches drawn under one seed. This is part of the format: a sampler that draws lazily depends on it.
_BLOCK_BATCHES = 32


class Indices(NamedTuple):
    """One batch that a sampler has chosen."""

    rows: list[Any]
    # All batches that were drawn together with it. A bad sample is replaced from these.
    block: list[list[Any]]
    # For a batch that straddles two passes: how many of its rows, at its end, are of the second.
    rows_of_next_pass: int = 0


class SamplerPasses:
    """A `PassCursor` whose batches are `Indices`.

    `sampler` gives lists of indices if `batched`, and else one index for each batch. A batch of fewer than
    `least_rows` indices is short. With `joins`, the sampler is a `BatchSampler`, and this is a `Joiner` too.
    """

    def __init__(
        self, sampler: Iterable[Any], dataset: Any, *, batched: bool, least_rows: int, joins: bool = False
    ) -> None:
        self._sampler = sampler
        self._batched = batched
        self.batch_rows = least_rows
        self._joins = joins
        # The dataset's `set_epoch` is called as each sample is read, which may be much later.
        self._parts = wrapper_chain(sampler, skip=dataset)
        # `reset` sets the attributes below.
        self._epoch = 0
        self._pass_seed = 0
        self._generators = PassGenerators([], 0)
        self._iterator: Iterator[Any] | None = None
        self._blocks_drawn = 0
        self._drawn: deque[Indices] = deque()
        self._has_ended = False
        self._error: Exception | None = None
        self._carried = 0
        self._batches_given = 0
        self._last_block: list[list[Any]] = []

    def reset(self, seed: int, epoch: int, snapshot: StreamSnapshot | None) -> None:
        self._epoch = epoch
        self._pass_seed = sampler_pass_seed(seed, epoch)
        self._generators = PassGenerators(self._parts, self._pass_seed)
        self._iterator = None
        self._blocks_drawn = 0
        self._drawn = deque()
        self._has_ended = False
        self._error = None
        self._carried = 0
        self._batches_given = 0

    def next(self) -> Batch | None:
        if not self._drawn and not self._has_ended:
            self._draw_block()
        if not self._drawn:
            if self._error is not None:
                raise self._error
            return None
        indices = self._drawn.popleft()
        self._batches_given += 1
        self._last_block = indices.block
        if len(indices.rows) < self.batch_rows or (self._carried and self._batches_given == 1):
            if not self._joins:
                return Batch.dropped(len(indices.rows), "the loader has drop_last=True")
            return Batch.short(len(indices.rows), [(self._epoch, row) for row in indices.rows])
        return Batch(indices, self._row_count(indices))

    def carry(self, rows: int) -> bool:
        self._carried = rows if self._joins else 0
        return self._joins

    def join(self, samples: list[Any], seed: int) -> Batch:
        first_epoch, _ = samples[0]
        rows_of_next_pass = sum(epoch != first_epoch for epoch, _ in samples)
        return Batch(Indices([row for _, row in samples], self._last_block, rows_of_next_pass), len(samples))

    def state(self, position: Position) -> None:
        """Return None: a sampler is always replayed, which loads no sample."""

    def close(self) -> None:
        self._iterator = None

    def _draw_block(self) -> None:
        block: list[list[Any]] = []
        with borrowed_generators(), self._generators.in_place():
            seed_all(sampler_block_seed(self._pass_seed, self._blocks_drawn))
            self._blocks_drawn += 1
            if self._iterator is None:
                announce_epoch(self._parts, self._epoch)
                self._iterator = iter(
                    CarryingBatchSampler(self._sampler, self._carried) if self._carried else self._sampler
                )
            try:
                for drawn in itertools.islice(self._iterator, _BLOCK_BATCHES):
                    block.append(self._as_list(drawn))
            except Exception as error:
                # Raised once the batches before it have been taken.
                self._error = error
        self._has_ended = len(block) < _BLOCK_BATCHES
        self._drawn.extend(Indices(rows, block) for rows in block)

    def _as_list(self, drawn: Any) -> list[Any]:
        """Return a batch's indices as a new list, since a batch sampler may refill the list that it yielded."""
        if not self._batched:
            return [drawn]
        if isinstance(drawn, torch.Tensor | np.ndarray):
            return list(drawn.tolist())
        return list(drawn)

    def _row_count(self, indices: Indices) -> int | None:
        if self._batched:
            return len(indices.rows)
        # With batch_size=None, an index that is a list is how a dataset is asked for a whole batch.
        (index,) = indices.rows
        return len(index) if isinstance(index, list) else None
