"""Building the cursors for a detected spec: one endless source for training, or finite sources for evaluation."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from .combine.content import with_content_key
from .combine.mixture import MixtureSource
from .combine.sharded import ShardedSource
from .context import ReadContext
from .epoch_length import checked_length
from .fingerprints import Fingerprinted
from .fitting import ItemSize, fitted, has_fixed_rows, own_batch_size, require_batch_size, sharing
from .functions.guard import FunctionGuard
from .functions.source import DataSource, with_function_states
from .integrations.torch import batch_sampler_for_evaluation, index_source, keeps_leftovers
from .iterable.stream import StreamSource
from .iterable.stream_passes import StreamPasses
from .map_style.indexed import IndexedSource
from .map_style.sampler import SamplerSource
from .map_style.sampler_passes import SamplerPasses
from .map_style.stored_rows import ReadRows, stored_rows_reader
from .protocol import Source
from .specs import DataSpec, IndexedSpec, MixtureSpec, SamplerSpec, ShardedSpec, Spec, StreamSpec
from .workers.samples import LoaderSettings


class Leaf(NamedTuple):
    """A dataset or stream that is drawn from, and the part of the mixture that it is in."""

    part: str
    source: Fingerprinted
    # Set only if every reader can read any row of the dataset.
    read_rows: ReadRows | None = None


class Built(NamedTuple):
    """The source for one dataset or stream, and the leaf source inside it that reads the data."""

    source: Source
    leaf: DataSource


class Assembled(NamedTuple):
    """A source and its leaves, which the sharding check needs."""

    name: str
    source: Source
    leaves: list[Leaf]


class EvaluationCut(NamedTuple):
    """The number of replicas that share one of a source's whole steps, and whether its steps may differ in size."""

    replicas: int
    rows_vary: bool


def for_training(spec: Spec, context: ReadContext, size: ItemSize) -> Assembled:
    """Return an endless source of full items."""

    def build(data: DataSpec, own_context: ReadContext) -> Built:
        require_batch_size(data, own_context, size)
        declared = sharing(data, own_context, size)
        reads_all = declared is not None and declared.is_shared
        leaf = with_function_states(data, own_context, functools.partial(_endless, size=size), reads_all=reads_all)
        source = fitted(leaf, data, own_context, size)
        return Built(with_content_key(source, data, own_context, size.full_sizes), leaf)

    if not isinstance(spec, MixtureSpec):
        return _assemble(spec, context, build)
    parts = [_assemble(part, context, build) for part in spec.parts]
    mixture = MixtureSource(
        {part.name: part.source for part in parts},
        spec.proportions,
        per_step=spec.per_step or size.rows_for_all is not None,
        reader=context.reader,
        readers=context.readers,
    )
    drawn = spec.proportions.drawn
    return Assembled("", mixture, [leaf for part in parts if part.name in drawn for leaf in part.leaves])


def for_evaluation(spec: Spec, context: ReadContext, size: ItemSize) -> list[Assembled]:
    """Return sources that together give each row once, in its own order: one for each mixture part that is drawn."""

    def build(data: DataSpec, own_context: ReadContext) -> Built:
        leaf = with_function_states(data, own_context, functools.partial(_single_pass, size=size))
        return Built(leaf, leaf)

    if not isinstance(spec, MixtureSpec):
        return [_assemble(spec, context, build)]
    drawn = spec.proportions.drawn
    return [_assemble(part, context, build) for part in spec.parts if part.name in drawn]


def evaluation_cut(spec: Spec, name: str, context: ReadContext, size: ItemSize) -> EvaluationCut:
    """Return how the whole steps of the source or the mixture's part called `name` would be cut in training."""
    part = next(part for part in spec.parts if part.name == name) if isinstance(spec, MixtureSpec) else spec
    if isinstance(part, ShardedSpec):
        return EvaluationCut(1, not all(has_fixed_rows(data, size) for data in part.shards.values()))
    declared = sharing(part, context, size)
    # An evaluation reads a loader of all replicas' rows at its own batch size, and not in shares.
    is_shared = part.batch_size == size.rows_for_all if declared is None else declared.is_shared
    return EvaluationCut(context.readers if is_shared else 1, not has_fixed_rows(part, size))


def _assemble(
    spec: DataSpec | ShardedSpec, context: ReadContext, build: Callable[[DataSpec, ReadContext], Built]
) -> Assembled:
    functions = context.batch_maker.functions
    if functions:
        context = replace(context, guard=FunctionGuard(functions, " or ".join(functions), context.probes))
    if not isinstance(spec, ShardedSpec):
        built = build(spec, replace(context, name=spec.name))
        return Assembled(spec.name, built.source, [Leaf(spec.name, built.leaf, stored_rows_reader(spec, context))])
    shards = {
        shard.index: build(data, replace(context, name=data.name, shard=shard)) for shard, data in spec.shards.items()
    }
    sources = {index: built.source for index, built in shards.items()}
    sharded = ShardedSource(sources, spec.count, context.readers, spec.name)
    sharded.description = replace(sharded.description, epoch_items=_items_until_all_end(sources, spec.count))
    return Assembled(spec.name, sharded, [Leaf(spec.name, built.leaf) for built in shards.values()])


def _items_until_all_end(shards: dict[int, Source], count: int) -> Fraction | None:
    """Return the number of the job's items up to the one with which all these shards have finished their first pass."""
    ends = []
    for index, shard in shards.items():
        if shard.description.epoch_items is None:
            return None
        ends.append((math.ceil(shard.description.epoch_items) - 1) * count + index + 1)
    return Fraction(max(ends))


def _settings_of(spec: IndexedSpec, size: ItemSize) -> LoaderSettings:
    is_bare = spec.settings.batched and spec.batch_size is None
    return replace(spec.settings, rows_may_be_steps=is_bare and size.rows_for_all is not None)


def _endless(spec: DataSpec, context: ReadContext, size: ItemSize) -> DataSource:
    match spec:
        case IndexedSpec():
            length = checked_length(spec.settings.dataset, spec.name)
            samples = own_batch_size(spec, context, size)
            rows = (samples or size.rows) if spec.settings.batched else 1
            settings = _settings_of(spec, size)
            return IndexedSource(
                settings, context, length=length, item_rows=rows, shuffle=spec.shuffle, item_samples=samples
            )
        case SamplerSpec():
            loader = spec.loader
            joins = keeps_leftovers(loader)
            least_rows = (spec.batch_size if joins else loader.batch_size) or 0
            passes = SamplerPasses(
                index_source(loader), loader.dataset, batched=spec.settings.batched, least_rows=least_rows, joins=joins
            )
            return SamplerSource(
                passes,
                spec.settings,
                context,
                kind=spec.kind,
                batch_size=loader.batch_size,
                full_sizes=size.full_sizes,
                epochs=None,
            )
        case StreamSpec():
            stream = StreamPasses(spec, context, size.full_sizes, is_training=True)
            # A loader with a batch size knows which batch is short, whatever its collate_fn makes of the rows.
            full_sizes = () if stream.batch_size else size.full_sizes
            return StreamSource(stream, context, kind=spec.kind, full_sizes=full_sizes, epochs=None)


def _single_pass(spec: DataSpec, context: ReadContext, size: ItemSize) -> DataSource:
    match spec:
        case IndexedSpec():
            length = checked_length(spec.settings.dataset, spec.name, may_be_empty=True)
            rows = (spec.batch_size or size.rows) if spec.settings.batched else 1
            settings = _settings_of(spec, size)
            return IndexedSource(settings, context, length=length, item_rows=rows, shuffle=False, epochs=1)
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
                epochs=1,
            )
        case StreamSpec():
            stream = StreamPasses(spec, context, size.full_sizes, is_training=False)
            return StreamSource(stream, context, kind=spec.kind, full_sizes=(), epochs=1)
