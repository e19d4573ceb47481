"""From the rows of an Arrow table, wherever it is stored, back to the records that it was made of.

A column of objects has one list of keys for all its rows, and holds a null for each key that an object lacked. A chat
template would write those nulls out, so they are dropped.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..notices import say_once
from .record import Columns, Record

RECORDS_PER_BATCH = 256
# The objects in conversations and tools whose keys are the data's own, and which templates write out in order.
_FREE_OBJECTS = ("arguments", "properties")

_Restore = Callable[[Any], Any]


def wanted_names(names: list[str], columns: Columns) -> list[str]:
    """Return which of a table's columns to read: all if a required one is missing, so that the error can list them."""
    if columns.with_others or not columns.are_among(names):
        return names
    return [name for name in names if name in columns.wanted and name not in columns.ignored]


def table_records(batches: Iterable[Any], label: str, columns: Columns) -> Iterator[Record]:
    """Yield a record for each row of pyarrow's tables or record batches. `label` names their source in messages."""
    number = 0
    for whole in batches:
        wanted = wanted_names(whole.schema.names, columns)
        table = whole.select([index for index, name in enumerate(whole.schema.names) if name in wanted])
        restorers = _restorers(table.schema)
        for start in range(0, table.num_rows, RECORDS_PER_BATCH):
            for row in _rows(table.slice(start, RECORDS_PER_BATCH), restorers):
                number += 1
                location = f"{label}, row {number}"
                yield Record(row, location) if isinstance(row, dict) else Record({}, location, error=row)


def _rows(batch: Any, restorers: dict[str, _Restore]) -> list[dict[str, Any] | str]:
    """Return each row's fields, or in their place why they can't be read."""
    try:
        rows = batch.to_pylist()
        for row in rows:
            for name, restore in restorers.items():
                if row[name] is not None:
                    row[name] = restore(row[name])
        return list(rows)
    except (ValueError, OverflowError, RecursionError) as error:
        if batch.num_rows == 1:
            return [f"a value can't be read ({error}). Fix or remove the record."]
    return [row for index in range(batch.num_rows) for row in _rows(batch.slice(index, 1), restorers)]


def _restorers(fields: Iterable[Any]) -> dict[str, _Restore]:
    """Return a `_restorer` for each field of a schema or a struct that needs one."""
    by_name = {field.name: _restorer(field.type) for field in fields}
    return {name: restore for name, restore in by_name.items() if restore is not None}


def _restorer(arrow_type: Any) -> _Restore | None:
    """Return a function that turns a value of this type into what was written, or None if it is that already."""
    from pyarrow import types

    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(arrow_type):
        _tell_of_free_objects(arrow_type)
        inner = _restorers(arrow_type)
        return lambda value: {key: _apply(inner.get(key), item) for key, item in value.items() if item is not None}
    if types.is_map(arrow_type):
        of_item = _restorer(arrow_type.item_type)
        return lambda pairs: {key: _apply(of_item, item) for key, item in pairs}
    of_element = (
        _restorer(arrow_type.value_type) if types.is_nested(arrow_type) and arrow_type.num_fields == 1 else None
    )
    if of_element is None:
        return None
    return lambda values: [_apply(of_element, value) for value in values]


def _apply(restore: _Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _tell_of_free_objects(struct: Any) -> None:
    from pyarrow import types

    for field in struct:
        if field.name in _FREE_OBJECTS and types.is_struct(field.type):
            say_once(
                logging.WARNING,
                f"A table holds tools' {field.name!r} as a struct, which keeps one order and one type for each key, "
                "and can't tell a null from a missing key. Nulls are left out. To train on exactly what was written, "
                "store them as JSON text.",
            )
