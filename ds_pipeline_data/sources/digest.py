"""Cheap digests of samples and batches, the same in every process."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..packing import raw_bytes
from ..structure import Ragged, leaves

# A large tensor is sampled evenly: other data differs nearly everywhere.
_MOST_ELEMENTS = 8192


def field_digests(value: Any, thin: bool = True) -> list[int]:
    return [_field_digest(leaf, thin) for _, leaf in sorted(leaves(value), key=lambda field: field[0])]


def digest(value: Any, thin: bool = True) -> int:
    return combine(field_digests(value, thin))


def combine(digests: Iterable[int | None]) -> int:
    return zlib.crc32(",".join(map(str, digests)).encode())


def _field_digest(leaf: Any, thin: bool) -> int:
    if isinstance(leaf, Ragged):
        return combine(_field_digest(row, thin) for row in leaf)
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        return digest(leaf.tolist())
    if isinstance(leaf, np.ndarray):
        return zlib.crc32(_thinned(leaf, thin).tobytes(), combine(leaf.shape))
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
        return zlib.crc32(raw_bytes(_thinned(leaf, thin)).data, combine(leaf.shape))
    if isinstance(leaf, bytes):
        return zlib.crc32(leaf)
    if isinstance(leaf, str | int | float | list):
        return zlib.crc32(ascii(leaf).encode())
    if hasattr(leaf, "__array_interface__"):  # an image
        return _field_digest(np.asarray(leaf), thin)
    return zlib.crc32(type(leaf).__name__.encode())


def _thinned(array: Any, thin: bool) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // _MOST_ELEMENTS | 1] if thin and len(flat) > _MOST_ELEMENTS else flat
