"""Leaving out the padding of a two-dimensional array of tokens, which doesn't itself say whether it has any."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ..cache.block_sums import FolderWriter
from ..cache.cached_token_file import CachedTokenFile, CachedTokenFileWriter
from ..cache.folders import build_once, content_digest
from .arrays import TokenArray
from .megatron import TokenFile

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_NO_PADDING = "none"
_NAME = "unpadded"
# Rows are read about this many tokens at a time, so that memory doesn't grow with the array.
_TOKENS_AT_ONCE = 2**20


def without_padding(
    file: TokenFile, pad_token_id: int | str | None, tokenizer: PreTrainedTokenizerFast, cache: Path
) -> TokenFile:
    """Return a copy in the cache of a padded array, with a document for each row; and any other file as it is.

    Args:
        file: One of the user's token files.
        pad_token_id: The token that pads the rows at either end; "none" if none does; or None if the user hasn't said.
        tokenizer: The tokenizer that made the tokens. If the padding is its end token, the first one after a document
            is kept, since it ends the document. So is the last one before a document, if it is the start token.
        cache: The cache's own folder.

    Raises:
        DataError: If the user hasn't said, and a row begins or ends with the same token twice.
    """
    if not isinstance(file, TokenArray) or not file.has_documents or pad_token_id == _NO_PADDING:
        return file
    if pad_token_id is None:
        _refuse_possible_padding(file)
        return file
    if type(pad_token_id) is not int:
        raise DataError(f"`pad_token_id` is {pad_token_id!r}. Give the number of the token that pads, or `none`.")
    kept = (int(pad_token_id == tokenizer.bos_token_id), int(pad_token_id == tokenizer.eos_token_id))
    identity = [content_digest(file.data_path, cache), pad_token_id, kept]
    folder = build_once(cache, _NAME, identity, partial(_write_documents, file, pad_token_id, kept))
    unpadded = CachedTokenFile(folder.path / _NAME, folder.sums)
    # Reports name a document by its file's prefix.
    unpadded.prefix = file.prefix
    return unpadded


def _blocks_of_rows(array: TokenArray) -> Iterator[tuple[int, NDArray[np.integer]]]:
    """Yield the array's rows, many at a time, each block with the number of its first row."""
    if not len(array.tokens):
        return
    width = len(array.tokens) // array.documents
    count = max(1, _TOKENS_AT_ONCE // width)
    for first in range(0, array.documents, count):
        yield first, array.tokens[first * width : (first + count) * width].reshape(-1, width)
        # The pages that were read would stay in memory with the map.
        array.release()


def _refuse_possible_padding(array: TokenArray) -> None:
    for first, rows in _blocks_of_rows(array):
        if rows.shape[1] < 2:
            return
        for verb, outer, inner in (("ends", -1, -2), ("begins", 0, 1)):
            is_repeated = rows[:, outer] == rows[:, inner]
            if is_repeated.any():
                row = int(is_repeated.argmax())
                token = rows[row, outer]
                raise DataError(
                    f"row {first + row + 1:,} of {array.prefix} {verb} with the token {token} more than once, which "
                    f"may be padding. To leave the padding out, set `pad_token_id: {token}`, or whichever token pads. "
                    "If the rows aren't padded, set `pad_token_id: none`."
                )


def _write_documents(array: TokenArray, pad: int, kept: tuple[int, int], folder: FolderWriter) -> None:
    """Write each row without its padding, but for the numbers of tokens in `kept` before and after the document."""
    kept_before, kept_after = kept
    vocabulary = 2**16 if array.tokens.itemsize <= 2 else 2**31
    with CachedTokenFileWriter(folder, _NAME, vocabulary, with_targets=False) as writer:
        for _, rows in _blocks_of_rows(array):
            for row in rows:
                real = np.flatnonzero(row != pad)
                # A row of padding alone becomes an empty document, so that the others keep their numbers.
                writer.add(row[max(0, real[0] - kept_before) : real[-1] + 1 + kept_after] if len(real) else [])
