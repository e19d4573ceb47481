"""Training only a part of a model: what is frozen, what of that is quantized, and where adapters go."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..engines.fingerprints import keep_in_checkpoints
from ..errors import DataError
from .name_patterns import matching_names
from .peft.experts import ExpertsForward, PackedStack
from .peft.lora import LoraPlan, base_name
from .peft.quantization import check_kind, is_linear, quantized
from .peft.targets import expert_weights, is_bypassed, linear_layers
from .split.experts import stacked_weights
from .split.skeleton import Skeleton


class Tuning:
    """What is done to each of a model's modules once it has its weights. It holds none, and needs no ranks.

    The arguments are those of `pipeline_module`.

    Attributes:
        lora: Where the adapters go, if there are any.
        shapes: The shape of each parameter of any stage, adapters included, by its name in the whole model.
        trained: The names of those that are trained.
        quantize: The kind of quantization, if any.
        quantized: The names, without adapters, of the weights that are quantized.

    Raises:
        DataError: If a setting is wrong or a library is missing, or if nothing is left to train.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        *,
        lora: Any = None,
        adapter: str | None = None,
        quantize: str | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        self._skeleton = skeleton
        self.quantize = quantize
        if quantize is not None:
            check_kind(quantize)
        self.lora = None if lora is None and adapter is None else LoraPlan(skeleton, lora, adapter)
        if self.lora is None:
            parameters = dict(skeleton.model.named_parameters(remove_duplicate=False))
            self.shapes = {name: list(parameter.shape) for name, parameter in parameters.items()}
            self.trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
        else:
            self.shapes = {name: self.lora.shapes[name] for name in self.lora.parameter_names}
            self.trained = set(self.lora.trained)
        self.trained = {name for name in self.trained if not skeleton.in_tower(name)}
        # A pattern may name a tower, which is frozen anyway.
        self._freeze(freeze)
        self.shapes = {name: shape for name, shape in self.shapes.items() if not skeleton.in_tower(name)}
        self.quantized = set() if quantize is None else self._quantizable_weights()
        # Whether building the model again brings back weights that a checkpoint may so leave out.
        self.has_base = self.lora is not None or bool(freeze)

    def _freeze(self, patterns: Sequence[str]) -> None:
        skeleton = self._skeleton
        frozen = matching_names(patterns, list(self.shapes), skeleton.text_name)
        if skeleton.tied:
            ends = (f"{skeleton.embedding_name}.", f"{skeleton.head_name}.")
            for name in list(frozen):
                for end in ends:
                    if name.startswith(end):
                        frozen |= {other + name.removeprefix(end) for other in ends}
        self.trained -= frozen
        if not self.trained:
            raise DataError(f"model.freeze is {list(patterns)}, which leaves nothing to train. Freeze less.")

    def _quantizable_weights(self) -> set[str]:
        # What an adapter's file holds must stay whole, even if it is frozen.
        whole = {base_name(name) for name in self.trained | self._adapter_tensors()}
        linear = [f"{name}.weight" for name in linear_layers(self._skeleton) if not is_bypassed(self._skeleton, name)]
        names = {*linear, *expert_weights(self._skeleton)} - whole
        if not names:
            raise DataError(
                f"model.quantize is {self.quantize!r}, but only frozen linear layers and experts of the decoder can "
                "be quantized, and there are none. Set model.lora or model.freeze too."
            )
        return names

    def _adapter_tensors(self) -> set[str]:
        return set() if self.lora is None else set(self.lora.file_keys.values())

    def parameter_names(self, name: str) -> list[str]:
        """Return the names of the parameters that the module `name` will have, relative to it."""
        return [full.removeprefix(f"{name}.") for full in self.shapes if full.startswith(f"{name}.")]

    def apply(
        self, name: str, module: nn.Module, seed: int, device: torch.device | str, is_recomputed: bool = False
    ) -> nn.Module:
        """Quantize, adapt and freeze the model's module `name`. Returns it, or what takes its place.

        Args:
            name: Its name in the whole model.
            module: A copy of it that has its weights.
            seed: For new adapters.
            device: Where to quantize.
            is_recomputed: Whether it is under activation checkpointing.
        """
        dtype = next(module.parameters()).dtype
        experts = {
            inner_name: inner for inner_name, inner in module.named_modules(prefix=name) if stacked_weights(inner)
        }
        for inner_name, inner in list(module.named_modules(prefix=name)):
            if f"{inner_name}.weight" in self.quantized and is_linear(inner):
                module.set_submodule(inner_name.removeprefix(f"{name}."), self._quantized_layer(inner, device))
        if self.lora is not None:
            module = self.lora.adapt(name, module, seed)
            self._load_adapter(name, module)
        for inner_name, inner in experts.items():
            outermost = module.get_submodule(inner_name.removeprefix(name).removeprefix("."))
            self._pack_experts(inner_name, inner, outermost, device, is_recomputed)
        adapter_tensors = self._adapter_tensors()
        for full_name, parameter in module.named_parameters(prefix=name):
            parameter.requires_grad_(full_name in self.trained)
            if parameter.is_floating_point():
                # Beside a quantized weight, peft leaves adapters in float32.
                parameter.data = parameter.data.to(dtype)
            if full_name in adapter_tensors:
                keep_in_checkpoints(parameter)
        return module

    def _pack_experts(
        self, name: str, experts: nn.Module, outermost: nn.Module, device: torch.device | str, is_recomputed: bool
    ) -> None:
        """Quantize the experts' frozen weights. It follows their adapters, for which peft needs the full ones."""
        stacks = {
            weight_name: self._packed_stack(weight, device)
            for weight_name, weight in stacked_weights(experts).items()
            if f"{name}.{weight_name}" in self.quantized
        }
        if stacks or outermost is not experts:
            ExpertsForward(outermost, experts, stacks, recomputes=not is_recomputed)

    # All that needs the weights' values

    def _quantized_layer(self, linear: nn.Module, device: torch.device | str) -> nn.Module:
        assert self.quantize is not None
        return quantized(linear, self.quantize, device)

    def _packed_stack(self, stack: torch.Tensor, device: torch.device | str) -> PackedStack:
        assert self.quantize is not None
        return PackedStack(stack, self.quantize, device)

    @torch.no_grad()
    def _load_adapter(self, name: str, module: nn.Module) -> None:
        assert self.lora is not None
        state = module.state_dict()
        for inner_name, tensor in self.lora.starting_tensors(name).items():
            state[inner_name].copy_(tensor)
