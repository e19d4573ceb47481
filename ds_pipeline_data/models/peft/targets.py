"""Which of a decoder's linear layers can be adapted or quantized, and how a `LoraConfig` names them."""

import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any, cast

from torch import nn

from ..split.experts import stacked_weights
from ..split.skeleton import Skeleton
from ..upstream import peft_refuses_target
from .quantization import is_linear

_READS_WEIGHT = re.compile(r"\bself\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))")


def linear_layers(skeleton: Skeleton) -> dict[str, nn.Module]:
    """Return the decoder's linear layers, by their names."""
    layers = skeleton.model.get_submodule(skeleton.layers_name).named_modules(prefix=skeleton.layers_name)
    return {name: module for name, module in layers if is_linear(module)}


def default_targets(skeleton: Skeleton) -> list[str]:
    """Return the decoder's linear layers, but for a Mamba mixer's last, which its fused kernel computes itself."""
    return [
        name
        for name in linear_layers(skeleton)
        if not (name.endswith(".out_proj") and is_bypassed(skeleton, name))
        and not peft_refuses_target(skeleton.model, name.rpartition(".")[2])
    ]


def is_bypassed(skeleton: Skeleton, name: str) -> bool:
    """Return True for a linear layer whose weight its parent may use directly, as a Mamba mixer's fused kernel does.

    It would get packed values from a quantized layer, and would miss an adapter.
    """
    parent, _, own_name = name.rpartition(".")
    module = skeleton.model.get_submodule(parent)
    # Bloom has such code only for this setting.
    return own_name in _children_whose_weight_is_read(cast(Any, type(module))) and getattr(
        module, "slow_but_exact", True
    )


@functools.cache
def _children_whose_weight_is_read(module_class: Any) -> frozenset[str]:
    """Go by the class's code, since no trial on a CPU takes the paths for an accelerator's kernels."""
    children = set()
    for name, method in inspect.getmembers(module_class, inspect.isfunction):
        if method.__module__.startswith("transformers.models.") and "init" not in name:
            children.update(_READS_WEIGHT.findall(inspect.getsource(method)))
    return frozenset(children)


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
