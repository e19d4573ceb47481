"""Saying something about a corpus's files once, although every rank finds them, and more than once."""

import functools
import os

from ..log import log


def is_first_rank() -> bool:
    """Every rank opens the corpus, perhaps before the ranks have met, and one of them is enough to speak of it."""
    return os.environ.get("RANK", "0") == "0"


@functools.cache
def say_once(level: int, message: str) -> None:
    """Log it, if this is the first rank and hasn't yet."""
    if is_first_rank():
        log.log(level, "%s", message)
