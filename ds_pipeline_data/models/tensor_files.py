"""One file of tensors, as safetensors or as torch's pickle: what it holds, and each tensor without the others."""

import json
import pickle
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Protocol

import torch
from safetensors import SafetensorError, safe_open

from ..errors import DataError

# A safetensors file begins with the length of its header, in this many bytes.
_LENGTH_BYTES = 8
# The format allows no longer header.
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
}


class TensorFile(Protocol):
    """A file of named tensors.

    Attributes:
        contents: Each tensor on the meta device, which gives its shape and dtype.
    """

    contents: dict[str, torch.Tensor]

    def reader(self) -> Callable[[str], torch.Tensor]:
        """A function from a name to its tensor, which may be mapped from the file. Dropping both frees the memory."""

    def first_row(self, name: str) -> torch.Tensor:
        """A matrix's first row."""


def open_tensor_file(path: Path) -> TensorFile:
    """Raises `DataError` if the file is damaged, or holds anything but tensors."""
    if path.name.endswith(".safetensors"):
        return _SafetensorsFile(path)
    return _PickledFile(path)


class SafetensorsHeader:
    """What the start of a safetensors file says. Raises `ValueError` if a file of `size` bytes can't have it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > min(size, _MAX_HEADER_BYTES):
            raise ValueError("its header is longer than the file")
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        data_start = _LENGTH_BYTES + length
        if data_start + max((entry["data_offsets"][1] for entry in entries.values()), default=0) != size:
            raise ValueError("its header gives it another size")
        self._starts = {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}
        # The remaining dtypes are those of packed or quantised numbers, and count as plain bytes.
        self.contents = {
            name: torch.empty(entry["shape"], dtype=_DTYPES.get(entry["dtype"], torch.uint8), device="meta")
            for name, entry in entries.items()
        }

    def first_row(self, file: IO[bytes], name: str) -> torch.Tensor:
        matrix = self.contents[name]
        file.seek(self._starts[name])
        return torch.frombuffer(bytearray(file.read(matrix[0].nbytes)), dtype=matrix.dtype)


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                # The library's check of the header is the stricter one.
                self.reader()
                self._header = SafetensorsHeader(file, path.stat().st_size)
        except (SafetensorError, OSError, ValueError) as error:
            raise DataError(f"{path} can't be read ({error}). If it was cut short, download it again.") from None
        self.contents = self._header.contents

    def reader(self) -> Callable[[str], torch.Tensor]:
        return safe_open(self._path, "pt").get_tensor

    def first_row(self, name: str) -> torch.Tensor:
        with self._path.open("rb") as file:
            return self._header.first_row(file, name)


class _PickledFile:
    """It is read with `weights_only`, so no code in it is run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._copy: IO[bytes] | None = None
        try:
            if not zipfile.is_zipfile(path):
                self._copy_to_mappable_format()
            self.contents = pickled_contents(self._path)
        except pickle.UnpicklingError:
            raise DataError(
                f"{path} is damaged, or holds more than tensors, and reading that could run code. Download it again; "
                "or, if you trust it, load it with transformers and weights_only=False, and save_pretrained it."
            ) from None
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise DataError(f"{path} can't be read ({cause}). If it was cut short, download it again.") from None

    def _copy_to_mappable_format(self) -> None:
        """A file from before torch 1.6 can only be read whole. A temporary copy spares keeping it in memory."""
        tensors = torch.load(self._path, "cpu", weights_only=True)
        self._copy = tempfile.NamedTemporaryFile(suffix=".bin")
        self._path = Path(self._copy.name)
        torch.save(tensors, self._path)

    def reader(self) -> Callable[[str], torch.Tensor]:
        tensors = torch.load(self._path, "cpu", weights_only=True, mmap=True)
        return lambda name: tensors[name].detach()

    def first_row(self, name: str) -> torch.Tensor:
        return self.reader()(name)[0]


def pickled_contents(file: Path | IO[bytes]) -> dict[str, torch.Tensor]:
    """The tensors in what `torch.save` wrote, on the meta device. Their values aren't read."""
    contents = torch.load(file, "meta", weights_only=True)
    if not isinstance(contents, dict) or not all(isinstance(value, torch.Tensor) for value in contents.values()):
        raise ValueError("it isn't a model's state_dict")
    return contents
