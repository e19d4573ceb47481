"""Verifying the blocks of a cached file just before they are first used."""

import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import CacheDamageError
from .block_sums import BlockSums

# An empty file of this name has its folder verified whole at the next opening.
DAMAGE_MARK = "damaged"
_ALL_VERIFIED = -1


class BlockVerifier:
    """Stands beside the memory map of a cached file. Before using bytes of the map, a reader has them verified here.

    A process verifies a block once, and again after anything has written to the file. Blocks are read from the file
    and not from the map, where a bad sector or a missing end would kill the process. Make the verifier before the map:
    if the file is mended in between, the damaged one is then verified and the sound one mapped, not the reverse.

    Args:
        path: The file.
        sums: What it must hold.
        marks_damage: Whether to leave a `DAMAGE_MARK` beside a damaged file.

    Raises:
        CacheDamageError: From the constructor and every method, if the file is missing, unreadable or changed.
    """

    def __init__(self, path: Path, sums: BlockSums, *, marks_damage: bool = True) -> None:
        self._path = path
        self._sums = sums
        self._marks_damage = marks_damage
        # A byte for each block, which is 1 once it is verified; and the same memory as an array.
        self._verified = bytearray(sums.blocks)
        self._verified_array = np.frombuffer(self._verified, np.bool_)
        self._first_unverified = 0
        # The file's modification and change times, for which `_verified` holds.
        self._times = (0, 0)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._damage(f"can't be opened ({error.strerror})") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.notice_writes()

    def notice_writes(self) -> None:
        """Check the file's size, and forget what was verified if it has been written to. Call it before each read."""
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise self._damage(f"can't be read ({error.strerror})") from None
        if status.st_size != self._sums.size:
            raise self._damage(f"has {status.st_size:,} bytes, not {self._sums.size:,}")
        times = (status.st_mtime_ns, status.st_ctime_ns)
        if times != self._times:
            self._verified_array[:] = False
            self._first_unverified = 0
            self._times = times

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
        try:
            data = os.pread(self._descriptor, size, start)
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
