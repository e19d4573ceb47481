"""Refusing a resume on a dataset whose content has changed anywhere, by a key that the dataset declares.

The digests of the next batches show a change only in those batches. So a torch `Dataset` whose class has a
`content_key`, as a corpus does, has that string saved with the position. For a state that has no key, such a
dataset may also have `corrected_rules`, the names of the rules under which it may have had other rows, and
`may_have_had_other_files`.
"""

import itertools
from collections.abc import Collection, Sized
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset

from ...errors import MismatchError
from ...state import lookup
from ...state.records import ContentState, ReplayState, SamplerState, SourceState, leaf
from ...storage.checksums import checksum
from ..changed_data import report_other_content
from ..context import ReadContext
from ..protocol import Source, SourceStart, Span, Tolerance
from ..specs import DataSpec, StreamSpec
from ..walk import holdings, wrapper_chain


def with_content_key(source: Source, spec: DataSpec, context: ReadContext, full_sizes: Collection[int]) -> Source:
    """Return `source`, wrapped in a `ContentSource` if the user's object is or holds a dataset with a content key.

    `full_sizes` are the row counts of an item that isn't short.
    """
    root = spec.source if isinstance(spec, StreamSpec) else spec.settings.dataset
    # `holdings` takes a very long list for data, though it may be the parts of a ConcatDataset.
    held = [holding.value for holding in holdings(root, "", stop_at=_has_key)] + wrapper_chain(root, stop_at=_has_key)
    datasets = list({id(value): value for value in held if _has_key(value)}.values())
    if not datasets:
        return source
    length = len(root) if isinstance(root, Sized) and not isinstance(spec, StreamSpec) else None
    batch_sizes = full_sizes if spec.batch_size is None else [spec.batch_size]
    return ContentSource(source, datasets, context, length=length, batch_sizes=batch_sizes)


def _has_key(value: Any) -> bool:
    return issubclass(type(value), Dataset) and hasattr(type(value), "content_key")


class ContentSource:
    """Wraps one dataset or stream, adds the key of its content to its state, and compares that at a resume.

    Args:
        source: The source for the user's object.
        datasets: The datasets in that object which have a content key.
        context: The source's read context.
        length: The length of the user's object, if it is map-style and has one.
        batch_sizes: The batch size of the user's loader, or without one the row counts of a full item.
    """

    def __init__(
        self,
        source: Source,
        datasets: list[Any],
        context: ReadContext,
        *,
        length: int | None,
        batch_sizes: Collection[int],
    ) -> None:
        self.description = source.description
        self._source = source
        self._context = context
        self._length = length
        self._batch_sizes = batch_sizes
        self._key = checksum(" ".join(sorted({str(dataset.content_key) for dataset in datasets})).encode())
        self._corrected_rules = {rules for dataset in datasets for rules in getattr(dataset, "corrected_rules", ())}
        # A stream's own state counts its files, so among other files it could lead to any share of the epoch.
        self._keeps_own_state = not any(getattr(dataset, "may_have_had_other_files", False) for dataset in datasets)

    def reset(self, start: SourceStart) -> None:
        saved = None if start.state is None else lookup.content(start.state)
        if saved is None:
            self._source.reset(start)
        elif saved.key is not None:
            self._source.reset(replace(start, state=self._checked(saved, start.tolerance)))
        elif self._may_be_corrected(saved, start.tolerance):
            self._resume_on_corrected_rows(saved, start)
        else:
            self._source.reset(start)
        self.description = self._source.description

    def next(self, count: int) -> Span:
        span = self._source.next(count)
        position = span.state
        span.state = lambda: ContentState(position(), self._key)
        return span

    def state(self) -> SourceState:
        return ContentState(self._source.state(), self._key)

    def close(self) -> None:
        self._source.close()

    def _checked(self, saved: ContentState, tolerance: Tolerance) -> SourceState:
        """Return the state to resume from. Raises `MismatchError` for another key, unless `tolerance` allows it."""
        # The inner source reports another length or kind of data, and can say more about it.
        if saved.key == self._key or not tolerance.compares_content or lookup.dataset_length(saved) != self._length:
            return saved
        report_other_content(self._context, tolerance)
        # A stream still needs its digests, to tell whether its own state leads to the right place.
        return saved if self._length is None else lookup.at_same_share(saved, self._length)

    def _may_be_corrected(self, saved: ContentState, tolerance: Tolerance) -> bool:
        """Return True if a corrected rule would explain a difference between these rows and the state's."""
        # Finding out takes a trial, which would use up an iterator.
        if tolerance is Tolerance.IDENTICAL or self.description.is_one_shot:
            return False
        own = leaf(saved)
        replay = own.indices if isinstance(own, SamplerState) else own
        # Such a position counts batches, so it means another place at another batch size.
        if isinstance(replay, ReplayState):
            batch_size = replay.batch_size or replay.position.usual_rows
            if batch_size and batch_size not in self._batch_sizes:
                return False
        return saved.row_rules in self._corrected_rules

    def _resume_on_corrected_rows(self, saved: ContentState, start: SourceStart) -> None:
        """Resume exactly if the state shows no change in the rows, and else at the same share of the epoch."""
        for_trial, for_new_rows = itertools.tee(start.turns)
        try:
            self._source.reset(replace(start, turns=for_trial, tolerance=Tolerance.IDENTICAL))
        except MismatchError:
            moved = lookup.at_same_share(saved, self._length, keep_snapshot=self._keeps_own_state)
            self._source.reset(replace(start, turns=for_new_rows, state=moved))
            start.corrected.add(self._context.called)
