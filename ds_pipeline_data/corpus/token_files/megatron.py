"""Megatron's and GPT-NeoX's token files: read in place, and written with flat memory.

`<prefix>.bin` holds all tokens back to back. `<prefix>.idx` holds a header and three arrays, all little-endian:

    int32[sequences]        each sequence's length in tokens
    int64[sequences]        each sequence's offset into the .bin file, in bytes
    int64[documents + 1]    each document's first sequence, and then the number of sequences

Others may cut a document into several sequences; we write one for each. GPT-NeoX merges files without extending the
last array, so each sequence beyond its end counts as a document. `<prefix>.mask` is our own addition, and is optional:
a byte for each token, which says whether it is trained on.
"""

import math
import os
import shutil
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ..cache.local_paths import local_path
from .mapped_files import FileBytes, MappedFile

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
# Magic, version, type code of the tokens, sequences, documents + 1.
_HEADER = struct.Struct("<9sQBQQ")
HEADER_BYTES = _HEADER.size
# Megatron's codes. 6 and 7 are floating-point types, which can't be tokens.
_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32_CODE = 4
_UINT16_CODE = 8
_BOUNDS_PER_WRITE = 2**16
_SEQUENCES_PER_CHECK = 2**20


@dataclass(frozen=True)
class _Index:
    """An `.idx` file, and what its header says."""

    file: FileBytes
    dtype: np.dtype[np.integer]
    sequences: int
    bounds: int

    @property
    def offsets_start(self) -> int:
        return _HEADER.size + 4 * self.sequences

    @property
    def bounds_start(self) -> int:
        return self.offsets_start + 8 * self.sequences

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.file.content[_HEADER.size : self.offsets_start].view("<i4")

    @property
    def byte_offsets(self) -> NDArray[np.int64]:
        return self.file.content[self.offsets_start : self.bounds_start].view("<i8")

    @property
    def document_bounds(self) -> NDArray[np.int64]:
        return self.file.content[self.bounds_start : self.bounds_start + 8 * self.bounds].view("<i8")

    @property
    def data_bytes(self) -> int:
        """The size that the `.bin` file must have."""
        if not self.sequences:
            return 0
        return int(self.byte_offsets[-1]) + int(self.lengths[-1]) * self.dtype.itemsize


def _read_index(path: Path, file: FileBytes) -> _Index:
    """Read the header of an `.idx` file, and check it against the file's size."""
    header = file.content[: _HEADER.size].tobytes()
    # A header that is cut short is filled up to describe a huge file, and so is reported as truncated.
    magic, version, code, sequences, bounds = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
    if magic != _MAGIC:
        raise DataError(f"{path} begins with {header[:9]!r}, not {_MAGIC!r}. It must be a memory-mapped (mmap) index.")
    size = file.size
    if size < _HEADER.size + 12 * sequences + 8 * bounds:
        raise DataError(f"{path} is truncated: its {size:,} bytes are fewer than its header describes. Copy it again.")
    if version != _VERSION or code not in _DTYPE_BY_CODE:
        raise DataError(
            f"{path} has version {version} and type code {code}. Only version 1 with whole numbers is read."
        )
    return _Index(file, np.dtype(_DTYPE_BY_CODE[code]), sequences, bounds)


class TokenFile:
    """A pair of `.bin` and `.idx` files in Megatron's format, as memory-mapped arrays.

    Opening one costs the same at any size, and so does sending one to a worker process. A process may have any number
    of them, whatever its `ulimit -n`.

    Args:
        path: Either file of the pair, or their common prefix.

    Attributes:
        prefix: The files' path without its suffix.
        index_path: The file that says where the documents are.
        data_path: The file of the tokens.

    Raises:
        DataError: If a file is missing, truncated or of another format, or the two don't belong together.

    Example:
        >>> with TokenFileWriter("stories", vocabulary=1000) as writer:
        ...     writer.add([5, 6, 7])
        ...     writer.add([8, 9])
        >>> file = TokenFile("stories.bin")
        >>> start, stop = file.edges(1, 2)
        >>> file.tokens[start:stop].tolist()
        [8, 9]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.prefix = os.fspath(path).removesuffix(".idx").removesuffix(".bin")
        index_path = Path(f"{self.prefix}.idx")
        data_path = Path(f"{self.prefix}.bin")
        for half in (index_path, data_path):
            if not half.is_file():
                raise DataError(
                    f"{half} is missing. Token files come in pairs: {index_path.name} and {data_path.name}."
                )
        self.index_path = index_path
        self.data_path = data_path
        self._index = _read_index(index_path, self._open(index_path))
        self._data = self._open(data_path)
        size = self._data.size
        expected = self._index.data_bytes
        if size != expected:
            cause = "it is truncated" if size < expected else "they don't belong together"
            raise DataError(
                f"{data_path} has {size:,} bytes, but {index_path.name} describes {expected:,}: {cause}. Copy both "
                "again."
            )
        self._mask = self._open_mask(Path(f"{self.prefix}.mask"), size // self._index.dtype.itemsize)

    def _open(self, path: Path) -> FileBytes:
        return MappedFile(path)

    def _open_mask(self, path: Path, tokens: int) -> FileBytes | None:
        if not path.is_file():
            return None
        mask = self._open(path)
        if mask.size != tokens:
            raise DataError(f"{path} is truncated: it has {mask.size:,} of {tokens:,} bytes. Make it again.")
        return mask

    @property
    def tokens(self) -> NDArray[np.integer]:
        """All documents' tokens back to back, read-only."""
        return self._data.content.view(self._index.dtype)

    @property
    def targets(self) -> NDArray[np.bool_] | None:
        """For each token, whether it is trained on; or None if there is no `.mask` file, and all are."""
        if self._mask is None:
            return None
        return self._mask.content.view(np.bool_)

    @property
    def documents(self) -> int:
        """The number of documents in the file."""
        return self._listed_documents + self._unlisted_sequences

    @property
    def _listed_documents(self) -> int:
        return max(0, self._index.bounds - 1)

    @property
    def _unlisted_sequences(self) -> int:
        """The number of sequences after the last document that the index lists, as in GPT-NeoX's merged files."""
        index = self._index
        # As in all files of ours, for which the header then suffices.
        if self._listed_documents == index.sequences:
            return 0
        listed = int(index.document_bounds[-1]) if index.bounds else 0
        return index.sequences - listed if 0 <= listed <= index.sequences else 0

    def first_held_out(self, share: float) -> int:
        """Return the first document of the validation part, which is the last `share` of the documents."""
        return self.documents - math.ceil(self.documents * share)

    def _first_sequences(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the first sequence of each document from `start` through `stop`, which may be the file's end."""
        listed = self._index.document_bounds[start : stop + 1]
        if not self._unlisted_sequences:
            return listed
        unlisted = np.arange(start + len(listed), min(stop, self.documents) + 1)
        return np.concatenate([listed, unlisted + self._index.sequences - self.documents])

    def edges(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return where in `tokens` each document of `range(start, stop)` begins, and then where the last one ends.

        Raises:
            DataError: If this part of the index contradicts itself.
        """
        self._check_documents(max(start - 1, 0), min(stop + 1, self.documents))
        return self._unchecked_edges(start, stop)

    def _unchecked_edges(self, start: int, stop: int) -> NDArray[np.int64]:
        sequences = self._first_sequences(start, stop)
        # The end of the file has no offset of its own: it looks up the first one, which is then replaced.
        has_offset = sequences < self._index.sequences
        byte_offsets = self._index.byte_offsets[np.where(has_offset, sequences, 0)]
        return np.where(has_offset, byte_offsets // self.tokens.itemsize, len(self.tokens))

    def verify_spans(self, spans: Sequence[slice]) -> None:
        """Verify parts of `tokens` and `targets` before they are used. Only files in the cache have checksums."""

    def verify_rows(self, rows: NDArray[np.int64], start: int, length: int) -> None:
        """Verify some rows of `tokens`, which is cut into rows of `length` from the token `start`."""

    def _check_documents(self, first: int, last: int) -> None:
        """Raise unless the index is consistent for these documents. Checking all of it would slow every start."""
        index = self._index
        sequences = self._first_sequences(first, last)
        is_in_order = (sequences[:-1] <= sequences[1:]).all() and 0 <= sequences[0] <= sequences[-1] <= index.sequences
        has_gap = (first == 0 and sequences[0] != 0) or (last == self.documents and sequences[-1] != index.sequences)
        if not is_in_order or has_gap:
            raise self._damage(f"documents {first + 1:,} to {last:,} don't take the sequences in turn")
        # Megatron may add a byte for each sequence. Anything else is entries that the header fails to count.
        spare_bytes = index.file.size - index.bounds_start - 8 * index.bounds
        if self._unlisted_sequences and spare_bytes not in (0, index.sequences):
            raise self._damage(f"it has {spare_bytes:,} bytes more than its header describes")
        for block in range(int(sequences[0]), int(sequences[-1]), _SEQUENCES_PER_CHECK):
            self._check_sequences(block, min(block + _SEQUENCES_PER_CHECK, int(sequences[-1])))

    def _check_sequences(self, start: int, stop: int) -> None:
        """Raise unless each sequence lies within the tokens, and ends where the next one begins."""
        index = self._index
        token_bytes = index.dtype.itemsize
        lengths = index.lengths[start:stop].astype(np.int64)
        starts = index.byte_offsets[start:stop]
        stops = np.append(index.byte_offsets[start + 1 : stop + 1], self._data.size)[: stop - start]
        is_wrong = (starts + lengths * token_bytes != stops) | (lengths < 0) | (starts % token_bytes != 0)
        is_wrong |= (starts < 0) | (stops > self._data.size)
        is_wrong[0] |= start == 0 and starts[0] != 0
        if is_wrong.any():
            raise self._damage(f"sequence {start + int(is_wrong.argmax()) + 1:,} doesn't fit between its neighbours")

    def _damage(self, finding: str) -> DataError:
        return DataError(f"{self.index_path} is damaged: {finding}. Copy it again, or make it again.")


class TokenFileWriter:
    """Writes a pair of token files a document at a time, as a context manager.

    The `.idx` file is written only if the block ends without an error, so new files that are half written can't be
    opened.

    Args:
        prefix: The files' path without a suffix, in a folder that exists.
        vocabulary: The number of distinct tokens. Up to 65,536 a token takes two bytes, and above that four.
        with_targets: Whether to write a `.mask` file too, which says which tokens are trained on.

    Attributes:
        documents: The number of documents added so far.
        tokens: The number of tokens in them.

    Raises:
        DataError: If `prefix` is a URL.

    Example:
        >>> with TokenFileWriter("stories", vocabulary=1000) as writer:
        ...     writer.add([5, 6, 7])
        ...     writer.add([8, 9])
        >>> writer.documents, writer.tokens
        (2, 5)
    """

    def __init__(self, prefix: str | os.PathLike[str], vocabulary: int, *, with_targets: bool = False) -> None:
        self._prefix = local_path(prefix, "the prefix")
        self._vocabulary = vocabulary
        self._type_code = _UINT16_CODE if vocabulary <= 2**16 else _INT32_CODE
        self._data = self._create(".bin")
        self._mask: IO[bytes] | None = None
        if with_targets:
            self._mask = self._create(".mask")
        # The index's arrays can't be placed until their length is known. They wait on disk, beside the output, since
        # the system's temporary folder may itself be memory.
        self._lengths = tempfile.TemporaryFile(dir=self._prefix.parent)
        self._byte_offsets = tempfile.TemporaryFile(dir=self._prefix.parent)
        self.documents = 0
        self.tokens = 0

    def add(self, tokens: Sequence[int] | NDArray[np.integer], targets: NDArray[np.bool_] | None = None) -> None:
        """Append one document.

        Args:
            tokens: Its tokens, with any end-of-text token: none is added.
            targets: Under `with_targets`, a bool for each token that says whether it is trained on. By default all are.

        Raises:
            DataError: If a token is outside the vocabulary.
        """
        values = np.asarray(tokens)
        if len(values) and not 0 <= values.min() <= values.max() < self._vocabulary:
            raise DataError(f"a document has tokens from {values.min()} to {values.max()}, beyond {self._vocabulary}.")
        stored = values.astype(_DTYPE_BY_CODE[self._type_code])
        self._lengths.write(struct.pack("<i", len(stored)))
        self._byte_offsets.write(struct.pack("<q", self.tokens * stored.itemsize))
        self._data.write(stored.data)
        if self._mask is not None:
            if targets is None:
                targets = np.ones(len(stored), np.bool_)
            self._mask.write(targets.tobytes())
        self.documents += 1
        self.tokens += len(stored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._data, self._lengths, self._byte_offsets:
            if self._mask is not None:
                self._mask.close()
            if error is None:
                self._write_index()

    def _create(self, suffix: str) -> IO[bytes]:
        return Path(f"{self._prefix}{suffix}").open("wb")

    def _write_index(self) -> None:
        """Put the `.idx` file together from the header, the two spooled arrays and the document bounds."""
        bounds = self.documents + 1
        with self._create(".idx") as index:
            index.write(_HEADER.pack(_MAGIC, _VERSION, self._type_code, self.documents, bounds))
            for array in (self._lengths, self._byte_offsets):
                array.seek(0)
                shutil.copyfileobj(array, index)
            # Each document is one sequence, so the bounds simply count up.
            for start in range(0, bounds, _BOUNDS_PER_WRITE):
                stop = min(start + _BOUNDS_PER_WRITE, bounds)
                index.write(np.arange(start, stop, dtype="<i8").data)
