"""The pipeline's layers. Only hidden states and integer positions pass from one to the next."""

from collections.abc import Callable

import torch
from torch import nn

from .skeleton import Skeleton

Pair = tuple[torch.Tensor, torch.Tensor]
# Gives a weightless module of the model, by its name there, its weights.
Fill = Callable[[str, nn.Module], None]


class Layer(nn.Module):
    """Holds some of the model's modules, and knows their names in it."""

    def __init__(self, skeleton: Skeleton, names: list[str], fill: Fill, index: int = 0) -> None:
        super().__init__()
        self.skeleton, self.names, self.index = skeleton, names, index
        self.held = nn.ModuleList(skeleton.real(name) for name in names)
        for name, module in zip(names, self.held, strict=True):
            fill(name, module)

    def model_name(self, own: str) -> str:
        """The model's name for the tensor that this layer calls `own`."""
        _, place, rest = own.split(".", 2)
        return f"{self.names[int(place)]}.{rest}"

    def weights(self) -> dict[str, torch.Tensor]:
        return {self.model_name(name): parameter for name, parameter in self.named_parameters()}


class Embedding(Layer):
    def forward(self, inputs: torch.Tensor | Pair) -> Pair:
        """Takes `input_ids`, or `(input_ids, position_ids)` with positions that start again at each document."""
        if isinstance(inputs, torch.Tensor):
            inputs = inputs, torch.arange(inputs.shape[1], device=inputs.device).repeat(len(inputs), 1)
        return self.held[0](inputs[0]), inputs[1]


class Entrance(Layer):
    def forward(self, inputs: Pair) -> Pair:
        return self.skeleton.enter(*inputs, self.weights(), self.training).contiguous(), inputs[1]


class DecoderLayer(Layer):
    def forward(self, inputs: Pair) -> Pair:
        hidden, positions = inputs
        call = self.skeleton.call_for(self.index, hidden, positions)
        output = self.held[0](hidden, *call.arguments, **call.keywords)
        return (output if isinstance(output, torch.Tensor) else output[0]).contiguous(), positions


class Exit(Layer):
    def forward(self, inputs: Pair) -> Pair:
        return self.skeleton.leave(*inputs, self.weights(), self.training).contiguous(), inputs[1]


class Head(Layer):
    def forward(self, inputs: Pair) -> torch.Tensor:
        return self.skeleton.finish(self.held[0](inputs[0]), inputs[1])


def tied_head(embedding: Embedding, inputs: Pair) -> torch.Tensor:
    return embedding.skeleton.finish(
        nn.functional.linear(inputs[0], embedding.held[0].get_parameter("weight")), inputs[1]
    )
