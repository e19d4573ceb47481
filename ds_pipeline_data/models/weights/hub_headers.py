"""Reading the names, shapes and dtypes in a weight file on the hub without downloading it."""

import contextlib
import zipfile
from collections.abc import Callable
from typing import IO

import torch

from .tensor_files import TensorFile, meta_tensor, pickled_contents

# Enough for the table of tensors in most of torch's files.
_BYTES_PER_REQUEST = 2**17


class HubTensorFile:
    """A `TensorFile` that stays on the hub until its tensors' values are needed.

    Args:
        repository: The hub name.
        file_name: The file's path in the repository.
        commit: The commit to read from.
        size: The file's length in bytes.
        download: Downloads and opens the whole file.

    Raises:
        Exception: Of any kind, if the header can't be read on the hub.
    """

    def __init__(
        self, repository: str, file_name: str, commit: str, size: int, download: Callable[[], TensorFile]
    ) -> None:
        self._path = f"{repository}@{commit}/{file_name}"
        self._size = size
        self._download = download
        # Where each tensor of a safetensors file begins, in bytes.
        self._starts: dict[str, int] = {}
        if file_name.endswith(".safetensors"):
            self.contents = self._read_safetensors_header(repository, file_name, commit)
        else:
            self.contents = self._read_pickle_header()

    def reader(self) -> Callable[[str], torch.Tensor]:
        """Download the file, and return a function from a name to its tensor."""
        return self._download().reader()

    def first_row(self, name: str) -> torch.Tensor:
        """Return the first row of the matrix `name`. The file is downloaded if the row can't be requested alone."""
        matrix = self.contents[name]
        if name in self._starts:
            # The download either works, or fails with the cause that a launch would give.
            with contextlib.suppress(Exception), self._open("none") as file:
                file.seek(self._starts[name])
                row = torch.frombuffer(bytearray(file.read(matrix[0].nbytes)), dtype=matrix.dtype)
                return row.view(matrix.shape[1:])
        return self._download().first_row(name)

    def _read_safetensors_header(self, repository: str, file_name: str, commit: str) -> dict[str, torch.Tensor]:
        from huggingface_hub import HfApi

        tensors = HfApi().parse_safetensors_file_metadata(repository, file_name, revision=commit).tensors
        # The format has the tensors without gaps, from the end of the header to the end of the file.
        header_bytes = self._size - max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
        if header_bytes <= 0:
            raise ValueError(f"{file_name} is shorter than its tensors")
        self._starts = {name: header_bytes + tensor.data_offsets[0] for name, tensor in tensors.items()}
        return {name: meta_tensor(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    def _read_pickle_header(self) -> dict[str, torch.Tensor]:
        with self._open("readahead") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("a file from before torch 1.6 can only be read whole")
            file.seek(0)
            return pickled_contents(file)

    def _open(self, cache_type: str) -> IO[bytes]:
        from huggingface_hub import HfFileSystem

        return HfFileSystem().open(self._path, block_size=_BYTES_PER_REQUEST, cache_type=cache_type)
