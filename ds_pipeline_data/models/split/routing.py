"""A mixture of experts across stages: the routers' auxiliary loss, and how many tokens each expert gets.

transformers' loss is `experts * sum(share_of_choices * mean_probability)`, with both factors taken over all layers
together. So it isn't a sum of the layers' own losses. Each layer adds to the two totals, which travel with the hidden
states, and the last stage multiplies them. The gradient goes back the same way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...batches.chunked_loss import IGNORED, DeferredLogits
from ...batches.loss import causal_lm_loss
from ...engines.tally import StepTally
from .dataflow import Tokens, tensors_in
from .documents import is_padding


class RouterPlace(NamedTuple):
    """A module of a decoder layer, and which of the tensors that it returns are the router's logits."""

    module: str
    leaf: int


class ExpertsPlace(NamedTuple):
    """A module of a decoder layer, which of its arguments has each token's chosen experts, and how many there are."""

    module: str
    argument: int
    experts: int


class RoutedLogits(NamedTuple):
    """What the last layer returns in training if the model has an auxiliary loss: the logits, and the totals."""

    logits: torch.Tensor | DeferredLogits
    totals: torch.Tensor


@dataclass(frozen=True)
class Routing:
    """Where a model's layers choose experts, and its auxiliary loss. The default is that of a dense model.

    Attributes:
        routers, experts: The places in each decoder layer, by its index.
        expert_count: The number of a router's logits.
        top_k: The number of experts that a token goes through.
        coefficient: The auxiliary loss's factor in the loss, or 0 if transformers adds none with this config.
        unused_coefficient: The factor that it would have if the config had `output_router_logits`.
    """

    routers: Mapping[int, list[RouterPlace]] = field(default_factory=dict)
    experts: Mapping[int, list[ExpertsPlace]] = field(default_factory=dict)
    expert_count: int = 0
    top_k: int = 0
    coefficient: float = 0.0
    unused_coefficient: float = 0.0

    def empty_totals(self, tokens: Tokens) -> torch.Tensor:
        """Return the totals before the first layer: of each expert's probability, and of how often it is chosen.

        Rows without positions don't say where their padding is, so they get totals for each token, until the labels do.
        """
        rows = tokens.ids.shape if tokens.positions.ndim == 1 else ()
        return torch.zeros(*rows, 2, self.expert_count, dtype=torch.float32, device=tokens.ids.device)

    @contextmanager
    def watching(
        self, index: int, layer: nn.Module, tokens: Tokens, tally: StepTally | None
    ) -> Iterator[list[torch.Tensor]]:
        """Yield a list that gets the router logits of decoder layer `index` as it runs. `tally` gets its choices."""
        found: list[torch.Tensor] = []
        choices: list[tuple[ExpertsPlace, torch.Tensor]] = []

        def note_logits(leaf: int, _module: nn.Module, _arguments: Any, result: Any) -> None:
            found.append(tensors_in(result)[leaf])

        # The hooks only collect. A compiled layer takes them in, and all layers can then share its code.
        def note_choices(place: ExpertsPlace, _module: nn.Module, arguments: tuple[Any, ...]) -> None:
            choices.append((place, arguments[place.argument]))

        with ExitStack() as hooks:
            for router in self.routers.get(index, ()):
                module = layer.get_submodule(router.module)
                hooks.enter_context(module.register_forward_hook(partial(note_logits, router.leaf)))
            for experts in self.experts.get(index, ()) if tally is not None else ():
                module = layer.get_submodule(experts.module)
                hooks.enter_context(module.register_forward_pre_hook(partial(note_choices, experts)))
            yield found
        if tally is None:
            return
        for place, chosen in choices:
            tally.add_loads((index, place.module), _loads(chosen, place.experts, tokens))
        # Some families' experts aren't told the choices, but get every token, scaled by its weight or by 0.
        if index not in self.experts and self.top_k:
            for logits in found:
                tally.add_loads((index, ""), _loads(logits.topk(self.top_k).indices, logits.shape[-1], tokens))

    def added_to(self, totals: torch.Tensor, logits: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        """Return the totals with one router's logits added, for the tokens that aren't padding."""
        probabilities = logits.reshape(*tokens.ids.shape, -1).softmax(-1)
        chosen = probabilities.topk(self.top_k).indices
        choices = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(-1, chosen, 1.0)
        by_token = torch.stack([probabilities.float(), choices], dim=2)
        if tokens.positions.ndim == 1:
            return totals + by_token
        return totals + _summed(by_token, ~is_padding(tokens.positions))

    def auxiliary_loss(self, totals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return transformers' `aux_loss` for a micro-batch. Without positions, padding follows a row's last label."""
        if totals.ndim > 2:
            totals = _summed(totals, labels.ne(IGNORED).flip(1).cumsum(1).flip(1) > 0)
        probabilities, choices = totals
        routed_tokens = (choices.detach().sum() / self.top_k).clamp(min=1)
        return self.expert_count * (probabilities / routed_tokens * choices / routed_tokens).sum()

    def loss(self, tally: StepTally, outputs: Any, labels_and_scale: Any) -> torch.Tensor:
        """Return `causal_lm_loss`, plus in training the auxiliary loss, which weighs as the micro-batch's labels do."""
        if not isinstance(outputs, RoutedLogits):
            return causal_lm_loss(outputs, labels_and_scale)
        cross_entropy = causal_lm_loss(outputs.logits, labels_and_scale)
        labels, scale = labels_and_scale
        weight = labels[..., 1:].ne(IGNORED).sum() * scale
        return cross_entropy + self.weighted_loss(tally, outputs.totals, labels, weight)

    def weighted_loss(
        self, tally: StepTally, totals: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        """Return the auxiliary part of the loss of a micro-batch with this weight in its step, and tally it."""
        auxiliary = self.coefficient * self.auxiliary_loss(totals, labels) * weight
        tally.add_auxiliary_loss(auxiliary)
        return auxiliary


def _summed(by_token: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Return the sum of totals of the shape (rows, length, 2, experts) over the tokens where `counts` is true."""
    return by_token.where(counts[..., None, None], 0).sum(dim=(0, 1))


@torch.no_grad()
def _loads(chosen: torch.Tensor, experts: int, tokens: Tokens) -> torch.Tensor:
    """Return how many tokens go to each expert, given each token's choices."""
    # One more bin takes padding, and choices of experts that have no weights.
    chosen = chosen.reshape(*tokens.ids.shape, -1).long().clamp(0, experts)
    if tokens.positions.ndim > 1:
        chosen = chosen.masked_fill(is_padding(tokens.positions)[..., None], experts)
    chosen = chosen.flatten()
    return chosen.new_zeros(experts + 1).scatter_add_(0, chosen, torch.ones_like(chosen))[:experts]
