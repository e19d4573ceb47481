"""Work that may fail on one rank or take long, and that all ranks must then hear of. It needs no engine."""

import operator
from collections.abc import Callable
from typing import TypeVar

from ..engines.teams import job_team

T = TypeVar("T")


def on_every_rank(work: Callable[[], T], doing: str = "") -> T:
    """Do `work` on each rank, for as long as it takes, and return this rank's result.

    Args:
        work: This rank's part.
        doing: What the work is, for messages: "rank 2, while <doing>: ...".

    Raises:
        DataError: On every rank, if `work` raises on any.
    """
    team = job_team()
    with team.call("on_every_rank()"):
        return team.together(work, doing)


def from_every_rank(work: Callable[[], T], doing: str = "") -> list[T]:
    """`on_every_rank`, which returns all ranks' results, by rank. They must be picklable."""
    team = job_team()
    with team.call("from_every_rank()"):
        own = team.together(work, doing)
        results = dict(team.agree([(team.layout.rank, own)], operator.add))
    return [results[rank] for rank in sorted(results)]


def on_rank_zero(work: Callable[[], T], doing: str = "") -> T:
    """`on_every_rank`, for work that rank 0 alone does. Every rank calls this, and gets the picklable result."""
    team = job_team()
    with team.call("on_rank_zero()"):
        own = team.together(lambda: [work()] if team.layout.speaks else [], doing)
        (result,) = team.agree(own)
    return result
