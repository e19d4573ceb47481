"""Reading a checkpoint's weights by name."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from .. import upstream
from ..errors import ResumeError
from .files import Pickled, read_json
from .folder import INDEX, Checkpoint
from .index import SavedParts

# By file, the key of each tensor in it.
Whereabouts = dict[str, dict[str, str]]


def plan_weights(module: Any, saved: SavedParts, strict: bool) -> Whereabouts:
    """Where each of this rank's tensors lies. Refuses a checkpoint of another model."""
    live, layers = module.state_dict(), upstream.local_layers(module)
    found: Whereabouts = defaultdict(dict)
    missing = []
    for name, value in live.items():
        entries = [part["weights"][name] for part in (saved.holding(name), *saved.all) if name in part["weights"]]
        if not entries:
            missing.append(name)
        elif isinstance(value, torch.Tensor) and list(value.shape) != entries[0]["shape"]:
            raise ResumeError(
                f"{name} has the shape {list(value.shape)}, but was saved as {entries[0]['shape']}. "
                "Build the model as it was when the checkpoint was saved."
            )
        elif entry := next((entry for entry in entries if "file" in entry), None):
            found[entry["file"]][name] = entry["key"]
    own = tuple(f"{index}." for index in layers)
    unused = [name for part in saved.all for name in part["weights"] if name.startswith(own) and name not in live]
    if strict and (missing or unused or saved.layer_count != module.parts[-1]):
        raise ResumeError(
            f"the checkpoint is of another model: it has {saved.layer_count} layers and this one {module.parts[-1]}; "
            f"it lacks {missing[:6]} and has {unused[:6]} besides. Build the model as it was, "
            "or pass load_module_strict=False."
        )
    return found


def _tensors_in(path: Path, keys: dict[str, str]) -> dict[str, Any]:
    contents = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else Pickled(path).contents
    return {name: contents[key] for name, key in keys.items()}


def check_readable(path: Path, whereabouts: Whereabouts) -> None:
    for file, keys in whereabouts.items():
        _tensors_in(path / file, keys)


def load_weights(module: Any, path: Path, whereabouts: Whereabouts) -> None:
    for file, keys in whereabouts.items():
        module.load_state_dict(_tensors_in(path / file, keys), strict=False)


def read_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor of the whole model once, memory-mapped, by its name in the PipelineModule."""
    if checkpoint.layout["tensor_ranks"] > 1:
        raise ResumeError(f"{checkpoint.path} is tensor-parallel, and only its model knows how to join its tensors.")
    found: Whereabouts = defaultdict(dict)
    seen: set[str] = set()
    for _, part in sorted(read_json(checkpoint.path / INDEX).items()):
        for name, entry in part["weights"].items():
            if "file" in entry and name not in seen:
                seen.add(name)
                found[entry["file"]][name] = entry["key"]
    for file, keys in found.items():
        yield from _tensors_in(checkpoint.path / file, keys).items()
