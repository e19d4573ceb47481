"""Take a column's value as text or as a list. A value that is neither raises a `DataError` that says how to fix it."""

import json
import math
import re
from typing import Any

from ...errors import DataError

# How Python and NumPy print a list of messages, which is what pandas writes into a CSV cell.
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': .*\}\]\s*", re.DOTALL)
# How Python prints a string or bytes. It uses double quotes only around an apostrophe.
_PRINTED_STRING = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?=[^"]*')(?:[^"\\\n]|\\.)*+")"""
# NumPy prints no commas, and dots for the middle of a long array.
_PRINTED_VALUE = re.compile(rf"b{_PRINTED_STRING}|\[(?:(?:b?{_PRINTED_STRING}|\.\.\.),?\s*+)*+\]")
_MESSAGES_AS_JSON = re.compile(r'\[\s*\{\s*"(role|content|from|value)"\s*:.*\}\s*\]\s*', re.DOTALL)


def is_missing(value: Any) -> bool:
    """Return True for None, and for the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_in(fields: dict[str, Any], column: str) -> str:
    """Return the text in a record's column."""
    value = fields[column]
    # A whole number has one spelling. A float or a bool, which `isinstance` would let by, may have lost the file's.
    if type(value) not in (str, int):
        raise DataError(f"column {column!r} is {value!r:.60}, not text. Make it a string, or remove the record.")
    refuse_printed_messages(value, column)
    return str(value)


def optional_text_in(fields: dict[str, Any], column: str) -> str:
    """Return the text in a record's column, or an empty string if the record has none there."""
    return "" if is_missing(fields.get(column)) else text_in(fields, column)


def refuse_printed_messages(value: Any, column: str) -> None:
    """Raise if `value` is Python's repr of a list of messages."""
    if isinstance(value, str) and _PRINTED_MESSAGES.fullmatch(value):
        raise DataError(
            f"column {column!r} is {value!r:.60}, which is how Python prints a list of messages, as pandas does in a "
            'CSV file. Save the table with `to_json(path, orient="records", lines=True)` or as Parquet.'
        )


def refuse_whole_column(value: Any, column: str) -> None:
    """Raise if `value` is an object with an entry for each row number, as pandas writes a column by default."""
    if isinstance(value, dict) and value and all(str(key).isdigit() for key in value):
        raise DataError(
            f"column {column!r} is {value!r:.60}, which is how pandas' `to_json` writes a whole column by default. "
            'Save the table as a .jsonl file, with `to_json(path, orient="records", lines=True)`.'
        )


def is_printed_value(text: str) -> bool:
    """Return True if all of `text` is how Python or NumPy prints bytes, or a list of strings."""
    return bool(_PRINTED_VALUE.fullmatch(text))


def spells_messages(text: str) -> bool:
    """Return True if `text` looks like a list of messages written as JSON."""
    return bool(_MESSAGES_AS_JSON.fullmatch(text))


def from_cell(value: Any) -> Any:
    """Return the list that a string spells in JSON, which is how a CSV cell holds one. Other values stay as is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
