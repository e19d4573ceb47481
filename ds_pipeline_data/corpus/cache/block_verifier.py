"""Verifying the blocks of a cached file just before they are first used."""

import errno
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import CacheDamageError
from ..token_files.mapped_files import FileBytes, OpenFile, unmappable_error
from .block_sums import BlockSums

# An empty file of this name has its folder verified whole at the next opening.
DAMAGE_MARK = "damaged"
_ALL_VERIFIED = -1
# These say that the process has reached a limit, or that the file system has no maps. The file may be intact.
_NOT_DAMAGE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENODEV)


class BlockVerifier(FileBytes):
    """The bytes of a cached file. A reader has a part of `content` verified here before using it.

    A process verifies a block once, and again after anything has written to the file or replaced it. Blocks are read
    from the file and not from the map, where a bad sector or a missing end would kill the process. Both go through one
    descriptor, so what is verified is what is mapped, even if the file is repaired meanwhile.

    Args:
        path: The file.
        sums: Its size and checksums.

    Raises:
        CacheDamageError: From the constructor and every method, if the file is missing, unreadable or changed. A
            `DAMAGE_MARK` is then left beside it.
    """

    def __init__(self, path: Path, sums: BlockSums) -> None:
        super().__init__(path)
        self.size = sums.size
        self._sums = sums
        # A byte for each block, which is 1 once it is verified.
        self._verified = bytearray(sums.blocks)
        self._first_unverified = 0
        # The file's inode and its modification and change times, for which `_verified` holds.
        self._stamp: tuple[int, int, int] | None = None
        self._opened()

    def __getstate__(self) -> dict[str, object]:
        # A copy may be on another host, so it verifies for itself.
        return {**super().__getstate__(), "_verified": bytearray(self._sums.blocks), "_first_unverified": 0}

    def notice_writes(self) -> None:
        """Check the file's size, and forget what was verified if it has been written to. Call it before each read."""
        self._check_status(self._opened())

    def verify(self, start: int, stop: int) -> None:
        """Verify the bytes from `start` up to `stop`."""
        if self._first_unverified == _ALL_VERIFIED or start >= stop:
            return
        file = self._opened()
        block_bytes = self._sums.block_bytes
        for block in range(start // block_bytes, (stop - 1) // block_bytes + 1):
            if not self._verified[block]:
                self._verify_block(file, block)

    def verify_rows(self, rows: NDArray[np.int64], offset: int, row_bytes: int) -> None:
        """Verify some rows of a table that begins at byte `offset`."""
        if self._first_unverified == _ALL_VERIFIED:
            return
        block_bytes = self._sums.block_bytes
        starts = rows.astype(np.int64, copy=False).ravel() * row_bytes + offset
        # Such a row lies in two blocks at most, so its ends tell whether it is verified.
        if row_bytes <= block_bytes:
            ends = np.concatenate((starts, starts + (row_bytes - 1)))
            if np.count_nonzero(np.frombuffer(self._verified, np.bool_).take(ends // block_bytes)) == len(ends):
                return
        for start in starts.tolist():
            self.verify(start, start + row_bytes)

    def _open(self) -> OpenFile:
        try:
            file = OpenFile(self._path)
        except OSError as error:
            if error.errno in _NOT_DAMAGE:
                raise unmappable_error(self._path, error) from None
            raise self._damage(f"can't be opened ({error.strerror})") from None
        self._check_status(file)
        return file

    def _check_status(self, file: OpenFile) -> None:
        try:
            status = os.fstat(file.descriptor)
        except OSError as error:
            raise self._damage(f"can't be read ({error.strerror})") from None
        for size in (status.st_size, len(file.content)):
            if size != self.size:
                raise self._damage(f"has {size:,} bytes, not {self.size:,}")
        stamp = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        if stamp != self._stamp:
            self._verified = bytearray(self._sums.blocks)
            self._first_unverified = 0
            self._stamp = stamp

    def _verify_block(self, file: OpenFile, block: int) -> None:
        problem = self._sums.problem_in(file.descriptor, block)
        if problem is not None:
            raise self._damage(problem)
        self._verified[block] = 1
        # `find` gives -1, which is `_ALL_VERIFIED`, when no block is left.
        self._first_unverified = self._verified.find(0, max(self._first_unverified, 0))

    def _damage(self, problem: str) -> CacheDamageError:
        """Mark the folder as damaged, and return the error to raise."""
        finding = f"{self._path} {problem}"
        folder = self._path.parent
        try:
            (folder / DAMAGE_MARK).touch()
        except OSError:
            return CacheDamageError(finding, f"Delete {folder}, or set data.cache_dir to another folder.")
        return CacheDamageError(finding, "Nothing damaged was used. Start again, and it will be prepared again.")
