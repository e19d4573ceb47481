"""Verifying the blocks of a cached file just before they are first used."""

import errno
import os
import resource
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CacheDamageError, DataError
from ..token_files.mapped_files import OpenFiles, map_bytes, most_maps
from .block_sums import BlockSums

# An empty file of this name has its folder verified whole at the next opening.
DAMAGE_MARK = "damaged"
_ALL_VERIFIED = -1
# More than the files that one row is read from, so that none is closed between being verified and being used.
_FEWEST_DESCRIPTORS = 16


def _most_descriptors() -> int:
    """A quarter of those that this process may have. Sockets and workers' tensors need the rest."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(_FEWEST_DESCRIPTORS, min(allowed // 4, most_maps() // 2))


_with_descriptors = OpenFiles(_most_descriptors)


class _OpenFile:
    """A descriptor, and the map of the same file once it is needed. Both last as long as this object."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self.content: NDArray[np.uint8] | None = None
        weakref.finalize(self, os.close, self.descriptor)


class BlockVerifier:
    """The `FileBytes` of a cached file. Before using bytes of its `content`, a reader has them verified here.

    A process verifies a block once, and again after anything has written to the file or replaced it. Blocks are read
    from the file and not from the map, where a bad sector or a missing end would kill the process. Both go through one
    descriptor, so what is verified is what is mapped, even if the file is repaired meanwhile.

    Args:
        path: The file.
        sums: What it must hold.
        marks_damage: Whether to leave a `DAMAGE_MARK` beside a damaged file.

    Raises:
        CacheDamageError: From the constructor and every method, if the file is missing, unreadable or changed.
    """

    def __init__(self, path: Path, sums: BlockSums, *, marks_damage: bool = True) -> None:
        self._path = path.absolute()
        self._sums = sums
        self._marks_damage = marks_damage
        # A byte for each block, which is 1 once it is verified; and the same memory as an array.
        self._verified = bytearray(sums.blocks)
        self._verified_array = np.frombuffer(self._verified, np.bool_)
        self._first_unverified = 0
        # The file's inode and its modification and change times, for which `_verified` holds.
        self._stamp = (0, 0, 0)
        self._file: _OpenFile | None = None
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_verified_array": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._verified = bytearray(self._sums.blocks)
        self._verified_array = np.frombuffer(self._verified, np.bool_)
        self._first_unverified = 0

    @property
    def size(self) -> int:
        return self._sums.size

    @property
    def content(self) -> NDArray[np.uint8]:
        file = self._file or self._open()
        if file.content is None:
            try:
                file.content = map_bytes(file.descriptor, self._sums.size)
            except OSError as error:
                raise DataError(
                    f"{self._path} can't be memory-mapped ({error.strerror}). Check that `ulimit -v` is unlimited, or "
                    "set data.cache_dir to a folder on another file system."
                ) from None
        return file.content

    def release(self) -> None:
        self._file = None

    def notice_writes(self) -> None:
        """Check the file's size, and forget what was verified if it has been written to. Call it before each read."""
        file = self._file
        if file is None:
            self._open()
        else:
            self._check_status(file)

    def _open(self) -> _OpenFile:
        try:
            file = _OpenFile(self._path)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise DataError(f"{self._path} can't be opened ({error.strerror}). Raise `ulimit -n`.") from None
            raise self._damage(f"can't be opened ({error.strerror})") from None
        self._check_status(file)
        self._file = file
        _with_descriptors.add(self)
        return file

    def _check_status(self, file: _OpenFile) -> None:
        try:
            status = os.fstat(file.descriptor)
        except OSError as error:
            raise self._damage(f"can't be read ({error.strerror})") from None
        if status.st_size != self._sums.size:
            raise self._damage(f"has {status.st_size:,} bytes, not {self._sums.size:,}")
        stamp = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        if stamp != self._stamp:
            self._verified_array[:] = False
            self._first_unverified = 0
            self._stamp = stamp

    def verify(self, start: int, stop: int) -> None:
        """Verify the bytes from `start` up to `stop`."""
        if self._first_unverified == _ALL_VERIFIED or start >= stop:
            return
        block_bytes = self._sums.block_bytes
        for block in range(start // block_bytes, (stop - 1) // block_bytes + 1):
            if not self._verified[block]:
                self._verify_block(block)

    def verify_whole(self) -> None:
        """Verify every byte."""
        self.verify(0, self._sums.size)

    def verify_rows(self, rows: NDArray[np.int64], offset: int, row_bytes: int) -> None:
        """Verify some rows of a table that begins at byte `offset`."""
        if self._first_unverified == _ALL_VERIFIED:
            return
        block_bytes = self._sums.block_bytes
        starts = rows.astype(np.int64, copy=False).ravel() * row_bytes + offset
        # Such a row lies in two blocks at most, so its ends tell whether it is verified.
        if row_bytes <= block_bytes:
            ends = np.concatenate((starts, starts + (row_bytes - 1)))
            if np.count_nonzero(self._verified_array.take(ends // block_bytes)) == len(ends):
                return
        for start in starts.tolist():
            self.verify(start, start + row_bytes)

    def _verify_block(self, block: int) -> None:
        start = block * self._sums.block_bytes
        size = min(self._sums.block_bytes, self._sums.size - start)
        file = self._file or self._open()
        try:
            data = os.pread(file.descriptor, size, start)
        except OSError as error:
            raise self._damage(f"can't be read in block {block} ({error.strerror})") from None
        if not self._sums.matches(block, data):
            raise self._damage(f"fails its checksum in block {block} (bytes {start:,} to {start + size - 1:,})")
        self._verified[block] = 1
        # `find` gives -1, which is `_ALL_VERIFIED`, when no block is left.
        self._first_unverified = self._verified.find(0, max(self._first_unverified, 0))

    def _damage(self, problem: str) -> CacheDamageError:
        """Mark the folder, and make the error to raise."""
        finding = f"{self._path} {problem}"
        if not self._marks_damage:
            return CacheDamageError(finding)
        folder = self._path.parent
        try:
            (folder / DAMAGE_MARK).touch()
        except OSError:
            return CacheDamageError(finding, f"Delete {folder}, or set data.cache_dir to another folder.")
        return CacheDamageError(finding, "Nothing damaged was used. Start again, and it will be prepared again.")
