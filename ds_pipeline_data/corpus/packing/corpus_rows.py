"""A prepared corpus's training or validation part, as the dataset that `wrap` is given."""

from collections.abc import Callable, Sized
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ..corrections import Corrections
from .rows import TokenRow, TokenRows


class CorpusRows(Dataset[TokenRow]):
    """One part of a prepared corpus, whatever its files and its packing.

    Args:
        rows: The part's rows.
        content_key: A function that returns the part's content key. Only the ranks that read ever call it.
        corrections: The earlier rules under which the part had other rows, or may have.
    """

    # See `regroup=` of `wrap`.
    rows_are_stored = True

    def __init__(self, rows: Dataset[TokenRow], content_key: Callable[[], str], corrections: Corrections) -> None:
        self.rows = rows
        self.corrected_rules = corrections.possible
        self.faulty_rules = corrections.certain
        self._content_key = content_key

    @cached_property
    def content_key(self) -> str:
        """A digest of the rows, which `wrap` saves so that a resume notices a change."""
        return self._content_key()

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


def corpus_rows(rows: Dataset[TokenRow], content_key: Callable[[], str], corrections: Corrections) -> CorpusRows:
    """Return the dataset for a corpus's training part, or for its validation part. See `CorpusRows`."""
    kind = GatheredCorpusRows if isinstance(rows, TokenRows) else CorpusRows
    return kind(rows, content_key, corrections)
