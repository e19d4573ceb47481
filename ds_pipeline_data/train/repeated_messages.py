"""Logging each message about a corpus once."""

import contextlib
import logging
import os
from collections.abc import Iterator

from .. import corpus
from ..log import log


@contextlib.contextmanager
def corpus_messages_once() -> Iterator[None]:
    """A stream is made anew for each evaluation, and for each resume that `check` tries. Each would say the same."""
    corpus_folder = os.path.dirname(corpus.__file__)
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        if not record.pathname.startswith(corpus_folder):
            return True
        message = record.getMessage()
        was_said = message in said
        said.add(message)
        return not was_said

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
