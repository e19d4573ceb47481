"""Arrays of tokens without an index, read in place: NumPy's `.npy`, llm.c's `.bin`, and bare ones as nanoGPT's."""

import io
import math
import struct
import tokenize
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from .mapped_files import MappedFile
from .megatron import TokenFile

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_HEAD_BYTES = 2**14
_NUMPY_MAGIC = b"\x93NUMPY"
# Magic, version, tokens; the rest of 256 numbers is unused.
_LLM_C_HEADER = struct.Struct("<3i1012x")
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_FEWEST_TOKENS_TO_JUDGE = 128


class _Layout(NamedTuple):
    """Where a file's tokens begin, in bytes, and what array they make."""

    start: int
    dtype: np.dtype[np.integer]
    shape: tuple[int, ...]


class TokenArray(TokenFile):
    """An array of tokens as a `TokenFile`.

    In two dimensions each row is a document. In one, nothing says where documents end: it is one document, or two if a
    share of the tokens at its end is held out.

    Args:
        path: The file.
        dtype: The tokens' type, one of `DTYPES`, little-endian. It is needed if the file has no header.
        held_out: The share of a one-dimensional array's tokens to hold out.

    Raises:
        DataError: If it isn't such an array, is truncated, or doesn't have that type.
    """

    def __init__(self, path: Path, dtype: str | None, held_out: float) -> None:
        self.prefix = str(path)
        self.index_path = path
        self.data_path = path
        self._data = MappedFile(path)
        self._mask = None
        head = self._data.content[:_HEAD_BYTES].tobytes()
        layout = _described_layout(head, path) or _bare_layout(head, self._data.size, path, dtype)
        if dtype is not None and layout.dtype.name != dtype:
            raise DataError(f"`dtype` is {dtype}, but the header of {path} says {layout.dtype.name}. Leave it out.")
        expected = layout.start + math.prod(layout.shape) * layout.dtype.itemsize
        if self._data.size != expected:
            raise DataError(
                f"{path} has {self._data.size:,} bytes, but its header describes {expected:,}. Copy it again."
            )
        self._layout = layout
        self._held_out_tokens = math.ceil(layout.shape[0] * held_out)

    @property
    def has_documents(self) -> bool:
        """Whether the file says where its documents end."""
        return len(self._layout.shape) == 2

    @property
    def tokens(self) -> NDArray[np.integer]:
        return self._data.content[self._layout.start :].view(self._layout.dtype)

    @property
    def documents(self) -> int:
        if self.has_documents:
            return self._layout.shape[0]
        return 2 if self._held_out_tokens else 1

    def release(self) -> None:
        """Close the file until it is next read."""
        self._data.release()

    def first_held_out(self, share: float) -> int:
        return super().first_held_out(share) if self.has_documents else 1

    def edges(self, start: int, stop: int) -> NDArray[np.int64]:
        if self.has_documents:
            return np.arange(start, stop + 1) * self._layout.shape[1]
        (tokens,) = self._layout.shape
        return np.array([0, tokens - self._held_out_tokens, tokens])[start : stop + 1]


def _described_layout(head: bytes, path: Path) -> _Layout | None:
    """Return the layout that the file's header describes, or None if it has no header."""
    if head.startswith(_NUMPY_MAGIC):
        return _numpy_layout(head, path)
    magic, version, tokens = _LLM_C_HEADER.unpack_from(head.ljust(_LLM_C_HEADER.size, b"\0"))
    if (magic, version) in _LLM_C_DTYPES:
        return _Layout(_LLM_C_HEADER.size, np.dtype(_LLM_C_DTYPES[magic, version]), (tokens,))
    return None


def _numpy_layout(head: bytes, path: Path) -> _Layout:
    file = io.BytesIO(head)
    try:
        is_first_format = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
        shape, is_by_column, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise DataError(f"{path} has a damaged header. Copy it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise DataError(
            f"{path} holds {dtype.name} in the shape {shape}. Tokens are whole numbers, in one dimension or in two. "
            "Save documents of unequal length with `TokenFileWriter`."
        )
    if is_by_column:
        raise DataError(f"{path} is stored column by column. Save `numpy.ascontiguousarray` of it.")
    return _Layout(file.tell(), dtype, shape)


def _bare_layout(head: bytes, size: int, path: Path, dtype: str | None) -> _Layout:
    if dtype is None:
        raise DataError(
            f"{path} has no header, and {path.with_suffix('.idx')} is missing. If it is one of Megatron's pairs, put "
            "that beside it. If it is bare tokens, give their type, as in `dtype: uint16`."
        )
    token_type = np.dtype(dtype).newbyteorder("<")
    if size % token_type.itemsize:
        raise DataError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype}. Check `dtype`, or copy it again."
        )
    if _looks_wider(np.frombuffer(head, token_type)):
        raise DataError(
            f"read as {dtype}, every second token of {path} is 0 or nearly, so its type must be wider. Try `dtype: "
            f"int{16 * token_type.itemsize}`. If it is right as it is, save it with `numpy.save`."
        )
    return _Layout(0, token_type, (size // token_type.itemsize,))


def _looks_wider(tokens: NDArray[np.integer]) -> bool:
    """Return True if these look like the halves of wider tokens, which no check of the vocabulary would catch."""
    if len(tokens) < _FEWEST_TOKENS_TO_JUDGE or tokens.itemsize == 8:
        return False
    # The upper 16 bits of a token are at most this, in vocabularies of up to 327,680.
    largest_upper_half = 4 if tokens.itemsize == 2 else 0
    return bool(0 <= tokens[1::2].min() and tokens[1::2].max() <= largest_upper_half < tokens[::2].max())
