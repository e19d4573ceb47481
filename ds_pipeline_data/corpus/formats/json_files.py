"""JSON files, in which each object is a record."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ...errors import DataError
from .decoding import open_text, read_lines, require_text, require_within_limit
from .record import Record

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_SMALLEST_READ = 2**16
# A literal or an escape that the buffer's end cuts through is reported at its start, which is less than this far back.
_CUT_OFF_MARGIN = 16


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Record]:
    """The records of a file with one object on each line. Blank lines are passed over."""
    with open_text(path, encoding) as file:
        for line in read_lines(file, path):
            if not line.text.strip():
                continue
            try:
                value = json.loads(line.text)
            except json.JSONDecodeError as error:
                raise _not_json(path, line.number, error) from None
            yield _as_record(value, f"{path}, line {line.number}")


def read_json(path: Path, encoding: str | None) -> Iterator[Record]:
    """The records of a file with a list of objects, or with objects one after another."""
    with open_text(path, encoding) as file:
        yield from _IncrementalParser(file, path).records()


class _IncrementalParser:
    """Parses a JSON file an object at a time, where `json.load` would hold all of it.

    It tries to decode the next object from a buffer, and reads more whenever the failure may only be that the buffer
    ends inside the object.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        # Where the unparsed text begins: in the buffer, and in the file.
        self._offset = 0
        self._line = 1
        self._in_list = False

    def records(self) -> Iterator[Record]:
        """The file's objects in order. It may end only between two of them, and outside a list."""
        while True:
            self._skip_to_next_value()
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                if self._may_be_cut_off(error) and self._read_more():
                    continue
                if self._offset == len(self._buffer) and not self._in_list:
                    return
                raise _not_json(self._path, self._line_at(error.pos), error) from None
            yield _as_record(value, f"{self._path}, line {self._line}")
            self._advance_to(end)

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
            bracket = "]" if self._in_list else "["
            if not self._buffer.startswith(bracket, self._offset):
                return
            self._offset += 1
            self._in_list = not self._in_list

    def _may_be_cut_off(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < _CUT_OFF_MARGIN

    def _read_more(self) -> bool:
        """Drop the parsed text from the buffer and extend the rest. Returns False at the end of the file."""
        unparsed = len(self._buffer) - self._offset
        require_within_limit(unparsed, self._path, self._line)
        # Each try parses the record from its start, so doubling keeps the cost of a long one linear.
        block = self._file.read(max(_SMALLEST_READ, unparsed))
        if not block:
            return False
        require_text(block, self._path, self._line_at(len(self._buffer)))
        self._buffer = self._buffer[self._offset :] + block
        self._offset = 0
        return True


def _as_record(value: object, location: str) -> Record:
    if not isinstance(value, dict):
        raise DataError(
            f'{location}: a record must be an object, like {{"text": "..."}}, but this is {json.dumps(value)[:60]}.'
        )
    return Record(value, location)


def _not_json(path: Path, line: int, error: json.JSONDecodeError) -> DataError:
    near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
    return DataError(f"{path}, line {line}: this isn't JSON ({error.msg}, near {near!r}). Mend or remove the record.")
