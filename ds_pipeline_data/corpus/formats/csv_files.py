"""CSV and TSV files as spreadsheets save them: with any common delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import DataError
from .decoding import MAX_RECORD_CHARACTERS, Line, open_text, read_lines
from .record import Record

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 10


@dataclass(frozen=True)
class _Header:
    """A file's column names, and the dialect that their line shows it to have."""

    line: int
    names: list[str]
    delimiter: str
    # Only then is a space at the start of a cell layout, and not part of its text.
    space_after_delimiter: bool


def read_csv(path: Path, encoding: str | None, columns: Sequence[str]) -> Iterator[Record]:
    """The records below the header that has `columns`. Every cell stays text, exactly as it is written."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(path, encoding) as file:
        lines = read_lines(file, path)
        header = _find_header(lines, path, columns)
        parser = csv.reader(
            (line.text for line in lines),
            strict=True,
            delimiter=header.delimiter,
            skipinitialspace=header.space_after_delimiter,
        )
        # A quoted cell may span lines, and a record is reported at its first.
        first_line = header.line + 1
        try:
            for cells in parser:
                if _holds_data(cells, header):
                    _require_width(cells, header)
                    yield Record(dict(zip(header.names, cells, strict=False)), f"{path}, line {first_line}")
                first_line = header.line + parser.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {first_line}: this row isn't valid CSV ({error}). Put double quotes around a field that "
                f"holds {header.delimiter!r}, a quote or a line break, and double the quotes inside it."
            ) from None


def _holds_data(cells: list[str], header: _Header) -> bool:
    """False for a blank line, and for the header again, as in files joined with `cat`."""
    stripped = [cell.strip() for cell in cells]
    return any(stripped) and stripped[: len(header.names)] != header.names


def _require_width(cells: list[str], header: _Header) -> None:
    """Raise unless there is a cell for each name. Spreadsheets add blank cells at the end, which do no harm."""
    width = len(header.names)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise csv.Error(f"it has {len(cells)} fields, and the header has {width}")


def _find_header(lines: Iterator[Line], path: Path, columns: Sequence[str]) -> _Header:
    """Consume `lines` through the first that has all of `columns` under some delimiter."""
    first_text = None
    for line in itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER):
        for delimiter in _DELIMITERS:
            names = _column_names(line.text, delimiter, columns)
            if not set(columns) <= set(names):
                continue
            for column in columns:
                if names.count(column) > 1:
                    raise DataError(f"{path}, line {line.number}: the header has {column!r} twice. Rename one of them.")
            while not names[-1]:
                names.pop()
            return _Header(line.number, names, delimiter, space_after_delimiter=f"{delimiter} " in line.text)
        if first_text is None and line.text.strip():
            first_text = f"line {line.number} is {line.text.strip()[:120]!r}"
    raise DataError(
        f"{path} has no header with the columns {list(columns)}: {first_text or 'it is empty'}. "
        "Name the columns that it has with `text`, `prompt` and `completion`, or `messages`."
    )


def _column_names(text: str, delimiter: str, columns: Sequence[str]) -> list[str]:
    """A line read as a header. Spreadsheets change a header's case, so a missing column is matched in any case."""
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    names = [cell.strip() for cell in cells]
    missing = {column.casefold(): column for column in columns if column not in names}
    for index, name in enumerate(names):
        if name not in columns:
            names[index] = missing.get(name.casefold(), name)
    return names
