"""Finding and calling the user's code, which a config names as `module:function`."""

import importlib
import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...credentials import HIDDEN
from ...errors import DataError
from ...global_generators import restoring_generators


def import_reference(key: str, reference: str, folders: Sequence[str]) -> Callable[..., Any]:
    """Return the function that a key of the config names.

    Args:
        key: Its dotted path, for messages.
        reference: Its value, which `is_reference` has passed.
        folders: Where to look first. They stay on `sys.path`, for later imports and for workers that are spawned.

    Raises:
        DataError: If the module is missing or raises, or has no such function.
    """
    module_name, _, name = reference.rpartition(":")
    if module_name.endswith(".py"):
        file = _find_file(key, reference, module_name, folders)
        module_name = file.stem
        folders = [str(file.parent), *folders]
    sys.path[:] = [*folders, *(entry for entry in sys.path if entry not in folders)]
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise _not_found(key, reference, f"module {error.name}", folders) from None
        raise failure(f"{key} is {reference}, and importing {module_name}", error) from None

    found: Any = module
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        place = getattr(module, "__file__", None) or module_name
        raise DataError(
            f"{key} is {reference}, but {place} has no function {name}. Check the name; or if that is another module "
            "than yours, rename yours."
        )
    return found


def _find_file(key: str, reference: str, path: str, folders: Sequence[str]) -> Path:
    for folder in [*folders, os.getcwd()]:
        if Path(folder, path).is_file():
            return Path(folder, path)
    raise _not_found(key, reference, f"file {path}", folders)


def _not_found(key: str, reference: str, what: str, folders: Sequence[str]) -> DataError:
    return DataError(
        f"{key} is {reference}, but there is no {what} in {', '.join(folders) or 'any folder'} or among the installed "
        "packages. Put it beside the YAML file, on every host, or add its folder to python_path."
    )


def failure(subject: str, error: BaseException) -> DataError:
    """Return the error that says that some of the user's code has raised. `subject` begins its sentence."""
    if isinstance(error, DataError):
        failed = DataError(f"{subject} failed: {error}")
        failed.summary = error.summary and f"{subject} failed: {error.summary}"
        return failed
    summary = f"{subject} raised {type(error).__name__}: {error}".splitlines()[0]
    failed = DataError(f"{summary}\nThe traceback of your code:\n{''.join(traceback.format_exception(error))}")
    failed.summary = summary
    return failed


def without_traceback(error: DataError) -> DataError:
    """Return an error that all ranks have, as those print it that leave the traceback to rank 0."""
    return error if error.summary is None else DataError(f"{error.summary} (rank 0 prints the traceback)")


@dataclass(frozen=True)
class Factory:
    """A function of the user's that makes a model or a source, with the arguments that the config gives it.

    Attributes:
        section: Where in the config it is named, such as "data.sources.web".
        reference: Its `module:function`.
        function: The function itself.
        arguments: Its keyword arguments.
    """

    section: str
    reference: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    @staticmethod
    def find(section: str, reference: str, arguments: Mapping[str, Any], folders: Sequence[str]) -> "Factory":
        """Import it, without calling it. Raises `DataError` if it is missing or doesn't take the arguments."""
        for name, value in arguments.items():
            if HIDDEN in str(value):
                raise DataError(
                    f"{section}.arguments.{name} holds {HIDDEN}, which the run stored in place of a secret. Pass "
                    f"{section}.arguments.{name}=... with the value that it had."
                )
        function = import_reference(f"{section}.factory", reference, folders)
        factory = Factory(section, reference, function, arguments)
        try:
            signature = inspect.signature(function)
        except ValueError:
            # Some compiled functions have none.
            return factory
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise DataError(
                f"{factory} can't be called with {list(arguments)}: {error}. It takes {signature}. Change "
                f"{section}.arguments, or the function."
            ) from None
        return factory

    def __str__(self) -> str:
        return f"{self.section}.factory ({self.reference})"

    def call(self, seed: int) -> Any:
        """Call the function, and return its result. Its draws from the global generators are alike on every rank.

        Raises:
            DataError: If it raises, or returns nothing.
        """
        try:
            with restoring_generators():
                seed_generators(seed)
                made = self.function(**deepcopy(dict(self.arguments)))
        except (Exception, SystemExit) as error:
            raise failure(str(self), error) from None
        if made is None:
            raise DataError(f"{self} returned None. Have it return what it makes.")
        return made


def seed_generators(seed: int) -> None:
    """Seed Python's, numpy's and torch's CPU generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
