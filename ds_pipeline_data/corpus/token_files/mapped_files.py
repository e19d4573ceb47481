"""Any number of memory-mapped files, of which only the most recently opened stay open.

Each map holds a file descriptor, and a corpus may have more files than `ulimit -n` allows. So the oldest are closed,
and are opened again when they are next read.
"""

import abc
import os
import resource
import weakref
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import CacheDamageError, DataError
from ...storage.checksums import checksum

# More than the files that one row is read from, so that none is closed between being verified and being used.
_FEWEST_OPEN_FILES = 16
# A quarter of the maps that Linux allows a process by default.
_MOST_OPEN_FILES = 2**14
_HEAD_BYTES = 4096

# In the order of opening. It has no lock, so that a process may fork at any time.
_open_files: OrderedDict[int, weakref.ref["FileBytes"]] = OrderedDict()


def _most_open_files() -> int:
    """Return how many files may stay open: a quarter of `ulimit -n`, at two descriptors for each."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(_FEWEST_OPEN_FILES, min(allowed // 8, _MOST_OPEN_FILES))


class OpenFile:
    """A file's descriptor and its read-only memory map. The map outlives this object for as long as it is viewed."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        # An empty file can't be mapped.
        self.content: NDArray[np.uint8] = np.empty(0, np.uint8)
        if os.fstat(self.descriptor).st_size:
            with open(self.descriptor, "rb", buffering=0, closefd=False) as file:
                # A plain array is several times quicker to slice than the subclass.
                self.content = np.asarray(np.memmap(file, np.uint8, "r"))


class FileBytes(abc.ABC):
    """A file as an array of bytes. It is opened again whenever it has been closed, and pickles without its content.

    Attributes:
        size: The file's size in bytes.
    """

    size: int

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._file: OpenFile | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    @property
    def content(self) -> NDArray[np.uint8]:
        """The file's bytes, read-only. Keeping the array keeps the file open, so ask for it at each read."""
        return self._opened().content

    def release(self) -> None:
        """Close the file, once no array is viewing it."""
        self._file = None

    @abc.abstractmethod
    def _open(self) -> OpenFile:
        """Open the file. Raise `DataError` unless it is the expected one."""

    def _opened(self) -> OpenFile:
        return self._file or self._keep_open(self._open())

    def _keep_open(self, file: OpenFile) -> OpenFile:
        """Hold on to `file`, and close the oldest files of this process that are beyond the limit."""
        self._file = file
        key = id(self)
        _open_files.pop(key, None)
        _open_files[key] = weakref.ref(self, lambda _: _open_files.pop(key, None))
        while len(_open_files) > _most_open_files():
            _, reference = _open_files.popitem(last=False)
            oldest = reference()
            if oldest is not None:
                oldest.release()
        return file


def unmappable_error(path: Path, error: OSError) -> DataError:
    """Return the error for a file that the system refuses to open or to map."""
    return DataError(
        f"{path} can't be memory-mapped ({error.strerror}). Check its permissions and its file system, that "
        "`ulimit -v` is unlimited, and that `ulimit -n` isn't used up."
    )


class FileChangedError(CacheDamageError):
    """A token file was replaced or deleted during a run. As with a damaged cache, no sample may be skipped for it."""

    def __init__(self, message: str) -> None:
        DataError.__init__(self, message)
        self.finding = message


class _Identity(NamedTuple):
    """The facts that tell a file without checksums from another that has taken its name."""

    size: int
    head_hash: str
    inode: int
    mtime: int

    @staticmethod
    def of(file: OpenFile) -> "_Identity":
        status = os.fstat(file.descriptor)
        head_hash = checksum(os.pread(file.descriptor, _HEAD_BYTES, 0))
        return _Identity(status.st_size, head_hash, status.st_ino, status.st_mtime_ns)

    def is_same_file(self, other: "_Identity") -> bool:
        # Users touch files to save them from a purge, and some mounts number their files anew. Neither does both.
        is_in_place = self.inode == other.inode or self.mtime == other.mtime
        return is_in_place and self.size == other.size and self.head_hash == other.head_hash


class MappedFile(FileBytes):
    """The bytes of a user's file, which has no checksums.

    Raises:
        DataError: If it can't be opened; and from `content`, if it has to be opened again and is gone or replaced.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            file = OpenFile(path)
            self._identity = _Identity.of(file)
        except OSError as error:
            raise unmappable_error(path, error) from None
        self.size = self._identity.size
        self._keep_open(file)

    def _open(self) -> OpenFile:
        remedy = "Token files must stay as they are while a run reads them. Put it back, and start again."
        try:
            file = OpenFile(self._path)
            identity = _Identity.of(file)
        except OSError as error:
            raise FileChangedError(f"{self._path} can no longer be opened ({error.strerror}). {remedy}") from None
        if not identity.is_same_file(self._identity):
            raise FileChangedError(f"{self._path} has been replaced since it was opened. {remedy}")
        return file
