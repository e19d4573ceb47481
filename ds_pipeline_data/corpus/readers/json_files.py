"""JSON files, in which each object is a record."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

from ...errors import DataError
from . import decoding
from .decoding import open_text, read_lines, require_text, too_long
from .record import Columns, DataFile, Record

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_SMALLEST_READ = 2**16
# A literal or an escape that the buffer's end cuts through is reported at its start, which is less than this far back.
_CUT_OFF_MARGIN = 16
# Python's own limit depends on how deep its stack is just then, so ranks could differ on whether a record is bad.
_DEEPEST_NESTING = 100
_TOO_DEEP = f"this record is nested more than {_DEEPEST_NESTING} levels deep. Fix or remove the record."


def read_json_lines(path: DataFile, encoding: str | None, _: Columns) -> Iterator[Record]:
    """Yield the records of a file with one object on each line. Blank lines are passed over."""
    with open_text(path, encoding) as file:
        for line in read_lines(file):
            location = f"{path}, line {line.number}"
            if line.fault is not None:
                yield Record({}, location, error=line.fault)
                continue
            if not line.text.strip():
                continue
            try:
                value = json.loads(line.text)
            except (ValueError, RecursionError) as error:
                yield Record({}, location, error=_why_not_parsed(error) + _hint_of_other_layout(line.text))
            else:
                yield _as_record(value, line.text, location)


def read_json(path: DataFile, encoding: str | None, columns: Columns) -> Iterator[Record]:
    """Yield the records of a file with a list of objects, with objects one after another, or with a wrapped list.

    A list is wrapped if the file is one object that is no record itself, as {"data": [...]}. That is held in memory.
    """
    with open_text(path, encoding) as file:
        parser = _IncrementalParser(file, path)
        records = parser.records()
        first = list(itertools.islice(records, 1))
        if first and not parser.in_list and not columns.are_among(first[0].fields):
            first += itertools.islice(records, 1)
            if len(first) == 1:
                yield from _unwrapped(first[0], path, columns)
                return
        yield from first
        yield from records


def _unwrapped(outer: Record, path: DataFile, columns: Columns) -> Iterator[Record]:
    """Yield the records of the one list among the values of `outer` that has any. If none has, yield `outer`."""
    keys = [
        key
        for key, value in outer.fields.items()
        if isinstance(value, list) and any(isinstance(item, dict) and columns.are_among(item) for item in value)
    ]
    if len(keys) > 1:
        raise DataError(
            f"{outer.location}: this object has lists of records under each of {keys}. Save the one to train on as a "
            "file of its own."
        )
    if not keys:
        yield outer
        return
    for number, value in enumerate(outer.fields[keys[0]], 1):
        location = f"{path}, row {number}"
        yield Record(value, location) if isinstance(value, dict) else _not_an_object(json.dumps(value), location)


class _IncrementalParser:
    """Parses a JSON file an object at a time, where `json.load` would hold all of it.

    It tries to decode the next object from a buffer, and reads more whenever the failure may only be that the buffer
    ends inside the object.
    """

    def __init__(self, file: IO[str], path: DataFile) -> None:
        self._file = file
        self._path = path
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        # Where the unparsed text begins: in the buffer, and in the file.
        self._offset = 0
        self._line = 1
        self.in_list = False

    def records(self) -> Iterator[Record]:
        """Yield the file's objects in order. It may end only between two of them, and outside a list."""
        while True:
            self._skip_to_next_value()
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                if self._may_be_cut_off(error) and self._read_more():
                    continue
                if self._offset == len(self._buffer) and not self.in_list:
                    return
                raise self._error(self._line_at(error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise self._error(self._line, error) from None
            yield _as_record(value, self._buffer[self._offset : end], f"{self._path}, line {self._line}")
            self._advance_to(end)

    def _error(self, line: int, error: Exception) -> DataError:
        """Return the error for invalid JSON. It can't be skipped, since nothing shows where the next record begins."""
        remedy = "" if self.in_list else " If each line is a record, `format: jsonl` lets `on_bad` skip this one."
        return DataError(f"{self._path}, line {line}: {_why_not_parsed(error)}{remedy}")

    def _line_at(self, offset: int) -> int:
        return self._line + self._buffer.count("\n", self._offset, offset)

    def _advance_to(self, offset: int) -> None:
        self._line = self._line_at(offset)
        self._offset = offset

    def _skip_to_next_value(self) -> None:
        """Pass over white space, commas, and the brackets of a list around the records."""
        while True:
            gap = _BETWEEN_RECORDS.match(self._buffer, self._offset)
            assert gap is not None, "the pattern matches the empty string"
            self._advance_to(gap.end())
            bracket = "]" if self.in_list else "["
            if not self._buffer.startswith(bracket, self._offset):
                return
            self._offset += 1
            self.in_list = not self.in_list

    def _may_be_cut_off(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < _CUT_OFF_MARGIN

    def _read_more(self) -> bool:
        """Drop the parsed text from the buffer and extend the rest. Returns False at the end of the file."""
        unparsed = len(self._buffer) - self._offset
        if unparsed > decoding.MAX_RECORD_CHARACTERS:
            remedy = "" if self.in_list else " If it wraps a list of records, save that list alone."
            raise DataError(f"{self._path}, line {self._line}: {too_long()}{remedy}") from None
        # Each try parses the record from its start, so doubling keeps the cost of a long one linear.
        block = self._file.read(max(_SMALLEST_READ, unparsed))
        if not block:
            return False
        require_text(block, self._path, self._line_at(len(self._buffer)))
        self._buffer = self._buffer[self._offset :] + block
        self._offset = 0
        return True


def _as_record(value: object, text: str, location: str) -> Record:
    """Return the record for `value`, which is what `text` was parsed as."""
    if not isinstance(value, dict):
        return _not_an_object(text, location)
    if _is_too_deep(value, text):
        return Record({}, location, error=_TOO_DEEP)
    return Record(value, location)


def _not_an_object(text: str, location: str) -> Record:
    shown = " ".join(text[:200].split())[:60]
    error = f'a record must be an object, like {{"text": "..."}}, but this is {shown}.'
    return Record({}, location, error=error + _hint_of_other_layout(text))


def _is_too_deep(record: dict[str, Any], text: str) -> bool:
    # The usual case, which spares a walk through long lists of tokens.
    if text.count("[") + text.count("{") <= _DEEPEST_NESTING:
        return False
    level: list[Any] = [record]
    for _ in range(_DEEPEST_NESTING):
        contents = (value.values() if isinstance(value, dict) else value for value in level)
        level = [value for values in contents for value in values if isinstance(value, dict | list)]
        if not level:
            return False
    return True


def _hint_of_other_layout(text: str) -> str:
    """Return advice if a line looks like part of a list of records, or of a record that has many lines."""
    text = text.strip()
    if text in ("[", "{") or text.startswith("[{") or text.endswith("},"):
        return " If the file is a list of records, or they span lines, set `format: json`."
    return ""


def _why_not_parsed(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"this record has a number of more than {sys.get_int_max_str_digits():,} digits. Put it in quotes."
    near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
    return f"this isn't JSON ({error.msg}, near {near!r}). Fix or remove the record."
