"""Writing a model's tensors as transformers' safetensors files, holding only one file's at a time."""

import ctypes
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from ..weights.files import WeightFiles

_MOST_SHARD_BYTES = 5 * 10**9


class Group(NamedTuple):
    """Tensors that are made together: their bytes in all, and a function that returns them by their stored names."""

    size: int
    make: Callable[[], Mapping[str, torch.Tensor]]


def shard_bytes(base: WeightFiles | None) -> int:
    """Return the size of an export's shards: 5 GB, or that of a sharded base's average shard if it is smaller."""
    if base is None or base.total_bytes is None:
        return _MOST_SHARD_BYTES
    count = len(set(base.file_of.values()))
    return _MOST_SHARD_BYTES if count == 1 else min(_MOST_SHARD_BYTES, base.total_bytes // count)


def write_shards(folder: Path, groups: Sequence[Group], limit: int) -> None:
    """Write groups of tensors in order, into files of at most `limit` bytes or else of one group, and their index."""
    shards: list[list[Group]] = []
    for group in groups:
        if not shards or sum(held.size for held in shards[-1]) + group.size > limit:
            shards.append([])
        shards[-1].append(group)
    if len(shards) == 1:
        _write_shard(folder / "model.safetensors", shards[0])
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(_write_shard(folder / file_name, shard), file_name)
    index = {"metadata": {"total_size": sum(group.size for group in groups)}, "weight_map": weight_map}
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    (folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")


def _write_shard(path: Path, groups: Sequence[Group]) -> list[str]:
    """Write one file, and return the names of its tensors."""
    tensors: dict[str, torch.Tensor] = {}
    for group in groups:
        _release_free_memory()
        tensors |= {name: tensor.contiguous() for name, tensor in group.make().items()}
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    return list(tensors)


def _release_free_memory() -> None:
    """Have glibc give back the gaps that tensors of under 32 MB leave in its heap, which add up to a shard's worth."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
