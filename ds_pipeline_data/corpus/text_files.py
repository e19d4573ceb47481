"""Reading text, JSON and CSV files as people save them, a record at a time, with each one's line number."""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..errors import DataError

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_RECORD_CHARACTERS = 2**26
_STRETCH_CHARACTERS = 4096
_HEADER_LINES = 10
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


class Record(NamedTuple):
    fields: dict[str, Any]
    # A file and a line, or a row.
    place: str
    # A long text comes in stretches.
    begins: bool = True
    ends: bool = True


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as binary:
            start = binary.peek(4)[:4]
            marked = next(
                (name for mark, name in (*_MARKS, (codecs.BOM_UTF8, "utf-8-sig")) if start.startswith(mark)), None
            )
            with io.TextIOWrapper(binary, marked or encoding or "utf-8", "surrogateescape") as text:
                yield text
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path} can't be read: {error}. If it was cut short or damaged, copy it again.") from None


def checked(text: str, path: Path, line: int) -> str:
    """`text` begins on `line`."""
    if (not text.isascii() or "\0" in text) and (found := _NOT_TEXT.search(text)):
        raise DataError(
            f"{path}, line {line + text.count(chr(10), 0, found.start())}: the byte 0x{ord(found[0]) & 0xFF:02x} isn't "
            "text in the file's encoding. Save it as UTF-8, or name its encoding, as in `encoding: cp1252`."
        )
    return text


def _too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it "
        "up."
    )


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise _too_long(path, number)
        # Files joined with `cat` have a byte-order mark at each seam.
        yield number, checked(line, path, number).removeprefix("\ufeff")


def read_text(path: Path, encoding: str | None, documents: str, column: str) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        if documents == "file":
            yield from _stretches(file, path, column)
            return
        for blank, group in itertools.groupby(_lines(file, path), lambda line: not line[1].strip()):
            for lines in () if blank else ([line] for line in group) if documents == "line" else [list(group)]:
                yield Record({column: "".join(text for _, text in lines).rstrip("\n")}, f"{path}, line {lines[0][0]}")


def _stretches(file: IO[str], path: Path, column: str) -> Iterator[Record]:
    """One document of any size, without the blank lines at its ends."""
    held, line, begins = "", 1, True
    while more := file.read(_STRETCH_CHARACTERS):
        held += checked(more, path, line + held.count("\n"))
        if begins and (blank := re.match(r"\s*\n", held)):
            held, line = held[blank.end() :], line + blank[0].count("\n")
        while len(held.rstrip()) > _STRETCH_CHARACTERS:
            # Between words, and better between lines, where tokenizers split anyway.
            head = held[: _STRETCH_CHARACTERS + 1]
            cut = re.match(r"(?s).*\S\n(?=\S)", head) or re.match(r"(?s).*\S(?= \S)", head)
            text = held[: cut.end() if cut else _STRETCH_CHARACTERS]
            yield Record({column: text}, f"{path}, line {line}", begins, False)
            held, line, begins = held[len(text) :], line + text.count("\n"), False
    if held.strip():
        yield Record({column: held.rstrip()}, f"{path}, line {line}", begins, True)


def _as_record(value: Any, place: str) -> Record:
    if not isinstance(value, dict):
        raise DataError(
            f'{place}: a record must be an object, like {{"text": "..."}}, but this is {json.dumps(value)[:60]}.'
        )
    return Record(value, place)


def _not_json(path: Path, line: int, error: json.JSONDecodeError) -> DataError:
    near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
    return DataError(f"{path}, line {line}: this isn't JSON ({error.msg}, near {near!r}). Mend or remove the record.")


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        for number, line in _lines(file, path):
            if line.strip():
                try:
                    yield _as_record(json.loads(line), f"{path}, line {number}")
                except json.JSONDecodeError as error:
                    raise _not_json(path, number, error) from None


def read_json(path: Path, encoding: str | None) -> Iterator[Record]:
    """A list of objects, or objects one after another, without holding the whole file."""
    decoder, held, at, line, in_list = json.JSONDecoder(), "", 0, 1, False
    with open_text(path, encoding) as file:
        while True:
            end = _BETWEEN_RECORDS.match(held, at).end()  # type: ignore[union-attr]
            line, at = line + held.count("\n", at, end), end
            if held[at : at + 1] == ("]" if in_list else "["):
                at, in_list = at + 1, not in_list
                continue
            try:
                value, end = decoder.raw_decode(held, at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(held) - error.pos < 16
                if cut_off and len(held) - at > MAX_RECORD_CHARACTERS:
                    raise _too_long(path, line) from None
                if cut_off and (more := file.read(max(2**16, len(held) - at))):
                    held, at = held[at:] + checked(more, path, line + held.count("\n", at)), 0
                    continue
                if at < len(held) or in_list:
                    raise _not_json(path, line + held.count("\n", at, error.pos), error) from None
                return
            yield _as_record(value, f"{path}, line {line}")
            line, at = line + held.count("\n", at, end), end


def read_csv(path: Path, encoding: str | None, columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(path, encoding) as file:
        lines = (text for _, text in _lines(file, path))
        above, names, dialect = _find_header(lines, path, columns)
        rows, line = csv.reader(lines, strict=True, **dialect), above + 1
        try:
            for row in rows:
                cells = [cell.strip() for cell in row]
                if any(cells) and cells[: len(names)] != names:
                    if len(row) < len(names) or any(cells[len(names) :]):
                        raise csv.Error(f"it has {len(row)} fields, and the header has {len(names)}")
                    yield Record(dict(zip(names, row, strict=False)), f"{path}, line {line}")
                line = above + rows.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {line}: this row isn't valid CSV ({error}). Put double quotes around a field that "
                f"holds {dialect['delimiter']!r}, a quote or a line break, and double the quotes inside it."
            ) from None


def _find_header(lines: Iterator[str], path: Path, columns: Sequence[str]) -> tuple[int, list[str], dict[str, Any]]:
    """The first line that has the wanted columns under some delimiter: its number, its names and its dialect."""
    seen = []
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        for delimiter in ",\t;|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            # Spreadsheets change a header's case.
            loosely = {column.casefold(): column for column in columns if column not in names}
            names = [name if name in columns else loosely.get(name.casefold(), name) for name in names]
            if set(columns) <= set(names):
                if twice := [column for column in columns if names.count(column) > 1]:
                    raise DataError(f"{path}, line {number}: the header has {twice[0]!r} twice. Rename one of them.")
                while not names[-1]:
                    names.pop()
                return number, names, {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        seen += [f"line {number} is {line.strip()[:120]!r}"] * bool(line.strip())
    raise DataError(
        f"{path} has no header with the columns {list(columns)}: {seen[0] if seen else 'it is empty'}. "
        "Name the columns that it has with `text`, `prompt` and `completion`, or `messages`."
    )
