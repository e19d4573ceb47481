"""What passes from one decoder layer to the next besides the hidden states, and how a layer reads and writes it.

Most of a layer's arguments, such as masks and rotary tables, follow from the tokens and positions, so each stage makes
them again. The others are *carried*: per-layer embeddings, keys and values that later layers share, or a router's
state. `tracing` finds them in a run of the whole model, and declares them here as data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

# Names one of a layer's arguments after the hidden states: by its position, or by its keyword.
Slot = int | str
# The carried tensors, by their numbers.
Carried = dict[int, torch.Tensor]


class Tokens(NamedTuple):
    """A micro-batch's token ids, and their positions. Positions of one dimension are those of every row."""

    ids: torch.Tensor
    positions: torch.Tensor


class LayerCall(NamedTuple):
    """What the model gives a decoder layer besides the hidden states, such as its mask and rotary tables."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def by_slot(self) -> dict[Slot, Any]:
        """Return all arguments, the positional ones by their indices."""
        slots: dict[Any, Any] = dict(enumerate(self.arguments))
        return slots | self.keywords

    def replacing(self, values: Mapping[Slot, Any]) -> LayerCall:
        """Return the call with other values for some arguments."""
        if not values:
            return self
        arguments = tuple(values.get(index, value) for index, value in enumerate(self.arguments))
        return LayerCall(arguments, self.keywords | {slot: values[slot] for slot in values if isinstance(slot, str)})


def split_call(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[torch.Tensor, LayerCall]:
    """Return the hidden states among a decoder layer's arguments, and the rest. Some families pass them by name."""
    if arguments:
        return arguments[0], LayerCall(arguments[1:], keywords)
    rest = dict(keywords)
    return rest.pop("hidden_states"), LayerCall((), rest)


def replace_leaves(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return a copy of nested tuples, lists and mappings, in which `replace` has replaced each leaf of type `kind`."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)(replace_leaves(child, kind, replace) for child in value)
    if isinstance(value, Mapping):
        mapping_class: Any = type(value)
        return mapping_class({name: replace_leaves(child, kind, replace) for name, child in value.items()})
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in nested tuples, lists and mappings, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    children = value.values() if isinstance(value, Mapping) else value if type(value) in (tuple, list) else ()
    return [tensor for child in children for tensor in tensors_in(child)]


@dataclass(frozen=True)
class Reference:
    """Stands for the carried tensor of this number in a layer's argument."""

    number: int


class Origin(NamedTuple):
    """Where a tensor is among the arguments that the model makes for its layers before it runs the first."""

    layer: int
    slot: Slot
    leaf: int


@dataclass(frozen=True)
class LayerFlow:
    """How one decoder layer is called.

    Attributes:
        result_size: The length of the tuple that it returns, or None if it returns the hidden states alone.
        reads: The arguments that hold carried tensors or that it puts some into, with a `Reference` for each tensor.
        writes: By a carried tensor's number, its place among the tensors of the result and then of those arguments.
        passes_on: The numbers of the carried tensors that later layers need, in the order in which they are sent.
    """

    result_size: int | None = None
    reads: Mapping[Slot, Any] = field(default_factory=dict)
    writes: Mapping[int, int] = field(default_factory=dict)
    passes_on: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dataflow:
    """The carried tensors of a model.

    Attributes:
        layers: Each decoder layer's part in it.
        entering: The tensors that are made before the first layer, by their numbers. One with several origins is a
            *stack*, with an entry for each of those layers, since DeepSpeed sends at most about 50 tensors. Each
            layer takes the first entry and passes on the rest.
    """

    layers: tuple[LayerFlow, ...]
    entering: Mapping[int, tuple[Origin, ...]] = field(default_factory=dict)

    def before(self, index: int) -> tuple[int, ...]:
        """Return the numbers of the carried tensors that decoder layer `index` receives, in order."""
        return self.layers[index - 1].passes_on if index else tuple(self.entering)

    def gather_entering(self, calls: list[LayerCall]) -> list[torch.Tensor]:
        """Return the tensors that the first layer receives, from the arguments that the model has made for all."""
        carried = []
        for origins in self.entering.values():
            tensors = [tensors_in(calls[layer].by_slot()[slot])[leaf] for layer, slot, leaf in origins]
            carried.append(torch.stack(tensors) if len(origins) > 1 else tensors[0])
        return carried

    def run(
        self, index: int, layer: Callable[..., Any], hidden: torch.Tensor, call: LayerCall, received: list[torch.Tensor]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Call decoder layer `index` with its carried tensors. Return the hidden states, and what it passes on."""
        flow = self.layers[index]
        carried: Carried = dict(zip(self.before(index), received, strict=True))

        def take(reference: Reference) -> torch.Tensor:
            tensor = carried[reference.number]
            if len(self.entering.get(reference.number, ())) <= 1:
                return tensor
            carried[reference.number] = tensor[1:]
            return tensor[0]

        # New containers for each call, so that a recomputation doesn't find what the first call has put there.
        values = {slot: replace_leaves(template, Reference, take) for slot, template in flow.reads.items()}
        call = call.replacing(values)
        result = layer(hidden, *call.arguments, **call.keywords)
        if flow.writes:
            written = tensors_in([result, values])
            carried |= {number: written[place] for number, place in flow.writes.items()}
        return result if flow.result_size is None else result[0], [carried[number] for number in flow.passes_on]
