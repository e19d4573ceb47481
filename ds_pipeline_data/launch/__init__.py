"""From the processes that a launcher has started to one job, before there is an engine.

- `joining`: setting up the process group.
- `agreement`: work whose failure on one rank all ranks must hear of.
"""

from .agreement import from_every_rank, on_every_rank, on_rank_zero
from .joining import join_ranks

__all__ = ["from_every_rank", "join_ranks", "on_every_rank", "on_rank_zero"]
