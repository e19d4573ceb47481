"""An adapter's folder, as peft writes and reads it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from ...errors import DataError
from ..weights.files import fetch_file

CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"


class AdapterFiles:
    """A saved adapter, whose tensors are read one at a time.

    Args:
        name: A folder or a hub name.

    Attributes:
        settings: The settings of its `LoraConfig`.
        shapes: The shapes of its tensors, by their keys in the file.

    Raises:
        DataError: If a file is missing or damaged, or the adapter isn't a LoRA.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        config_path = self._fetch(CONFIG_FILE)
        self._weights_path = self._fetch(_WEIGHTS_FILE)
        try:
            self.settings: dict[str, Any] = dict(json.loads(config_path.read_text(encoding="utf-8-sig")))
            with safe_open(self._weights_path, "pt") as file:
                self.shapes = {key: list(file.get_slice(key).get_shape()) for key in file.keys()}
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise DataError(f"model.adapter is {name!r}, which can't be read ({error}). Save it again.") from None
        self._stored_keys = {key: key for key in self.shapes}
        kind = self.settings.get("peft_type")
        if kind != "LORA":
            raise DataError(f"model.adapter is {name!r}, whose peft_type is {kind!r}. Use a LoRA adapter.")

    def read(self, key: str) -> torch.Tensor:
        """Return the tensor `key` of the adapter's file, on the CPU."""
        with torch.device("cpu"), safe_open(self._weights_path, "pt") as file:
            return file.get_tensor(self._stored_keys[key])

    def rename(self, new_key: Callable[[str], str]) -> None:
        """Have `shapes` and `read` go by other keys than the file's."""
        self._stored_keys = {new_key(key): stored for key, stored in self._stored_keys.items()}
        self.shapes = {new_key(key): shape for key, shape in self.shapes.items()}

    def _fetch(self, file_name: str) -> Path:
        try:
            path = fetch_file(self.name, file_name)
        except DataError as error:
            raise DataError(f"model.adapter is {self.name!r}: {error}") from None
        if path is None:
            raise DataError(
                f"model.adapter is {self.name!r}, which has no {file_name}. Give a folder that `export` or peft's "
                "save_pretrained has written."
            )
        return path


def write_adapter(folder: Path, lora_config: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write a new folder with a `LoraConfig`, and the tensors by their keys in the file."""
    lora_config.save_pretrained(str(folder))
    # safetensors refuses tensors that share memory, as a tied embedding and head do.
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    (folder / _WEIGHTS_FILE).write_bytes(safetensors.torch.save(copies, metadata={"format": "pt"}))
