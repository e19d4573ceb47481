"""Refusing an engine whose first step would hang, or would train on another loss than the user asked for."""

import operator
from typing import Any

from ..errors import DataError
from ..ranks.team import Team
from . import upstream
from .protocol import Engine


def check_parameter_groups(deepspeed_engine: Any, team: Team) -> None:
    """Raise on every rank if the stages would wait for each other's norms in vain. Every rank calls this."""
    own = upstream.norms_per_step(deepspeed_engine.optimizer)
    counts = dict(sorted(team.agree({team.layout.stage: own}, operator.or_).items()))
    if len(set(counts.values())) > 1:
        raise DataError(
            f"the stages' optimizers have different numbers of parameter groups ({counts}, by stage, without empty "
            "groups). Under ZeRO, and in fp16, the stages meet once for each group, so the first step would hang. Use "
            "one group, or partition the layers so that every stage has a parameter of each group."
        )


def last_layer_computes_loss(engine: Engine) -> bool:
    """Whether the last stage has no loss function; the others need none. Every rank calls this."""
    return bool(engine.team().agree(engine.layout.is_last and not engine.has_loss_fn, operator.or_))


def check_takes_loss_scale(engine: Engine) -> None:
    """For training with `loss_terms=`: raise on every rank if nothing would use the scale. Every rank calls this."""
    if last_layer_computes_loss(engine):
        raise DataError(
            "loss_terms= gives the loss function a scale, but the PipelineModule has loss_fn=None, so training would "
            "ignore it. Have the last layer return the sum of its terms, and pass "
            "loss_fn=lambda total, labels: total * labels[-1]. Or leave out loss_terms=, to train on the mean of the "
            "micro-batches' losses."
        )
