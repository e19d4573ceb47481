"""Refusing keys of the `deepspeed` section that DeepSpeed doesn't read, and would mostly pass over in silence.

DeepSpeed has no list of its keys. So its parser is given dicts that note what it asks them for. A section that it takes
whole goes to a pydantic model, which knows its own fields.
"""

import contextlib
import difflib
import logging
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .errors import ConfigError
from .other_trainers import advice_for

# Keys that the parser asks for only beside certain others, or that only the engine reads; by their section.
_READ_ELSEWHERE: dict[str, tuple[str, ...]] = {
    "": ("sequence_parallel_size", "data_parallel_size", "allgather_size"),
    "pipeline.": ("use_reentrant",),
}
_OFF_UNLESS_ENABLED = ("fp16", "bf16", "bfloat16", "tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler")
# Without a batch size the parser stops early.
_LEAST = {"train_micro_batch_size_per_gpu": 1}
_NOT_GIVEN = object()


def check_deepspeed_keys(settings: Mapping[str, Any]) -> None:
    """Raise `ConfigError` for a key at any depth that DeepSpeed doesn't read, or a plain value of the wrong kind.

    The `params` of an optimizer and of a scheduler are left to `check_engine`.
    """
    top_level, _error = _parse({})
    known = [*top_level.asked, *_READ_ELSEWHERE[""]]
    for name, value in settings.items():
        if name not in known:
            raise _unknown_key("", name, known)
        _check_kind(name, value, top_level.asked.get(name))
        # One section at a time, since the parser stops at the first fault.
        if isinstance(value, dict):
            _check_section(name, value)
            if name in _OFF_UNLESS_ENABLED and value and "enabled" not in value:
                raise ConfigError(
                    f"deepspeed.{name} has settings, but is off without deepspeed.{name}.enabled. Set that to true or "
                    "false."
                )


class _NotingDict(dict[Any, Any]):
    """A copy of nested settings that notes how it is read.

    Attributes:
        asked: The keys that were asked for, each with the default that was offered, if any.
        is_taken_whole: Whether all its keys were gone through.
    """

    def __init__(self, settings: Mapping[Any, Any]) -> None:
        super().__init__()
        for name, value in settings.items():
            self[name] = _NotingDict(value) if isinstance(value, dict) else value
        self.asked: dict[Any, Any] = {}
        self.is_taken_whole = False

    def __contains__(self, name: object) -> bool:
        self.asked.setdefault(name, None)
        return super().__contains__(name)

    def __getitem__(self, name: Any) -> Any:
        if not self.is_taken_whole:
            self.asked.setdefault(name, None)
        return super().__getitem__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        self.asked[name] = default
        return super().get(name, default)

    def keys(self) -> Any:
        # The parser asks `name in settings.keys()`, and `**settings` goes through them.
        return self

    def __iter__(self) -> Iterator[Any]:
        self.is_taken_whole = True
        return super().__iter__()

    def items(self) -> Any:
        self.is_taken_whole = True
        return super().items()

    def __copy__(self) -> "_NotingDict":
        return self


def _parse(settings: Mapping[str, Any]) -> tuple[_NotingDict, Exception | None]:
    """Return the settings as DeepSpeed's parser has read them, and what it raised."""
    from deepspeed.runtime.config import DeepSpeedConfig

    noting = _NotingDict({**_LEAST, **settings})
    try:
        with _without_deepspeed_log():
            DeepSpeedConfig(noting)
    except Exception as error:
        return noting, error
    return noting, None


@contextlib.contextmanager
def _without_deepspeed_log() -> Iterator[None]:
    """Silence DeepSpeed's log. The real settings are parsed too, and their warnings shouldn't be repeated."""
    logger = logging.getLogger("DeepSpeed")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _check_section(name: str, section: dict[Any, Any]) -> None:
    from deepspeed.runtime.config import get_pipeline_config

    if name == "pipeline":
        defaults = get_pipeline_config({})
        known = [*defaults, *_READ_ELSEWHERE["pipeline."]]
        for key, value in section.items():
            if key not in known:
                raise _unknown_key("pipeline.", key, known)
            _check_kind(f"pipeline.{key}", value, defaults.get(key))
        return
    _check_kind(f"{name}.enabled", section.get("enabled", False), False)
    is_typed = name in ("optimizer", "scheduler")
    if is_typed and isinstance(section.get("params"), dict):
        # The parser looks for one key among them, and hands them all on.
        section = {**section, "params": {}}
    noting, error = _parse({name: _fully_read(section, is_typed)})
    if error is None:
        _check_asked(f"{name}.", section, noting[name])
    else:
        # Any other fault is reported when the whole section is parsed.
        _check_fields(name, section, error)


def _fully_read(section: dict[Any, Any], is_typed: bool = False) -> dict[Any, Any]:
    """Return a section that the parser will read whole. It passes over what is off, "auto", or has no type."""
    changed: dict[Any, Any] = {"type": "any"} if is_typed else {}
    for key, value in section.items():
        if isinstance(value, dict):
            changed[key] = _fully_read(value)
        elif key == "enabled":
            changed[key] = True
        else:
            changed[key] = "automatic" if value == "auto" else value
    return changed


def _check_asked(prefix: str, section: dict[Any, Any], noting: _NotingDict) -> None:
    """Refuse the keys that the parser didn't ask for, in a section that it reads key by key."""
    is_read_by_key = bool(noting.asked) and not noting.is_taken_whole
    for key, value in section.items():
        if is_read_by_key and key not in noting.asked:
            raise _unknown_key(prefix, key, list(noting.asked))
        child = dict.get(noting, key, _NOT_GIVEN)
        if isinstance(value, dict) and isinstance(child, _NotingDict):
            _check_asked(f"{prefix}{key}.", value, child)
        elif is_read_by_key and value != "auto":
            _check_kind(f"{prefix}{key}", value, noting.asked[key])


def _check_fields(name: str, section: dict[Any, Any], error: Exception) -> None:
    """If the error is that of a pydantic model for a field that it lacks, raise it with the nearest field."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return
    for fault in error.errors():
        if fault["type"] != "extra_forbidden":
            continue
        place = tuple(map(str, fault["loc"]))
        # The model may be that of any section on the way to the key.
        for path in _paths({name: section}):
            if path[-len(place) :] == place:
                raise _unknown_key(".".join(path[:-1]) + ".", path[-1], _fields(error.title, place[:-1]))


def _paths(section: dict[Any, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in section.items():
        yield (str(key),)
        if isinstance(value, dict):
            yield from ((str(key), *path) for path in _paths(value))


def _fields(model_name: str, place: tuple[str, ...]) -> list[str]:
    """Return the keys of the section at `place` in one of DeepSpeed's pydantic models."""
    from deepspeed.runtime.config_utils import DeepSpeedConfigModel

    every_model = list(_subclasses(DeepSpeedConfigModel))
    models = [model for model in every_model if model.__name__ == model_name]
    for key in place:
        fields = [field for model in models for name, field in model.model_fields.items() if key in (name, field.alias)]
        choices = [choice for field in fields for choice in (field.annotation, *typing.get_args(field.annotation))]
        models = [model for model in every_model if model in choices]
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def _subclasses(base: type) -> Iterator[Any]:
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _check_kind(path: str, value: object, default: object) -> None:
    """Refuse a value of another kind than its default. DeepSpeed would take text for true, or fail in a step."""
    if isinstance(default, bool):
        wanted = None if value in (True, False, None) else "true or false"
    elif isinstance(default, int | float) or (path == "steps_per_print" and value is not None):
        wanted = None if isinstance(value, int | float) else "a number"
    else:
        return
    if wanted is not None:
        why = " Only transformers' Trainer fills in 'auto'." if value == "auto" else ""
        raise ConfigError(f"deepspeed.{path} is {value!r}.{why} Give {wanted}.")


def _unknown_key(prefix: str, name: object, known: Collection[str]) -> ConfigError:
    problem = f"deepspeed.{prefix}{name} isn't a key that DeepSpeed reads."
    advice = advice_for(str(name))
    if advice is not None and not difflib.get_close_matches(str(name), known, 1, cutoff=0.9):
        return ConfigError(f"{problem} {advice}")
    nearest = difflib.get_close_matches(str(name), known, 1)
    if not nearest:
        return ConfigError(f"{problem} Leave it out. The keys there are {', '.join(sorted(map(str, known)))}.")
    return ConfigError(f"{problem} The nearest valid key is deepspeed.{prefix}{nearest[0]}.")
