"""Work on the run's folder that may fail on one rank, and that all ranks must then hear of."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ..errors import DataError

T = TypeVar("T")


def on_every_rank(work: Callable[[], T]) -> T:
    """Do `work` on each rank, and return rank 0's result on all. A `DataError` on any rank is raised on all."""
    result = None
    failure = None
    try:
        result = work()
    except DataError as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    first_result, _ = outcomes[0]
    return first_result


def on_rank_zero(work: Callable[[], T]) -> T:
    """The same for work that rank 0 alone does. Every rank calls this."""

    def own_part() -> Any:
        return work() if dist.get_rank() == 0 else None

    return on_every_rank(own_part)
