"""From records to entries: the wanted columns, checked, and assigned to training or validation."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...errors import DataError
from ..entries import Entry, encoded, is_held_out
from ..formats.record import Record
from ..spec import CorpusSpec
from .chat import Message, parse_messages


class Values(NamedTuple):
    """An entry's content."""

    # One for each of the spec's columns: a string, or for `messages` a conversation.
    values: list[Any]
    # As in the record.
    begins_document: bool
    ends_document: bool


def entries(records: Iterable[Record], spec: CorpusSpec) -> Iterator[Entry]:
    """An entry for each record that isn't a blank document. A bad record raises a `DataError` with its location."""
    columns = spec.columns
    for record in records:
        try:
            if record.error is not None:
                raise DataError(record.error)
            values = [_column_value(record, column, spec) for column in columns]
            content = _content_bytes(values, spec)
        except DataError as error:
            raise DataError(f"{record.location}: {error}") from None
        # White space in the middle of a long document is part of its text.
        is_whole_document = record.begins_document and record.ends_document
        if is_whole_document and not content.strip(b"\0 \t\r\n"):
            continue
        held_out = is_held_out(content, spec.validation)
        yield Entry(
            Values(values, record.begins_document, record.ends_document), len(content), held_out, record.location
        )


def _column_value(record: Record, column: str, spec: CorpusSpec) -> str | list[Message]:
    """One column of a record, as text or as a conversation."""
    if column not in record.fields:
        raise DataError(
            f"there is no column {column!r}, only {list(record.fields)}. Name the ones to use with `text`, "
            "`prompt` and `completion`, or `messages`."
        )
    value = record.fields[column]
    if spec.messages is not None:
        return parse_messages(value)
    # A whole number has one spelling. A float or a bool, which `isinstance` would let by, may have lost the file's.
    if type(value) not in (str, int):
        raise DataError(f"column {column!r} is {value!r:.60}, not text. Make it a string, or remove the record.")
    return str(value)


def _content_bytes(values: list[Any], spec: CorpusSpec) -> bytes:
    """The values in a form that doesn't depend on the file's format."""
    if spec.messages:
        text = json.dumps(values, ensure_ascii=False, default=str)
    else:
        text = "\0".join(values)
    return encoded(text)
