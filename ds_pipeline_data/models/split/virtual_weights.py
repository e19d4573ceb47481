"""Random weights for a model of any size, which take almost no memory and almost no time to multiply by.

A large weight is only a shape and a seed. Multiplying by it gives a cheap function of the other factor, in which each
output row depends on all of one input row and on the seed. That is no trained model's result. But two ways of running
a model give the same result with these weights if, and only if, they feed the same values to the same weights.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import nn

from ... import upstream
from ...order.keys import key
from .dataflow import replace_leaves, tensors_in

aten = torch.ops.aten

# Weights of up to this many elements are real tensors.
_MOST_REAL = 2**18
# An operation that has no rule here gets real values of up to this many elements.
_MOST_FILLED = 2**26
# The rank of the matrix that a virtual weight multiplies by.
_RANK = 16
# All values are read from one pool of random numbers, each tensor's from an offset in its first half.
_POOL = 2**22
# A prime, so that rows which overlap in the pool differ.
_ROW_STRIDE = 1009
_SCALE = 0.5


def give_virtual_weights(model: nn.Module) -> None:
    """Replace each parameter of a model, which may be on the meta device. Tied ones stay tied."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for module_name, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in replacements:
                weight = _weight_like(parameter, key(0, "weights", f"{module_name}.{name}"))
                replacements[parameter] = nn.Parameter(weight, requires_grad=False)
            setattr(module, name, replacements[parameter])


def _weight_like(parameter: torch.Tensor, seed: int) -> torch.Tensor:
    layout = torch.empty_like(parameter, device="meta")
    if not parameter.is_floating_point():
        return torch.zeros_like(parameter, device="cpu")
    if parameter.numel() > _MOST_REAL:
        return _VirtualWeight(layout, seed)
    return _values(layout, seed)


@functools.cache
def _pool() -> torch.Tensor:
    return torch.randn(_POOL, generator=torch.Generator("cpu").manual_seed(0), device="cpu")


def _noise(seed: int, rows: int, columns: int) -> torch.Tensor:
    """Return a matrix of standard normal values, as a view of the pool."""
    return _pool().as_strided((rows, columns), (_ROW_STRIDE, 1), seed % (_POOL // 2))


def _values(layout: torch.Tensor, seed: int) -> torch.Tensor:
    """Return real values for a weight: a matrix keeps its input's size, and a vector is far from both 0 and 1."""
    count = layout.numel()
    noise = _noise(seed, 1, min(count, _POOL // 4))[0].repeat(count // (_POOL // 4) + 1)[:count].view(layout.shape)
    values = noise * (_SCALE / math.sqrt(layout.shape[-1] or 1)) if layout.ndim > 1 else (noise / 4 + 1) * _SCALE
    return values.to(layout.dtype)


class _VirtualWeight(torch.Tensor):
    """A tensor on the CPU that has no memory.

    Attributes:
        layout_: A tensor on the meta device with its shape, strides and dtype.
        seed: What its values follow from.
    """

    layout_: torch.Tensor
    seed: int

    def __new__(cls, layout: torch.Tensor, seed: int) -> _VirtualWeight:
        weight = upstream.tensor_without_memory(cls, layout)
        weight.layout_ = layout
        weight.seed = seed
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, _types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        if operation in (aten.mm.default, aten.bmm.default) or "grouped_mm" in operation.name():
            return _product(*arguments[:2])
        if operation in (aten.addmm.default, aten.baddbmm.default):
            return arguments[0] + _product(*arguments[1:3])
        if operation is aten.embedding.default:
            return _rows(*arguments[:2])
        if operation is aten.index.Tensor and isinstance(arguments[0], _VirtualWeight) and arguments[0].ndim == 2:
            if len(arguments[1]) == 1 and arguments[1][0].dtype != torch.bool:
                return _rows(arguments[0], arguments[1][0])
        tensors = tensors_in((arguments, keywords))
        virtual = [tensor for tensor in tensors if isinstance(tensor, _VirtualWeight)]
        meets_activations = any(tensor.is_floating_point() for tensor in tensors if type(tensor) is torch.Tensor)
        if meets_activations or all(weight.numel() <= _MOST_REAL for weight in virtual):
            arguments, keywords = replace_leaves((arguments, keywords), torch.Tensor, _filled)
            return operation(*arguments, **keywords)
        # Views, copies and casts of a weight are virtual too.
        arguments, keywords = replace_leaves((arguments, keywords), torch.Tensor, _on_meta_device)
        if "device" in keywords:
            keywords["device"] = torch.device("meta")
        result = operation(*arguments, **keywords)
        return replace_leaves(result, torch.Tensor, lambda layout: _VirtualWeight(layout, virtual[0].seed))


def _on_meta_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.layout_ if isinstance(tensor, _VirtualWeight) else tensor.to("meta")


def _filled(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, _VirtualWeight):
        return tensor
    if tensor.numel() > _MOST_FILLED:
        raise NotImplementedError(f"a weight of the shape {list(tensor.shape)} is used outside a matrix product")
    return _values(tensor.layout_, tensor.seed)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Stand in for `left @ right`. Of a stack of matrices, such as a layer's experts, all act alike."""
    if not isinstance(right, _VirtualWeight):
        assert isinstance(left, _VirtualWeight)
        return _product(right.mT, _VirtualWeight(left.layout_.mT, left.seed)).mT.contiguous()
    inputs, outputs = right.shape[-2:]
    into_rank = _noise(right.seed // _POOL, _RANK, inputs).T * (_SCALE / math.sqrt(inputs * _RANK))
    return _filled(left) @ into_rank.to(left.dtype) @ _noise(right.seed, _RANK, outputs).to(left.dtype)


def _rows(table: _VirtualWeight, indices: torch.Tensor) -> torch.Tensor:
    """Stand in for looking up the rows of a table, such as an embedding or the experts' biases."""
    offsets = (indices * _ROW_STRIDE + table.seed % _POOL) % (_POOL // 2)
    return _pool().unfold(0, table.shape[1], 1)[offsets].to(table.dtype) * (_SCALE / math.sqrt(table.shape[1]))
