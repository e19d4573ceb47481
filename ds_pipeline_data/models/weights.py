"""Giving a module its weights, from a pretrained model's files or freshly drawn, without touching any other's."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from .. import upstream
from ..errors import DataError
from ..order.keys import key
from .layers import FillWeights
from .skeleton import Skeleton


def assign_weights(name: str, module: nn.Module, tensor_for: Callable[[str], torch.Tensor]) -> None:
    """Give `module`, called `name` in the model, the tensors that `tensor_for` has under the model's names."""
    tensors = {local_name: tensor_for(f"{name}.{local_name}") for local_name in module.state_dict()}
    module.load_state_dict(tensors, assign=True)


def fresh_weights(skeleton: Skeleton, seed: int, dtype: torch.dtype) -> FillWeights:
    """The family's own initial values, seeded by each module's name, so that they are the same on any layout."""

    def fill(name: str, module: nn.Module) -> None:
        # NaN shows up a parameter that the family's rules pass over.
        blanks = {local_name: torch.full(tensor.shape, math.nan) for local_name, tensor in module.named_parameters()}
        module.load_state_dict(blanks, strict=False, assign=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key(seed, "weights", name))
            module.apply(partial(upstream.initialise_module, skeleton.model))
        for local_name, parameter in module.named_parameters():
            if parameter.isnan().any():
                family = skeleton.model.config.model_type
                raise DataError(f"{family} has no rule to initialise {name}.{local_name}. Set model.name.")
            # Drawn in float32 and then rounded, so that a run starts from the same values in any precision.
            parameter.data = parameter.data.to(dtype)

    return fill


class _StoredTensor(NamedTuple):
    """A tensor in a safetensors file, whose name there may not be the model's name for it."""

    path: Path
    name: str

    def first_row(self) -> torch.Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[:1].float()


def pretrained_weights(skeleton: Skeleton, name: str, dtype: torch.dtype) -> FillWeights:
    """The weights of a hub name or a folder, each read only when its module is filled.

    All are checked here to be present and of the right shape, so that every rank fails alike, whichever it would read.
    """
    expected = skeleton.model.state_dict()
    stored = _locate_tensors(skeleton, name, expected)
    if skeleton.tied:
        _share_tied_weight(skeleton, name, stored)
    missing = [tensor_name for tensor_name in expected if tensor_name not in stored]
    if missing:
        raise DataError(f"{name} lacks the weights {missing[:4]}. Use a causal language model, with its own config.")

    def read(tensor_name: str) -> torch.Tensor:
        # In the skeleton only parameters are on the meta device. A buffer keeps its own dtype.
        is_parameter = expected[tensor_name].is_meta
        wanted_dtype = dtype if is_parameter else expected[tensor_name].dtype
        location = stored[tensor_name]
        with safe_open(location.path, "pt") as file:
            return file.get_tensor(location.name).to(wanted_dtype, copy=True)

    return partial(assign_weights, tensor_for=read)


def _locate_tensors(skeleton: Skeleton, name: str, expected: Mapping[str, torch.Tensor]) -> dict[str, _StoredTensor]:
    """Where each tensor is stored, by the model's name for it. Only the files' headers are read."""
    rename = upstream.weight_renamer(skeleton.model)
    stored = {}
    for path in _weight_files(name):
        for stored_name, shape in _stored_shapes(path).items():
            tensor_name, needs_converting = rename(stored_name)
            if tensor_name in expected:
                expected_shape = list(expected[tensor_name].shape)
                if needs_converting or shape != expected_shape:
                    raise DataError(
                        f"{name} stores {stored_name} as {shape}, which can't be read straight into {tensor_name}, of "
                        f"{expected_shape}. Leave the sizes in model.config as they are; or, if transformers converts "
                        "this family's weights, save them once with save_pretrained(save_original_format=False)."
                    )
            stored[tensor_name] = _StoredTensor(path, stored_name)
    return stored


def _stored_shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}
    except SafetensorError as error:
        raise DataError(f"{path} can't be read ({error}). If it was cut short, download it again.") from None


def _share_tied_weight(skeleton: Skeleton, name: str, stored: dict[str, _StoredTensor]) -> None:
    """Point the embedding and the head at one tensor in `stored`. A file may have it under either name, or both."""
    tied_names = [f"{skeleton.embedding_name}.weight", f"{skeleton.head_name}.weight"]
    copies = [stored[tensor_name] for tensor_name in tied_names if tensor_name in stored]
    if not copies:
        return
    # One row is enough to tell weights that were trained apart.
    if len(copies) == 2 and not torch.equal(copies[0].first_row(), copies[1].first_row()):
        raise DataError(
            f"{name} ties its embedding and head, but stores two. Set model.config.tie_word_embeddings: false."
        )
    for tensor_name in tied_names:
        stored[tensor_name] = copies[0]


def _weight_files(name: str) -> list[Path]:
    """A model's one safetensors file, or all that its index lists."""
    single = _fetch(name, "model.safetensors")
    if single is not None:
        return [single]
    index = _fetch(name, "model.safetensors.index.json")
    if index is not None:
        file_names = set(json.loads(index.read_text())["weight_map"].values())
        fetched = [_fetch(name, file_name) for file_name in sorted(file_names)]
        paths = [path for path in fetched if path is not None]
        if len(paths) == len(file_names):
            return paths
    raise DataError(
        f"{name} has no complete set of safetensors weights, which is what lets each rank read only its own layers. "
        "Load it with transformers once, and save_pretrained it to a folder."
    )


def _fetch(name: str, file_name: str) -> Path | None:
    """One of a model's files, downloaded if need be; or None if it has no such file."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file_name)
    except OSError:
        return None
    return Path(path) if path else None
