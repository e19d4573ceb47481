"""The pipeline's layers: `Embedding`, `Entrance`, a `DecoderLayer` for each of the model's, `Exit` and `Head`.

What passes from one to the next is declared by `Activations`. Masks and rotary tables aren't among it: each stage makes
them again, which costs less than sending them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ...batches.chunked_loss import Chunking, DeferredLogits, deferred_logits
from ...errors import DataError
from .dataflow import Tokens
from .documents import plain_positions
from .routing import RoutedLogits
from .skeleton import Skeleton

# `Activations` as a plain tuple, which is all that the engine takes.
Packed = tuple[torch.Tensor, ...]
# Gives weights to a module that has none. It takes the module's name in the whole model, and the module. It
# may return another module to take that one's place, such as an adapter around it.
FillWeights = Callable[[str, nn.Module], nn.Module | None]


class Activations(NamedTuple):
    """What one pipeline layer gives the next.

    Attributes:
        hidden: The hidden states.
        carried: What else later decoder layers need of earlier ones, as the skeleton's `flow` declares it.
        totals: If the model has an auxiliary loss, what the routers so far have added up for it.
        tokens: The micro-batch's token ids and positions.
    """

    hidden: torch.Tensor
    carried: list[torch.Tensor]
    totals: torch.Tensor | None
    tokens: Tokens

    def packed(self) -> Packed:
        """Return the tensors in the order in which they are sent."""
        totals = [] if self.totals is None else [self.totals]
        # A stage may end after any layer, and only a contiguous tensor can be sent.
        return tuple(tensor.contiguous() for tensor in (self.hidden, *self.carried, *totals, *self.tokens))

    @staticmethod
    def of(packed: Packed, skeleton: Skeleton) -> "Activations":
        """Undo `packed`."""
        hidden, *carried, ids, positions = packed
        totals = carried.pop() if skeleton.routing.coefficient else None
        return Activations(hidden, carried, totals, Tokens(ids, positions))


class Layer(nn.Module):
    """A pipeline layer, which holds copies of some of the model's modules and knows their names in the model.

    Args:
        skeleton: The model that the modules are copied from.
        names: The modules' names in it.
        fill: Gives each its weights.
        index: For a decoder layer, which one it is.
    """

    def __init__(self, skeleton: Skeleton, names: list[str], fill: FillWeights, index: int = 0) -> None:
        super().__init__()
        self.skeleton = skeleton
        self.names = names
        self.index = index
        # Checkpoints store weights as `held.<position>.<name>`, so this attribute's name can't change.
        self.held = nn.ModuleList(skeleton.copy_module(name) for name in names)
        for position, name in enumerate(names):
            replacement = fill(name, self.held[position])
            if replacement is not None:
                self.held[position] = replacement

    def weights(self) -> dict[str, torch.Tensor]:
        """Return this layer's parameters by their names in the whole model."""
        return {name_in_model(self.names, name): parameter for name, parameter in self.named_parameters()}

    def dtype(self, given: torch.Tensor) -> torch.dtype:
        """Return the dtype of this layer's weights, or else of `given`. Hidden states may have a wider one."""
        return next((weight for weight in self.parameters() if weight.is_floating_point()), given).dtype


def name_in_model(module_names: list[str], name_in_layer: str) -> str:
    """Translate a layer's name for a tensor, such as "held.0.weight", into the model's, such as "lm_head.weight"."""
    _held, position, rest = name_in_layer.split(".", 2)
    return f"{module_names[int(position)]}.{rest}"


class Embedding(Layer):
    """The token embedding alone, so that a tied head can share all of this layer."""

    def forward(self, inputs: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> Packed:
        """Embed `input_ids`, or `(input_ids, position_ids)` with positions that start again at each document."""
        ids = inputs if isinstance(inputs, torch.Tensor) else inputs[0]
        if ids.ndim != 2:
            raise DataError(
                f"the language model got tokens of the shape {list(ids.shape)}, and takes [rows, length]. If your "
                'source gives single samples, pass item="sample"; in YAML, set data.item=sample.'
            )
        tokens = Tokens(ids, plain_positions(ids) if isinstance(inputs, torch.Tensor) else inputs[1])
        self.skeleton.rows.check(tokens.positions)
        routing = self.skeleton.routing
        totals = routing.empty_totals(tokens) if routing.coefficient else None
        embedded = self.held[0](self.skeleton.ids_to_embed(tokens, self.dtype(ids)))
        return Activations(embedded, [], totals, tokens).packed()


class Entrance(Layer):
    """The layer for all between the embedding and the first decoder layer: position embeddings, a scale, dropout."""

    def forward(self, inputs: Packed) -> Packed:
        embedded, _, totals, tokens = Activations.of(inputs, self.skeleton)
        hidden, carried = self.skeleton.before_layers(embedded, tokens, self.weights(), self.training)
        return Activations(hidden, carried, totals, tokens).packed()


class DecoderLayer(Layer):
    """One of the model's decoder layers, called with the arguments that the model itself would give it."""

    def forward(self, inputs: Packed) -> Packed:
        skeleton = self.skeleton
        layer = self.held[0]
        hidden, carried, totals, tokens = Activations.of(inputs, skeleton)
        tally = skeleton.tally if self.training else None
        with skeleton.routing.watching(self.index, layer, tokens, tally) as router_logits:
            hidden, carried = skeleton.run_layer(self.index, layer, hidden, carried, tokens, self.dtype(hidden))
        if totals is not None:
            for logits in router_logits:
                totals = skeleton.routing.added_to(totals, logits, tokens)
        return Activations(hidden, carried, totals, tokens).packed()


class Exit(Layer):
    """The layer for all between the last decoder layer and the head, such as the final norm."""

    def forward(self, inputs: Packed) -> Packed:
        hidden, _, totals, tokens = Activations.of(inputs, self.skeleton)
        hidden = self.skeleton.after_layers(hidden, tokens, self.weights(), self.dtype(hidden), self.training)
        return Activations(hidden, [], totals, tokens).packed()


class Head(Layer):
    """The layer that turns hidden states into logits, for a model whose head has a weight of its own.

    With `chunking` the logits are deferred, and the head must be a plain linear layer.
    """

    def __init__(
        self, skeleton: Skeleton, names: list[str], fill: FillWeights, index: int = 0, chunking: Chunking | None = None
    ) -> None:
        super().__init__(skeleton, names, fill, index)
        self.chunking = chunking

    def forward(self, inputs: Packed) -> Any:
        if self.chunking is None:
            return _result(self, self.skeleton.after_head(self.held[0](inputs[0])), inputs)
        head = cast(nn.Linear, self.held[0])
        return _result(self, deferred_logits(inputs[0], head.weight, head.bias, self.chunking), inputs)


def tied_head(embedding: Embedding, inputs: Packed) -> Any:
    """Return the logits for hidden states, using the embedding's weight. It is the last layer of a tied model."""
    logits = nn.functional.linear(inputs[0], _weight_of(embedding))
    return _result(embedding, embedding.skeleton.after_head(logits), inputs)


def deferred_tied_head(chunking: Chunking, embedding: Embedding, inputs: Packed) -> Any:
    """Return the logits of `tied_head` in deferred form, for the loss to compute in chunks."""
    return _result(embedding, deferred_logits(inputs[0], _weight_of(embedding), chunking=chunking), inputs)


def _result(last: Layer, logits: torch.Tensor | DeferredLogits, inputs: Packed) -> Any:
    """Return the last layer's result. An evaluation leaves out the auxiliary loss, which depends on the batching."""
    totals = Activations.of(inputs, last.skeleton).totals
    return RoutedLogits(logits, totals) if totals is not None and last.training else logits


def _weight_of(embedding: Embedding) -> torch.Tensor:
    """Return the embedding's weight. It is no parameter if only some tokens' rows are trained, but is made of two."""
    return cast(torch.Tensor, embedding.held[0].weight)
