"""Which rows of a step of all replicas each reader gets."""

import itertools
from typing import NamedTuple


def even_cut(groups: int, parts: int, group_rows: int) -> list[int]:
    """Return the rows of each part that gets any. They differ by one group at most, and the larger come first."""
    least, larger_parts = divmod(groups, parts)
    return [(least + (part < larger_parts)) * group_rows for part in range(min(parts, groups))]


class StepShare(NamedTuple):
    """One reader's share of each step, which is cut into micro-batches that the readers take in turn."""

    reader: int
    readers: int
    # Of one reader.
    micro_batches: int
    # This many consecutive rows stay in one micro-batch.
    group_rows: int
    may_be_uneven: bool

    def is_even(self, rows: int) -> bool:
        """Return True if a step of this many rows has micro-batches of one size."""
        return rows % (self.readers * self.micro_batches * self.group_rows) == 0

    def offsets(self, rows: int) -> list[int] | None:
        """Return where this reader's rows are in a step of this many, or None if it can't be cut."""
        parts = self.readers * self.micro_batches
        groups, odd_rows = divmod(rows, self.group_rows)
        if odd_rows or groups < parts or not (self.may_be_uneven or self.is_even(rows)):
            return None
        bounds = itertools.accumulate(even_cut(groups, parts, self.group_rows), initial=0)
        own = list(itertools.pairwise(bounds))[self.reader :: self.readers]
        return [offset for start, stop in own for offset in range(start, stop)]
