"""Reading a YAML file and `key=value` overrides into a typed config."""

import codecs
import dataclasses
import difflib
import io
import os
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import DataError
from .schema import Config
from .validation import check_values

_MAX_BYTES = 2**20


class ConfigError(DataError):
    """The file or an override is wrong."""


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    try:
        layers = [_read(Path(path)), *map(_override, overrides)]
        for layer in layers:
            _check_keys(layer, Config, "")
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), *layers))
        assert isinstance(config, Config)
        check_values(config)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{path}: {error.full_key or 'a value'}: {str(error).splitlines()[0]}") from None
    except DataError as error:
        raise ConfigError(f"{path}: {error}") from None
    return config


def _read(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise DataError("it is larger than the limit of 1 MiB. Pass the YAML file here, and name the data in it.")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        loaded = OmegaConf.to_container(OmegaConf.load(io.StringIO(text, newline=None)))
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(f"line {line} isn't UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise DataError(f"it can't be read as a config: {error.strerror or error}. Check the path.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "it"
        raise DataError(f"{where} isn't valid YAML: {getattr(error, 'problem', error)}. Indent with spaces.") from None
    if not isinstance(loaded, dict):
        raise DataError("it must hold keys and values, as configs/quickstart.yaml does, not a list.")
    return loaded


def _override(text: str) -> Any:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise DataError(f"the override {text!r} must be key=value, as in train.steps=200.")
    kind: Any = Config
    for name in key.split("."):
        kind = _entries(kind).get(name) if dataclasses.is_dataclass(kind) else (*typing.get_args(kind), None, None)[1]
    # A name like 007 or a template with braces is text, not YAML.
    if _required(kind) is str and value != "null":
        parsed: Any = value
    else:
        try:
            parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))["value"]  # type: ignore[index, call-overload]
        except yaml.YAMLError:
            raise DataError(f"the value in the override {text!r} isn't valid YAML. Put quotes around it.") from None
    for name in reversed(key.split(".")):
        parsed = {name: parsed}
    return parsed


def _entries(section: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(section)}


def _required(kind: Any) -> Any:
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _paths(kind: Any, at: str) -> Iterator[str]:
    for name, inner in _entries(kind).items():
        yield at + name
        if dataclasses.is_dataclass(inner):
            yield from _paths(inner, f"{at}{name}.")


def _check_keys(value: Any, kind: Any, at: str) -> None:
    """Also drops what is set to nothing where a section belongs, as an empty one is."""
    is_section, is_table = dataclasses.is_dataclass(kind), typing.get_origin(kind) is dict
    if _required(kind) is str and not isinstance(value, str | None):
        raise DataError(f"{at[:-1]} must be text, but YAML reads it as {value!r}. Put quotes around it.")
    if not is_section and not is_table:
        return
    if not isinstance(value, dict):
        raise DataError(f"{at[:-1]} must hold keys and values, not {value!r}. See docs/yaml.md for its keys.")
    for name, held in list(value.items()):
        if not isinstance(name, str):
            raise DataError(f"the key {at}{name} must be text, but YAML reads it as {name!r}. Put quotes around it.")
        if is_section and name not in _entries(kind):
            raise DataError(f"{at}{name} isn't a key. The nearest valid key is {_nearest(name, kind, at)}.")
        inner = _entries(kind)[name] if is_section else typing.get_args(kind)[1]
        if held is None and (dataclasses.is_dataclass(inner) or typing.get_origin(inner) in (dict, list)):
            del value[name]
        else:
            _check_keys(held, inner, f"{at}{name}.")


def _nearest(name: str, section: Any, at: str) -> str:
    if close := difflib.get_close_matches(name, _entries(section), 1, cutoff=0.7):
        return at + close[0]
    elsewhere = [path for path in _paths(Config, "") if path.endswith(f".{name}") or path == name]
    return (elsewhere or [at + difflib.get_close_matches(name, _entries(section), 1, cutoff=0)[0]])[0]


def dump_config(config: Config) -> str:
    """YAML that loads as the same config."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: literal(held) for name, held in value.items()}
        if isinstance(value, list):
            return [literal(held) for held in value]
        return value.replace("${", r"\${") if isinstance(value, str) else value

    return OmegaConf.to_yaml(literal(dataclasses.asdict(config)))
