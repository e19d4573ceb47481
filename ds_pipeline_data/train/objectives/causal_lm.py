"""Next-token prediction, the default objective."""

import torch

from .outputs import Outputs
from .protocol import Batch, Objective


class CausalLM(Objective):
    """The mean cross-entropy of a step's trained tokens."""

    metrics = ("perplexity",)

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        return outputs.cross_entropy()
