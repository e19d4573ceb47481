"""Telling a model or a tokenizer that has only moved from another one, without reading all its weights."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..config.schema import Config

# A digest of each file, by its name.
Marks = dict[str, str]

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_VOCABULARY = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
# By key: the files of which two places must have at least one in common, and others that must be equal if both do.
_FILES = {
    "model.name": (_WEIGHTS, ("config.json",)),
    "model.adapter": (_WEIGHTS, ("adapter_config.json",)),
    "data.tokenizer": (_VOCABULARY, ("tokenizer_config.json", "special_tokens_map.json")),
}
_STRETCHES = 64
_STRETCH_BYTES = 2**16


def names_of_files(config: Config) -> dict[str, str | None]:
    """Return the folder or hub name that each key which names files stands for."""
    return {
        "model.name": config.model.name,
        "model.adapter": config.model.adapter,
        "data.tokenizer": config.data.tokenizer or config.model.name,
    }


def marks_of(key: str, name: str | None) -> Marks:
    """Return the digests of the files that matter to a key, as far as a folder or the hub's cache has them."""
    folder = _folder_of(name)
    if folder is None:
        return {}
    essential, others = _FILES[key]
    paths = sorted(path for pattern in (*essential, *others) for path in folder.glob(pattern) if path.is_file())
    return {path.name: _digest(path) for path in paths}


def are_same(key: str, one: Marks, other: Marks) -> bool:
    """Return True if two places hold the same. Either may lack files, since a rank downloads only its own shards."""
    shared = one.keys() & other.keys()
    essential, _ = _FILES[key]
    has_essential = any(Path(name).match(pattern) for name in shared for pattern in essential)
    return has_essential and all(one[name] == other[name] for name in shared)


def have_same_vocabulary_files(saved: Marks, now: Marks) -> bool:
    """Return False if a tokenizer's marks show that the files of its vocabulary have been replaced."""
    names = [name for name in _VOCABULARY if name in saved]
    shared = [name for name in names if name in now]
    return not names or not now or (bool(shared) and all(saved[name] == now[name] for name in shared))


def base_config(name: str | None) -> dict[str, Any] | None:
    """Return the content of a pretrained model's config.json, or None if this host has no such file to read."""
    folder = _folder_of(name)
    try:
        return None if folder is None else dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError):
        # Building the model says what is wrong with it.
        return None


def _folder_of(name: str | None) -> Path | None:
    if not name:
        return None
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "adapter_config.json", "tokenizer.json"):
        try:
            cached = try_to_load_from_cache(name, file)
        except ValueError:
            # It is a path that leads nowhere, and no hub name.
            return None
        if isinstance(cached, str):
            return Path(cached).parent
    return None


def _digest(path: Path) -> str:
    """Return a digest of a file's size and of evenly spread stretches, which cover all of a small file."""
    size = path.stat().st_size
    digest = hashlib.blake2b(str(size).encode(), digest_size=8)
    with path.open("rb") as file:
        for start in range(0, size, max(_STRETCH_BYTES, size // _STRETCHES)):
            file.seek(start)
            digest.update(file.read(_STRETCH_BYTES))
    return digest.hexdigest()
