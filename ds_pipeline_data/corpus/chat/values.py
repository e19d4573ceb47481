"""Values inside a record, which each file format stores in its own way."""

import json
from typing import Any

from ...errors import DataError


def from_json(value: Any) -> Any:
    """Parse a string as JSON, as a CSV cell needs. Return any other value, or invalid JSON, unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def to_json(value: Any) -> str:
    """Return `value` as JSON, as chat templates print it. Raise `DataError` if JSON can't hold it."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"a value can't be written as JSON ({error}). Store it as a string.") from None


def without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without None values, which Parquet and Arrow fill in for the keys that a record lacks."""
    return {name: value for name, value in fields.items() if value is not None}
