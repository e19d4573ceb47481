"""Watching one run of the whole model, to learn what its layers pass to each other and where its routers are."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .dataflow import Dataflow, LayerCall, LayerFlow, Origin, Reference, Slot, replace_leaves, split_call, tensors_in
from .experts import stacked_weights
from .routing import ExpertsPlace, RouterPlace
from .weightless import Parts, UnsplittableError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class _LayerRun:
    """One call of a decoder layer. The arguments are copied as they were before the call, and after it."""

    index: int
    before: dict[Slot, Any]
    after: dict[Slot, Any]
    result: Any = None


class Trace:
    """One forward pass of a whole model, with what each decoder layer was given and gave.

    Args:
        model: The model, with weights.
        parts: Its parts.
        **inputs: The arguments of its forward.

    Attributes:
        output: What the model returned.
        experts: By a decoder layer's index, the modules in it that are told which experts each token goes to.

    Raises:
        UnsplittableError: Unless the model runs each layer once, in order, on the result of the one before.
    """

    def __init__(self, model: PreTrainedModel, parts: Parts, **inputs: Any) -> None:
        self._config = model.config
        self._runs: list[_LayerRun] = []
        # The modules inside the layers as they finish, each with its layer's index, its name there and its result.
        self._finished: list[tuple[int, str, list[weakref.ref[torch.Tensor]]]] = []
        self.experts: dict[int, list[ExpertsPlace]] = defaultdict(list)
        layers = model.get_submodule(parts.layers)
        with ExitStack() as hooks:
            for index, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, index), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(self._leave, with_kwargs=True))
                for name, module in layer.named_modules():
                    if name:
                        hooks.enter_context(module.register_forward_hook(partial(self._note, index, name)))
            self.output = model(**inputs)
        self._check_order(len(layers))

    def _enter(self, index: int, _layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        hidden, call = split_call(arguments, keywords)
        previous = self._runs[-1] if self._runs else None
        follows = previous is not None and previous.index == index - 1
        if previous is not None and follows and not torch.equal(tensors_in(previous.result)[0], hidden):
            raise UnsplittableError(
                self._config, f"the model itself changes the hidden states between its layers {index - 1} and {index}"
            )
        self._runs.append(_LayerRun(index, _snapshot(call), {}))

    def _leave(self, _layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
        run = self._runs[-1]
        run.after = _snapshot(split_call(arguments, keywords)[1])
        run.result = result

    def _note(self, index: int, name: str, module: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
        # Weakly, since all results together would take much memory. The model keeps its routers' logits alive.
        self._finished.append((index, name, [weakref.ref(leaf) for leaf in tensors_in(result)]))
        weights = stacked_weights(module)
        for place, argument in enumerate(arguments):
            if weights and isinstance(argument, torch.Tensor) and argument.ndim == 2:
                if not argument.is_floating_point():
                    self.experts[index].append(ExpertsPlace(name, place, len(next(iter(weights.values())))))

    def _check_order(self, count: int) -> None:
        order = [run.index for run in self._runs]
        if order == list(range(count)):
            return
        runs = Counter(order)
        skipped = [index for index in range(count) if not runs[index]]
        if skipped:
            raise UnsplittableError(self._config, f"on text it never calls its layer {skipped[0]}")
        raise UnsplittableError(self._config, "it runs its layers more than once, or out of order")

    def routers(self) -> dict[int, list[RouterPlace]]:
        """Return by a decoder layer's index the innermost modules in it that gave the model's `router_logits`."""
        wanted = {id(logits) for logits in tensors_in(getattr(self.output, "router_logits", None))}
        places = defaultdict(list)
        for index, name, leaves in self._finished:
            for place, leaf in enumerate(leaves):
                if id(leaf()) in wanted:
                    wanted.remove(id(leaf()))
                    places[index].append(RouterPlace(name, place))
        return dict(places)

    def plain_dataflow(self) -> Dataflow:
        """Return a dataflow that carries nothing, with which a skeleton can be built."""
        sizes = [None if isinstance(run.result, torch.Tensor) else len(run.result) for run in self._runs]
        return Dataflow(tuple(LayerFlow(size) for size in sizes))

    def dataflow(self, recomputed: list[LayerCall]) -> Dataflow:
        """Return what must be carried: each argument that differs from the one which a stage would make by itself.

        Args:
            recomputed: Each layer's arguments for the same tokens, as a skeleton without weights makes them.
        """
        finder = _CarriedTensors()
        for run, call in zip(self._runs, recomputed, strict=True):
            finder.add_layer(run, call.by_slot())
        return finder.dataflow(self.plain_dataflow())


class _CarriedTensors:
    """Follows tensors from layer to layer by their identity, and numbers those that a layer reads."""

    def __init__(self) -> None:
        # By a tensor's id: the layer that made it, with its place among what that layer gave; or else its origin.
        self._writers: dict[int, tuple[int, int]] = {}
        self._origins: dict[int, Origin] = {}
        # By a tensor's id, the layers that read it. By layer, its arguments that hold carried tensors.
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._tensors: dict[int, torch.Tensor] = {}
        self._arguments: list[dict[Slot, Any]] = []

    def add_layer(self, run: _LayerRun, recomputed: dict[Slot, Any]) -> None:
        """Note what the next layer reads and writes. `recomputed` are its arguments as a stage would make them."""
        slots = []
        for slot, value in run.before.items():
            given, own = tensors_in(value), tensors_in(recomputed.get(slot))
            is_from_layer = any(id(tensor) in self._writers for tensor in given)
            is_written_to = list(map(id, given)) != list(map(id, tensors_in(run.after[slot])))
            # Only one of them may have a tensor, such as the trial's labels or the positions. Weights never cause that.
            needs_weights = len(given) == len(own) and not all(map(_is_same_for_each_row, given, own))
            if is_from_layer or is_written_to or needs_weights:
                slots.append(slot)
        self._arguments.append({slot: run.before[slot] for slot in slots})
        for slot in slots:
            for leaf, tensor in enumerate(tensors_in(run.before[slot])):
                self._tensors[id(tensor)] = tensor
                self._readers[id(tensor)].append(run.index)
                if id(tensor) not in self._writers:
                    self._origins.setdefault(id(tensor), Origin(run.index, slot, leaf))
        for place, tensor in enumerate(tensors_in([run.result, [run.after[slot] for slot in slots]])):
            if id(tensor) not in self._origins and not any(tensor is given for given in tensors_in(run.before)):
                self._writers.setdefault(id(tensor), (run.index, place))

    def dataflow(self, plain: Dataflow) -> Dataflow:
        """Return `plain` with the tensors that were found."""
        groups = self._groups()
        numbers = {tensor: number for number, group in enumerate(groups) for tensor in group}
        made_by = [self._writers.get(group[0], (-1, 0)) for group in groups]
        last_readers = [self._readers[group[-1]][-1] for group in groups]
        layers = []
        for index, (flow, arguments) in enumerate(zip(plain.layers, self._arguments, strict=True)):
            reads = replace_leaves(arguments, torch.Tensor, lambda tensor: Reference(numbers[id(tensor)]))
            writes = {number: place for number, (writer, place) in enumerate(made_by) if writer == index}
            passes_on = [number for number, (writer, _) in enumerate(made_by) if writer <= index < last_readers[number]]
            layers.append(replace(flow, reads=reads, writes=writes, passes_on=tuple(passes_on)))
        entering = {
            number: tuple(self._origins[tensor] for tensor in group)
            for number, group in enumerate(groups)
            if group[0] in self._origins
        }
        return Dataflow(tuple(layers), entering)

    def _groups(self) -> list[list[int]]:
        """Return the tensors' ids, each alone, or in a stack with like ones that are each made for one layer."""
        groups: dict[object, list[int]] = defaultdict(list)
        for identity, tensor in self._tensors.items():
            origin = self._origins.get(identity)
            if origin is not None and len(self._readers[identity]) == 1:
                groups[origin.slot, origin.leaf, tensor.shape, tensor.dtype].append(identity)
            else:
                groups[identity].append(identity)
        return list(groups.values())


def _snapshot(call: LayerCall) -> dict[Slot, Any]:
    """Return a call's arguments with the same tensors in new containers, which the layer can't change."""
    return {slot: replace_leaves(value, torch.Tensor, lambda tensor: tensor) for slot, value in call.by_slot().items()}


def _is_same_for_each_row(given: torch.Tensor, own: torch.Tensor) -> bool:
    """Return True if two arguments are equal. Given no positions, a model makes one row of them serve for all."""
    fits = given.ndim == own.ndim and all(size in (1, full) for size, full in zip(given.shape, own.shape, strict=True))
    return fits and torch.equal(given.expand_as(own), own)
