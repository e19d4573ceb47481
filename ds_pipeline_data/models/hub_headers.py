"""Looking into a file of tensors on the hub by requests for ranges of it, without downloading it."""

import io
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from .tensor_files import SafetensorsHeader, TensorFile, pickled_contents

# Most headers come in one request of this size.
_BYTES_AT_ONCE = 2**17
_PARTIAL_CONTENT = 206
_TIMEOUT_SECONDS = 60


class HubTensorFile:
    """A `TensorFile` that stays on the hub until more is asked of it than its header can say.

    Args:
        url: The file's, at one commit.
        size: Its length in bytes.
        download: Fetches and opens the whole file.

    Raises:
        Exception: Of any kind, if the server gives no ranges or the header can't be read.
    """

    def __init__(self, url: str, size: int, download: Callable[[], TensorFile]) -> None:
        self._download = download
        self._file = io.BufferedReader(_Ranges(url, size), _BYTES_AT_ONCE)
        self._header: SafetensorsHeader | None = None
        if url.endswith(".safetensors"):
            self._header = SafetensorsHeader(self._file, size)
            self.contents = self._header.contents
        elif zipfile.is_zipfile(self._file):
            self._file.seek(0)
            self.contents = pickled_contents(self._file)
        else:
            raise ValueError("a file from before torch 1.6 can only be read whole")

    def reader(self) -> Callable[[str], torch.Tensor]:
        return self._download().reader()

    def first_row(self, name: str) -> torch.Tensor:
        if self._header is None:
            return self._download().first_row(name)
        return self._header.first_row(self._file, name)


class _Ranges(io.RawIOBase):
    """A file on the hub, of which each read is one request."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers

        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        headers = {**build_hf_headers(), "Range": f"bytes={self._position}-{end - 1}", "Accept-Encoding": "identity"}
        # As a stream, since a server that ignores the range sends the whole file.
        with get_session().stream("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code != _PARTIAL_CONTENT:
                raise OSError(f"the hub answered a request for a range with status {response.status_code}")
            data = response.read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
