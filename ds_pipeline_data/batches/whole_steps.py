"""`item="step"`: a source whose items are whole steps, split into micro-batches."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import DataError, explain
from ..sources.protocol import Item, Source, Span, Start
from ..state.records import SourceState
from .micro_batch import MicroBatch


class SplitSource:
    """The items of `source`, each cut into micro-batches. Of an item for all readers, this one keeps its share."""

    def __init__(self, source: Source, micro_batch_size: int, reader: int, readers: int) -> None:
        self.description = replace(source.description, whole_steps=True)
        self._source = source
        self._micro_batch_size = micro_batch_size
        self._reader = reader
        self._readers = readers

    def reset(self, start: Start) -> None:
        self._source.reset(start)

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
            batches = whole.split(self._micro_batch_size)
        except DataError as error:
            return replace(item, batches=[], error=explain(error))
        if not item.shared:
            return replace(item, batches=batches, samples=None)
        # Every reader has made the same replacements, and they must be counted once.
        replacements = item.replacements if self._reader == 0 else ()
        return replace(item, batches=batches[self._reader :: self._readers], samples=None, replacements=replacements)


def require_whole_step(batches: Sequence[MicroBatch], micro_batch_size: int, micro_batches: int) -> None:
    """Raise `DataError` unless the micro-batches of a split item are those of one step."""
    rows = sum(batch.row_count() for batch in batches)
    wanted = micro_batch_size * micro_batches
    if rows != wanted:
        raise DataError(
            f'with item="step" an item must have {wanted} rows for each replica that it is meant for ({micro_batches} '
            f"micro-batches of {micro_batch_size}), but this one has {rows}. Make the loader's batches that size, and "
            "don't change the engine's."
        )
