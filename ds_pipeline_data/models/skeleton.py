"""A model without weights, whose own forward makes the masks and rotary tables, and does all around the layers."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import DataError


class UnsplittableError(DataError):
    def __init__(self, config: Any, why: str) -> None:
        super().__init__(f"{config.model_type} can't be split into stages faithfully: {why}.")


def weightless(config: Any) -> Any:
    """The model with its parameters on the meta device, and its buffers real."""
    from transformers import AutoModelForCausalLM

    def to_meta(_: nn.Module, __: str, parameter: Any) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def decoder_layers(model: Any) -> tuple[str, nn.ModuleList]:
    count = model.config.get_text_config().num_hidden_layers
    found = [
        (name, held) for name, held in model.named_modules() if isinstance(held, nn.ModuleList) and len(held) == count
    ]
    if not found:
        raise UnsplittableError(model.config, f"it has no list of {count} decoder layers")
    return max(found, key=lambda entry: sum(parameter.numel() for parameter in entry[1].parameters()))


class Call(NamedTuple):
    """What a decoder layer is given besides the hidden states."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _Reached(BaseException):
    """Ends the model's forward early, with the tensor that it had come to."""


def _stop(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    raise _Reached(tensor)


class Skeleton:
    """The embedding, each decoder layer and the head are stubs, and each run says what they do."""

    def __init__(self, config: Any, layers_return_tuples: bool) -> None:
        self.model = model = weightless(config)
        self.layers_name, self._layers = decoder_layers(model)
        self.layer_count, self._tuples = len(self._layers), layers_return_tuples
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise UnsplittableError(config, "its head isn't one linear layer")
        self.tied, self._width, self._vocabulary = (
            head.weight is embedding.weight,
            embedding.weight.shape[1],
            head.out_features,
        )
        self._hidden_width = config.get_text_config().hidden_size
        if self.tied and head.bias is not None:
            raise UnsplittableError(config, "its head is tied to the embedding, but has a bias")
        names = {module: name for name, module in model.named_modules()}
        self.embedding_name, self.head_name = names[embedding], names[head]
        inside = {held for stub in (self._layers, embedding, head) for held in stub.modules()}
        self._outer = {module: name for module, name in names.items() if module not in inside}
        vars(embedding)["forward"] = lambda *_, **__: self._embedded
        vars(head)["forward"] = lambda hidden: self._at_head(hidden)
        for index, layer in enumerate(self._layers):
            layer.forward = partial(self._stub, index)
        self._placed: tuple[torch.device, torch.dtype] | None = None
        self._recorded: tuple[Any, torch.Tensor, list[Call]] | None = None
        self.before, self.after = self._sort_outer_modules()

    def _stub(self, index: int, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        hidden = self._at_layer(hidden_states, index, Call(arguments, keywords))
        return (hidden, None) if self._tuples else hidden

    def real(self, name: str) -> nn.Module:
        """A working copy of one of the model's modules, still without weights."""
        module = self.model.get_submodule(name)
        stub = vars(module).pop("forward", None)
        twin = copy.deepcopy(module, {id(self.model.config): self.model.config})
        if stub is not None:
            module.forward = stub
        return twin

    def _sort_outer_modules(self) -> tuple[list[str], list[str]]:
        """The other modules that have weights: those that run before the layers, and those that run after."""
        self._weighted = {m: name for m, name in self._outer.items() if list(m.parameters(recurse=False))}
        self._shapes = {
            f"{name}.{own}": p.shape
            for m, name in self._weighted.items()
            for own, p in m.named_parameters(recurse=False)
        }
        ran: list[str] = []
        hooks = [m.register_forward_pre_hook(lambda m, _: ran.append(self._weighted[m])) for m in self._weighted]
        positions = torch.arange(2)[None]
        self.enter(torch.zeros(1, 2, self._width), positions, {}, training=False)
        before, ran[:] = list(dict.fromkeys(ran)), []
        self.leave(torch.zeros(1, 2, self._hidden_width), positions, {}, training=False)
        for hook in hooks:
            hook.remove()
        for module, name in self._weighted.items():
            if name not in ran or any(child in self._outer and list(child.parameters()) for child in module.children()):
                raise UnsplittableError(
                    self.model.config, f"the weights of {name or 'the model'} belong to no one stage"
                )
        return before, [name for name in dict.fromkeys(ran) if name not in before]

    def _place(self, like: torch.Tensor) -> None:
        """Zeros that take no memory stand in for weights that are elsewhere. Buffers keep their precision."""
        if self._placed != (like.device, like.dtype):
            self._placed = like.device, like.dtype
            self._zeros = {name: like.new_zeros(()).expand(shape) for name, shape in self._shapes.items()}
            for module in self._outer:
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(like.device))

    def _run(
        self,
        like: torch.Tensor,
        positions: torch.Tensor,
        at_layer: Callable[[torch.Tensor, int, Call], torch.Tensor],
        at_head: Callable[[torch.Tensor], torch.Tensor] = _stop,
        *,
        embedded: torch.Tensor | None = None,
        weights: Mapping[str, torch.Tensor] | None = None,
        training: bool = False,
    ) -> torch.Tensor:
        self._place(like)
        for module in self._outer:
            if module.training != training:
                module.training = training
        self._embedded = like.new_zeros(*positions.shape, self._width) if embedded is None else embedded
        self._at_layer, self._at_head = at_layer, at_head
        # With a cache or a mask, transformers wouldn't keep packed documents apart.
        keywords = {"input_ids": torch.ones_like(positions), "position_ids": positions, "use_cache": False}
        try:
            return torch.func.functional_call(
                self.model, {**self._zeros, **(weights or {})}, (), keywords, tie_weights=False
            ).logits
        except _Reached as reached:
            return reached.args[0]
        finally:
            del self._embedded, self._at_layer, self._at_head

    def enter(self, embedded: torch.Tensor, positions: torch.Tensor, weights: Any, training: bool) -> torch.Tensor:
        """From the embedding's output to the first layer's input."""
        return self._run(embedded, positions, _stop, embedded=embedded, weights=weights, training=training)

    def call_for(self, index: int, hidden: torch.Tensor, positions: torch.Tensor) -> Call:
        """One run serves all of a stage's layers for a micro-batch."""
        # The positions are kept with it, so their address can't come to mean others.
        identity = positions.data_ptr(), positions.shape, hidden.dtype
        if self._recorded is None or self._recorded[0] != identity:
            calls: list[Call] = []

            def record(states: torch.Tensor, layer: int, call: Call) -> torch.Tensor:
                calls.append(call)
                return _stop(states) if layer == self.layer_count - 1 else states

            with torch.no_grad():
                self._run(hidden, positions, record)
            self._recorded = identity, positions, calls
        return self._recorded[2][index]

    def leave(self, hidden: torch.Tensor, positions: torch.Tensor, weights: Any, training: bool) -> torch.Tensor:
        """From the last layer's output to the head's input."""
        return self._run(hidden, positions, lambda *_: hidden, weights=weights, training=training)

    def finish(self, logits: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """What the model does to the head's output, such as capping it."""
        return self._run(logits, positions, lambda states, *_: states, lambda _: logits)
