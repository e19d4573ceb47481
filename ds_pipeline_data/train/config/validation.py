"""Validating plain settings against the schema with pydantic, and putting its findings in the user's terms."""

import copy
import dataclasses
import difflib
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...errors import DataError
from .errors import invalid
from .keys import annotation_at, fields_of, is_section, key_paths
from .other_trainers import advice_for
from .schema import BatchOptions, Config, SourceConfig

# By the type of pydantic's error, with its context in braces.
_REMEDIES = {
    "greater_than": "It must be above {gt:g}",
    "greater_than_equal": "It must be {ge:g} or more",
    "less_than": "It must be below {lt}",
    "less_than_equal": "It must be {le:g} at most",
    "too_short": "Give {min_length} values",
    "too_long": "Give {max_length} values",
    "value_error": "{error}",
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "Give a whole number"),
    **dict.fromkeys(["float_type", "float_parsing", "finite_number"], "Give a finite number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "Give true or false"),
    "list_type": "It must be a list, as in [one, another]",
}
# Other trainers take a name or a path under these sections' names.
_HOW_TO_FILL = {
    "deepspeed": "Write DeepSpeed's settings below it, not the path of a file that has them.",
    "data.pad": "Map fields to numbers, as in {input_ids: 0, labels: -100}.",
    "objective": "Its name goes in objective.type.",
    "eval.generate": "The prompts go in eval.generate.prompts.",
    "model": "A hub name or a folder goes in model.name.",
}


def validated(settings: Any) -> Config:
    """Return the `Config` for settings whose references are resolved. Raises `DataError` for the first wrong key."""
    config: Config = _validated(Config, settings, "")
    for name, spec in config.eval.sets.items():
        options = _validated(BatchOptions, spec.options, f"eval.sets.{name}.options.")
        spec.options = {option: getattr(options, option) for option in spec.options}
    return config


@functools.cache
def _adapter(section: Any) -> TypeAdapter[Any]:
    # In a tuple, because pydantic takes no config for a bare dataclass. The nested dataclasses inherit it.
    return TypeAdapter(tuple[section], config=ConfigDict(extra="forbid", allow_inf_nan=False))


def _validated(section: Any, settings: Any, prefix: str) -> Any:
    settings = copy.deepcopy(settings)
    while True:
        try:
            return _adapter(section).validate_python([settings])[0]
        except ValidationError as error:
            finding = error.errors()[0]
        path = finding["loc"][1:]
        is_unknown = finding["type"] == "unexpected_keyword_argument"
        if finding["input"] is not None or is_unknown or annotation_at(section, path) is None:
            raise _explained(finding, section, path, prefix)
        # A null stands for a key that is left out. That is also how YAML reads a heading with nothing below it.
        del functools.reduce(operator.getitem, path[:-1], settings)[path[-1]]


def _explained(finding: Mapping[str, Any], section: Any, path: Sequence[Any], prefix: str) -> DataError:
    kind = finding["type"]
    value = finding["input"]
    # Past the schema's own keys, pydantic goes on with positions in a list and with the members of a union.
    known = max(depth for depth in range(len(path) + 1) if annotation_at(section, path[:depth]) is not None)
    key = prefix + ".".join(map(str, path[:known]))
    if kind == "unexpected_keyword_argument":
        return _unknown_key(str(path[-1]), annotation_at(section, path[:-1]), f"{key.removesuffix('.')}.".lstrip("."))
    if kind == "invalid_key" or "[key]" in path:
        return DataError(f"a key under {key or 'the top level'} is read by YAML as {value!r}. Put quotes around it.")
    if kind == "string_type":
        return DataError(f"{key} must be text, but YAML reads it as {value!r:.200}. Put quotes around it.")
    if kind in ("dataclass_type", "dict_type"):
        remedy = _HOW_TO_FILL.get(key) or _list_of_keys(annotation_at(section, path))
        return DataError(f"{key} must hold keys and values, not {value!r:.200}. {remedy}")
    if kind == "literal_error":
        choices = finding["ctx"]["expected"].replace("'", "").replace(" or ", ", ")
        return invalid(key, value, f"Use one of {choices}")
    remedy = _REMEDIES[kind].format(**finding.get("ctx", {})) if kind in _REMEDIES else finding["msg"]
    return invalid(key, value, remedy)


def _list_of_keys(annotation: Any) -> str:
    if not is_section(annotation):
        return "Write it as {name: value}."
    return f"The keys there are {', '.join(field.name for field in dataclasses.fields(annotation))}."


def _unknown_key(name: str, section: Any, prefix: str) -> DataError:
    """Return the error for a key that the schema lacks. Another key is suggested only if it is a likely meaning."""
    problem = f"{prefix}{name} isn't a key."
    if "." in name:
        return DataError(f"{problem} In the file, a section's keys go on the lines below its name, indented.")
    advice = advice_for(name)
    if advice is not None:
        return DataError(f"{problem} {advice}")
    every_key = list(key_paths(Config))
    if prefix in ("", "data."):
        every_key += key_paths(SourceConfig, "data.sources.NAME.")
    # The options of an evaluation set are keys of `data` too, so another section's key says nothing there.
    elsewhere = [path for path in every_key if f".{path}".endswith(f".{name}") and section is not BatchOptions]
    # A key that another section has is more likely misplaced than misspelt.
    misspelt = difflib.get_close_matches(name.lower(), fields_of(section), 1, cutoff=0.85 if elsewhere else 0.75)
    if misspelt:
        return DataError(f"{problem} The nearest valid key is {prefix}{misspelt[0]}.")
    if elsewhere:
        return DataError(f"{problem} The nearest valid key is {elsewhere[0]}.")
    return DataError(f"{problem} Leave it out. {_list_of_keys(section)}")
