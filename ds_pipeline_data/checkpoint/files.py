"""Writing files so that they survive a power cut, and reading large ones a little at a time."""

import errno
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import ResumeError

_WINDOW_BYTES = 32 * 2**20


def sync(path: Path) -> None:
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
    with path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, separators=(",", ":")))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ResumeError(f"{path} can't be read ({error}). Load another checkpoint by its tag.") from None


class Pickled:
    """One of DeepSpeed's files, memory-mapped, so that only the tensors which are used get read."""

    def __init__(self, path: Path) -> None:
        self._path, self._contents, self._touched = path, None, 0

    @property
    def contents(self) -> Any:
        if self._contents is None:
            try:
                self._contents = torch.load(self._path, map_location="cpu", mmap=True, weights_only=False)
            except Exception as error:
                raise ResumeError(
                    f"{self._path} can't be read ({error}). Load another checkpoint by its tag."
                ) from None
        return self._contents

    def copy(self, find: Callable[[Any], torch.Tensor], start: int, target: torch.Tensor) -> None:
        """Fill the flat `target` from `find(contents)`, mapping the file anew now and then to let go of its pages."""
        window = _WINDOW_BYTES // target.element_size()
        for offset in range(0, target.numel(), window):
            stretch = target[offset : offset + window]
            stretch.copy_(find(self.contents).detach().reshape(-1)[start + offset : start + offset + len(stretch)])
            self._touched += stretch.nbytes
            if self._touched >= _WINDOW_BYTES:
                self.release()

    def release(self) -> None:
        self._contents, self._touched = None, 0
