"""Refusing an engine whose first step would hang."""

import operator
from typing import Any

from ..errors import DataError
from ..ranks.team import Team
from . import upstream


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
