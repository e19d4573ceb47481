"""The base class of all objectives."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from .outputs import IGNORED, Outputs

# A micro-batch's fields by name, on the last stage's device.
Batch = Mapping[str, torch.Tensor]
# For each name, a sum and the count that it is to be divided by.
Metrics = dict[str, tuple[Any, Any]]
PREFERENCE_METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


class Objective:
    """What a YAML run optimizes. Subclass it, write `loss`, and name the class as `objective.type`.

    A step's loss is the sum of `loss` over its micro-batches, divided by the sum of their `loss_terms`. So it is the
    same on any layout. Every rank and every command makes an instance, from `objective.arguments`. An instance must
    keep no state between calls, since no checkpoint would hold it.

    Attributes:
        pairs: Whether records are preference pairs. A batch's fields then have the shape (pairs, 2, length), with the
            chosen answer first, and not (rows, length).
        head: "logits" for a language model, or "score" for a reward model's head.
        columns: The records' columns of numbers that the batch is to have, each with numpy's type of one token's value,
            such as "float32" or `("int64", 8)`. A record gives a value for each token, or one for all of them.
        needs_reference: Whether `outputs.reference` is read. It is only for pairs.
        dropout: False turns off the dropout that the model's config.json asks for.
        additive: False declares that a row's loss depends on the other rows of its micro-batch, as with in-batch
            negatives. The result then depends on the micro-batch's size, which is otherwise refused.
        metrics: The names of the metrics that `loss` gives, if `checkpoint.best` is to be checked before training.

    Example:
        >>> class Smoothed(Objective):
        ...     def loss(self, outputs, batch):
        ...         uniform = outputs.per_token(lambda logits: -logits.log_softmax(-1).mean(-1))
        ...         return 0.9 * outputs.cross_entropy() + 0.1 * uniform.sum()
    """

    pairs: bool = False
    head: str = "logits"
    columns: Mapping[str, Any] = MappingProxyType({})
    needs_reference: bool = False
    dropout: bool = True
    additive: bool = True
    metrics: tuple[str, ...] | None = None

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor | tuple[torch.Tensor, Metrics]:
        """Return the sum of a micro-batch's loss terms; or that, and metrics as `{name: (sum, count)}`.

        `batch` has `labels`, which are the tokens with -100 at those that aren't trained on, and the `columns`.
        """
        raise NotImplementedError

    def loss_terms(self, batch: Batch) -> torch.Tensor | float:
        """Return how many terms `loss` adds up: by default the pairs, a score head's rows, or the trained tokens."""
        labels = batch["labels"]
        return (labels[..., 1:] != IGNORED).sum() if unit_of(self) == "tokens" else len(labels)


def unit_of(objective: Objective) -> str:
    """Return what an objective's loss terms are, unless it counts them in its own way."""
    if objective.pairs:
        return "pairs"
    return "examples" if objective.head == "score" else "tokens"


def name_of_terms(objective: Objective) -> str:
    """Return what an objective's loss terms are called in the metrics."""
    return unit_of(objective) if type(objective).loss_terms is Objective.loss_terms else "terms"


def fields_of(objective: Objective) -> tuple[str, ...]:
    """Return the fields of a row that the last stage needs."""
    # A score is read at an example's last token, which needn't have a label.
    for_scores = ("input_ids", "position_ids") if objective.head == "score" else ()
    return ("labels", *for_scores, *objective.columns)


def takes_labels_alone(objective: Objective) -> bool:
    """Return True if the objective's batches are those of a language model, whatever it makes of them."""
    return not objective.pairs and fields_of(objective) == ("labels",)


def preference_metrics(rewards: torch.Tensor) -> Metrics:
    """Return the metrics of rewards of the shape (pairs, 2). As in TRL, a tie doesn't count as accurate."""
    chosen, rejected = rewards.detach().unbind(1)
    by_pair = zip(PREFERENCE_METRICS, [chosen > rejected, chosen - rejected, chosen, rejected], strict=True)
    return {name: (values.sum(), len(values)) for name, values in by_pair}
