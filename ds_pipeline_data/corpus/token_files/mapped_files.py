"""Any number of memory-mapped files, within the system's limits on descriptors and on maps.

A map holds no descriptor. When a process has too many maps, the oldest is dropped, and made again when it is next read.
"""

import ctypes
import functools
import mmap
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...errors import CacheDamageError, DataError
from ...storage.checksums import checksum

_LINUX_DEFAULT_MAPS = 65530
_HEAD_BYTES = 4096

# Python's own `mmap` keeps a descriptor open for each map.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Map:
    """Read-only memory that numpy can view, and that is unmapped when the last view has gone."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        # At exit, another thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_bytes(descriptor: int, size: int) -> NDArray[np.uint8]:
    """A file's first `size` bytes, read-only. They stay valid after the descriptor is closed."""
    # The system refuses a map of no bytes.
    if not size:
        return np.empty(0, np.uint8)
    return np.asarray(_Map(descriptor, size))


class FileBytes(Protocol):
    """A file as an array, which opens itself again after `release`. It pickles without its content."""

    @property
    def size(self) -> int:
        """In bytes."""

    @property
    def content(self) -> NDArray[np.uint8]:
        """All its bytes, read-only. Whoever keeps this keeps a map, so ask for it at each read."""

    def release(self) -> None:
        """Give back what it holds of the system's, once no read is using it."""


class OpenFiles:
    """The files that hold one scarce thing each. Beyond `limit()` of them, the earliest are made to release it.

    It takes no lock, so a process may fork at any time.
    """

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._files: OrderedDict[int, weakref.ref[FileBytes]] = OrderedDict()

    def add(self, file: FileBytes) -> None:
        """Count a file that has just been opened."""
        key = id(file)
        self._files[key] = weakref.ref(file, lambda _: self._files.pop(key, None))
        limit = self._limit()
        while len(self._files) > limit:
            _, reference = self._files.popitem(last=False)
            earliest = reference()
            if earliest is not None:
                earliest.release()


@functools.cache
def most_maps() -> int:
    """A third of the maps that a process may have. Libraries, the allocator and workers' tensors need some too."""
    try:
        allowed = int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        allowed = _LINUX_DEFAULT_MAPS
    return allowed // 3


_mapped = OpenFiles(most_maps)


class FileChangedError(CacheDamageError):
    """A file isn't the one that was opened. As with damage to the cache, no sample is at fault or may be skipped."""

    def __init__(self, message: str) -> None:
        DataError.__init__(self, message)
        self.finding = message


class _Identity(NamedTuple):
    """What tells a file without checksums from another that has taken its name."""

    size: int
    head_hash: str
    inode: int
    mtime: int

    def is_same_file(self, other: "_Identity") -> bool:
        # Users touch files to save them from a purge, and some mounts number their files anew. Neither does both.
        is_in_place = self.inode == other.inode or self.mtime == other.mtime
        return is_in_place and self.size == other.size and self.head_hash == other.head_hash


class MappedFile:
    """The `FileBytes` of a file without checksums.

    Raises:
        DataError: If it can't be opened; and from `content`, if it has to be opened again and is gone or replaced.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        try:
            content, identity = self._map()
        except OSError as error:
            raise DataError(
                f"{path} can't be memory-mapped ({error.strerror}). Check its permissions and its file system, and "
                "that `ulimit -v` is unlimited."
            ) from None
        self._identity = identity
        self._content: NDArray[np.uint8] | None = content
        _mapped.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_content": None}

    @property
    def size(self) -> int:
        return self._identity.size

    @property
    def content(self) -> NDArray[np.uint8]:
        content = self._content
        if content is None:
            content = self._map_again()
            self._content = content
            _mapped.add(self)
        return content

    def release(self) -> None:
        self._content = None

    def _map_again(self) -> NDArray[np.uint8]:
        remedy = "Token files must stay as they are while a run reads them. Put it back, and start again."
        try:
            content, identity = self._map()
        except OSError as error:
            raise FileChangedError(f"{self._path} can no longer be opened ({error.strerror}). {remedy}") from None
        if not identity.is_same_file(self._identity):
            raise FileChangedError(f"{self._path} has been replaced since it was opened. {remedy}")
        return content

    def _map(self) -> tuple[NDArray[np.uint8], _Identity]:
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            head_hash = checksum(os.pread(descriptor, _HEAD_BYTES, 0))
            identity = _Identity(status.st_size, head_hash, status.st_ino, status.st_mtime_ns)
            return map_bytes(descriptor, status.st_size), identity
        finally:
            os.close(descriptor)
