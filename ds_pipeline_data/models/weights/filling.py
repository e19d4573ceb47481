"""Giving a module its weights, from a pretrained model's files or freshly drawn, without touching any other's."""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn

from ...errors import DataError
from ...log import log
from ...order.keys import key
from ..split.skeleton import Skeleton
from ..split.weightless import initialise, is_within
from ..upstream import Conversion
from .files import WeightFiles
from .plan import WeightPlan, vocabulary_tensors
from .resizing import with_rows


def assign_weights(name: str, module: nn.Module, tensor_for: Callable[[str], torch.Tensor]) -> None:
    """Give `module`, called `name` in the model, the tensors that `tensor_for` has under the model's names."""
    tensors = {local_name: tensor_for(f"{name}.{local_name}") for local_name in module.state_dict()}
    module.load_state_dict(tensors, assign=True)


class FreshWeights:
    """Initialises a module by its family's rules, seeded by name to be alike on any layout. It is a `FillWeights`."""

    def __init__(self, skeleton: Skeleton, seed: int, dtype: torch.dtype) -> None:
        self._skeleton = skeleton
        self._seed = seed
        self._dtype = dtype
        # The tensors of the module that `tensor` has drawn last.
        self._drawn: dict[str, torch.Tensor] = {}

    def __call__(self, name: str, module: nn.Module) -> None:
        # NaN shows up a parameter that the family's rules pass over.
        blanks = {
            local_name: torch.full(tensor.shape, math.nan, device="cpu")
            for local_name, tensor in module.named_parameters()
        }
        module.load_state_dict(blanks, strict=False, assign=True)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key(self._seed, "weights", name))
            _initialise_all(self._skeleton, name, module)
        for local_name, parameter in module.named_parameters():
            if parameter.isnan().any():
                family = self._skeleton.model.config.model_type
                raise DataError(f"{family} has no rule to initialise {name}.{local_name}. Set model.name.")
            # Drawn in float32 and then rounded, so that a run starts from the same values in any precision.
            parameter.data = parameter.data.to(self._dtype)

    def tensor(self, name: str) -> torch.Tensor:
        """Return one of the model's tensors, as a stage would draw it with the rest of its module."""
        if name not in self._drawn:
            skeleton = self._skeleton
            layers = [f"{skeleton.layers_name}.{index}" for index in range(skeleton.layer_count)]
            modules = [skeleton.embedding_name, *skeleton.before, *layers, *skeleton.after, skeleton.head_name]
            owner = next((own for own in [*modules, *skeleton.towers] if is_within(name, own)), name.rpartition(".")[0])
            if owner == name:
                # A tower's lone weight, whose rule is that of a module which can't be copied.
                generator = torch.Generator("cpu").manual_seed(key(self._seed, "weights", name))
                shape = skeleton.model.get_parameter(name).shape
                return (torch.randn(shape, generator=generator) / math.sqrt(shape[-1])).to(self._dtype)
            module = skeleton.copy_module(owner)
            self(owner, module)
            self._drawn = module.state_dict(prefix=f"{owner}.")
        return self._drawn[name]


def _initialise_all(skeleton: Skeleton, name: str, module: nn.Module) -> None:
    """Initialise a module's children, and then the module, whose rule may overrule theirs."""
    for child_name, child in module.named_children():
        _initialise_all(skeleton, f"{name}.{child_name}", child)
    initialise(skeleton.model, name, module)


def pretrained_weights(
    skeleton: Skeleton,
    files: WeightFiles | str,
    dtype: torch.dtype,
    modules: Collection[str] | None = None,
    *,
    resize_embeddings: bool = False,
    seed: int = 0,
) -> "PretrainedWeights":
    """Return a function that gives a module its weights from a hub name or a folder, as `from_pretrained` would.

    The names of all are checked here. Those of `modules`, by default of all but the towers, are downloaded, and their
    shapes and dtypes checked. With `resize_embeddings`, the embedding and the head may have another number of rows.
    `seed` is for a score head that isn't stored.

    Raises:
        DataError: If the weights can't be fetched, are quantised, or aren't exactly those of the model.
    """
    plan = WeightPlan(skeleton, files)
    names = [name for name in plan.expected if not skeleton.in_tower(name)]
    wanted = [name for name in names if modules is None or any(name.startswith(f"{own}.") for own in modules)]
    plan.check_tensors(wanted, resize_embeddings)
    # So that only one stage says it.
    if f"{skeleton.head_name}.weight" in wanted:
        for warning in plan.warnings:
            log.warning("%s", warning)

    return PretrainedWeights(skeleton, plan, dtype, seed)


class PretrainedWeights:
    """Gives a module its stored weights. It is a `FillWeights`, and `pretrained_weights` makes one."""

    def __init__(self, skeleton: Skeleton, plan: WeightPlan, dtype: torch.dtype, seed: int) -> None:
        self._plan = plan
        self._skeleton = skeleton
        self._new_reader = partial(_Reader, skeleton, plan, dtype, seed)

    def __call__(self, name: str, module: nn.Module) -> None:
        with torch.device("cpu"):
            assign_weights(name, module, self._new_reader().tensor)

    def tensor(self, name: str) -> torch.Tensor:
        """Return one of the model's tensors. No file stays mapped. A tower's keeps its stored dtype."""
        if self._skeleton.in_tower(name):
            self._plan.check_tensors([name], may_resize=False)
        return self._new_reader().tensor(name)

    def lacks_tower(self, name: str) -> bool:
        """Return True for a tensor of a tower that isn't stored."""
        return self._skeleton.in_tower(name) and name not in self._plan.conversion_of


def check_weights(skeleton: Skeleton, name: str) -> None:
    """Raise the `DataError` that any stage of a YAML run would get from these weights, going by the files' headers."""
    pretrained_weights(skeleton, WeightFiles(name, headers_only=True), torch.float32, resize_embeddings=True)


class _Reader:
    """Reads some of the model's tensors. The files stay mapped for as long as it lives."""

    def __init__(self, skeleton: Skeleton, plan: WeightPlan, dtype: torch.dtype, seed: int) -> None:
        self._skeleton = skeleton
        self._plan = plan
        self._seed = seed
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
        expected = self._plan.expected[name]
        # A buffer keeps its own dtype. In the skeleton only parameters are on the meta device.
        dtype = self._dtype if expected.is_meta else expected.dtype
        if self._skeleton.in_tower(name):
            dtype = tensor.dtype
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
        if not self._plan.expected[name].is_meta:
            return self._plan.expected[name].clone()
        owner_name, _, local_name = name.rpartition(".")
        owner = self._skeleton.copy_module(owner_name)
        seed = self._seed if owner_name == self._skeleton.head_name else 0
        FreshWeights(self._skeleton, seed, self._dtype)(owner_name, owner)
        return owner.get_parameter(local_name).detach()
