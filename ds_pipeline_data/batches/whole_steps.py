"""`item="step"`: a source whose items are whole steps, split into micro-batches."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..errors import DataError, explain
from ..order.step_shares import even_cut
from ..sources.protocol import Item, Source, SourceStart, Span
from ..state.records import SourceState
from .micro_batch import MicroBatch

# Given an item's rows and the readers that share it: the rows of each of their micro-batches. It raises `DataError`.
Cut = Callable[[int, int], list[int]]


@dataclass(frozen=True)
class StepShape:
    """What the engine takes from one replica in a step, and the ways to cut an item for it."""

    micro_batch_size: int
    micro_batches: int
    # This many consecutive rows belong together, and stay in one micro-batch.
    group_rows: int
    # Whether the micro-batches of one step may differ in size.
    dynamic_shape: bool

    def cut_for_training(self, rows: int, replicas: int) -> list[int]:
        """Return the rows of each micro-batch of a step for these replicas. They differ by one group at most."""
        parts = self.micro_batches * replicas
        groups = self._groups_in(rows)
        units = "rows" if self.group_rows == 1 else f"groups of {self.group_rows} rows"
        micro_batches = f"{parts} micro-batches ({self.micro_batches} on each of {replicas} replicas)"
        if groups < parts:
            raise DataError(
                f"this step has {groups} {units}, which can't fill {micro_batches}. Leave such steps out of the loader "
                "or join them to others; or use fewer replicas, or a lower gradient_accumulation_steps."
            )
        if groups % parts and not self.dynamic_shape:
            raise DataError(
                f"this step has {groups} {units}, which can't be cut evenly into {micro_batches}. Make its size a "
                f"multiple of {parts * self.group_rows}, or build the PipelineModule with dynamic_shape=True."
            )
        return even_cut(groups, parts, self.group_rows)

    def cut_for_evaluation(self, rows: int, replicas: int, rows_vary: bool) -> list[int]:
        """Return the cut that training would make. Where it would make none, no piece exceeds a micro-batch."""
        parts = self.micro_batches * replicas
        groups = self._groups_in(rows)
        if self.dynamic_shape or (rows_vary and groups % parts == 0):
            return even_cut(groups, parts, self.group_rows)
        size = max(1, self.micro_batch_size // self.group_rows) * self.group_rows
        return [min(size, rows - start) for start in range(0, rows, size)]

    def _groups_in(self, rows: int) -> int:
        if rows % self.group_rows:
            raise DataError(
                f"this step has {rows} rows, which aren't whole groups of group_rows={self.group_rows}. Make each "
                "item of whole groups, with the rows of a group next to each other."
            )
        return rows // self.group_rows


class SplitSource:
    """The items of `source`, each cut into micro-batches. Of an item for all readers, this one keeps its share."""

    def __init__(self, source: Source, cut: Cut, reader: int, readers: int) -> None:
        self.description = replace(source.description, whole_steps=True)
        self._source = source
        self._cut = cut
        self._reader = reader
        self._readers = readers

    def reset(self, start: SourceStart) -> None:
        self._source.reset(start)
        self.description = replace(self._source.description, whole_steps=True)

    def next(self, count: int) -> Span:
        span = self._source.next(count)
        # Taken now, or it would keep the unsplit batch in memory beside its micro-batches.
        state = span.state()
        span.state = lambda: state
        if span.item is not None and not span.item.error:
            span.item = self._split(span.item)
        return span

    def state(self) -> SourceState:
        return self._source.state()

    def close(self) -> None:
        self._source.close()

    def _split(self, item: Item) -> Item:
        (whole,) = item.batches
        try:
            sizes = self._cut(whole.row_count(), self._readers if item.shared else 1)
        except DataError as error:
            return replace(item, batches=[], error=explain(error))
        stretches = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        replacements = item.replacements
        if item.shared:
            stretches = stretches[self._reader :: self._readers]
            # Every reader has made the same replacements, and they must be counted once.
            replacements = replacements if self._reader == 0 else ()
        batches = [whole.rows(start, stop) for start, stop in stretches]
        is_even = item.is_even and len(set(sizes)) < 2
        return replace(item, batches=batches, samples=None, replacements=replacements, is_even=is_even)


def require_whole_step(batches: Sequence[MicroBatch], micro_batches: int) -> None:
    """Raise `DataError` unless an item was split into as many micro-batches as the engine now takes."""
    if len(batches) != micro_batches:
        raise DataError(
            f"an item is a whole step, and is cut into {len(batches)} micro-batches, but the engine now takes "
            f"{micro_batches}. Take data.state_dict(), wrap the loader again, and load the state there."
        )
