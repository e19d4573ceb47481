"""Objectives as users write them, right and wrong."""

import dataclasses
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from ds_pipeline_data.train.objectives import DPO, Objective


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


class PartlyMean(Objective):
    """DPO with a term for the chosen answer, ported from a trainer that takes means."""

    pairs = True
    needs_reference = True

    def loss(self, outputs, batch):
        log_probs = outputs.log_probs().sum(-1)
        chosen, rejected = (log_probs - outputs.reference).unbind(1)
        lengths = (batch["labels"][:, 0] != -100).sum(-1)
        return -functional.logsigmoid(0.1 * (chosen - rejected)).mean() - (log_probs[:, 0] / lengths).sum()


class InBatchNegatives(Objective):
    pairs = True
    head = "score"
    additive = False

    def loss(self, outputs, batch):
        chosen, rejected = outputs.scores().unbind(1)
        return (torch.logaddexp(chosen, rejected.logsumexp(0)) - chosen).sum()


class Undeclared(InBatchNegatives):
    additive = True


class Counting(SimPO):
    calls = 0

    def loss(self, outputs, batch):
        self.calls += 1
        return super().loss(outputs, batch) * min(1, self.calls / 100)


class OwnGenerator(SimPO):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def loss(self, outputs, batch):
        return super().loss(outputs, batch) * torch.rand((), generator=self.generator)


class OfLogits(SimPO):
    def loss(self, outputs, batch):
        return outputs.logits.sum()


class OfInputs(SimPO):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + batch["input_ids"].sum()


class ReducedInside(SimPO):
    def loss(self, outputs, batch):
        return outputs.per_token(functional.cross_entropy, batch["labels"]).sum()


class HalfThePairs(SimPO):
    def loss(self, outputs, batch):
        chosen, rejected = outputs.log_probs().sum(-1).unbind(1)
        return ((rejected - chosen) * (torch.rand(len(chosen)) < 0.5)).sum()


class Noisy(SimPO):
    """It draws from all three global generators."""

    def loss(self, outputs, batch):
        return super().loss(outputs, batch) * random.uniform(1, 2) * np.random.uniform(1, 2) * (1 + torch.rand(()))


class Weighted(Objective):
    columns = {"weight": "float32"}  # noqa: RUF012

    def loss(self, outputs, batch):
        return -(outputs.log_probs() * batch["weight"]).sum()

    def loss_terms(self, batch):
        return (batch["weight"] * (batch["labels"] != -100))[:, 1:].sum()


class Guarded(Weighted):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) if self.loss_terms(batch) else torch.zeros(())


class GuardedAfterwards(Weighted):
    """It takes a cross-entropy that it doesn't use, and gives a 0 that asks for a gradient."""

    def loss(self, outputs, batch):
        outputs.cross_entropy()
        return super().loss(outputs, batch) if self.loss_terms(batch) else torch.zeros((), requires_grad=True)


class OfStep(SimPO):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch), {"seen_step": (outputs.step, 1)}


class SmallMean(SimPO):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + 1e-6 * outputs.per_token(lambda logits: logits.logsumexp(-1)).mean()


class Centred(SimPO):
    """Twice the rows have the same mean, so its loss does double."""

    def loss(self, outputs, batch):
        chosen = outputs.log_probs().sum(-1)[:, 0]
        return (chosen - chosen.mean()).square().sum()


class InTwos(SimPO):
    def loss(self, outputs, batch):
        return outputs.log_probs().sum(-1)[:, 0].view(-1, 2).logsumexp(1).sum()


class ByPaddedLength(SimPO):
    def loss(self, outputs, batch):
        return -outputs.log_probs().mean(-1).sum()


class OneTerm(SimPO):
    def loss_terms(self, batch):
        return 1


class RandomTerms(SimPO):
    def loss_terms(self, batch):
        return len(batch["labels"]) * random.random()


class MeanAsMetric(SimPO):
    def loss(self, outputs, batch):
        total, count = super().loss(outputs, batch), self.loss_terms(batch)
        return total, {"again": (total / count, count)}


class CountingForLater(SimPO):
    calls = 0

    def loss(self, outputs, batch):
        self.calls += 1
        return super().loss(outputs, batch) * (1 if self.calls < 100 else 2)


class Caching(SimPO):
    """Right, though its first call sets an attribute and it uses the outputs once for each row."""

    def loss(self, outputs, batch):
        if not hasattr(self, "signs"):
            self.signs = torch.tensor([-1.0, 1.0])
        return sum(outputs.log_probs()[row].sum(-1) @ self.signs for row in range(len(batch["labels"])))


class Rewrapped(SimPO):
    def loss(self, outputs, batch):
        return torch.tensor(super().loss(outputs, batch).item(), requires_grad=True)


class LateBound(SimPO):
    def loss(self, outputs, batch):
        return sum([outputs.per_token(lambda logits: logits.logsumexp(-1) / part).sum() for part in (1, 4)])  # noqa: B023


class Capturing(SimPO):
    def loss(self, outputs, batch):
        total = outputs.cross_entropy()
        return outputs.per_token(lambda logits: logits.logsumexp(-1) * total).sum()


class Focal(SimPO):
    def loss(self, outputs, batch):
        return -outputs.per_token(self.focus, outputs.log_probs(), batch["labels"]).sum()

    def focus(self, logits, log_probs, _labels):
        return log_probs * logits.softmax(-1).amax(-1).log().square()


class FocalFromLogits(Focal):
    """The same loss, with no gradient through a field."""

    def focus(self, logits, _log_probs, labels):
        return super().focus(logits, -functional.cross_entropy(logits, labels, reduction="none"), labels)


class FocalCompiled(Focal):
    """It counts its compilations in a metric."""

    def __init__(self):
        graphs = []

        def backend(graph, _inputs):
            graphs.append(graph)
            return graph

        self.count_graphs = graphs.__len__
        self.focus = torch.compile(super().focus, backend=backend, fullgraph=True, dynamic=True)

    def loss(self, outputs, batch):
        return super().loss(outputs, batch), {"graphs": (self.count_graphs(), 1)}


class SharingLoss(SimPO):
    additive = False

    def loss(self, outputs, batch):
        baseline = outputs.cross_entropy().detach().clone()
        dist.all_reduce(baseline)
        return super().loss(outputs, batch) / baseline


class SharingTerms(SimPO):
    def loss_terms(self, batch):
        terms = torch.tensor(len(batch["labels"]))
        dist.all_reduce(terms)
        return terms


class Overwriting(SimPO):
    def loss(self, outputs, batch):
        batch["labels"].clamp_(min=0)
        return super().loss(outputs, batch)


class Replacing(SimPO):
    def loss(self, outputs, batch):
        batch["labels"] = batch["labels"].clamp(min=0)
        return super().loss(outputs, batch)


class WithScalarField(SimPO):
    def loss(self, outputs, batch):
        return outputs.per_token(lambda logits, temperature: (logits / temperature).logsumexp(-1), 2.0).sum()


class Decaying(SimPO):
    """It has a weight for each position up to the tests' sequence length."""

    def loss(self, outputs, batch):
        log_probs = outputs.log_probs()
        return -(log_probs * 0.98 ** torch.arange(40)[: log_probs.shape[-1]]).sum()


class Overflowing(SimPO):
    def loss(self, outputs, batch):
        return outputs.log_probs().sum(-1).mul(-100).exp().sum()


@dataclasses.dataclass
class AsDataclass(DPO):
    """DPO, with a metric in numpy's numbers."""

    beta: float = 0.1

    def loss(self, outputs, batch):
        total, metrics = super().loss(outputs, batch)
        return total, {**metrics, "half": (np.float32(0.5) * len(batch["labels"]), np.int64(len(batch["labels"])))}


def single_pairs():
    """A list, whose items are taken for micro-batches unless `data.item` says otherwise."""
    return list(pair_rows(40))
