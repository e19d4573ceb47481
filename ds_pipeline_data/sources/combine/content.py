"""Refusing a resume on a dataset whose content has changed anywhere, by a key that the dataset declares.

The digests of the next batches show a change only in those batches. So a dataset that has a `content_key`, as a corpus
does, has that string saved with the position. A wrapper without a key of its own has those of its parts, in order, if
it is one of torch's containers or keeps what it wraps in `dataset`. Whatever else an object holds may be a cache or
other data, and doesn't count.

For a state that has no key, a dataset may have `corrected_rules`, the names of the rules under which it may have had
other rows; `faulty_rules`, those of them under which it did; and `may_have_had_other_files`.
"""

import functools
import inspect
import itertools
from collections.abc import Collection, Iterator, Sized
from dataclasses import replace
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Dataset, StackDataset

from ...errors import DataError, MismatchError
from ...state import lookup
from ...state.records import ContentState, ReplayState, SamplerState, SourceState, leaf
from ...storage.checksums import checksum
from ..changed_data import report_other_content
from ..context import ReadContext
from ..protocol import Source, SourceStart, Span, Tolerance
from ..specs import DataSpec, StreamSpec
from ..walk import holdings, instance_dict, wrapper_chain


def with_content_key(source: Source, spec: DataSpec, context: ReadContext, full_sizes: Collection[int]) -> Source:
    """Return `source`, wrapped in a `ContentSource`. `full_sizes` are the row counts of an item that isn't short."""
    root = spec.source if isinstance(spec, StreamSpec) else spec.settings.dataset
    length = len(root) if isinstance(root, Sized) and not isinstance(spec, StreamSpec) else None
    batch_sizes = full_sizes if spec.batch_size is None else [spec.batch_size]
    return ContentSource(source, root, context, length=length, batch_sizes=batch_sizes)


def _key_of(root: Any) -> str | None:
    """Return the digest of the content keys of `root`'s parts, in order, or None if no part has one."""
    keys = list(_keys_in(root, {}, ()))
    if all(key is None for key in keys):
        return None
    return checksum("\0".join(key or "" for key in keys).encode())


def _keys_in(dataset: Any, known: dict[int, str | None], wrappers: tuple[int, ...]) -> Iterator[str | None]:
    """Yield a dataset's own key, or else those of its parts, with None for each part that has none.

    Args:
        dataset: Any object.
        known: The own keys that have been found, by their datasets' ids, since finding one may read files.
        wrappers: The ids of the objects that `dataset` is in. A loader may be its own `dataset`.
    """
    if id(dataset) not in known:
        known[id(dataset)] = _own_key(dataset)
    key = known[id(dataset)]
    parts = _parts_of(dataset) if key is None and id(dataset) not in wrappers else []
    if not parts:
        yield key
    for part in parts:
        yield from _keys_in(part, known, (*wrappers, id(dataset)))


def _own_key(dataset: Any) -> str | None:
    """Return the `content_key` that an object or its class declares. Raises `DataError` unless it is a string."""
    # Statically, since a wrapper's `__getattr__` may answer for one of several parts.
    if inspect.getattr_static(dataset, "content_key", None) is None:
        return None
    key = dataset.content_key
    if key is not None and not isinstance(key, str):
        raise DataError(
            f"the content_key of {type(dataset).__name__} is a {type(key).__name__}, but must be a string that changes "
            "with the dataset's content. Make it an attribute or a @property that gives one, or rename it."
        )
    return key


def _parts_of(wrapper: Any) -> list[Any]:
    """Return the datasets in one of torch's containers, or the one in a Subset, a DataLoader or their like."""
    if not issubclass(type(wrapper), ConcatDataset | ChainDataset | StackDataset):
        wrapped = instance_dict(wrapper).get("dataset")
        return [] if wrapped is None else [wrapped]
    parts = instance_dict(wrapper).get("datasets")
    if isinstance(parts, dict):
        return [parts[name] for name in sorted(parts)]
    # A ChainDataset may have been given an iterator, which looking would use up.
    return list(parts) if isinstance(parts, list | tuple) else []


def _may_have_corrections(value: Any) -> bool:
    return issubclass(type(value), Dataset) and inspect.getattr_static(value, "corrected_rules", None) is not None


class ContentSource:
    """Wraps one dataset or stream, adds its content key to its state if it has one, and compares that at a resume.

    Args:
        source: The source for the user's object.
        root: The user's dataset or stream.
        context: The source's read context.
        length: The length of the user's object, if it is map-style and has one.
        batch_sizes: The batch size of the user's loader, or without one the row counts of a full item.
    """

    def __init__(
        self,
        source: Source,
        root: Any,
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
        self._root = root
        self._key = _key_of(root)

    @functools.cached_property
    def _corpora(self) -> list[Any]:
        """The datasets with `corrected_rules` anywhere in the user's object, which a state without a key may be of."""
        held = [holding.value for holding in holdings(self._root, "", stop_at=_may_have_corrections)]
        # `holdings` takes a very long list for data, though it may be the parts of a ConcatDataset.
        held += wrapper_chain(self._root, stop_at=_may_have_corrections)
        return list(filter(_may_have_corrections, held))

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
        span.state = lambda: self._with_key(position())
        return span

    def state(self) -> SourceState:
        return self._with_key(self._source.state())

    def close(self) -> None:
        self._source.close()

    def _with_key(self, state: SourceState) -> SourceState:
        return state if self._key is None else ContentState(state, self._key)

    def _checked(self, saved: ContentState, tolerance: Tolerance) -> SourceState:
        """Return the state to resume from. Raises `MismatchError` for another key, unless `tolerance` allows it."""
        if self._key in (None, saved.key) or not tolerance.compares_content:
            return saved
        if lookup.dataset_length(saved) != self._length:
            # The inner source reports another length or kind of data, and can say more about it.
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
        return any(saved.row_rules in corpus.corrected_rules for corpus in self._corpora)

    def _resume_on_corrected_rows(self, saved: ContentState, start: SourceStart) -> None:
        """Resume exactly if the state shows no change in the rows, and else at the same share of the epoch."""
        for_trial, for_new_rows = itertools.tee(start.turns)
        try:
            self._source.reset(replace(start, turns=for_trial, tolerance=Tolerance.IDENTICAL))
            # The state shows only the next few rows.
            is_corrected = any(saved.row_rules in getattr(corpus, "faulty_rules", ()) for corpus in self._corpora)
        except MismatchError:
            # A stream's own state counts its files, so among other files it could lead to any share of the epoch.
            had_other_files = any(getattr(corpus, "may_have_had_other_files", False) for corpus in self._corpora)
            moved = lookup.at_same_share(saved, self._length, keep_snapshot=not had_other_files)
            self._source.reset(replace(start, turns=for_new_rows, state=moved))
            is_corrected = True
        if is_corrected:
            start.corrected.add(self._context.called)
