"""Megatron's and GPT-NeoX's `.bin` and `.idx` token files: read in place, and written with flat memory."""

import os
import shutil
import struct
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError

_MAGIC = b"MMIDIDX\0\0"
# Magic, version, type of the tokens, sequences, documents + 1.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def mapped(path: Path, dtype: Any, offset: int = 0, count: int | None = None) -> NDArray[Any]:
    """A file's numbers as a plain array, which is quicker to index than a memmap."""
    if count is None:
        count = (path.stat().st_size - offset) // np.dtype(dtype).itemsize
    return np.asarray(np.memmap(path, dtype, "r", offset, count)) if count else np.empty(0, dtype)


class TokenFile:
    """`path` is either file of the pair, or their common prefix."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.prefix = os.fspath(path).removesuffix(".idx").removesuffix(".bin")
        index, data = Path(f"{self.prefix}.idx"), Path(f"{self.prefix}.bin")
        for half in (index, data):
            if not half.is_file():
                raise DataError(f"{half} is missing. Token files come in pairs: {index.name} and {data.name}.")
        dtype, sequences, bounds = _read_header(index)
        lengths = mapped(index, "<i4", _HEADER.size, sequences)
        self._offsets = mapped(index, "<i8", _HEADER.size + 4 * sequences, sequences)
        self._bounds = mapped(index, "<i8", _HEADER.size + 12 * sequences, bounds)
        expected = int(self._offsets[-1]) + int(lengths[-1]) * dtype.itemsize if sequences else 0
        if (size := data.stat().st_size) != expected:
            cause = "it is truncated" if size < expected else "they don't belong together"
            raise DataError(
                f"{data} has {size:,} bytes, but {index.name} describes {expected:,}: {cause}. Copy both again."
            )
        self.tokens = mapped(data, dtype)
        # Ours alone: a byte for each token, which says whether it is trained on.
        mask = Path(f"{self.prefix}.mask")
        self.targets = mapped(mask, np.bool_) if mask.is_file() else None
        if self.targets is not None and len(self.targets) != len(self.tokens):
            raise DataError(
                f"{mask} is truncated: it has {len(self.targets):,} of {len(self.tokens):,} bytes. Make it again."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFile, (f"{self.prefix}.idx",)

    @property
    def documents(self) -> int:
        return max(0, len(self._bounds) - 1)

    def edges(self, start: int, stop: int) -> NDArray[np.int64]:
        """The token at which each of these documents begins, and the one after the last."""
        sequences = self._bounds[start : stop + 1]
        inside = sequences < len(self._offsets)
        return np.where(inside, self._offsets[sequences * inside] // self.tokens.itemsize, len(self.tokens))


def _read_header(index: Path) -> tuple[np.dtype[Any], int, int]:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    magic, version, code, sequences, bounds = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
    if magic != _MAGIC:
        raise DataError(f"{index} begins with {header[:9]!r}, not {_MAGIC!r}. It must be a memory-mapped (mmap) index.")
    if (size := index.stat().st_size) < _HEADER.size + 12 * sequences + 8 * bounds:
        raise DataError(f"{index} is truncated: its {size:,} bytes are fewer than its header describes. Copy it again.")
    if version != 1 or code not in _TYPES:
        raise DataError(
            f"{index} has version {version} and type code {code}. Only version 1 with whole numbers is read."
        )
    return np.dtype(_TYPES[code]), sequences, bounds


class TokenFileWriter:
    """A context in which each `add` writes one document. The index appears only if it ends without an error."""

    def __init__(self, prefix: str | os.PathLike[str], vocabulary: int, *, with_targets: bool = False) -> None:
        self._prefix, self._vocabulary = Path(prefix), vocabulary
        self._code = 8 if vocabulary <= 2**16 else 4
        self._data = Path(f"{prefix}.bin").open("wb")
        self._mask = Path(f"{prefix}.mask").open("wb") if with_targets else None
        self._lengths, self._offsets = (tempfile.TemporaryFile(dir=self._prefix.parent) for _ in range(2))
        self.documents = self.tokens = 0

    def add(self, tokens: Any, targets: NDArray[Any] | None = None) -> None:
        values = np.asarray(tokens)
        if len(values) and not 0 <= values.min() <= values.max() < self._vocabulary:
            raise DataError(f"a document has tokens from {values.min()} to {values.max()}, beyond {self._vocabulary}.")
        stored = values.astype(_TYPES[self._code])
        self._lengths.write(struct.pack("<i", len(stored)))
        self._offsets.write(struct.pack("<q", self.tokens * stored.itemsize))
        self._data.write(stored.data)
        if self._mask is not None:
            self._mask.write((np.ones(len(stored), np.bool_) if targets is None else targets).tobytes())
        self.documents, self.tokens = self.documents + 1, self.tokens + len(stored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._data, self._lengths, self._offsets:
            if self._mask is not None:
                self._mask.close()
            if error is None:
                self._write_index()

    def _write_index(self) -> None:
        with Path(f"{self._prefix}.idx").open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, self._code, self.documents, self.documents + 1))
            for column in (self._lengths, self._offsets):
                column.seek(0)
                shutil.copyfileobj(column, index)
            for start in range(0, self.documents + 1, 2**16):
                index.write(np.arange(start, min(start + 2**16, self.documents + 1), dtype="<i8").data)
