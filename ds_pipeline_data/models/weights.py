"""Giving one module its weights: from a pretrained model's files, or freshly drawn."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from .. import upstream
from ..errors import DataError
from ..order.keys import key
from .layers import Fill
from .skeleton import Skeleton


def assign(name: str, module: nn.Module, tensor_for: Callable[[str], torch.Tensor]) -> None:
    """Give `module`, called `name` in the model, the tensors that `tensor_for` has under the model's names."""
    module.load_state_dict({own: tensor_for(f"{name}.{own}") for own in module.state_dict()}, assign=True)


def drawn(skeleton: Skeleton, seed: int, dtype: torch.dtype) -> Fill:
    """The family's own initial values, keyed by each module's name, so that they are the same on any layout."""

    def fill(name: str, module: nn.Module) -> None:
        blank = {own: torch.full(p.shape, math.nan) for own, p in module.named_parameters()}
        module.load_state_dict(blank, strict=False, assign=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key(seed, "weights", name))
            module.apply(lambda part: upstream.initialise_module(skeleton.model, part))
        for own, parameter in module.named_parameters():
            if parameter.isnan().any():
                raise DataError(
                    f"{skeleton.model.config.model_type} has no rule to initialise {name}.{own}. Set model.name."
                )
            parameter.data = parameter.data.to(dtype)

    return fill


def _weight_files(name: str) -> list[Path]:
    from transformers.utils import cached_file

    def fetch(file: str) -> Path | None:
        try:
            found = cached_file(name, file)
        except OSError:
            return None
        return Path(found) if found else None

    if single := fetch("model.safetensors"):
        return [single]
    if index := fetch("model.safetensors.index.json"):
        files = [fetch(file) for file in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
        if None not in files:
            return [file for file in files if file]
    raise DataError(
        f"{name} has no complete set of safetensors weights, which is what lets each rank read only its own layers. "
        "Load it with transformers once, and save_pretrained it to a folder."
    )


def pretrained(skeleton: Skeleton, name: str, dtype: torch.dtype) -> Fill:
    """Reads only the tensors that are asked for. Making it checks that every one is there."""
    rename, expected = upstream.weight_renamer(skeleton.model), skeleton.model.state_dict()
    places: dict[str, tuple[Path, str]] = {}
    for path in _weight_files(name):
        try:
            with safe_open(path, "pt") as file:
                shapes = {stored: file.get_slice(stored).get_shape() for stored in file.keys()}
        except SafetensorError as error:
            raise DataError(f"{path} can't be read ({error}). If it was cut short, download it again.") from None
        for stored, shape in shapes.items():
            own, converted = rename(stored)
            if own in expected and (converted or shape != list(expected[own].shape)):
                raise DataError(
                    f"{name} stores {stored} as {shape}, which can't be read straight into {own}, of "
                    f"{list(expected[own].shape)}. Leave the sizes in model.config as they are; or, if transformers "
                    "converts this family's weights, save them once with save_pretrained(save_original_format=False)."
                )
            places[own] = path, stored

    def read(own: str) -> torch.Tensor:
        path, stored = places[own]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored).to(dtype if expected[own].is_meta else expected[own].dtype, copy=True)

    if skeleton.tied:
        pair = [f"{skeleton.embedding_name}.weight", f"{skeleton.head_name}.weight"]
        stored_pair = [places[own] for own in pair if own in places]
        if len(stored_pair) == 2 and not torch.equal(*map(_first_row, stored_pair)):
            raise DataError(
                f"{name} ties its embedding and head, but stores two. Set model.config.tie_word_embeddings: false."
            )
        places.update(dict.fromkeys(pair, stored_pair[0]) if stored_pair else {})
    if missing := [own for own in expected if own not in places]:
        raise DataError(f"{name} lacks the weights {missing[:4]}. Use a causal language model, with its own config.")
    return lambda module_name, module: assign(module_name, module, read)


def _first_row(place: tuple[Path, str]) -> torch.Tensor:
    with safe_open(place[0], "pt") as file:
        return file.get_slice(place[1])[:1].float()
