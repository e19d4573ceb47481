"""Fitting the items of one dataset or stream to what the engine takes: a micro-batch, or a whole step."""

from dataclasses import dataclass, replace
from fractions import Fraction

from torch.utils.data import default_collate

from ..errors import DataError
from ..order.step_shares import StepShare
from ..state.records import SourceState
from .combine.whole_steps import Sharing, WholeStepsSource
from .context import ReadContext
from .epoch_length import items_in_pass
from .protocol import Source, SourceStart, Span
from .specs import DataSpec, IndexedSpec, SamplerSpec, StreamSpec


@dataclass(frozen=True)
class ItemSize:
    """The rows that the engine wants in one item."""

    rows: int
    # Where an item is a whole step, it may instead have these rows, and be for all readers at once.
    rows_for_all: int | None = None
    # The `dynamic_shape` setting of the `PipelineModule`. It matters only for whole steps.
    dynamic_shape: bool = False
    # True for item="global_step", and False for item="replica_step".
    is_for_all: bool | None = None
    # Whether something after collation may change a batch's number of rows.
    may_change: bool = False
    # Where an item is a whole step: what this reader gets of one that is for all.
    own_rows: StepShare | None = None

    @property
    def full_sizes(self) -> tuple[int, ...]:
        """The row counts of an item that isn't short."""
        return (self.rows,) if self.rows_for_all is None or self.is_for_all is False else (self.rows, self.rows_for_all)


def fitted(leaf: Source, spec: DataSpec, context: ReadContext, size: ItemSize) -> Source:
    """Return `leaf`, wrapped as needed to turn its items into the engine's, and with its epoch length set."""
    if not isinstance(spec, IndexedSpec):
        items = _items_in_pass(spec, context, size)
        leaf.description = replace(leaf.description, epoch_items=Fraction(items) if items else None)
    if size.rows_for_all is None:
        samples = own_batch_size(spec, context, size)
        return leaf if samples is None else _RowCountCheck(leaf, context, samples, size.rows)
    declared = sharing(spec, context, size)
    if declared is None:
        return leaf
    # Unless the user has said whose step an item is, only its rows after collation can tell.
    samples_are_rows = declared.is_explicit or not _rows_may_change(spec, size)
    own_rows = size.own_rows if samples_are_rows and context.readers > 1 else None
    return WholeStepsSource(
        leaf, context, declared, replica_rows=size.rows, dynamic_shape=size.dynamic_shape, own_rows=own_rows
    )


def sharing(spec: DataSpec, context: ReadContext, size: ItemSize) -> Sharing | None:
    """Return how the source's whole steps are shared, or None if every item is sure to have one replica's rows."""
    if size.rows_for_all is None or _is_loaded_in_shares(spec, context, size):
        return None
    if size.is_for_all is not None:
        return Sharing(size.is_for_all, is_explicit=True)
    batch_size = size.rows if isinstance(spec, StreamSpec) and spec.gives_samples else spec.batch_size
    if batch_size == size.rows and not _rows_may_change(spec, size):
        return None
    if context.shard is not None or batch_size == size.rows:
        return Sharing(False)
    if batch_size == size.rows_for_all:
        return Sharing(True)
    return Sharing(size.dynamic_shape, is_default=True)


def own_batch_size(spec: DataSpec, context: ReadContext, size: ItemSize) -> int | None:
    """Return the loader's batch size, if an item has that many samples and these aren't the engine's rows."""
    if spec.batch_size == size.rows or _is_loaded_in_shares(spec, context, size):
        return None
    return spec.batch_size


def has_fixed_rows(spec: DataSpec, size: ItemSize) -> bool:
    """Return True if the source's settings decide the rows of all its full items."""
    if isinstance(spec, IndexedSpec) and spec.settings.batched:
        return not _rows_may_change(spec, size)
    return spec.batch_size is not None and not _rows_may_change(spec, size)


def require_batch_size(spec: DataSpec, context: ReadContext, size: ItemSize) -> None:
    """Raise `DataError` if a loader's settings show that its items can't be the engine's."""
    if size.is_for_all and context.shard is not None:
        raise DataError(
            f'item="global_step" says that an item is a step of all replicas, but {spec.name or "the source"} is '
            'sharded, so each replica has items of its own. Pass item="step".'
        )
    allowed = size.full_sizes if context.shard is None else (size.rows,)
    if spec.batch_size is None or spec.batch_size in allowed or size.dynamic_shape or _rows_may_change(spec, size):
        return
    if size.rows_for_all is None:
        need = (
            f"the engine's train_micro_batch_size_per_gpu is {size.rows}, and one item is one micro-batch. "
            'Make them equal, or pass item="step" if an item is a whole step'
        )
    else:
        need = f'with item="step" it must be a step\'s rows: {" or ".join(map(str, sorted(set(allowed))))}'
    raise DataError(f"{spec.name or 'the loader'} has batch_size={spec.batch_size}, but {need}.")


def _items_in_pass(spec: SamplerSpec | StreamSpec, context: ReadContext, size: ItemSize) -> Fraction | int | None:
    if isinstance(spec, StreamSpec) and spec.gives_samples:
        return Fraction(len(spec.source), size.rows) if isinstance(spec.source, list | tuple) else None
    iterable = spec.loader if isinstance(spec, SamplerSpec) else spec.source
    return items_in_pass(iterable, size.full_sizes, is_shard=context.shard is not None)


def _rows_may_change(spec: DataSpec, size: ItemSize) -> bool:
    """Return True if a batch may have another number of rows than it has samples."""
    if not isinstance(spec, StreamSpec):
        return size.may_change or spec.settings.collate is not default_collate
    return size.may_change or not (spec.gives_samples or getattr(spec.source, "collate_fn", None) is default_collate)


def _is_loaded_in_shares(spec: DataSpec, context: ReadContext, size: ItemSize) -> bool:
    """Return True if each reader can load just its own samples of a whole step, since the library batches them."""
    if not isinstance(spec, IndexedSpec) or not spec.settings.batched:
        return False
    may_be_for_all = context.shard is None and size.is_for_all is not False
    return spec.batch_size is None or (spec.batch_size == size.rows_for_all and may_be_for_all)


class _RowCountCheck:
    """Checks the rows of items whose `samples` aren't the engine's `rows`, as when a collator packs or pairs them."""

    def __init__(self, source: Source, context: ReadContext, samples: int, rows: int) -> None:
        self.description = source.description
        self._source = source
        self._context = context
        self._samples = samples
        self._rows = rows

    def reset(self, start: SourceStart) -> None:
        self._source.reset(start)

    def next(self, count: int) -> Span:
        span = self._source.next(count)
        item = span.item
        if item is None or item.error:
            return span
        rows = self._context.batch_maker.row_count(item.batches[0])
        if rows != self._rows:
            error = (
                f"the loader has batch_size={self._samples}, and this batch has {rows} rows, but the engine's "
                f"train_micro_batch_size_per_gpu is {self._rows}, and one item is one micro-batch. Make them equal, "
                'or pass item="step" if an item is a whole step.'
            )
            span.item = replace(item, batches=[], error=error)
        return span

    def state(self) -> SourceState:
        return self._source.state()

    def close(self) -> None:
        self._source.close()
