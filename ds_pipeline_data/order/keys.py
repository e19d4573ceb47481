"""Keys and hashes that no library release can change."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB


def key(seed: int, *purpose: str | int) -> int:
    """A 64-bit key for one use of a seed, unrelated to the key for any other."""
    digest = hashlib.blake2b(json.dumps([seed, *purpose]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def draw(stream: int, position: int) -> int:
    """Output number `position` of the SplitMix64 sequence that starts at `stream`."""
    x = (stream + position * _GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * _FIRST) & _MASK
    x = ((x ^ (x >> 27)) * _SECOND) & _MASK
    return x ^ (x >> 31)


def draws(stream: int, positions: NDArray[Any]) -> NDArray[np.uint64]:
    """`draw` for an array of positions."""
    x = positions.astype(np.uint64)
    x *= np.uint64(_GOLDEN)
    x += np.uint64(stream)
    x ^= x >> np.uint64(30)
    x *= np.uint64(_FIRST)
    x ^= x >> np.uint64(27)
    x *= np.uint64(_SECOND)
    x ^= x >> np.uint64(31)
    return x
