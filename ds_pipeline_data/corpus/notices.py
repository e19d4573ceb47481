"""Saying something about a corpus's files once, although every rank finds them, and more than once."""

import functools
import os

from ..log import log


@functools.cache
def say_once(level: int, message: str) -> None:
    """Log it, if this is the first rank and hasn't yet."""
    if os.environ.get("RANK", "0") == "0":
        log.log(level, "%s", message)
