"""A prepared corpus's training or validation part, as the dataset that `wrap` is given."""

from collections.abc import Sized

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from .rows import TokenRow, TokenRows


class CorpusRows(Dataset[TokenRow]):
    """One part of a prepared corpus, whatever its files and its packing."""

    # See `regroup=` of `wrap`.
    rows_are_stored = True

    def __init__(self, rows: Dataset[TokenRow]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        assert isinstance(self.rows, Sized)
        return len(self.rows)

    def __getitem__(self, row: int) -> TokenRow:
        return self.rows[row]


class GatheredCorpusRows(CorpusRows):
    """Corpus rows that `wrap` can read a whole step at a time."""

    rows_are_stored = True

    def gather_rows(self, rows: NDArray[np.int64], field: str) -> NDArray[np.int64] | None:
        """Read one field of many rows at once, as `TokenRows.gather_rows` does."""
        assert isinstance(self.rows, TokenRows)
        return self.rows.gather_rows(rows, field)


def corpus_rows(rows: Dataset[TokenRow]) -> CorpusRows:
    """Return the dataset for a corpus's training part, or for its validation part."""
    return GatheredCorpusRows(rows) if isinstance(rows, TokenRows) else CorpusRows(rows)
