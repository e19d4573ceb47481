"""From a file's bytes to text, as people save it: compressed or not, in any encoding, with any line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ...errors import DataError
from .record import DataFile
from .zstd_files import open_zstd

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": open_zstd,
    ".zstd": open_zstd,
}
# A record is held whole, so without a limit a file that lacks line breaks could fill the memory.
MAX_RECORD_CHARACTERS = 2**26

# UTF-32 comes first, because its mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# NUL, and the code points that "surrogateescape" puts in place of bytes that it can't decode.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Line(NamedTuple):
    """A line of a file with its line break, numbered from 1."""

    number: int
    text: str
    # Why it can't be used, with a remedy.
    fault: str | None = None


@contextlib.contextmanager
def open_text(path: DataFile, encoding: str | None) -> Iterator[IO[str]]:
    """Open a file as text. Its byte-order mark decides the encoding, else `encoding`, else UTF-8.

    Bytes that can't be decoded are let through, because the decoder doesn't know their line: pass whatever is read to
    `require_text`. Faults of the disk or the compression that surface inside the block become `DataError`s.
    """
    decompress = DECOMPRESSORS.get(path.suffix.lower(), contextlib.nullcontext)
    try:
        with path.open("rb") as stored, decompress(stored) as binary:
            encoding = _marked_encoding(binary.peek(4)) or encoding or "utf-8"
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as text:
                yield text
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path} can't be read: {error}. If it was cut short or damaged, copy it again.") from None


def _marked_encoding(first_bytes: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if first_bytes.startswith(mark):
            return encoding
    return None


def require_text(text: str, path: DataFile, first_line: int) -> None:
    """Raise if `text`, which begins on `first_line` of the file, has a NUL or a byte that couldn't be decoded."""
    found = _first_bad_byte(text)
    if found:
        line = first_line + text.count("\n", 0, found.start())
        raise DataError(f"{path}, line {line}: {_not_text(found)}")


def require_within_limit(characters: int, path: DataFile, line: int) -> None:
    """Raise if the record that begins on `line` has more characters than a record may."""
    if characters > MAX_RECORD_CHARACTERS:
        raise DataError(f"{path}, line {line}: {_too_long()}") from None


def read_lines(file: IO[str]) -> Iterator[Line]:
    """The lines of a file from `open_text`, also those that aren't text. One that is too long comes empty."""
    texts = iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), "")
    for number, text in enumerate(texts, 1):
        if len(text) > MAX_RECORD_CHARACTERS:
            yield Line(number, "", _too_long())
            while text and not text.endswith("\n"):
                text = next(texts, "")
            continue
        found = _first_bad_byte(text)
        # Files joined with `cat` have a byte-order mark where each of them began.
        yield Line(number, text.removeprefix("\ufeff"), _not_text(found) if found else None)


def _first_bad_byte(text: str) -> re.Match[str] | None:
    # The usual case, and far quicker to rule in than the search.
    if text.isascii() and "\0" not in text:
        return None
    return _NOT_TEXT.search(text)


def _not_text(found: re.Match[str]) -> str:
    return (
        f"the byte 0x{ord(found[0]) & 0xFF:02x} isn't text in the file's encoding. Save it as UTF-8, or name its "
        "encoding, as in `encoding: cp1252`."
    )


def _too_long() -> str:
    return f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it up."
