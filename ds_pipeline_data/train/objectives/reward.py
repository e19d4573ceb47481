"""A reward model, trained with the Bradley-Terry loss."""

import torch
from torch.nn import functional

from .outputs import Outputs
from .protocol import PREFERENCE_METRICS, Batch, Metrics, Objective, preference_metrics


class Reward(Objective):
    """Raises the chosen answer's score above the rejected one's."""

    pairs = True
    head = "score"
    # A pair's two answers would get different masks, which only adds noise to their difference.
    dropout = False
    metrics = PREFERENCE_METRICS

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, Metrics]:
        rewards = outputs.scores()
        return -functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum(), preference_metrics(rewards)
