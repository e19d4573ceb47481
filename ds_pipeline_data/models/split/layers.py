"""The pipeline's layers: `Embedding`, `Entrance`, a `DecoderLayer` for each of the model's, `Exit` and `Head`.

Only the hidden states and the integer positions pass from one to the next. Masks and rotary tables are made again on
each stage, because the engine expects a gradient for every float tensor that it sends, and they get none.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import nn

from ...batches.chunked_loss import Chunking, DeferredLogits, deferred_logits
from ...errors import DataError
from .documents import plain_positions
from .skeleton import Skeleton

# The hidden states and the positions. The engine takes only a plain tuple.
Activations = tuple[torch.Tensor, torch.Tensor]
# Gives weights to a module that has none. It takes the module's name in the whole model, and the module. It
# may return another module to take that one's place, such as an adapter around it.
FillWeights = Callable[[str, nn.Module], nn.Module | None]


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


def name_in_model(module_names: list[str], name_in_layer: str) -> str:
    """Translate a layer's name for a tensor, such as "held.0.weight", into the model's, such as "lm_head.weight"."""
    _held, position, rest = name_in_layer.split(".", 2)
    return f"{module_names[int(position)]}.{rest}"


class Embedding(Layer):
    """The token embedding alone, so that a tied head can share all of this layer."""

    def forward(self, inputs: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> Activations:
        """Embed `input_ids`, or `(input_ids, position_ids)` with positions that start again at each document."""
        tokens = inputs if isinstance(inputs, torch.Tensor) else inputs[0]
        if tokens.ndim != 2:
            raise DataError(
                f"the language model got tokens of the shape {list(tokens.shape)}, and takes [rows, length]. If your "
                'source gives single samples, pass item="sample"; in YAML, set data.item=sample.'
            )
        if isinstance(inputs, torch.Tensor):
            positions = plain_positions(tokens)
        else:
            positions = inputs[1]
            self.skeleton.rows.check(positions)
        return self.held[0](tokens), positions


class Entrance(Layer):
    """The layer for all between the embedding and the first decoder layer: position embeddings, a scale, dropout."""

    def forward(self, inputs: Activations) -> Activations:
        embedded, positions = inputs
        hidden = self.skeleton.before_layers(embedded, positions, self.weights(), self.training)
        # A stage may end after any layer, and only a contiguous tensor can be sent.
        return hidden.contiguous(), positions


class DecoderLayer(Layer):
    """One of the model's decoder layers, called with the arguments that the model itself would give it."""

    def forward(self, inputs: Activations) -> Activations:
        hidden, positions = inputs
        output = self.skeleton.run_layer(self.index, self.held[0], hidden, positions)
        if not isinstance(output, torch.Tensor):
            output = output[0]
        return output.contiguous(), positions


class Exit(Layer):
    """The layer for all between the last decoder layer and the head, such as the final norm."""

    def forward(self, inputs: Activations) -> Activations:
        hidden, positions = inputs
        hidden = self.skeleton.after_layers(hidden, positions, self.weights(), self.training)
        return hidden.contiguous(), positions


class Head(Layer):
    """The layer that turns hidden states into logits, for a model whose head has a weight of its own.

    With `chunking` the logits are deferred, and the head must be a plain linear layer.
    """

    def __init__(
        self, skeleton: Skeleton, names: list[str], fill: FillWeights, index: int = 0, chunking: Chunking | None = None
    ) -> None:
        super().__init__(skeleton, names, fill, index)
        self.chunking = chunking

    def forward(self, inputs: Activations) -> torch.Tensor | DeferredLogits:
        hidden, positions = inputs
        if self.chunking is None:
            return self.skeleton.after_head(self.held[0](hidden), positions)
        head = cast(nn.Linear, self.held[0])
        return deferred_logits(hidden, head.weight, head.bias, self.chunking)


def tied_head(embedding: Embedding, inputs: Activations) -> torch.Tensor:
    """Return the logits for hidden states, using the embedding's weight. It is the last layer of a tied model."""
    hidden, positions = inputs
    logits = nn.functional.linear(hidden, _weight_of(embedding))
    return embedding.skeleton.after_head(logits, positions)


def deferred_tied_head(chunking: Chunking, embedding: Embedding, inputs: Activations) -> DeferredLogits:
    """Return the logits of `tied_head` in deferred form, for the loss to compute in chunks."""
    hidden, _positions = inputs
    return deferred_logits(hidden, _weight_of(embedding), chunking=chunking)


def _weight_of(embedding: Embedding) -> torch.Tensor:
    """Return the embedding's weight. It is no parameter if only some tokens' rows are trained, but is made of two."""
    return cast(torch.Tensor, embedding.held[0].weight)
