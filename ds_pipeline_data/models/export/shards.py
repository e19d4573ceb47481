"""Writing a model's tensors as transformers' safetensors files, holding only one file's at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from ..weights.files import WeightFiles

_MOST_SHARD_BYTES = 5 * 10**9


def shard_bytes(base: WeightFiles | None) -> int:
    """Return the size of an export's shards: 5 GB, or that of a sharded base's average shard if it is smaller."""
    if base is None or base.total_bytes is None:
        return _MOST_SHARD_BYTES
    count = len(set(base.file_of.values()))
    return _MOST_SHARD_BYTES if count == 1 else min(_MOST_SHARD_BYTES, base.total_bytes // count)


class ShardWriter:
    """Collects tensors, and writes them to a new file of `folder` whenever more wouldn't fit into `limit` bytes."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._held: dict[str, torch.Tensor] = {}
        self._held_bytes = 0
        self._total_bytes = 0
        # The names of the tensors in each file so far.
        self._shards: list[list[str]] = []

    def make_room(self, size: int) -> None:
        """Write what is held if `size` more bytes wouldn't fit. Call it before making them."""
        if self._held and self._held_bytes + size > self._limit:
            self._write_held()

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Take tensors, by their stored names, for the present shard."""
        for name, tensor in tensors.items():
            # safetensors refuses tensors that share memory, as the experts that were cut from one stack do.
            is_part = tensor.nbytes != tensor.untyped_storage().nbytes()
            self._held[name] = tensor.clone(memory_format=torch.contiguous_format) if is_part else tensor.contiguous()
            self._held_bytes += tensor.nbytes
            self._total_bytes += tensor.nbytes

    def finish(self) -> None:
        """Write the last shard, and give the files their names, which have their count in them."""
        if self._held:
            self._write_held()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file_name = "model.safetensors" if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            self._draft(number).rename(self._folder / file_name)
            weight_map |= dict.fromkeys(names, file_name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (self._folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")

    def _draft(self, number: int) -> Path:
        return self._folder / f"shard-{number}"

    def _write_held(self) -> None:
        try:
            safetensors.torch.save_file(self._held, self._draft(len(self._shards)), metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        self._shards.append(list(self._held))
        self._held = {}
        self._held_bytes = 0
