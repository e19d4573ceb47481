"""What every format's parser is asked for, and what it yields."""

from pathlib import Path
from typing import Any, NamedTuple

from ...storage.remote_files import RemoteFile
from .passages import Excerpt

DataFile = Path | RemoteFile


class Columns(NamedTuple):
    """The columns that are wanted. A parser may give more."""

    # A CSV file's header is the line that has these.
    required: tuple[str, ...]
    # Others to give where the file has them. None for all.
    optional: tuple[str, ...] | None = None
    # Whether their values are to be those of row version 1, faults included.
    first_version: bool = False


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
