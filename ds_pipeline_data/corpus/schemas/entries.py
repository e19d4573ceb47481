"""From records to entries: their content, checked, and assigned to training or validation."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ...errors import DataError
from ..omissions import Omissions
from ..readers.record import Record
from .contents import Content, Conversation, Message, Pair, Preference, Text
from .record_contents import ContentReader
from .token_values import numbers_in

# Charged to each entry of a window, since it costs memory however short it is.
_ENTRY_OVERHEAD_BYTES = 64


class Entry(NamedTuple):
    """A record that is ready to be tokenized."""

    content: Content
    # Of the content, in bytes.
    size: int
    # Whether it belongs to the validation part.
    held_out: bool
    # As in the record.
    location: str
    # The earlier rules that are known to have made another example of it.
    misread_under: tuple[str, ...] = ()
    # By column, if the spec has `token_values`.
    numbers: dict[str, NDArray[Any]] | None = None


def entries(records: Iterable[Record], reader: ContentReader, held_out: float, omissions: Omissions) -> Iterator[Entry]:
    """Yield an entry for each record that is neither bad nor blank. `held_out` is the validation part's share."""
    for record in records:
        if record.ambiguity is not None:
            raise DataError(f"{record.location}: {record.ambiguity}")
        try:
            if record.error is not None:
                raise DataError(record.error)
            content = reader.content_of(record)
            as_bytes = _as_bytes(content, reader.separator)
            numbers = None if reader.value_type is None else numbers_in(record.fields, reader.value_type)
        except DataError as error:
            omissions.found_bad(record.location, str(error))
            continue
        omissions.found_unread(reader.unread_columns(record, content))
        # White space in the middle of a long document is part of its text.
        is_whole_document = record.begins_document and record.ends_document
        if is_whole_document and not as_bytes.strip(b"\0 \t\r\n"):
            omissions.blank.add(record.location)
            continue
        misread_under = reader.misread_under(record, content)
        size = len(as_bytes) + sum(array.nbytes for array in (numbers or {}).values())
        identity = content.prompt.encode() if isinstance(content, Preference) else as_bytes
        yield Entry(content, size, is_held_out(identity, held_out), record.location, misread_under, numbers)


def _as_bytes(content: Content, separator: str) -> bytes:
    """Return `content` as bytes, in a form that depends neither on the file's format nor on the settings."""
    if isinstance(content, Preference):
        return _as_bytes(content.chosen, separator) + _as_bytes(content.rejected, separator)
    if isinstance(content, Text):
        text = content.text
    elif isinstance(content, Pair):
        text = f"{content.prompt.removesuffix(separator)}\0{content.completion}"
    elif isinstance(content, Conversation):
        # Tools count too, since they may be most of its size.
        parts = [list(map(_in_one_order, content.messages)), *filter(None, [content.tools])]
        text = json.dumps(parts, ensure_ascii=False, default=str)
    else:
        text = " ".join(map(str, content.tokens.tolist()))
    return encoded(text)


def _in_one_order(message: Message) -> Message:
    return {name: message[name] for name in sorted(message, key=lambda name: (name != "role", name != "content", name))}


def encoded(text: str) -> bytes:
    """Return `text` as UTF-8. Raise `DataError` if it has a lone surrogate, which no tokenizer would take."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise DataError("the text has half of a \\u surrogate pair. Fix or remove the record.") from None


def is_held_out(content: bytes, share: float) -> bool:
    """Return True if `content` is for validation. Its hash decides, so file order doesn't, and duplicates agree."""
    if not share:
        return False
    draw = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
    return draw < share * 2**64


def windows(stream: Iterable[Entry], window_bytes: int) -> Iterator[list[Entry]]:
    """Yield consecutive entries in lists of about `window_bytes`, none empty: as much as is tokenized in one call.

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
