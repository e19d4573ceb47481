"""Reading a YAML file and `key=value` overrides into a typed config. OmegaConf merges, and pydantic validates."""

import dataclasses
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...errors import DataError
from ...migration import run_folder as migration
from ...storage.locations import as_url, open_file_store
from .checks import check_config
from .environment import hide_in_messages
from .errors import ConfigError
from .keys import annotation_at, is_text
from .schema import Config
from .settings import sections_to_store
from .validation import validated

# Anything larger is a data file that was passed by mistake, and would take long to parse.
_MAX_BYTES = 2**20
# Any other empty heading is left out. This one would turn a run with adapters into a full fine-tune.
_BARE_LORA = re.compile(rb"^ +lora:[ \t]*(#.*)?\r?$", re.MULTILINE)
NOT_GIVEN = "not-given"
_PATH_KEY = re.compile(r"output_dir|(data\.sources|eval\.sets)\.[^.]+\.path")
_WEIGHT_KEY = re.compile(r"(data\.sources\.[^.]+\.weight)(?:\.(\d+))?")
_QUOTED = re.compile(r"""(?s)"(?:[^"\\]|\\.)*"|'(?:[^']|'')*'""")


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = (), *, needs_paths: bool = True) -> Config:
    """Return the schema's defaults, overlaid with the file and then with each `key=value` override, and checked.

    `path` may be an fsspec URL. Without `needs_paths`, `output_dir` and a corpus's path become `NOT_GIVEN` if they
    are `???`.

    Raises:
        ConfigError: If the file can't be read, or a key or a value is wrong. The message begins with `path`.
    """
    try:
        given = _merged(_read_file(path), overrides, needs_paths)
        # So that a reference may name a key that has been left at its default.
        complete = _with_defaults(given, dataclasses.asdict(Config()))
        config = validated(OmegaConf.to_container(OmegaConf.create(complete), resolve=True))
        config.sections_to_store = sections_to_store(complete)
        hide_in_messages(config)
        check_config(config, given)
    except OmegaConfBaseException as error:
        # Its further lines speak of OmegaConf's classes, not of the user's file.
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{path}: {error.full_key or 'a value'}: {reason}") from None
    except RecursionError:
        raise ConfigError(
            f"{path}: its keys are nested too deeply to be read, or contain themselves. Check the indentation and the "
            "anchors."
        ) from None
    except DataError as error:
        raise ConfigError(f"{path}: {error}") from None
    return config


def _merged(settings: dict[Any, Any], overrides: Sequence[str], needs_paths: bool) -> dict[Any, Any]:
    """Return the file's settings with the overrides applied. References are still unresolved."""
    merged = OmegaConf.create(settings)
    for override in overrides:
        try:
            if not _override_weight(merged, override):
                merged.merge_with(parse_override(override))
        except TypeError:
            raise DataError(
                f"the override of {override.partition('=')[0]} puts a list where the file has keys, or keys where it "
                "has a list. Give the whole value in the form that the file has."
            ) from None
    for key in [] if needs_paths else filter(_PATH_KEY.fullmatch, _missing_keys(OmegaConf.to_container(merged))):
        OmegaConf.update(merged, key, NOT_GIVEN)
    result = OmegaConf.to_container(merged)
    assert isinstance(result, dict)
    missing = sorted(_missing_keys(result))
    if missing:
        raise DataError(f"{missing[0]} is ???, which stands for a value of yours. Edit it, or pass {missing[0]}=...")
    return result


def _override_weight(merged: DictConfig, override: str) -> bool:
    """Apply an override of a source's weight, or of its weight at one step. Return False for any other override.

    Weights by step are one value. Merged like other keys, the file's later steps would outlive the override.
    """
    path, equals, text = override.partition("=")
    found = _WEIGHT_KEY.fullmatch(path)
    if found is None or not equals:
        return False
    key, step = found.groups()
    weight = _parse_value(path, text)
    if step is not None:
        before = OmegaConf.select(merged, key)
        by_step = dict(before) if isinstance(before, DictConfig) else {1: 1 if before is None else before}
        others = {other: value for other, value in by_step.items() if str(other) != str(int(step))}
        weight = others if weight is None else {**others, int(step): weight}
    OmegaConf.update(merged, key, weight, merge=False)
    return True


def _missing_keys(value: Any, path: str = "") -> list[str]:
    """Return the keys that are `???`. OmegaConf's own search would also resolve references, and so fail on them."""
    if isinstance(value, dict):
        return [key for name, child in value.items() for key in _missing_keys(child, f"{path}{name}.")]
    return [path.removesuffix(".")] if value == "???" else []


def _with_defaults(given: dict[Any, Any], defaults: dict[str, Any]) -> dict[Any, Any]:
    """Fill in the keys of the fixed sections. Whatever is wrong in `given` stays, for pydantic to name."""
    complete = {**defaults, **given}
    for name, section in defaults.items():
        if isinstance(section, dict) and isinstance(given.get(name), dict):
            complete[name] = {**section, **given[name]}
    return complete


def _read_file(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Return the file as plain containers, with references like `${output_dir}` still unresolved."""
    try:
        content = _read_bytes(path)
        # OmegaConf, too, raises `OSError`: for a file that holds only a number.
        loaded = OmegaConf.load(io.BytesIO(content))
    except OSError as error:
        raise DataError(f"it can't be read as a config: {error.strerror or error}. Check the path.") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise DataError(f"line {line} isn't UTF-8 text ({error.reason}). Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, content) from None
    except (DataError, OmegaConfBaseException):
        raise
    except (ValueError, KeyError, AttributeError) as error:
        # PyYAML lets these through for a value that doesn't fit its tag, as in `!!int x`.
        raise DataError(
            f"a value doesn't fit the type that YAML takes it for ({error}). Put quotes around it."
        ) from None
    if not isinstance(loaded, DictConfig):
        raise DataError("it must hold keys and values, not a list. `ds-pipeline-data init` writes an example.")
    settings = OmegaConf.to_container(loaded)
    assert isinstance(settings, dict)
    model = settings.get("model")
    if isinstance(model, dict) and model.get("lora", {}) is None and _BARE_LORA.search(content):
        raise DataError("model.lora has nothing below it. Write `lora: {}` for peft's defaults, or leave it out.")
    return migration.config_file(*open_file_store(path), settings)


def _syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> DataError:
    mark = error.problem_mark or error.context_mark
    if mark is None:
        return DataError(f"it isn't valid YAML: {error.problem}.")
    line = b"".join(content.split(b"\n")[mark.line : mark.line + 1])
    remedy = "Correct that line"
    if line.lstrip(b" ").startswith(b"\t"):
        remedy = "Indent with spaces, not tabs"
    elif isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
        remedy = "Check its indentation, and put quotes around a value that holds a colon, a bracket or a *"
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return DataError(f"line {mark.line + 1} isn't valid YAML: {problem}. {remedy}.")


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    data = bytearray()

    def take(piece: bytes | memoryview) -> None:
        data.extend(piece)
        if len(data) > _MAX_BYTES:
            raise DataError("it is larger than the limit of 1 MiB. Pass the YAML file here, and name the data in it.")

    if as_url(path) is None:
        with Path(path).open("rb") as file:
            take(file.read(_MAX_BYTES + 1))
    else:
        store, name = open_file_store(path)
        store.stream(name, take)
    return bytes(data)


def parse_override(override: str) -> dict[str, Any]:
    """Turn `train.steps=200` into `{"train": {"steps": 200}}`."""
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise DataError(f"the override {override!r} must be key=value, as in train.steps=200.")
    names = path.split(".")
    value: Any = text
    # A name like 007 or a template with braces is text, not YAML. But quotes mean what they do in the file.
    if not is_text(annotation_at(Config, names)) or text == "null" or _QUOTED.fullmatch(text):
        value = _parse_value(path, text)
    for name in reversed(names):
        value = {name: value}
    return value


def _parse_value(path: str, text: str) -> Any:
    try:
        parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, ValueError, KeyError, AttributeError):
        # YAML takes a glob such as *.jsonl for an alias, which a single value can't have.
        if text.startswith("*"):
            return text
        raise DataError(f"the value in the override of {path} isn't valid YAML. Put quotes around it.") from None
    assert isinstance(parsed, dict)
    return parsed["value"]
