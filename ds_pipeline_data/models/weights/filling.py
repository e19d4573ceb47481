"""Giving a module its weights, from a pretrained model's files or freshly drawn, without touching any other's."""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn

from ... import upstream
from ...errors import DataError
from ...log import log
from ...order.keys import key
from ..split.layers import FillWeights
from ..split.skeleton import Skeleton
from ..upstream import Conversion
from .files import WeightFiles
from .plan import WeightPlan, vocabulary_tensors
from .resizing import with_rows


def assign_weights(name: str, module: nn.Module, tensor_for: Callable[[str], torch.Tensor]) -> None:
    """Give `module`, called `name` in the model, the tensors that `tensor_for` has under the model's names."""
    tensors = {local_name: tensor_for(f"{name}.{local_name}") for local_name in module.state_dict()}
    module.load_state_dict(tensors, assign=True)


def fresh_weights(skeleton: Skeleton, seed: int, dtype: torch.dtype) -> FillWeights:
    """Return a function that initialises a module by its family's rules, seeded by name to be alike on any layout."""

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


def pretrained_weights(
    skeleton: Skeleton,
    files: WeightFiles | str,
    dtype: torch.dtype,
    modules: Collection[str] | None = None,
    *,
    resize_embeddings: bool = False,
) -> FillWeights:
    """Return a function that gives a module its weights from a hub name or a folder, as `from_pretrained` would.

    The names of all are checked here. Those of `modules`, by default of all, are downloaded, and their shapes and
    dtypes checked. With `resize_embeddings`, the embedding and the head may be stored with another number of rows.

    Raises:
        DataError: If the weights can't be fetched, are quantised, or aren't exactly those of the model.
    """
    plan = WeightPlan(skeleton, files)
    names = skeleton.model.state_dict()
    wanted = [name for name in names if modules is None or any(name.startswith(f"{own}.") for own in modules)]
    plan.check_tensors(wanted, resize_embeddings)
    # So that only one stage says it.
    if f"{skeleton.head_name}.weight" in wanted:
        for warning in plan.warnings:
            log.warning("%s", warning)

    def fill(name: str, module: nn.Module) -> None:
        with torch.device("cpu"):
            assign_weights(name, module, _ModuleReader(skeleton, plan, module, name, dtype).tensor)

    return fill


def check_weights(skeleton: Skeleton, name: str) -> None:
    """Raise the `DataError` that any stage of a YAML run would get from these weights, going by the files' headers."""
    pretrained_weights(skeleton, WeightFiles(name, headers_only=True), torch.float32, resize_embeddings=True)


class _ModuleReader:
    """Reads the tensors of one module. The files stay mapped for as long as it lives."""

    def __init__(self, skeleton: Skeleton, plan: WeightPlan, module: nn.Module, name: str, dtype: torch.dtype) -> None:
        self._skeleton = skeleton
        self._plan = plan
        self._expected = module.state_dict(prefix=f"{name}.")
        self._parameters = dict(module.named_parameters(prefix=name, remove_duplicate=False))
        self._dtype = dtype
        self._readers: dict[str, Callable[[str], torch.Tensor]] = {}
        # One conversion may give several tensors, which wait here.
        self._converted: dict[str, torch.Tensor] = {}

    def tensor(self, name: str) -> torch.Tensor:
        """Return the tensor that the model has under `name`, in memory of its own."""
        conversion = self._plan.conversion_of.get(name)
        if conversion is None:
            return self._initial_value(name)
        if name not in self._converted:
            self._converted.update(self._convert(conversion))
        tensor = self._converted.pop(name)
        expected = self._expected[name]
        # A buffer keeps its own dtype.
        dtype = self._dtype if name in self._parameters else expected.dtype
        if tensor.shape != expected.shape and name in vocabulary_tensors(self._skeleton):
            return with_rows(tensor, len(expected), dtype)
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _convert(self, conversion: Conversion) -> dict[str, torch.Tensor]:
        stored = {}
        for source in conversion.sources:
            file_name = self._plan.files.file_of[source]
            if file_name not in self._readers:
                self._readers[file_name] = self._plan.files.open(file_name).reader()
            stored[source] = self._readers[file_name](source)
        return conversion.apply(self._skeleton.model, stored)

    def _initial_value(self, name: str) -> torch.Tensor:
        """Return the initial value of a tensor that isn't stored, and that the family says needn't be."""
        if name not in self._parameters:
            return self._expected[name]
        owner_name, _, local_name = name.rpartition(".")
        owner = self._skeleton.copy_module(owner_name)
        fresh_weights(self._skeleton, 0, self._dtype)(owner_name, owner)
        return owner.get_parameter(local_name).detach()
