"""Finding the field that a key, a position or a dotted path names."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import DataError
from ..structure import children, describe, is_array

Field = str | int
Selector = Field | Callable[[Any], Any] | tuple[Field | Callable[[Any], Any], ...] | list[Any]

_MISSING = object()


def check_selector(selector: Any, option: str) -> None:
    several = isinstance(selector, tuple | list)
    for one in selector if several else [selector]:
        if isinstance(one, bool) or not (isinstance(one, str | int) or callable(one)):
            raise DataError(f"{option}={selector!r}: {one!r} isn't a key, a position, a dotted path or a function.")
    if several and not selector:
        raise DataError(f"{option}={selector!r} selects nothing. Name at least one field.")


def find(batch: Any, field: Field, role: str) -> Any:
    if type(batch) is dict and field in batch:
        return batch[field]
    value = _follow(batch, field)
    if value is _MISSING:
        raise DataError(f"{role}= names {field!r}, which the batch lacks. Choose among its fields:{describe(batch)}")
    return value


def _follow(value: Any, path: Field) -> Any:
    found = _child(value, path)
    if found is not _MISSING or not isinstance(path, str):
        return found
    # The longest literal key wins at each level.
    head = path
    while "." in head:
        head = head.rpartition(".")[0]
        if (inner := _child(value, head)) is not _MISSING:
            if (found := _follow(inner, path[len(head) + 1 :])) is not _MISSING:
                return found
    return _MISSING


def _child(value: Any, name: Field) -> Any:
    number = name if isinstance(name, int) else int(name) if name.removeprefix("-").isdecimal() else None
    if isinstance(value, Mapping):
        return next((value[key] for key in (name, number) if key is not None and key in value), _MISSING)
    if number is not None:
        held = value if isinstance(value, list | tuple) else list((children(value) or {}).values())
        return held[number] if -len(held) <= number < len(held) else _MISSING
    if is_array(value) or callable(attribute := getattr(value, str(name), _MISSING)):
        return _MISSING
    return attribute
