"""Declaring a key of the YAML file, and looking keys up by their dotted paths."""

import copy
import dataclasses
import enum
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any


class OnResume(enum.Enum):
    """What a resume does about a key whose value differs from the checkpoint's."""

    APPLIED = "applied"
    # Applied if the data gives the same batches from its saved position; otherwise `checkpoint.on_mismatch` decides.
    DATA = "data"
    # Applied if it names the same files in another place, and refused otherwise.
    MOVED = "moved"
    # It may be left out, since it has done its work. Any other change is refused.
    START = "start"
    REFUSED = "refused"


def key(default: Any, on_resume: OnResume, description: str, *, inside: Mapping[str, OnResume] | None = None) -> Any:
    """Return the dataclass field for a key.

    Args:
        default: The key's value when it is left out.
        on_resume: What a resume does about a change of the key, or of anything below it.
        description: The key's entry in the manual, in Markdown.
        inside: Exceptions to `on_resume` in a free-form section, by glob pattern. The longest match holds.
    """
    metadata = {"description": description, "on_resume": on_resume, "inside": inside or {}}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def is_section(annotation: Any) -> bool:
    """Return True for a key that holds a fixed set of further keys. A `dict` holds keys that the user names."""
    return dataclasses.is_dataclass(annotation)


def fields_of(section: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return a section's fields by their names."""
    return {field.name: field for field in dataclasses.fields(section)}


def key_paths(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each key of a section and of the sections in it, such as "train" and "train.steps"."""
    for name, field in fields_of(section).items():
        yield prefix + name
        if is_section(field.type):
            yield from key_paths(field.type, f"{prefix}{name}.")


def annotation_at(section: Any, path: Sequence[object]) -> Any:
    """Return the annotation of the key at `path`, or None if the schema has no such key."""
    annotation = section
    for name in path:
        if is_section(annotation):
            field = fields_of(annotation).get(str(name))
            annotation = None if field is None else field.type
        elif typing.get_origin(annotation) is dict:
            annotation = typing.get_args(annotation)[1]
        else:
            return None
    return annotation


def is_text(annotation: Any) -> bool:
    """Return True for a key that holds a string, whether or not it may also be null."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return is_text(typing.get_args(annotation)[0])
    return annotation is str or typing.get_origin(annotation) is typing.Literal


def resume_rule(section: Any, path: str) -> OnResume | None:
    """Return what a resume does about a change at a dotted path, or None if the schema has no such key."""
    name, _, rest = path.partition(".")
    field = fields_of(section).get(name)
    if field is None:
        return None
    if is_section(field.type):
        return resume_rule(field.type, rest)
    exceptions: Mapping[str, OnResume] = field.metadata["inside"]
    matches = [pattern for pattern in exceptions if fnmatchcase(rest, pattern) or fnmatchcase(rest, f"{pattern}.*")]
    return exceptions[max(matches, key=len)] if matches else field.metadata["on_resume"]
