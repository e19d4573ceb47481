"""Skipping the decoder layers that only repeat an earlier one, so that a trial of a deep model is quick."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from .dataflow import LayerCall, split_call, tensors_in

_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


class Repeats:
    """Makes each layer of a list pass on its input at no cost, if an earlier one has shown all that it could show.

    That holds for a layer which is built like the earlier one and is given the very same arguments, if there is no way
    for either to pass on anything but the hidden states: no container to write into, and no further result.

    Attributes:
        originals: Once the model has run, by the index of each layer that was skipped, that of the earlier one.
    """

    def __init__(self, layers: nn.Module) -> None:
        self.originals: dict[int, int] = {}
        # By what a layer is and was given, its index. By that index, the length of the tuple that it returned, if any.
        self._shown: dict[Hashable, int] = {}
        self._result_sizes: dict[int, int | None] = {}
        # Kept alive, so that no later tensor gets the id of one of them.
        self._calls: list[LayerCall] = []
        for index, layer in enumerate(layers.children()):
            vars(layer)["forward"] = partial(self._run_or_skip, index, _construction(layer, index), layer.forward)

    def skip_in(self, index: int, layer: nn.Module) -> None:
        """Make a copy of the skipped layer `index` pass on its input too."""
        vars(layer)["forward"] = partial(self._skip, index)

    def _run_or_skip(
        self, index: int, construction: Hashable, forward: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        _, call = split_call(arguments, keywords)
        self._calls.append(call)
        given = call.by_slot()
        kind = (construction, *given, *map(id, tensors_in(given)))
        if not all(map(_is_plain, given.values())):
            return forward(*arguments, **keywords)
        if kind in self._shown:
            self.originals[index] = self._shown[kind]
            return self._skip(index, *arguments, **keywords)
        result = forward(*arguments, **keywords)
        if len(tensors_in(result)) == 1:
            self._shown[kind] = index
            self._result_sizes[index] = None if isinstance(result, torch.Tensor) else len(result)
        return result

    def _skip(self, index: int, /, *arguments: Any, **keywords: Any) -> Any:
        hidden, _ = split_call(arguments, keywords)
        # Changed a little, or a model that goes back to an earlier layer's result would seem not to.
        hidden = hidden.roll(1, dims=-1)
        size = self._result_sizes[self.originals[index]]
        return hidden if size is None else (hidden, *[None] * (size - 1))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def _construction(layer: nn.Module, index: int) -> Hashable:
    """Return the classes, the weights' shapes and the switches of a layer's modules, but not its own index."""
    parts: list[Any] = []
    for name, module in layer.named_modules():
        parts.append((name, type(module), *(weight.shape for weight in module.parameters(recurse=False))))
        for attribute, value in vars(module).items():
            is_own_index = type(value) is int and value == index and "layer" in attribute
            if isinstance(value, bool | int | str | None) and not is_own_index:
                parts.append((attribute, value))
    return tuple(parts)
