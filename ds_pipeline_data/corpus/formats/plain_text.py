"""Plain text files, as one document or as one for each paragraph or line."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from .decoding import Line, open_text, read_lines, require_text
from .record import Record

# Each chunk is tokenized and assigned to validation by itself, so where the cuts fall decides the stored rows.
_CHUNK_CHARACTERS = 4096
_LEADING_BLANK_LINES = re.compile(r"\s*\n")
_THROUGH_LAST_LINE_BREAK = re.compile(r"(?s).*\S\n(?=\S)")
_THROUGH_LAST_WORD = re.compile(r"(?s).*\S(?= \S)")


def read_text(path: Path, encoding: str | None, documents: str, column: str) -> Iterator[Record]:
    """Records with their text under `column`. `documents` says what one is: the "file", a "paragraph" or a "line"."""
    with open_text(path, encoding) as file:
        if documents == "file":
            yield from _chunks(file, path, column)
        elif documents == "line":
            yield from _single_lines(read_lines(file, path), path, column)
        else:
            yield from _paragraphs(read_lines(file, path), path, column)


def _is_blank(line: Line) -> bool:
    return not line.text.strip()


def _single_lines(lines: Iterable[Line], path: Path, column: str) -> Iterator[Record]:
    for line in lines:
        if not _is_blank(line):
            yield Record({column: line.text.rstrip("\n")}, f"{path}, line {line.number}")


def _paragraphs(lines: Iterable[Line], path: Path, column: str) -> Iterator[Record]:
    for is_blank, group in itertools.groupby(lines, _is_blank):
        if is_blank:
            continue
        paragraph = list(group)
        text = "".join(line.text for line in paragraph)
        yield Record({column: text.rstrip("\n")}, f"{path}, line {paragraph[0].number}")


def _chunks(file: IO[str], path: Path, column: str) -> Iterator[Record]:
    """A whole file of any size as one document, in chunks that join up to it without the blank lines at its ends."""
    buffer = ""
    line = 1  # Where the buffer begins.
    is_first = True
    for block in iter(lambda: file.read(_CHUNK_CHARACTERS), ""):
        require_text(block, path, line + buffer.count("\n"))
        buffer += block
        if is_first:
            blank = _LEADING_BLANK_LINES.match(buffer)
            if blank:
                buffer = buffer[blank.end() :]
                line += blank[0].count("\n")
        # White space at the buffer's end stays in it, since it may turn out to be the file's end.
        while len(buffer.rstrip()) > _CHUNK_CHARACTERS:
            chunk = buffer[: _chunk_length(buffer)]
            yield Record({column: chunk}, f"{path}, line {line}", begins_document=is_first, ends_document=False)
            buffer = buffer[len(chunk) :]
            line += chunk.count("\n")
            is_first = False
    if buffer.strip():
        yield Record({column: buffer.rstrip()}, f"{path}, line {line}", begins_document=is_first, ends_document=True)


def _chunk_length(text: str) -> int:
    """Where to end the first chunk: between lines, or else between words, which is where tokenizers split anyway."""
    head = text[: _CHUNK_CHARACTERS + 1]
    chunk = _THROUGH_LAST_LINE_BREAK.match(head) or _THROUGH_LAST_WORD.match(head)
    if chunk is None:
        return _CHUNK_CHARACTERS
    return chunk.end()
