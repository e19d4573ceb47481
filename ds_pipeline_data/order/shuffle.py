"""The row at any position of a run, without a table of rows."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .keys import draw, draws, key

MAX_ROWS = 2**62
# A Feistel network on a few bits reaches too few permutations to be uniform.
_SORT_UP_TO = 4096
_ROUNDS = 6
# For this many, plain integers are quicker than numpy's calls.
_FEW = 16


def permute(offsets: NDArray[np.int64], length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where one epoch's permutation of `range(length)` sends each offset."""
    epoch_key = key(seed, "shuffle", epoch)
    if length <= _SORT_UP_TO:
        return np.argsort(draws(epoch_key, np.arange(length)), kind="stable")[offsets]
    round_keys = [draw(epoch_key, number) for number in range(_ROUNDS)]
    half_bits = ((length - 1).bit_length() + 1) // 2
    # The network is applied again for as long as the result lies outside the range.
    rows, pending = offsets.astype(np.uint64), np.arange(len(offsets))
    while len(pending) > _FEW:
        rows[pending] = again = _feistel(rows[pending], half_bits, round_keys, draws)
        pending = pending[again >= length]
    for place, row in zip(pending.tolist(), rows[pending].tolist(), strict=True):
        while (row := _feistel(row, half_bits, round_keys, draw)) >= length:
            pass
        rows[place] = row
    return rows.astype(np.int64)


def _feistel(value: Any, half_bits: int, round_keys: list[int], mixer: Callable[[int, Any], Any]) -> Any:
    """Of one number or of an array, as `mixer` takes them."""
    mask = 2**half_bits - 1
    left, right = value >> half_bits, value & mask
    for round_key in round_keys:
        left, right = right, left ^ (mixer(round_key, right) & mask)
    return (left << half_bits) | right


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
            for start, stop in itertools.pairwise(edges):
                rows[start:stop] = permute(rows[start:stop], self.length, self.seed, int(epochs[start]))
        return rows.reshape(positions.shape)
