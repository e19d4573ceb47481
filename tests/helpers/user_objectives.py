"""Objectives as users write them, right and wrong."""

import torch
from torch.nn import functional

from ds_pipeline_data.train.objectives import Objective


class Rating(Objective):
    """A score head that learns a column."""

    head = "score"
    columns = {"rating": "float32"}  # noqa: RUF012

    def loss(self, outputs, batch):
        return (outputs.scores() - batch["rating"][:, 0]).square().sum()


class SimPO(Objective):
    pairs = True

    def loss(self, outputs, batch):
        chosen, rejected = (outputs.log_probs().sum(-1) / (batch["labels"] != -100).sum(-1)).unbind(1)
        return -functional.logsigmoid(2 * (chosen - rejected) - 1).sum()


class Unsummed(SimPO):
    def loss(self, outputs, batch):
        return outputs.log_probs()


class Detached(SimPO):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch).detach()


class Clashing(SimPO):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch), {"step": (1, 1)}


class Averaged(SimPO):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch), {"mean": torch.ones(())}


class WithoutReference(SimPO):
    def loss(self, outputs, batch):
        return outputs.reference.sum()


class OfText(Rating):
    columns = {"rating": "str"}  # noqa: RUF012


def pair_rows(count):
    """A factory's pairs, of one length."""
    tokens = torch.randint(256, (count, 2, 6), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.StackDataset(input_ids=tokens, labels=tokens.masked_fill(torch.arange(6) < 2, -100))


class Mean(SimPO):
    def loss(self, outputs, batch):
        return outputs.log_probs().sum(-1).mean()


class WithWeights(SimPO):
    def __init__(self):
        self.temperature = torch.nn.Parameter(torch.ones(()))
