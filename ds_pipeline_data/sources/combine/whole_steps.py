"""A dataset or stream whose items are whole steps: each for one replica, or each for all replicas together."""

import itertools
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from ...order.step_shares import StepShare
from ...state import lookup
from ...state.records import SourceState, WholeStepsState
from ..context import ReadContext
from ..protocol import Item, Source, SourceStart, Span

_SAY_WHOSE = (
    'Pass item="global_step" if an item is the step of all replicas together, or item="replica_step" if it is one '
    "replica's."
)


class Sharing(NamedTuple):
    """Whether an item is one replica's step or all replicas', as the user and the loader declare it."""

    # If True, every reader reads each item and keeps its share. Otherwise the readers take the items in turn.
    is_shared: bool
    # Whether `item=` states it. If not, an item whose size suggests the opposite is refused.
    is_explicit: bool = False
    # Whether it is only inferred from the engine's `dynamic_shape`. A saved state then takes precedence.
    is_default: bool = False


class WholeStepsSource:
    """Wraps a source of whole steps, which the readers either take in turn or all share. The state records which.

    Args:
        source: A dataset or stream.
        context: The source's read context.
        sharing: The declared sharing of the items.
        replica_rows: The rows in one replica's step, by the engine's settings.
        dynamic_shape: The `dynamic_shape` setting of the `PipelineModule`.
        own_rows: What the source need load of a step that all readers share; None for all of it.
    """

    def __init__(
        self,
        source: Source,
        context: ReadContext,
        sharing: Sharing,
        *,
        replica_rows: int,
        dynamic_shape: bool,
        own_rows: StepShare | None,
    ) -> None:
        self._source = source
        self._context = context
        self._sharing = sharing
        self._replica_rows = replica_rows
        self._dynamic_shape = dynamic_shape
        self._own_rows = own_rows
        # A shard's items are all for its own reader.
        self._readers = context.readers if context.shard is None else 1
        # `reset` sets the attributes below.
        self._is_shared = sharing.is_shared
        # The sharing to record in the state. None until an item has confirmed it.
        self._record: bool | None = None
        self._awaits_first_item = False
        self._describe()

    def reset(self, start: SourceStart) -> None:
        sharing = self._sharing
        saved = None if start.state is None else lookup.steps_are_shared(start.state)
        self._is_shared = saved if sharing.is_default and saved is not None else sharing.is_shared
        if sharing.is_explicit or (self._readers > 1 and not self._is_shared):
            self._record, self._awaits_first_item = self._is_shared, False
        elif self._readers > 1:
            self._record = saved or None
            self._awaits_first_item = not (saved and self._dynamic_shape)
        else:
            self._record = saved
            is_at_beginning = start.state is None or lookup.is_at_beginning(start.state)
            self._awaits_first_item = is_at_beginning and not self._dynamic_shape
        self._describe()
        if self._is_shared:
            start = replace(start, turns=itertools.count(), step_items=1, own_rows=self._own_rows)
        self._source.reset(start)

    def next(self, count: int) -> Span:
        span = self._source.next(min(count, 1) if self._is_shared else count)
        item = span.item
        rows = None
        if item is not None and not item.error:
            rows = item.step_samples or self._context.batch_maker.row_count(item.batches[0])
        if item is not None:
            item.shared = self._is_shared and item.step_samples is None
            span.item = item if rows is None else self._checked(item, rows)
        if self._is_shared and count:
            # Readers that cut different items would lose or repeat rows.
            name = self._context.name
            span.digests = {name: [*span.digests.get(name, ()), rows or 0]}
        inner_state, record = span.state, self._record
        span.state = lambda: _recorded(inner_state(), record)
        return span

    def state(self) -> SourceState:
        return _recorded(self._source.state(), self._record)

    def close(self) -> None:
        self._source.close()

    def _describe(self) -> None:
        """Update `description`, in which a shared item counts as one item of each reader."""
        self.description = replace(self._source.description, shares_steps=self._is_shared)
        if self._is_shared and self.description.epoch_items is not None:
            epoch_items = Fraction(self.description.epoch_items) * self._readers
            self.description = replace(self.description, epoch_items=epoch_items)

    def _checked(self, item: Item, rows: int) -> Item:
        """Return the item, or an error in its place if its size is ambiguous."""
        if self._sharing.is_explicit:
            return item
        fits_one_replica = rows == self._replica_rows
        error = None
        if self._record is False and not self._is_shared:
            if not fits_one_replica:
                error = (
                    f'with item="step" the replicas take this source\'s items in turn, so each must have '
                    f"{self._replica_rows} rows, but this one has {rows}."
                )
        elif self._awaits_first_item and self._readers > 1 and fits_one_replica:
            error = f"with item=\"step\", this item of {rows} rows could be one replica's step or all replicas'."
        elif self._awaits_first_item and self._readers == 1 and not fits_one_replica:
            error = f'with item="step" the first item must have {self._replica_rows} rows, but it has {rows}.'
        if error is not None:
            return replace(item, batches=[], error=f"{error} {_SAY_WHOSE}")
        self._awaits_first_item = False
        if not fits_one_replica and self._context.shard is None:
            self._record = True
        return item


def _recorded(state: SourceState, are_shared: bool | None) -> SourceState:
    return state if are_shared is None else WholeStepsState(state, are_shared)
