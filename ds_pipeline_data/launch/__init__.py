"""From the processes that a launcher has started to one job, before there is an engine.

- `detection`: which launcher it was, and this process's place.
- `meeting`: how the tasks of srun or mpirun find each other.
- `joining`: setting up the process group.
- `agreement`: work whose failure on one rank all ranks must hear of.
"""

from .agreement import from_every_rank, on_every_rank, on_rank_zero
from .detection import Launch
from .joining import find_launch, join_ranks

__all__ = ["Launch", "find_launch", "from_every_rank", "join_ranks", "on_every_rank", "on_rank_zero"]
