"""A checksum for each block of a file, taken as the file is written, so that any part can be verified by itself."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ...storage.checksums import checksum

# A random row costs one block to verify, and the checksums take 1/4096 of the file's size.
# Saved states hold keys that are made of the checksums, so this can't change.
_BLOCK_BYTES = 2**16
_DIGITS = len(checksum(b""))


@dataclass(frozen=True)
class BlockSums:
    """The size and the checksums of one file.

    Attributes:
        size: The file's size in bytes.
        block_bytes: The size of each block but the last, which may be shorter.
        checksums: The hex digests of all blocks, back to back.
    """

    size: int
    block_bytes: int
    checksums: str

    @property
    def blocks(self) -> int:
        """The number of blocks in the file."""
        return len(self.checksums) // _DIGITS

    def matches(self, block: int, data: bytes) -> bool:
        """Return True if `data` is what was written as this block."""
        return checksum(data) == self.checksums[block * _DIGITS : (block + 1) * _DIGITS]

    def problem_in(self, descriptor: int, block: int) -> str | None:
        """Read a block of the open file, and return what is wrong with it, or None if it is intact."""
        start = block * self.block_bytes
        size = min(self.block_bytes, self.size - start)
        try:
            data = os.pread(descriptor, size, start)
        except OSError as error:
            return f"can't be read in block {block} ({error.strerror})"
        if not self.matches(block, data):
            return f"fails its checksum in block {block} (bytes {start:,} to {start + size - 1:,})"
        return None


class _SummingFile(io.FileIO):
    """A new file that takes the checksums of what is written to it, from start to end."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")
        self._size = 0
        self._checksums: list[str] = []
        self._unfinished_block = bytearray()

    def write(self, data: Any) -> int:
        written = super().write(data)
        self._size += written
        rest = memoryview(data).cast("B")[:written]
        while rest:
            room = _BLOCK_BYTES - len(self._unfinished_block)
            self._unfinished_block += rest[:room]
            rest = rest[room:]
            if len(self._unfinished_block) == _BLOCK_BYTES:
                self._checksums.append(checksum(memoryview(self._unfinished_block)))
                self._unfinished_block = bytearray()
        return written

    def sums(self) -> BlockSums:
        checksums = "".join(self._checksums)
        if self._unfinished_block:
            checksums += checksum(memoryview(self._unfinished_block))
        return BlockSums(self._size, _BLOCK_BYTES, checksums)


class FolderWriter:
    """Makes the files of a new folder of the cache, and takes their checksums before the bytes reach the disk.

    Attributes:
        path: The folder, which exists.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, _SummingFile] = {}

    def create(self, name: str) -> IO[bytes]:
        """Open a new file, to be written without seeking. The caller closes it."""
        self._files[name] = _SummingFile(self.path / name)
        return io.BufferedWriter(self._files[name], _BLOCK_BYTES)

    def sums(self) -> dict[str, BlockSums]:
        """Return each file's checksums, by its name. All files must have been closed."""
        return {name: file.sums() for name, file in self._files.items()}
