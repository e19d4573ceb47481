"""Log a message about a corpus's files once, although every rank finds them, and more than once."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator

from ..log import log as library_log

log = library_log.getChild("corpus")


def is_first_rank() -> bool:
    """Return True on rank 0. It goes by `RANK`, since a corpus may be opened before the process group exists."""
    return os.environ.get("RANK", "0") == "0"


@functools.cache
def say_once(level: int, message: str) -> None:
    """Log `message` on rank 0, unless this process has logged it before."""
    if is_first_rank():
        log.log(level, "%s", message)


@contextlib.contextmanager
def corpus_messages_once() -> Iterator[None]:
    """Drop any message about a corpus that has been logged in the body before.

    A stream is made anew for each evaluation, and for each resume that `check` tries. Each would say the same.
    """
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        was_said = message in said
        said.add(message)
        return not was_said

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
