"""CSV and TSV files as spreadsheets save them: with any common delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...errors import DataError
from .decoding import MAX_RECORD_CHARACTERS, Line, open_text, read_lines
from .record import Columns, DataFile, Record

# In the message for a file whose header lacks the required columns, which others may therefore be tried on.
_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 10


class MissingHeaderError(DataError):
    """No line of a CSV file has the columns that were asked for."""


@dataclass(frozen=True)
class _Header:
    """A file's column names, and the dialect that their line shows it to have."""

    line: int
    # With the wanted columns spelt as they were asked for.
    names: list[str]
    # The cells by which it is known when it comes again, as in files joined with `cat`.
    repeated: list[str]
    delimiter: str
    # Only then is a space at the start of a cell layout, and not part of its text.
    space_after_delimiter: bool


def read_csv(path: DataFile, encoding: str | None, columns: Columns) -> Iterator[Record]:
    """The records below the header that has the required columns. Every cell stays text, exactly as it is written."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(path, encoding) as file:
        lines = read_lines(file)
        header = _find_header(lines, path, columns)
        # Of the lines that the parser has taken for the current row.
        faults: list[Line] = []
        parser = csv.reader(
            _texts(lines, faults, path),
            strict=True,
            delimiter=header.delimiter,
            skipinitialspace=header.space_after_delimiter,
        )
        # A quoted cell may span lines, and a record is reported at its first.
        first_line = header.line + 1
        try:
            for cells in parser:
                if faults:
                    yield Record({}, f"{path}, line {faults[0].number}", error=faults[0].fault)
                    faults.clear()
                elif _holds_data(cells, header):
                    yield _as_record(cells, header, columns, f"{path}, line {first_line}")
                first_line = header.line + parser.line_num + 1
        except csv.Error as error:
            # After a stray quote nothing shows where the next row begins, so this one can't be skipped.
            raise DataError(f"{path}, line {first_line}: {_not_csv(str(error), header)}") from None


def _texts(lines: Iterator[Line], faults: list[Line], path: DataFile) -> Iterator[str]:
    """The lines' texts. Those that have a fault are also added to `faults`."""
    for line in lines:
        if line.fault is not None:
            # Without its text, nothing shows whether it opens a quote.
            if not line.text:
                raise DataError(f"{path}, line {line.number}: {line.fault}")
            faults.append(line)
        yield line.text


def _holds_data(cells: list[str], header: _Header) -> bool:
    """False for a blank line, and for the header again."""
    stripped = [cell.strip() for cell in cells]
    return any(stripped) and stripped[: len(header.names)] not in (header.names, header.repeated)


def _as_record(cells: list[str], header: _Header, columns: Columns, location: str) -> Record:
    width = len(header.names)
    # Spreadsheets add blank cells at the end, which do no harm.
    if len(cells) < width or any(map(str.strip, cells[width:])):
        return Record({}, location, error=_not_csv(f"it has {len(cells)} fields, and the header has {width}", header))
    fields = dict(zip(header.names, cells, strict=False))
    for name in columns.optional or ():
        # An empty cell is the only way in which a row can lack a column.
        if fields.get(name) == "" and name not in columns.required:
            del fields[name]
    return Record(fields, location)


def _not_csv(finding: str, header: _Header) -> str:
    return (
        f"this row isn't valid CSV ({finding}). Put double quotes around a field that holds {header.delimiter!r}, a "
        "quote or a line break, and double the quotes inside it."
    )


def _find_header(lines: Iterator[Line], path: DataFile, columns: Columns) -> _Header:
    """Consume `lines` through the first that has all required columns under some delimiter."""
    wanted = columns.required
    delimiters = _DELIMITERS
    if not columns.first_version:
        wanted += columns.optional or ()
        # A header of one column fits every delimiter.
        if ".tsv" in path.name.lower():
            delimiters = "\t" + _DELIMITERS
    # While a shape is being recognised, a cell like "text" in a row of data must not pass for the header.
    is_guess = columns.optional is None and len(columns.required) == 1
    full_widths: set[tuple[str, int]] = set()
    first_text = None
    for line in itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER):
        if line.fault is not None:
            raise DataError(f"{path}, line {line.number}: {line.fault}")
        for delimiter in delimiters:
            cells = [cell.strip() for cell in next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))]
            names = _column_names(cells, wanted)
            is_below_a_header = is_guess and (delimiter, len(cells)) in full_widths
            if len(cells) > 1 and all(cells[1:]):
                full_widths.add((delimiter, len(cells)))
            if is_below_a_header or not set(columns.required) <= set(names):
                continue
            for column in wanted:
                if names.count(column) > 1:
                    raise DataError(f"{path}, line {line.number}: the header has {column!r} twice. Rename one of them.")
            while names and not names[-1]:
                names.pop()
            repeated = names if columns.first_version else cells[: len(names)]
            return _Header(line.number, names, repeated, delimiter, space_after_delimiter=f"{delimiter} " in line.text)
        if first_text is None and line.text.strip():
            first_text = f"line {line.number} is {line.text.strip()[:120]!r}"
    raise MissingHeaderError(
        f"{path} has no header with the columns {list(columns.required)}: {first_text or 'it is empty'}. "
        "Name the columns that it has with `text`, `prompt` and `completion`, or `messages`."
    )


def _column_names(cells: list[str], wanted: Sequence[str]) -> list[str]:
    """A line read as a header. Spreadsheets change a header's case, so a missing column is matched in any case."""
    missing = {column.casefold(): column for column in wanted if column not in cells}
    return [cell if cell in wanted else missing.get(cell.casefold(), cell) for cell in cells]
