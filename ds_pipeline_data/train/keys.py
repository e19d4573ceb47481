"""Checking parsed YAML against the schema's keys, before OmegaConf sees it.

OmegaConf would refuse an unknown key without suggesting the right one, and would turn a value that YAML has misread,
such as `2024_01` or `no`, into text that the user never wrote.
"""

import difflib
import types
import typing
from typing import Any

from ..errors import DataError
from .other_trainers import advice_for
from .schema import Config, is_section, key_paths, key_types


def takes_text(path: str) -> bool:
    """Whether the key at a dotted path holds a string. False if there is no such key."""
    annotation: Any = Config
    for name in path.split("."):
        annotation = _annotation_of(name, annotation)
    return _is_text(annotation)


def check_keys(value: object, annotation: Any = Config, path: str = "") -> None:
    """Raise `DataError` for an unknown key, a section that holds no keys, or text that YAML read as something else.

    It also deletes from `value` each section or collection that is null, which is how YAML reads a heading with
    nothing below it. `annotation` and `path` say where in the schema `value` is.
    """
    if _is_text(annotation) and not isinstance(value, str | None):
        raise DataError(f"{path} must be text, but YAML reads it as {value!r}. Put quotes around it.")
    if annotation == list[str]:
        _check_list_of_text(value, path)
    if not _holds_keys(annotation):
        return
    if not isinstance(value, dict):
        raise DataError(f"{path} must hold keys and values, not {value!r}. {_how_to_fill(path)}")
    prefix = f"{path}." if path else ""
    for name, child in list(value.items()):
        if not isinstance(name, str):
            raise DataError(
                f"the key {prefix}{name} must be text, but YAML reads it as {name!r}. Put quotes around it."
            )
        if is_section(annotation) and name not in key_types(annotation):
            advice = advice_for(name) or f"The nearest valid key is {_nearest_key(name, annotation, prefix)}."
            raise DataError(f"{prefix}{name} isn't a key. {advice}")
        child_annotation = _annotation_of(name, annotation)
        is_collection = _holds_keys(child_annotation) or typing.get_origin(child_annotation) is list
        if child is None and is_collection:
            del value[name]
        else:
            check_keys(child, child_annotation, prefix + name)


def _how_to_fill(section: str) -> str:
    """Other trainers take a name or a path under some of our sections' names."""
    if section == "deepspeed":
        return "Write DeepSpeed's settings below it, not the path of a file that has them."
    if section == "model":
        return "A hub name or a folder goes in model.name."
    return "See docs/yaml.md for its keys."


def _check_list_of_text(value: object, path: str) -> None:
    is_reference = isinstance(value, str) and value.startswith("${")
    if is_reference or value == "???":
        return
    if not isinstance(value, list):
        raise DataError(f"{path} must be a list, not {value!r}. Write it as ['one', 'another'].")
    for item in value:
        if not isinstance(item, str):
            raise DataError(f"{path} must hold text, but YAML reads one item as {item!r}. Put quotes around it.")


def _annotation_of(name: str, parent: Any) -> Any:
    """The annotation of the key `name` inside something annotated as `parent`, or None if it has no such key."""
    if is_section(parent):
        return key_types(parent).get(name)
    if typing.get_origin(parent) is dict:
        return typing.get_args(parent)[1]
    return None


def _holds_keys(annotation: Any) -> bool:
    return is_section(annotation) or typing.get_origin(annotation) is dict


def _is_text(annotation: Any) -> bool:
    """Whether it is `str` or `str | None`."""
    if isinstance(annotation, types.UnionType):
        return typing.get_args(annotation)[0] is str
    return annotation is str


def _nearest_key(name: str, section: type, prefix: str) -> str:
    """What an unknown key was likely meant to be: a misspelt one of its section, or else one in the wrong section."""
    elsewhere = [path for path in key_paths(Config) if path == name or path.endswith(f".{name}")]
    # A key that another section has is more likely misplaced than misspelt.
    misspelt = difflib.get_close_matches(name, key_types(section), 1, cutoff=0.85 if elsewhere else 0.7)
    if misspelt:
        return prefix + misspelt[0]
    if elsewhere:
        return elsewhere[0]
    least_unlike = difflib.get_close_matches(name, key_types(section), 1, cutoff=0)
    return prefix + least_unlike[0]
