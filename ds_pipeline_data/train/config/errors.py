"""The error for a wrong config, and how any of the library's errors ends a command."""

import sys

from ...credentials import without_credentials
from ...errors import DataError


class ConfigError(DataError):
    """The YAML file or an override is wrong."""


def invalid(key: str, value: object, remedy: str) -> DataError:
    """Return the error for a key's wrong value. `remedy` is a sentence without its full stop."""
    return DataError(f"{key} is {value!r:.200}. {remedy}.")


def report_error(error: DataError) -> int:
    """Print an error without a traceback, and return the exit code: 2 for a wrong config, and 1 for any other."""
    print(without_credentials(f"{type(error).__name__}: {error}"), file=sys.stderr, flush=True)
    return 2 if isinstance(error, ConfigError) else 1
