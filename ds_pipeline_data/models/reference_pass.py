"""Running each micro-batch through a pipeline twice at once: as the model is, and without its adapters.

The second result is that of a reference model which takes no memory for weights. Its activations go from stage to stage
beside the others. They go as bytes, so the engine expects no gradient for them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .peft.extras import import_extra
from .split.dataflow import Tokens
from .upstream import switch_adapters

# A layer's result ends with these, which are the same in both passes.
_TOKEN_TENSORS = len(Tokens._fields)


class WithReference(NamedTuple):
    """What the last stage returns: the last layer's result with the adapters, and without them."""

    outputs: Any
    reference: Any


class ReferencePass:
    """Becomes the forward of a module from `pipeline_module`. Make one on every rank.

    Attributes:
        is_on: While this is False, the module runs as it did without.
    """

    def __init__(self, module: Any) -> None:
        self.is_on = True
        self._forward = module.forward
        self._layers = module.forward_funcs
        self._is_first = module.stage_id == 0
        self._is_last = module.stage_id == module.num_stages - 1
        # On a CPU, an int8 layer rounds otherwise when it isn't training, and both passes must round alike.
        self._modules = [inner for inner in module.modules() if not _is_quantized(inner)]
        lora_layer = import_extra("peft", "model.lora").tuners.lora.LoraLayer
        self._adapted = [inner for inner in self._modules if isinstance(inner, lora_layer)]
        vars(module)["forward"] = self

    def __call__(self, inputs: Any) -> Any:
        if not self.is_on:
            return self._forward(inputs)
        own, reference = (inputs, inputs) if self._is_first else _taken_apart(inputs)
        # First, so that what it needs for a moment doesn't come on top of this micro-batch's activations.
        with torch.no_grad(), self._as_base_model():
            for layer in self._layers:
                reference = layer(reference)
        own = self._forward(own)
        return WithReference(own, reference) if self._is_last else _joined(own, reference)

    @contextmanager
    def _as_base_model(self) -> Iterator[None]:
        """A context without adapters, dropout, or a count of the routing."""
        # `train()` would walk the modules, and set each one's attribute the slow way.
        training = [vars(inner) for inner in self._modules if inner.training]
        for attributes in training:
            attributes["training"] = False
        switch_adapters(self._adapted, on=False)
        try:
            yield
        finally:
            switch_adapters(self._adapted, on=True)
            for attributes in training:
                attributes["training"] = True


def _is_quantized(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and not module.weight.is_floating_point()


def _joined(own: tuple[torch.Tensor, ...], reference: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    alike = zip(reference[:-_TOKEN_TENSORS], own, strict=False)
    return *own, *(tensor.to(like.dtype).flatten().view(torch.uint8) for tensor, like in alike)


def _taken_apart(joined: tuple[torch.Tensor, ...]) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
    count = (len(joined) + _TOKEN_TENSORS) // 2
    own = joined[:count]
    reference = [content.view(like.dtype).view(like.shape) for content, like in zip(joined[count:], own, strict=False)]
    return own, (*reference, *own[-_TOKEN_TENSORS:])
