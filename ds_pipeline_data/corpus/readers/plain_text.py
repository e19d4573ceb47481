"""Plain text files, as one document or as one for each paragraph or line."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO

from .decoding import Line, open_text, read_lines, require_text
from .passages import MARGIN, Excerpt, excerpt_of, may_cut
from .record import DataFile, Record

# Each chunk is assigned to validation by itself, and streams count chunks. So where the cuts fall decides stored rows.
_CHUNK_CHARACTERS = 4096
_LEADING_BLANK_LINES = re.compile(r"\s*\n")
_THROUGH_LAST_LINE_BREAK = re.compile(r"(?s).*\S\n(?=\S)")
_THROUGH_LAST_WORD = re.compile(r"(?s).*\S(?= \S)")


def read_text(path: DataFile, encoding: str | None, documents: str, column: str) -> Iterator[Record]:
    """Yield records with their text under `column`. A document is the "file", a "paragraph" or a "line"."""
    with open_text(path, encoding) as file:
        if documents == "file":
            yield from _with_passages(_chunks(file, path, column), column)
        elif documents == "line":
            yield from _single_lines(read_lines(file), path, column)
        else:
            yield from _paragraphs(read_lines(file), path, column)


def _is_blank(line: Line) -> bool:
    return line.fault is None and not line.text.strip()


def _single_lines(lines: Iterable[Line], path: DataFile, column: str) -> Iterator[Record]:
    for line in lines:
        if not _is_blank(line):
            yield _document([line], path, column)


def _paragraphs(lines: Iterable[Line], path: DataFile, column: str) -> Iterator[Record]:
    for is_blank, group in itertools.groupby(lines, _is_blank):
        if not is_blank:
            yield _document(list(group), path, column)


def _document(lines: list[Line], path: DataFile, column: str) -> Record:
    for line in lines:
        if line.fault is not None:
            return Record({}, f"{path}, line {line.number}", error=line.fault)
    text = "".join(line.text for line in lines)
    return Record({column: text.rstrip("\n")}, f"{path}, line {lines[0].number}")


def _chunks(file: IO[str], path: DataFile, column: str) -> Iterator[Record]:
    """Yield a file of any size as the chunks of one document, without the blank lines at its ends."""
    buffer = ""
    line = 1  # Where the buffer begins.
    is_first = True
    for block in _blocks(file):
        require_text(block, path, line + buffer.count("\n"))
        buffer += block
        if is_first:
            # Only utf-8-sig, utf-16 and utf-32 take off a byte-order mark themselves.
            buffer = buffer.removeprefix("\ufeff")
            blank = _LEADING_BLANK_LINES.match(buffer)
            if blank:
                buffer = buffer[blank.end() :]
                line += blank[0].count("\n")
        # White space at the buffer's end stays in it, since it may turn out to be the file's end.
        end = len(buffer.rstrip())
        start = 0
        while end - start > _CHUNK_CHARACTERS:
            chunk = _first_chunk(buffer[start : start + _CHUNK_CHARACTERS + 1])
            yield Record({column: chunk}, f"{path}, line {line}", begins_document=is_first, ends_document=False)
            start += len(chunk)
            line += chunk.count("\n")
            is_first = False
        buffer = buffer[start:]
    if buffer.strip():
        yield Record({column: buffer.rstrip()}, f"{path}, line {line}", begins_document=is_first, ends_document=True)


def _blocks(file: IO[str]) -> Iterator[str]:
    """Yield a file's text in blocks. White space is joined to the next block, so a long run is scanned only once."""
    held = []
    for block in iter(lambda: file.read(_CHUNK_CHARACTERS), ""):
        held.append(block)
        if not block.isspace():
            yield "".join(held)
            held = []


def _first_chunk(head: str) -> str:
    """Return the first chunk of `head`, which is one character too long for one. Cut between lines, or else words."""
    chunk = _THROUGH_LAST_LINE_BREAK.match(head) or _THROUGH_LAST_WORD.match(head)
    if chunk is None:
        return head[:_CHUNK_CHARACTERS]
    return chunk[0]


def _with_passages(chunks: Iterable[Record], column: str) -> Iterator[Record]:
    """Yield one document's chunks, each with the passage that decides its tokens. Most have one to themselves."""
    # The chunks of the passage that is being gathered, and those after them that are read but not yet placed.
    gathered: list[Record] = []
    ahead: deque[Record] = deque()
    # The passage's margin, if it has one, and the text of all those chunks.
    text = ""
    start = 0
    stop = 0
    for chunk in chunks:
        ahead.append(chunk)
        text += chunk.fields[column]
        while ahead:
            next_stop = stop + len(ahead[0].fields[column])
            if next_stop + MARGIN > len(text) and not chunk.ends_document:
                break
            gathered.append(ahead.popleft())
            stop = next_stop
            if gathered[-1].ends_document or may_cut(text, stop, stop - start):
                yield from _placed(gathered, excerpt_of(text, start, stop), column)
                gathered = []
                text = text[stop - MARGIN :]
                start = MARGIN
                stop = MARGIN


def _placed(chunks: list[Record], whole: Excerpt, column: str) -> Iterator[Record]:
    """Yield the chunks that make up `whole`, each with its own part of it."""
    start = whole.start
    for chunk in chunks:
        stop = start + len(chunk.fields[column])
        yield chunk._replace(excerpt=Excerpt(whole.passage, start, stop))
        start = stop
