"""What every format's parser yields."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    """One unit of a file, before any checking: a JSON object, a table's line, or a piece of plain text."""

    # Values by column name.
    fields: dict[str, Any]
    # For error messages, as in "a.jsonl, line 3".
    location: str
    # A long document comes as several records, of which only the first begins it and only the last ends it.
    begins_document: bool = True
    ends_document: bool = True
