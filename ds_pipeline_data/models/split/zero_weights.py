"""Zeros that stand in for the weights which a run of the skeleton doesn't need, and watching what is done with them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .dataflow import tensors_in


class SkipZeroWeights(TorchFunctionMode):
    """Gives zeros at once for a lookup in, or a product with, a weight that zeros stand in for.

    Such a stand-in takes no memory, but torch would make a full copy, which for per-layer embeddings is gigabytes.
    """

    def __init__(self, zero_weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._zeros = {id(weight) for weight in zero_weights.values()}

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (functional.linear, functional.embedding) and len(arguments) > 1:
            inputs, weight = arguments[:2]
            if id(weight) in self._zeros and function is functional.linear:
                return inputs.new_zeros(*inputs.shape[:-1], weight.shape[0])
            if id(weight) in self._zeros:
                return weight.new_zeros(*inputs.shape, weight.shape[1])
        return function(*arguments, **(keywords or {}))


class NoteUsedWeights(TorchFunctionMode):
    """Notes which of some weights anything is computed from. A look at one's shape or dtype doesn't count.

    Attributes:
        used: Their names.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self.used: list[str] = []

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if tensors_in(result):
            self.used += [self._names[id(given)] for given in tensors_in(arguments) if id(given) in self._names]
        return result
