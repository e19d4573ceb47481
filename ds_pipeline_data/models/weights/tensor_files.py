"""One file of tensors, as safetensors or as torch's pickle: what it holds, and each tensor without the others."""

import pickle
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Protocol

import torch
from safetensors import SafetensorError, safe_open

from ...errors import DataError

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
        """Return a function from a name to its tensor, which may be memory-mapped until both are dropped."""

    def first_row(self, name: str) -> torch.Tensor:
        """Return the first row of the matrix `name`."""


def open_tensor_file(path: Path) -> TensorFile:
    """Open a safetensors file or a torch pickle. Raise `DataError` if it is damaged, or holds more than tensors."""
    if path.name.endswith(".safetensors"):
        return _SafetensorsFile(path)
    return _PickledFile(path)


def meta_tensor(shape: Sequence[int], dtype: str) -> torch.Tensor:
    """Return a tensor on the meta device for an entry of a safetensors header, whose `dtype` is such as "BF16"."""
    # The remaining dtypes are those of packed or quantised numbers, and count as plain bytes.
    return torch.empty(shape, dtype=_DTYPES.get(dtype, torch.uint8), device="meta")


class _SafetensorsFile:
    """A `TensorFile` in the safetensors format."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}
                self.contents = {name: meta_tensor(part.get_shape(), part.get_dtype()) for name, part in slices.items()}
        except (SafetensorError, OSError) as error:
            raise DataError(f"{path} can't be read ({error}). If it was cut short, download it again.") from None

    def reader(self) -> Callable[[str], torch.Tensor]:
        return safe_open(self._path, "pt").get_tensor

    def first_row(self, name: str) -> torch.Tensor:
        with torch.device("cpu"):
            return safe_open(self._path, "pt").get_slice(name)[:1][0]


class _PickledFile:
    """A `TensorFile` that `torch.save` wrote. It is read with `weights_only`, so no code in it is run."""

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
        """Copy a file from before torch 1.6, which can only be read whole, to a temporary one that can be mapped."""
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
    """Return the tensors in a file that `torch.save` wrote, on the meta device. Their values aren't read."""
    contents = torch.load(file, "meta", weights_only=True)
    if not isinstance(contents, dict) or not all(isinstance(value, torch.Tensor) for value in contents.values()):
        raise ValueError("it isn't a model's state_dict")
    return contents
