"""CSV and TSV files as spreadsheets save them: with any common delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...errors import DataError
from ..spec import shapes_among
from .decoding import MAX_RECORD_CHARACTERS, Line, open_text, read_lines
from .record import Columns, DataFile, Record

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 10
_COLUMN_SETTINGS = "`text`, `prompt` and `completion`, or `messages`"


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
    # Whether it has quotes, which shows that whatever wrote the file quotes cells.
    is_quoted: bool
    # Whether it ends in "\r\n".
    is_crlf: bool


def read_csv(path: DataFile, encoding: str | None, quoting: str | None, columns: Columns) -> Iterator[Record]:
    """Yield the records below the header that has the required columns. Every cell stays text, as it is written."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(path, encoding, keep_line_breaks=True) as file:
        lines = read_lines(file)
        header = _find_header(lines, path, columns)
        # Spreadsheets and pandas quote the cells of a TSV file. Most other programs don't, and their quotes are text.
        may_be_unquoted = quoting is None and header.delimiter == "\t" and not header.is_quoted
        # The lines that the parser has taken for the current row. A quoted cell may span several.
        row_lines: list[Line] = []
        parser = csv.reader(
            _texts(lines, row_lines, path),
            strict=True,
            delimiter=header.delimiter,
            skipinitialspace=header.space_after_delimiter,
            quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        )
        try:
            for cells in parser:
                faulty = next((line for line in row_lines if line.fault is not None), None)
                if faulty is not None:
                    yield Record({}, f"{path}, line {faulty.number}", error=faulty.fault)
                elif _holds_data(cells, header):
                    record = _as_record(cells, header, columns, f"{path}, line {row_lines[0].number}")
                    if may_be_unquoted and _quotes_may_be_text(cells, row_lines, header):
                        record = record._replace(ambiguity=_ask_for_quoting(row_lines))
                    yield record
                row_lines.clear()
        except csv.Error as error:
            # After a stray quote nothing shows where the next row begins, so this one can't be skipped.
            raise DataError(f"{path}, line {row_lines[0].number}: {_not_csv(str(error), header)}") from None


def _texts(lines: Iterator[Line], taken: list[Line], path: DataFile) -> Iterator[str]:
    """Yield the text of each line, and append the line to `taken`."""
    for line in lines:
        # Without its text, nothing shows whether it opens a quote.
        if line.fault is not None and not line.text:
            raise DataError(f"{path}, line {line.number}: {line.fault}")
        taken.append(line)
        yield line.text


def _holds_data(cells: list[str], header: _Header) -> bool:
    """Return False for a blank row, and for a repeat of the header."""
    stripped = [cell.strip() for cell in cells]
    return any(stripped) and stripped[: len(header.names)] not in (header.names, header.repeated)


def _has_width(cells: list[str], width: int) -> bool:
    """Return True if a row has `width` cells, apart from the blank ones that spreadsheets add at its end."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _as_record(cells: list[str], header: _Header, columns: Columns, location: str) -> Record:
    width = len(header.names)
    if not _has_width(cells, width):
        return Record({}, location, error=_not_csv(f"it has {len(cells)} fields, and the header has {width}", header))
    # An empty cell is the only way in which a row can lack a column.
    fields = {
        name: cell
        for name, cell in zip(header.names, cells, strict=False)
        if cell or name in columns.required or name not in columns.optional
    }
    return Record(fields, location)


def _quotes_may_be_text(cells: list[str], lines: list[Line], header: _Header) -> bool:
    """Return True if the lines of a TSV row would be other valid rows, were their quotes taken as text."""
    as_typed = [line.text.rstrip("\n").split("\t") for line in lines if line.text.strip()]
    if not all(_has_width(row, len(header.names)) for row in as_typed):
        return False
    if len(lines) > 1:
        # Excel and Python's csv module end a row with "\r\n", and leave a "\n" inside a cell as it is.
        breaks_are_in_cells = header.is_crlf and lines[-1].is_crlf and not any(line.is_crlf for line in lines[:-1])
        return not breaks_are_in_cells
    # Doubled quotes inside a cell are the mark of a writer that quotes. So is "" for an empty cell.
    return any(
        typed.lstrip(" ").startswith('"') and cell and '"' not in cell
        for typed, cell in zip(as_typed[0], cells, strict=False)
    )


def _ask_for_quoting(lines: list[Line]) -> str:
    effect = "enclose a cell" if len(lines) == 1 else f"join lines {lines[0].number} to {lines[-1].number} into one row"
    return (
        f"the double quotes in {lines[0].text.strip()!r:.80} may be text, or may {effect}. Set `quoting: none` if "
        "they are text, or `quoting: csv` if a spreadsheet, pandas or Python's csv module wrote the file."
    )


def _not_csv(finding: str, header: _Header) -> str:
    return (
        f"this row isn't valid CSV ({finding}). Put double quotes around a field that holds {header.delimiter!r}, a "
        "quote or a line break, and double the quotes inside it. If all quotes in the file are text, set "
        "`quoting: none`."
    )


def _find_header(lines: Iterator[Line], path: DataFile, columns: Columns) -> _Header:
    """Consume `lines` through the first that has the required columns under some delimiter, and return it."""
    # A header of one column fits every delimiter.
    delimiters = "\t" + _DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS
    # The earlier lines that could be a header, by their delimiter and their width.
    possible_headers: dict[tuple[str, int], Line] = {}
    first_text = None
    for line in itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER):
        if line.fault is not None:
            raise DataError(f"{path}, line {line.number}: {line.fault}")
        for delimiter in dict.fromkeys(delimiters):
            cells = [cell.strip() for cell in next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))]
            names = _column_names(cells, columns.wanted + columns.ignored)
            if columns.are_among(names):
                _check_header(names, columns, possible_headers.get((delimiter, len(cells))), line, path)
                while names and not names[-1]:
                    names.pop()
                has_spaces = f"{delimiter} " in line.text
                is_quoted = '"' in line.text
                return _Header(line.number, names, cells[: len(names)], delimiter, has_spaces, is_quoted, line.is_crlf)
            if len(cells) > 1 and all(cells[1:]):
                possible_headers.setdefault((delimiter, len(cells)), line)
        if first_text is None and line.text.strip():
            first_text = f"line {line.number} is {line.text.strip()[:120]!r}"
    if first_text is None:
        raise DataError(f"{path} has no header and no rows. Make it again, or leave it out.")
    missing = list(columns.required) or "of any `shape`"
    raise DataError(
        f"{path} has no header with the columns {missing}: {first_text}. Name the columns that it has with "
        f"{_COLUMN_SETTINGS}."
    )


def _check_header(names: list[str], columns: Columns, full_line_above: Line | None, line: Line, path: DataFile) -> None:
    """Raise if a header has a wanted column twice, or may be a row of data in which one cell is a word like "text"."""
    for column in columns.wanted:
        if names.count(column) > 1:
            raise DataError(f"{path}, line {line.number}: the header has {column!r} twice. Rename one of them.")
    if not columns.required and sum(name in columns.wanted for name in names) == 1 and full_line_above is not None:
        raise DataError(
            f"{path}: the header may be line {full_line_above.number}, {full_line_above.text.strip()!r:.80}, or line "
            f"{line.number}, {line.text.strip()!r:.80}. If it is the second, set `shape: {shapes_among(names)[0]}`. "
            f"Otherwise name the columns with {_COLUMN_SETTINGS}."
        )


def _column_names(cells: list[str], wanted: Sequence[str]) -> list[str]:
    """Return a line's cells as column names. Spreadsheets change their case, so a missing one matches in any case."""
    missing = {column.casefold(): column for column in wanted if column not in cells}
    return [cell if cell in wanted else missing.get(cell.casefold(), cell) for cell in cells]
