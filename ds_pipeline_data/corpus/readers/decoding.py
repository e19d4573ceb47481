"""Open a file as text, and find the lines that aren't text in its encoding."""

import contextlib
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from fsspec.core import OpenFile

from ...errors import DataError
from .record import DataFile
from .zstd_files import ZSTD

# fsspec's codec for each suffix. Its `compression="infer"` would take a truncated .zst for a complete one, and would
# read only the first file of a .zip.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": ZSTD, ".zstd": ZSTD}
# A record is held whole, so without a limit a file that lacks line breaks could fill the memory.
MAX_RECORD_CHARACTERS = 2**26

# NUL, and the code points that "surrogateescape" puts in place of bytes that it can't decode.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NAME_THE_ENCODING = "Save the file as UTF-8, or name its encoding, as in `encoding: cp1252` or `encoding: utf-16`."


class Line(NamedTuple):
    """A line of a file with its line break, numbered from 1."""

    number: int
    text: str
    # Why it can't be used, with a remedy.
    fault: str | None = None
    # Whether the file has "\r\n" where `text` ends in "\n". Only a file opened with `keep_line_breaks` shows it.
    is_crlf: bool = False


class _OneFile(NamedTuple):
    """A file system of one file, through which fsspec reads a `RemoteFile` with its retries and its version checks."""

    file: DataFile

    def open(self, _path: str, mode: str) -> Any:
        stored: Any = self.file.open(mode)
        # Some codecs take an empty file for a complete one, but every compressor writes a header.
        if self.file.suffix.lower() in COMPRESSIONS and not stored.peek(1):
            stored.close()
            raise EOFError("it has 0 bytes")
        return stored


@contextlib.contextmanager
def open_text(path: DataFile, encoding: str | None, keep_line_breaks: bool = False) -> Iterator[IO[str]]:
    """Open a file as text in `encoding`, by default UTF-8, and decompress it as its suffix says.

    Bytes that can't be decoded are let through, because the decoder doesn't know their line: pass whatever is read to
    `require_text`. Faults of the disk or the compression that surface inside the block become `DataError`s.
    Every line break is read as "\\n", unless `keep_line_breaks` leaves that to `read_lines`.
    """
    compression = COMPRESSIONS.get(path.suffix.lower())
    decoding = {"encoding": encoding or "utf-8-sig", "errors": "surrogateescape"}
    newline = "" if keep_line_breaks else None
    try:
        with OpenFile(_OneFile(path), str(path), "rt", compression, newline=newline, **decoding) as text:
            yield text
    except UnicodeError as error:
        raise DataError(f"{path} can't be read as {encoding}: {error}. {_NAME_THE_ENCODING}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path} can't be read: {error}. If it was cut short or damaged, copy it again.") from None


def require_text(text: str, path: DataFile, first_line: int) -> None:
    """Raise if `text`, which begins on `first_line` of the file, has a NUL or a byte that couldn't be decoded."""
    found = _first_bad_byte(text)
    if found:
        line = first_line + text.count("\n", 0, found.start())
        raise DataError(f"{path}, line {line}: {_not_text(found)}")


def read_lines(file: IO[str]) -> Iterator[Line]:
    """Yield the lines of a file from `open_text`, also those that aren't text. One that is too long comes empty."""
    texts = iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), "")
    for number, text in enumerate(texts, 1):
        if len(text) > MAX_RECORD_CHARACTERS:
            yield Line(number, "", too_long())
            while text and not text.endswith(("\n", "\r")):
                text = next(texts, "")
            continue
        found = _first_bad_byte(text)
        is_crlf = text.endswith("\r\n")
        if is_crlf or text.endswith("\r"):
            text = text.rstrip("\r\n") + "\n"
        # Files joined with `cat` have a byte-order mark where each of them began.
        yield Line(number, text.removeprefix("\ufeff"), _not_text(found) if found else None, is_crlf)


def too_long() -> str:
    """Return the cause and the remedy for a record of more than `MAX_RECORD_CHARACTERS`."""
    return f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it up."


def _first_bad_byte(text: str) -> re.Match[str] | None:
    # The usual case, and far quicker to rule in than the search.
    if text.isascii() and "\0" not in text:
        return None
    return _NOT_TEXT.search(text)


def _not_text(found: re.Match[str]) -> str:
    return f"the byte 0x{ord(found[0]) & 0xFF:02x} isn't text in the encoding that it is read in. {_NAME_THE_ENCODING}"
