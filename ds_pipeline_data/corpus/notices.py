"""Log a message about a corpus's files once, although every rank finds them, and more than once."""

import functools
import os

from ..log import log


def is_first_rank() -> bool:
    """Return True on rank 0. It goes by `RANK`, since a corpus may be opened before the process group exists."""
    return os.environ.get("RANK", "0") == "0"


@functools.cache
def say_once(level: int, message: str) -> None:
    """Log `message` on rank 0, unless this process has logged it before."""
    if is_first_rank():
        log.log(level, "%s", message)
