"""Writing small files so that they survive a power cut, and reading them back."""

import errno
import json
import os
from pathlib import Path
from typing import Any

from ..errors import ResumeError


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems can't sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write a file, and wait until it is on the disk."""
    with path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def compact_json(value: Any) -> str:
    """JSON as all our files have it, without spaces."""
    return json.dumps(value, separators=(",", ":"))


def read_json(path: Path) -> Any:
    """The value in one of a checkpoint's JSON files. Raises `ResumeError` if it can't be read or parsed."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, cause: Exception) -> ResumeError:
    """The error for a damaged file of a checkpoint."""
    return ResumeError(f"{path} can't be read ({cause}). Load another checkpoint by its tag.")
