"""From records to entries: the wanted columns, checked, and assigned to training or validation."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import DataError
from .chat import Message, parse_messages
from .formats.record import Record
from .spec import CorpusSpec

# Charged to each entry of a window, since it costs memory however short it is.
_ENTRY_OVERHEAD_BYTES = 64


class Entry(NamedTuple):
    """A record that is ready to be tokenized."""

    # One for each of the spec's columns: a string, or for `messages` a conversation.
    values: list[Any]
    # Of the values, in bytes.
    size: int
    # Whether it belongs to the validation part.
    held_out: bool
    # As in the record.
    location: str
    begins_document: bool
    ends_document: bool


def entries(records: Iterable[Record], spec: CorpusSpec) -> Iterator[Entry]:
    """An entry for each record that isn't a blank document. A bad record raises a `DataError` with its location."""
    columns = spec.columns
    for record in records:
        try:
            values = [_column_value(record, column, spec) for column in columns]
            content = _content_bytes(values, spec)
        except DataError as error:
            raise DataError(f"{record.location}: {error}") from None
        # White space in the middle of a long document is part of its text.
        is_whole_document = record.begins_document and record.ends_document
        if is_whole_document and not content.strip(b"\0 \t\r\n"):
            continue
        yield Entry(
            values=values,
            size=len(content),
            held_out=_is_held_out(content, spec.validation),
            location=record.location,
            begins_document=record.begins_document,
            ends_document=record.ends_document,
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
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise DataError("the text has half of a \\u surrogate pair. Mend or remove the record.") from None


def _is_held_out(content: bytes, share: float) -> bool:
    """Decide by a hash of the content alone: the same on any layout, in any file order, and for its duplicates."""
    if not share:
        return False
    draw = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
    return draw < share * 2**64


def windows(stream: Iterable[Entry], window_bytes: int) -> Iterator[list[Entry]]:
    """Consecutive entries in lists of about `window_bytes`, none empty: as much as is tokenized in one call.

    A stream's rows and its saved state both depend on where the windows end.
    """
    window: list[Entry] = []
    size = 0
    for entry in stream:
        window.append(entry)
        size += entry.size + _ENTRY_OVERHEAD_BYTES
        if size >= window_bytes:
            yield window
            window = []
            size = 0
    if window:
        yield window
