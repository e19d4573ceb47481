"""A corpus's rows, which become those of an earlier row version if a run that began on them is resumed."""

from collections.abc import Callable, Sized
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from .rows import TokenRow, TokenRows


class Parts(NamedTuple):
    """A corpus's datasets under one row version."""

    train: Dataset[TokenRow]
    validation: Dataset[TokenRow] | None


class RowVersions:
    """What a corpus's two datasets share, so that they change together.

    Args:
        version: The one that was opened.
        parts: Its datasets.
        open_version: Opens another; None if the user has chosen the version.
    """

    def __init__(self, version: int, parts: Parts, open_version: Callable[[int], Parts] | None) -> None:
        self.version = version
        self._default = version
        self._opened = {version: parts}
        self._open_version = open_version

    def __getstate__(self) -> dict[str, object]:
        # A worker only reads.
        return {**vars(self), "_open_version": None}

    @property
    def parts(self) -> Parts:
        return self._opened[self.version]

    def keep_to(self, version: int | None) -> None:
        """Go to a version, or with None to the one that was opened. It stays where it is if it may not change."""
        version = version or self._default
        if version not in self._opened and self._open_version is not None:
            self._opened[version] = self._open_version(version)
        if version in self._opened:
            self.version = version


class CorpusRows(Dataset[TokenRow]):
    """One part of a prepared corpus. `wrap` records its `row_version`, and calls `keep_to_row_version` to resume."""

    # See `regroup=` of `wrap`.
    rows_are_stored = True

    def __init__(self, versions: RowVersions, held_out: bool) -> None:
        self._versions = versions
        self._held_out = held_out

    @property
    def rows(self) -> Dataset[TokenRow]:
        """The dataset that it stands for just now."""
        parts = self._versions.parts
        rows = parts.validation if self._held_out else parts.train
        assert rows is not None, "a part that is empty is refused when it is opened"
        return rows

    @property
    def row_version(self) -> int:
        return self._versions.version

    def keep_to_row_version(self, version: int | None) -> None:
        self._versions.keep_to(version)

    def __len__(self) -> int:
        assert isinstance(self.rows, Sized)
        return len(self.rows)

    def __getitem__(self, row: int) -> TokenRow:
        return self.rows[row]


class GatheredCorpusRows(CorpusRows):
    """For rows that `wrap` can read a whole step at a time."""

    rows_are_stored = True

    def gather_rows(self, rows: NDArray[np.int64], field: str) -> NDArray[np.int64] | None:
        """As `TokenRows.gather_rows`."""
        return self.rows.gather_rows(rows, field) if isinstance(self.rows, TokenRows) else None


def rows_of(versions: RowVersions, held_out: bool) -> CorpusRows:
    """The dataset for the training part, or for the validation part."""
    rows = CorpusRows(versions, held_out)
    return GatheredCorpusRows(versions, held_out) if isinstance(rows.rows, TokenRows) else rows
