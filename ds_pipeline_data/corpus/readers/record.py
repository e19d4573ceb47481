"""What every format's parser is asked for, and what it yields."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.remote_files import RemoteFile
from ..spec import PAIR_COLUMNS, SHAPES, shapes_among
from .passages import Excerpt

DataFile = Path | RemoteFile


class Columns(NamedTuple):
    """The columns that a parser is asked for. It may give more."""

    # They identify a CSV file's header, and the list in a JSON file's outer object. If empty, any shape's columns do.
    required: tuple[str, ...] = ()
    # Others to give where the file has them.
    optional: tuple[str, ...] = ()
    # Those that the caller will drop.
    ignored: tuple[str, ...] = ()
    # Whether a table is to give all its other columns too.
    with_others: bool = False

    @property
    def wanted(self) -> tuple[str, ...]:
        """The names of the columns to give where the file has them."""
        required = self.required or tuple(name for shape in SHAPES.values() for name in shape.columns)
        return required + self.optional

    def are_among(self, names: Collection[str]) -> bool:
        """Return True if `names` has the required columns, or without any, all columns of some shape or of a pair."""
        if self.required:
            return all(column in names for column in self.required)
        return bool(shapes_among(names)) or all(column in names for column in PAIR_COLUMNS)


class Record(NamedTuple):
    """One unit of a file, before any checking: a JSON object, a table's line, or a piece of plain text."""

    # Values by column name.
    fields: dict[str, Any]
    # For error messages, as in "a.jsonl, line 3".
    location: str
    # A long document comes as several records, of which only the first begins it and only the last ends it.
    begins_document: bool = True
    ends_document: bool = True
    # For such a piece: where it lies in the text that decides its tokens.
    excerpt: Excerpt | None = None
    # Why it can't be parsed, with a remedy, where the records after it can. Then it has no fields.
    error: str | None = None
    # How else the file could be read here, with the setting that decides. `on_bad` doesn't skip such a record.
    ambiguity: str | None = None
