"""A Zstandard codec for fsspec that notices a truncated file.

fsspec's own reads through `zstandard`'s `stream_reader`, which takes a file that was cut short for a complete one.
pyarrow's and `backports.zstd`'s notice, but as fsspec calls them they refuse a file made with `zstd --long=31`.
"""

import io
from typing import IO, Any

import zstandard
from fsspec.compression import register_compression

# The codec's name. It claims no suffix, so other users of fsspec aren't affected.
ZSTD = "ds_pipeline_data.zstd"
# Nothing else limits what one read expands to, which is at most 32,768 times as much.
_READ_BYTES = 2**10
# What `zstd --long=31` makes, as for large dumps. The memory is taken only if a file needs it.
_LARGEST_WINDOW_BYTES = 2**31


def _open_zstd(stored: IO[bytes], mode: str) -> io.BufferedReader:
    """Open the content of all frames. Reads raise `OSError` for damage, and `EOFError` if a frame has no end."""
    return io.BufferedReader(_Reader(stored))


class _Reader(io.RawIOBase):
    def __init__(self, stored: IO[bytes]) -> None:
        self._stored = stored
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW_BYTES)
        # None between two frames.
        self._frame: Any = None
        self._after_frame = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            compressed = self._after_frame or self._stored.read(_READ_BYTES)
            if not compressed:
                if self._frame is not None:
                    raise EOFError("it ends in the middle of a Zstandard frame")
                return 0
            self._ready = memoryview(self._decompress(compressed))
        size = min(len(buffer), len(self._ready))
        buffer[:size] = self._ready[:size]
        self._ready = self._ready[size:]
        return size

    def _decompress(self, compressed: bytes) -> bytes:
        if self._frame is None:
            self._frame = self._decompressor.decompressobj()
        try:
            content: bytes = self._frame.decompress(compressed)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None
        self._after_frame = self._frame.unused_data
        if self._frame.eof:
            self._frame = None
        return content


register_compression(ZSTD, _open_zstd, extensions=[], force=True)
