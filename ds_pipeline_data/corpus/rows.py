"""Token files as map-style datasets of rows: `input_ids`, `position_ids` and `labels`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ..batches.loss import IGNORED
from ..errors import DataError
from .examples import Example
from .token_files import TokenFile, mapped

Row = dict[str, torch.Tensor]
PADDING = {"input_ids": 0, "position_ids": 0, "labels": IGNORED}


def row_of(examples: Sequence[Example], length: int | None) -> Row:
    """Examples side by side, padded to `length` if one is given.

    Positions start again with each, which is how a model keeps them apart in attention; and none is asked
    to predict the next one's first token.
    """
    size = length or sum(len(example.tokens) for example in examples)
    row = {name: np.full(size, fill, np.int64) for name, fill in PADDING.items()}
    start = 0
    for tokens, targets in examples:
        span = slice(start, start + len(tokens))
        row["input_ids"][span] = row["labels"][span] = tokens
        row["position_ids"][span] = np.arange(len(tokens))
        if targets is not None:
            row["labels"][span][~targets] = IGNORED
        row["labels"][start] = IGNORED
        start = span.stop
    return {name: torch.from_numpy(values) for name, values in row.items()}


def _check_vocabulary(tokens: NDArray[Any], vocabulary: int | None, file: TokenFile) -> None:
    if vocabulary is not None and not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise DataError(
            f"{file.prefix}.bin has tokens from {tokens.min()} to {tokens.max()}, and the vocabulary has {vocabulary}. "
            "Use the tokenizer and the model that it was made for."
        )


def _example(file: TokenFile, start: int, stop: int, vocabulary: int | None) -> Example:
    _check_vocabulary(tokens := file.tokens[start:stop], vocabulary, file)
    return Example(tokens, None if file.targets is None else file.targets[start:stop])


class TokenRows(Dataset[Row]):
    """A token file's documents back to back, cut into rows of `length`. The last row is padded."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        length: int,
        *,
        span: tuple[int, int] | None = None,
        vocabulary: int | None = None,
    ) -> None:
        self._file, self._length, self._vocabulary = TokenFile(path), length, vocabulary
        self._start, self._stop = span or (0, len(self._file.tokens))

    def __len__(self) -> int:
        return -((self._start - self._stop) // self._length)

    def __getitem__(self, row: int) -> Row:
        start = self._start + range(len(self))[row] * self._length
        return row_of(
            [_example(self._file, start, min(start + self._length, self._stop), self._vocabulary)], self._length
        )

    def gather_rows(self, rows: NDArray[np.int64], field: str) -> NDArray[np.int64]:
        """One field of many whole rows. The padded last row raises, and is read the usual way."""
        if field == "position_ids":
            return np.tile(np.arange(self._length), (*rows.shape, 1))
        if field not in PADDING or self._file.targets is not None:
            raise KeyError(field)
        tokens = self._whole_rows[rows]
        _check_vocabulary(tokens, self._vocabulary, self._file)
        values = tokens.astype(np.int64)
        if field == "labels":
            values[..., 0] = IGNORED
        return values

    @property
    def _whole_rows(self) -> NDArray[Any]:
        stop = self._stop - (self._stop - self._start) % self._length
        return self._file.tokens[self._start : stop].reshape(-1, self._length)


class PackedRows(Dataset[Row]):
    """Whole examples of a token file in rows, by a plan on disk: each row's end, and each example's span."""

    def __init__(self, path: str, plan: Path, length: int | None, vocabulary: int | None) -> None:
        self._arguments = path, plan, length, vocabulary
        self._file, self._length, self._vocabulary = TokenFile(path), length, vocabulary
        self._ends = mapped(Path(f"{plan}.rows"), "<i8")
        self._spans = mapped(Path(f"{plan}.spans"), "<i8").reshape(-1, 2)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedRows, self._arguments

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, row: int) -> Row:
        row = range(len(self))[row]
        spans = self._spans[self._ends[row - 1] if row else 0 : self._ends[row]].tolist()
        return row_of([_example(self._file, start, stop, self._vocabulary) for start, stop in spans], self._length)
