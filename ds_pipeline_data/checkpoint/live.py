"""A rank's weights and optimizer, by parameter name. Names hold the layer's index in the whole model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import upstream

TIED = "tied_modules"


class Piece(NamedTuple):
    """The stretch of a parameter that lies in a slot: one of the tensors that the optimizer steps."""

    name: str
    slot: int
    start_in_parameter: int
    start_in_slot: int
    size: int


@dataclass(frozen=True)
class LiveOptimizer:
    inner: torch.optim.Optimizer
    # Whether a slot is this replica's part of a group's flat fp32 masters, and not a parameter itself.
    flat: bool
    groups: list[list[str]]
    pieces: list[Piece]

    @property
    def slots(self) -> list[torch.Tensor]:
        return [slot for group in self.inner.param_groups for slot in group["params"]]


def live_optimizer(engine: Any) -> LiveOptimizer | None:
    """None where the state can't be laid out by name, and only DeepSpeed can load it."""
    optimizer = engine.optimizer
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    if optimizer is None or engine.has_moe_layers:
        return None
    if (flat := upstream.flat_pieces(optimizer)) is not None:
        inner, groups = optimizer.optimizer, [parameters for parameters, _ in flat]
        stretches = [(piece.parameter, slot, *piece[1:]) for slot, (_, pieces) in enumerate(flat) for piece in pieces]
    elif optimizer is engine.basic_optimizer:
        inner, groups = optimizer, [group["params"] for group in optimizer.param_groups]
        stretches = [(p, slot, 0, 0, p.numel()) for slot, p in enumerate(p for group in groups for p in group)]
    else:
        return None
    if any(parameter not in names for group in groups for parameter in group):
        return None
    pieces = [Piece(names[parameter], *place) for parameter, *place in stretches]
    return LiveOptimizer(inner, flat is not None, [[names[p] for p in group] for group in groups], pieces)


def optimizer_name(engine: Any) -> str | None:
    return None if engine.optimizer is None else type(engine.basic_optimizer).__name__


def layers_of(name: str, layers: dict[int, Any]) -> list[int]:
    """Which of a rank's layers hold a tensor: several if it is tied, none if it is the loss function's, say."""
    head, _, rest = name.partition(".")
    if head == TIED:
        return [
            index
            for index, spec in layers.items()
            if hasattr(spec, "tied_weight_attr") and rest.startswith(f"{spec.key}.")
        ]
    return [int(head)] if head.isdecimal() else []
