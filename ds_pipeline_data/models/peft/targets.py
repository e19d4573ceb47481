"""Which of a decoder's linear layers can be adapted or quantized, and how a `LoraConfig` names them."""

import re
from collections.abc import Iterable

from torch import nn

from ..split.experts import stacked_weights
from ..split.skeleton import Skeleton
from .quantization import is_linear


def linear_layers(skeleton: Skeleton) -> dict[str, nn.Module]:
    """Return the decoder's linear layers that another module can stand in for, by their names."""
    layers = skeleton.model.get_submodule(skeleton.layers_name).named_modules(prefix=skeleton.layers_name)
    return {name: module for name, module in layers if is_linear(module) and not is_read_by_kernel(skeleton, name)}


def is_read_by_kernel(skeleton: Skeleton, name: str) -> bool:
    """Return True for a Mamba mixer's layer whose weight goes straight to a fused kernel, past any adapter.

    That is each but its first. A mixer is known by `A_log` and `D`, the parameters of its state space.
    """
    parent, _, own_name = name.rpartition(".")
    parameters = dict(skeleton.model.get_submodule(parent).named_parameters(recurse=False))
    return {"A_log", "D"} <= parameters.keys() and own_name != "in_proj"


def expert_weights(skeleton: Skeleton) -> list[str]:
    """Return the names of the decoder's stacks of experts' matrices."""
    layers = skeleton.model.get_submodule(skeleton.layers_name).named_modules(prefix=skeleton.layers_name)
    return [f"{name}.{weight}" for name, module in layers for weight in stacked_weights(module)]


def shortest_targets(skeleton: Skeleton, targets: Iterable[str]) -> set[str]:
    """Return the targets by their last names, such as "q_proj", which servers expect; longer where ambiguous."""
    targets = set(targets)
    others = [name for name, _ in skeleton.model.named_modules() if name not in targets and not skeleton.in_tower(name)]
    taken = {_ending(name, parts) for name in others for parts in (1, 2)}
    # If the experts have a weight named like a linear layer, peft takes all of an MLP's short names to mean them too.
    expert_names = {_ending(name, 1) for name in expert_weights(skeleton)}
    like_experts = {name.rpartition(".")[0] for name in targets if _ending(name, 1) in expert_names}
    shortest = set()
    for name in targets:
        lengths = (2,) if name.rpartition(".")[0] in like_experts else (1, 2)
        shortest.add(next((_ending(name, parts) for parts in lengths if _ending(name, parts) not in taken), name))
    return shortest


def _ending(name: str, parts: int) -> str:
    return ".".join(name.split(".")[-parts:])


def excluding_towers(skeleton: Skeleton, excluded: str | Iterable[str] | None) -> str:
    """Return peft's `exclude_modules` as a regular expression that matches all in a multimodal model's towers too."""
    patterns = [rf"{re.escape(tower)}(\..*)?" for tower in skeleton.towers]
    if isinstance(excluded, str):
        return excluded if excluded.startswith("|".join(patterns)) else "|".join([*patterns, f"(?:{excluded})"])
    return "|".join([*patterns, *(rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ()))])
