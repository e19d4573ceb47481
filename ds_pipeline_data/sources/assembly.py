"""Building the cursors for what was detected: one endless source for training, or finite ones for evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from ..errors import DataError
from .context import ReadContext
from .detect.epoch_length import checked_length
from .detect.specs import DataSpec, IndexedSpec, MixtureSpec, SamplerSpec, ShardedSpec, Spec, StreamSpec
from .detect.torch_loaders import batch_sampler_for_evaluation, index_source
from .fingerprints import Fingerprinted
from .indexed import IndexedSource
from .mixture import MixtureSource
from .protocol import Source
from .sampler import SamplerSource
from .sampler_passes import SamplerPasses
from .sharded import ShardedSource
from .stream import StreamSource
from .stream_passes import StreamPasses


@dataclass(frozen=True)
class ItemSize:
    """The rows that the engine wants in one item."""

    rows: int
    # Where an item is a whole step, it may instead have these rows, and be for all readers at once.
    rows_for_all: int | None = None

    @property
    def full_sizes(self) -> tuple[int, ...]:
        """The row counts of an item that isn't short."""
        return (self.rows,) if self.rows_for_all is None else (self.rows, self.rows_for_all)


class Leaf(NamedTuple):
    """A dataset or stream that is drawn from, and the part of the mixture that it is in."""

    part: str
    source: Fingerprinted


class Assembled(NamedTuple):
    """A source, with the leaves inside it for the check of sharding."""

    name: str
    source: Source
    leaves: list[Leaf]


class _DataSource(Source, Fingerprinted, Protocol):
    """A source that reads data itself."""


def for_training(spec: Spec, context: ReadContext, size: ItemSize) -> Assembled:
    """An endless source of full items."""

    def build(data: DataSpec, own_context: ReadContext) -> _DataSource:
        return _endless(data, own_context, size)

    if not isinstance(spec, MixtureSpec):
        return _assemble(spec, context, build)
    parts = [_assemble(part, context, build) for part in spec.parts]
    mixture = MixtureSource(
        {part.name: part.source for part in parts},
        spec.weights,
        per_step=spec.per_step or size.rows_for_all is not None,
        reader=context.reader,
        readers=context.readers,
    )
    return Assembled("", mixture, [leaf for part in parts if spec.weights[part.name] for leaf in part.leaves])


def for_evaluation(spec: Spec, context: ReadContext, size: ItemSize) -> list[Assembled]:
    """Sources that together give each row once, in its own order: one for each part of a mixture that has weight."""

    def build(data: DataSpec, own_context: ReadContext) -> _DataSource:
        return _single_pass(data, own_context, size)

    if not isinstance(spec, MixtureSpec):
        return [_assemble(spec, context, build)]
    return [_assemble(part, context, build) for part in spec.parts if spec.weights[part.name]]


def _assemble(
    spec: DataSpec | ShardedSpec, context: ReadContext, build: Callable[[DataSpec, ReadContext], _DataSource]
) -> Assembled:
    if not isinstance(spec, ShardedSpec):
        source = build(spec, replace(context, name=spec.name))
        return Assembled(spec.name, source, [Leaf(spec.name, source)])
    shards = {
        shard.index: build(data, replace(context, name=data.name, shard=shard)) for shard, data in spec.shards.items()
    }
    sharded = ShardedSource(dict(shards), spec.count, context.readers, spec.name)
    return Assembled(spec.name, sharded, [Leaf(spec.name, shard) for shard in shards.values()])


def _endless(spec: DataSpec, context: ReadContext, size: ItemSize) -> _DataSource:
    _require_batch_size(spec, context, size)
    # A shard's items are for its reader alone.
    shared_rows = size.rows_for_all if context.shard is None and context.readers > 1 else None
    match spec:
        case IndexedSpec():
            length = checked_length(spec.settings.dataset, spec.name)
            rows = size.rows if spec.settings.batched else 1
            return IndexedSource(spec.settings, context, length=length, item_rows=rows, shuffle=spec.shuffle)
        case SamplerSpec():
            loader = spec.loader
            passes = SamplerPasses(
                index_source(loader), loader.dataset, batched=spec.settings.batched, least_rows=loader.batch_size or 0
            )
            return SamplerSource(
                passes,
                spec.settings,
                context,
                kind=spec.kind,
                batch_size=loader.batch_size,
                full_sizes=size.full_sizes,
                shared_rows=shared_rows,
                epochs=None,
            )
        case StreamSpec():
            stream = StreamPasses(
                spec.source, context, most_workers=spec.most_workers, batch_sizes=size.full_sizes, drop_last=True
            )
            # A loader with a batch size knows which batch is short, whatever its collate_fn makes of the rows.
            full_sizes = () if stream.batch_size else size.full_sizes
            return StreamSource(
                stream, context, kind=spec.kind, full_sizes=full_sizes, shared_rows=shared_rows, epochs=None
            )


def _single_pass(spec: DataSpec, context: ReadContext, size: ItemSize) -> _DataSource:
    match spec:
        case IndexedSpec():
            length = checked_length(spec.settings.dataset, spec.name, may_be_empty=True)
            rows = (spec.batch_size or size.rows) if spec.settings.batched else 1
            return IndexedSource(spec.settings, context, length=length, item_rows=rows, shuffle=False, epochs=1)
        case SamplerSpec():
            loader = spec.loader
            passes = SamplerPasses(
                batch_sampler_for_evaluation(loader), loader.dataset, batched=spec.settings.batched, least_rows=0
            )
            return SamplerSource(
                passes,
                spec.settings,
                context,
                kind=spec.kind,
                batch_size=loader.batch_size,
                full_sizes=(),
                shared_rows=None,
                epochs=1,
            )
        case StreamSpec():
            stream = StreamPasses(
                spec.source, context, most_workers=spec.most_workers, batch_sizes=size.full_sizes, drop_last=False
            )
            return StreamSource(stream, context, kind=spec.kind, full_sizes=(), shared_rows=None, epochs=1)


def _require_batch_size(spec: DataSpec, context: ReadContext, size: ItemSize) -> None:
    allowed = size.full_sizes if context.shard is None else (size.rows,)
    if spec.batch_size is None or spec.batch_size in allowed:
        return
    if size.rows_for_all is None:
        need = (
            f"the engine's train_micro_batch_size_per_gpu is {size.rows}, and one item is one micro-batch. "
            'Make them equal, or pass item="step" if an item is a whole step'
        )
    else:
        need = f'with item="step" it must be a step\'s rows: {" or ".join(map(str, sorted(set(allowed))))}'
    raise DataError(f"{spec.name or 'the loader'} has batch_size={spec.batch_size}, but {need}.")
