"""Next-token prediction, the default objective."""

import torch

from .outputs import Outputs
from .protocol import Batch, Objective


class CausalLM(Objective):
    """The mean cross-entropy of a step's trained tokens."""

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        return outputs.cross_entropy()


def is_cross_entropy(objective: Objective) -> bool:
    """Return True if the loss is `CausalLM`'s own, and so has a perplexity. A subclass may have another."""
    kind = type(objective)
    return kind.loss is CausalLM.loss and kind.loss_terms is CausalLM.loss_terms and not objective.pairs
