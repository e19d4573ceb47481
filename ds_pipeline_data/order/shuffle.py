"""The row at any position of a run, without a table of rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .keys import draws, key

MAX_ROWS = 2**62
# A Feistel network on a few bits reaches too few permutations to be uniform.
_SORT_UP_TO = 4096
_ROUNDS = 6


def permute(offsets: NDArray[np.int64], length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where one epoch's permutation of `range(length)` sends each offset."""
    epoch_key = key(seed, "shuffle", epoch)
    if length <= _SORT_UP_TO:
        return np.argsort(draws(epoch_key, np.arange(length)), kind="stable")[offsets]
    round_keys = draws(epoch_key, np.arange(_ROUNDS)).tolist()
    half_bits = ((length - 1).bit_length() + 1) // 2
    rows = _feistel(offsets.astype(np.uint64), half_bits, round_keys)
    outside = np.flatnonzero(rows >= length)
    while outside.size:
        again = _feistel(rows[outside], half_bits, round_keys)
        rows[outside] = again
        outside = outside[again >= length]
    return rows.astype(np.int64)


def _feistel(values: NDArray[np.uint64], half_bits: int, round_keys: list[int]) -> NDArray[np.uint64]:
    width, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = values >> width, values & mask
    for round_key in round_keys:
        left, right = right, left ^ (draws(round_key, right) & mask)
    return (left << width) | right


@dataclass(frozen=True)
class Order:
    """One endless sequence of rows, epoch after epoch."""

    length: int
    seed: int
    shuffle: bool

    def rows(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows at ascending positions."""
        epochs, rows = np.divmod(positions.ravel(), self.length)
        if self.shuffle and rows.size:
            edges = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), rows.size]
            for start, stop in zip(edges, edges[1:], strict=False):
                rows[start:stop] = permute(rows[start:stop], self.length, self.seed, int(epochs[start]))
        return rows.reshape(positions.shape)
