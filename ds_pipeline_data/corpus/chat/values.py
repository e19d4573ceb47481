"""Values inside a record, which each file format stores in its own way."""

import json
from typing import Any

from ...errors import DataError


def from_json(value: Any) -> Any:
    """What a string spells in JSON, as a CSV cell must. Any other value, or a string that isn't JSON, as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def to_json(value: Any) -> str:
    """A value as chat templates print it. Raises `DataError` if JSON can't hold it."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"a value can't be written as JSON ({error}). Store it as a string.") from None


def without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet and Arrow give every record the keys of all the others, with None for those that it lacks."""
    return {name: value for name, value in fields.items() if value is not None}
