"""Giving a module its weights, from a pretrained model's files or freshly drawn, without touching any other's."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from .. import upstream
from ..errors import DataError
from ..order.keys import key
from .layers import FillWeights
from .resizing import with_mean_rows
from .skeleton import Skeleton
from .weight_files import WeightFiles, stored_shapes


def assign_weights(name: str, module: nn.Module, tensor_for: Callable[[str], torch.Tensor]) -> None:
    """Give `module`, called `name` in the model, the tensors that `tensor_for` has under the model's names."""
    tensors = {local_name: tensor_for(f"{name}.{local_name}") for local_name in module.state_dict()}
    module.load_state_dict(tensors, assign=True)


def fresh_weights(skeleton: Skeleton, seed: int, dtype: torch.dtype) -> FillWeights:
    """The family's own initial values, seeded by each module's name, so that they are the same on any layout."""

    def fill(name: str, module: nn.Module) -> None:
        # NaN shows up a parameter that the family's rules pass over.
        blanks = {
            local_name: torch.full(tensor.shape, math.nan, device="cpu")
            for local_name, tensor in module.named_parameters()
        }
        module.load_state_dict(blanks, strict=False, assign=True)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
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

    file_name: str
    name: str
    needs_converting: bool


def pretrained_weights(
    skeleton: Skeleton,
    files: WeightFiles | str,
    dtype: torch.dtype,
    modules: Collection[str] | None = None,
    *,
    resize_embeddings: bool = False,
) -> FillWeights:
    """The weights of a hub name or a folder, each read only when its module is filled.

    All are checked here to be listed. Those of `modules`, by default of all, are downloaded and their shapes checked.
    With `resize_embeddings`, the embedding and the head may be stored with too few rows, and get the rest as new ones.
    """
    if isinstance(files, str):
        files = WeightFiles(files)
    expected = skeleton.model.state_dict()
    stored = _locate_tensors(skeleton, files)
    wanted = [name for name in expected if modules is None or any(name.startswith(f"{own}.") for own in modules)]
    second_copy = _share_tied_weight(skeleton, stored) if skeleton.tied else None
    missing = [name for name in expected if name not in stored]
    if missing:
        raise DataError(
            f"{files.name} lacks the weights {missing[:4]}. Use a causal language model, with its own config."
        )
    head_name = f"{skeleton.head_name}.weight"
    may_grow = []
    if resize_embeddings:
        may_grow = [f"{skeleton.embedding_name}.weight", head_name, f"{skeleton.head_name}.bias"]
    paths = _fetch_checked(files, {name: stored[name] for name in wanted}, expected, may_grow)
    # Only the head's stage compares, so that no other needs the second copy's file.
    if second_copy is not None and head_name in wanted:
        paths |= _fetch_checked(files, {head_name: second_copy}, expected, may_grow)
        # One row is enough to tell weights that were trained apart.
        if not torch.equal(_first_row(paths, stored[head_name]), _first_row(paths, second_copy)):
            raise DataError(
                f"{files.name} ties its embedding and head, but stores two. Set model.config.tie_word_embeddings: "
                "false."
            )

    def read(tensor_name: str) -> torch.Tensor:
        # In the skeleton only parameters are on the meta device. A buffer keeps its own dtype.
        is_parameter = expected[tensor_name].is_meta
        wanted_dtype = dtype if is_parameter else expected[tensor_name].dtype
        location = stored[tensor_name]
        with torch.device("cpu"), safe_open(paths[location.file_name], "pt") as file:
            tensor = file.get_tensor(location.name)
            if tensor.shape != expected[tensor_name].shape:
                return with_mean_rows(tensor, len(expected[tensor_name]), wanted_dtype)
            return tensor.to(wanted_dtype, copy=True)

    return partial(assign_weights, tensor_for=read)


def _locate_tensors(skeleton: Skeleton, files: WeightFiles) -> dict[str, _StoredTensor]:
    """Where each tensor is stored, by the model's name for it."""
    rename = upstream.weight_renamer(skeleton.model)
    stored = {}
    for stored_name, file_name in files.file_of.items():
        tensor_name, needs_converting = rename(stored_name)
        stored[tensor_name] = _StoredTensor(file_name, stored_name, needs_converting)
    return stored


def _share_tied_weight(skeleton: Skeleton, stored: dict[str, _StoredTensor]) -> _StoredTensor | None:
    """Point the embedding and the head at one tensor in `stored`. If both names are stored, returns the other."""
    tied_names = [f"{skeleton.embedding_name}.weight", f"{skeleton.head_name}.weight"]
    copies = [stored[tensor_name] for tensor_name in tied_names if tensor_name in stored]
    if copies:
        stored.update(dict.fromkeys(tied_names, copies[0]))
    return copies[1] if len(copies) == 2 else None


def _fetch_checked(
    files: WeightFiles,
    wanted: Mapping[str, _StoredTensor],
    expected: Mapping[str, torch.Tensor],
    may_grow: Collection[str],
) -> dict[str, Path]:
    """The paths of the files that hold the `wanted` tensors, each of which is checked to fit the model."""
    paths = {}
    shapes = {}
    for tensor_name, (file_name, stored_name, needs_converting) in wanted.items():
        if file_name not in paths:
            paths[file_name] = files.path(file_name)
            shapes[file_name] = stored_shapes(paths[file_name])
        shape = shapes[file_name].get(stored_name)
        if shape is None:
            raise DataError(f"{paths[file_name]} lacks {stored_name}, though the index lists it. Save the model again.")
        expected_shape = list(expected[tensor_name].shape)
        lacks_rows = shape[1:] == expected_shape[1:] and shape[:1] < expected_shape[:1]
        fits = shape == expected_shape or (lacks_rows and tensor_name in may_grow)
        if needs_converting or not fits:
            resizing = (
                "pass resize_embeddings=True for a larger vocabulary; or, " if lacks_rows and not may_grow else ""
            )
            raise DataError(
                f"{files.name} stores {stored_name} as {shape}, which can't be read straight into {tensor_name}, of "
                f"{expected_shape}. Leave the sizes in model.config as they are; or, {resizing}if transformers "
                "converts this family's weights, save them once with save_pretrained(save_original_format=False)."
            )
    return paths


def _first_row(paths: Mapping[str, Path], tensor: _StoredTensor) -> torch.Tensor:
    with torch.device("cpu"), safe_open(paths[tensor.file_name], "pt") as file:
        return file.get_slice(tensor.name)[:1].float()
