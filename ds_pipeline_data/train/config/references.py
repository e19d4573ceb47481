"""The keys whose values name the user's code, as `module:function`. Nothing is imported here."""

import os
import re
from collections.abc import Iterator
from typing import Any

from ...storage.locations import as_url
from .schema import Config

# The options whose value is a function, and those whose value may be or hold one.
FUNCTION_OPTIONS = ("prepare", "loss_terms", "metrics")
SELECTOR_OPTIONS = ("inputs", "labels")
# Turns off a function that would otherwise be the default.
NO_FUNCTION = "none"

_REFERENCE = re.compile(r"(?P<module>[\w./-]+\.py|[^\W\d][\w.-]*):(?P<name>[^\W\d][\w.]*)")


def is_reference(value: object) -> bool:
    """Return True if a value has the form `package.module:function` or `folder/file.py:function`."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def as_list(selector: Any) -> list[Any]:
    """Return the fields and functions that `inputs` or `labels` is made of."""
    if selector is None:
        return []
    return list(selector) if isinstance(selector, list | tuple) else [selector]


def _values_that_may_name_code(config: Config) -> Iterator[Any]:
    yield config.model.factory
    yield config.objective.type
    yield config.train.optimizer
    yield config.eval.metrics
    for source in config.data.sources.values():
        yield source.factory
    for spec in config.eval.sets.values():
        yield spec.factory
        yield spec.metrics
    for options in [vars(config.data), *(spec.options for spec in config.eval.sets.values())]:
        for key in (*SELECTOR_OPTIONS, *FUNCTION_OPTIONS):
            yield from as_list(options.get(key))


def complete_python_path(config: Config, config_file: str) -> None:
    """If the config names code, add its file's folder and the working directory to `python_path`.

    All become absolute. The run saves them with its config, which is how a command finds the code from elsewhere.
    """
    if not any(map(is_reference, _values_that_may_name_code(config))):
        return
    folders = [os.path.expanduser(folder) for folder in config.python_path]
    if as_url(config_file) is None:
        folders.append(os.path.dirname(config_file))
    folders.append(os.getcwd())
    config.python_path = list(dict.fromkeys(map(os.path.abspath, folders)))
