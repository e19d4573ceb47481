"""Turning what the user passed into a spec: the kind of source, and how it is shared among the replicas."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterDataPipe

from .. import upstream
from ..errors import DataError
from .combine.mix import Mix
from .factories import is_function, made_by, takes_shard
from .integrations.deepspeed import without_repeating
from .integrations.torch import (
    batch_size_of,
    is_map_style,
    is_map_style_loader,
    only_shuffles,
    sampler_name,
    stated_seed,
)
from .iterable.items import declares_samples
from .iterable.loader import workers_for_shard
from .protocol import Shard
from .sharding import JobShape, largest_split, refuse_global_ranks_part, refuse_wrong_split, stated_length
from .specs import DataSpec, IndexedSpec, MixtureSpec, SamplerSpec, ShardedSpec, Spec, StreamSpec
from .walk import wrapper_chain
from .workers.samples import LoaderSettings


@dataclass(frozen=True)
class SourceOptions:
    """The options of `wrap` that say what a source is."""

    shuffle: bool | None
    sharded: bool | Mapping[str, bool] | None
    shards: int | None
    skip_bad_samples: bool
    item: str | None


@dataclass(frozen=True)
class Detected:
    """A spec, and what the user's loaders say about the run as a whole."""

    spec: Spec
    stated_seed: int | None
    pin_memory: bool


def detect(source: Any, options: SourceOptions, job: JobShape) -> Detected:
    """Call the user's functions, inspect their results, and raise `DataError` for what can't be read safely."""
    with _without_barriers(job):
        return _Detector(options, job).detect(source)


def _without_barriers(job: JobShape) -> AbstractContextManager[None]:
    """Return a context in which a barrier raises `DataError`.

    Only readers call the user's functions, so a function that waits for all ranks would wait for ever.
    """
    if job.world_size == job.replicas:
        return nullcontext()
    error = DataError(
        f"the function that makes the source waits for all {job.world_size} ranks at a barrier, as the constructor of "
        "MosaicML's StreamingDataset does, but only the first stages call it. Make the dataset on every rank "
        "beforehand, and pass it, or a function that returns it."
    )
    return upstream.barrier_refused(error)


class _Detector:
    """Builds the spec of a source. In its methods, `name` is the mixture part's name, or "" for a single source."""

    def __init__(self, options: SourceOptions, job: JobShape) -> None:
        self._options = options
        self._job = job
        self._stated_seed: int | None = None
        self._pin_memory = False
        self._saw_shard_function = False

    def detect(self, source: Any) -> Detected:
        options = self._options
        source = _resolved(source)
        spec = self._mixture(source) if isinstance(source, Mix) else self._single(source)
        if options.shards is not None and not self._saw_shard_function:
            raise DataError(
                f"shards={options.shards} needs a function of the shard: wrap(lambda shard: ..., shards=...)."
            )
        return Detected(spec, self._stated_seed, self._pin_memory)

    def _mixture(self, recipe: Mix) -> MixtureSpec:
        sharded = self._options.sharded
        unknown = set(sharded) - set(recipe.sources) if isinstance(sharded, Mapping) else set()
        if unknown:
            raise DataError(f"sharded= names {sorted(unknown)}, but the mixture's parts are {list(recipe.sources)}.")
        parts = []
        for name, given in recipe.sources.items():
            source = _resolved(given)
            if isinstance(source, Mix):
                raise DataError(
                    f"part {name!r} is a mixture itself. Put its parts in the outer one, and multiply the weights."
                )
            parts.append(self._part(source, name))
        return MixtureSpec(parts, recipe.proportions, per_step=recipe.per == "step")

    # How a source is shared

    def _single(self, source: Any) -> DataSpec | ShardedSpec:
        """Return the spec of a source that isn't part of a mixture, so that every option must apply to it."""
        sharded = self._options.sharded
        if isinstance(sharded, Mapping):
            raise DataError(f"sharded={sharded} names parts, but the source isn't a mixture. Pass True or False.")
        if not _is_shard_function(source):
            spec = self._shared_as_said(source, "", sharded)
        elif sharded is False:
            raise DataError("sharded=False contradicts a fn(shard), which gives each shard its own data. Leave it out.")
        else:
            spec = self._shards_of(source, "")
        all_data = spec.shards.values() if isinstance(spec, ShardedSpec) else [spec]
        if self._options.skip_bad_samples and any(isinstance(data, StreamSpec) for data in all_data):
            raise DataError(
                "the source is a stream, which can't skip: a generator that has raised is dead. Catch the error "
                'inside its __iter__, and leave out on_error="skip".'
            )
        return spec

    def _part(self, source: Any, name: str) -> DataSpec | ShardedSpec:
        """Return the spec of a mixture's part. Options that can't apply to it are ignored."""
        if _is_shard_function(source):
            return self._shards_of(source, name)
        sharded = self._options.sharded
        if isinstance(sharded, Mapping):
            return self._shared_as_said(source, name, sharded.get(name))
        # A bare True or False applies to the parts that have their own order.
        return self._shared_as_said(source, name, None if _is_ordered_by_library(source) else sharded)

    def _shared_as_said(self, source: Any, name: str, sharded: bool | None) -> DataSpec | ShardedSpec:
        self._refuse_unusable(source, name)
        job = self._job
        if _is_ordered_by_library(source):
            # Its sampler's split by rank only says that the dataset is whole, and the library splits it.
            sharded = sharded and not _sampler_splits(source)
        elif sharded is None and job.world_size > 1:
            refuse_wrong_split(wrapper_chain(source), job, None)
            raise DataError(
                f"{name or 'the source'} ({type(source).__name__}) has its own order, so say how it is shared. Pass "
                "sharded=False if it gives every rank the same data, and the library splits it; or sharded=True if it "
                "gives each data-parallel replica its own. Beware of a source split by global rank: of these "
                f"{job.world_size} ranks only {job.replicas} read, one in each pipeline, and the other ranks' data "
                "would be lost."
            )
        if not sharded:
            return self._data(source, name, None, None)
        shard = Shard(job.replica, job.replicas)
        return ShardedSpec(name, shard.count, {shard: self._data(source, name, shard, None)})

    def _shards_of(self, function: Callable[[Shard], Any], name: str) -> ShardedSpec:
        self._saw_shard_function = True
        replicas = self._job.replicas
        count = self._options.shards or replicas
        if count % replicas:
            raise DataError(
                f"shards={count} can't be shared evenly by {replicas} replicas. Use a number of replicas that divides "
                "it; for a new run, choose a multiple of every number that you may use, such as "
                f"{math.lcm(count, replicas)}."
            )
        own = [Shard(index, count) for index in range(self._job.replica, count, replicas)]
        shards = {}
        for place, shard in enumerate(own):
            shard_name = f"{name} shard {shard.index}".strip()
            source = made_by(functools.partial(function, shard))
            if isinstance(source, Mix):
                raise DataError("fn(shard) returned a mixture. Turn it inside out: mix({name: fn_of_shard, ...}, ...).")
            self._refuse_unusable(source, shard_name)
            workers = None
            if self._options.shards is not None and isinstance(source, DataLoader):
                # The loader's workers are the budget of the whole reader, which its shards take in turn.
                workers = len(range(place, source.num_workers, len(own)))
            shards[shard] = self._data(source, shard_name, shard, workers)
        return ShardedSpec(name, count, shards)

    # What kind of data it is

    def _data(self, source: Any, name: str, shard: Shard | None, workers: int | None) -> DataSpec:
        """Return the spec of one dataset or stream. `workers`, if given, replaces the loader's `num_workers`."""
        spec = self._kind_of_data(source, name, shard, workers)
        if shard is not None:
            refuse_global_ranks_part(source, shard, self._job.world_size)
        return spec

    def _kind_of_data(self, source: Any, name: str, shard: Shard | None, workers: int | None) -> DataSpec:
        if is_map_style(source):
            return IndexedSpec(name, None, LoaderSettings(source), shuffle=self._options.shuffle is not False)
        if isinstance(source, DataLoader) and source.pin_memory:
            self._pin_memory = True
        if isinstance(source, DataLoader) and batch_size_of(source) is None and self._options.item == "sample":
            raise DataError(
                f'item="sample" is for a bare stream, but {name or "the source"} is a DataLoader without a batch_size, '
                "whose items are taken as batches. Give it a batch_size, or pass its dataset."
            )
        if is_map_style_loader(source):
            return self._map_style_loader(source, name, shard, workers)
        self._refuse_shuffle_option(name, False)
        refuse_wrong_split(wrapper_chain(source), self._job, shard)
        inner = f" over {type(source.dataset).__name__}" if isinstance(source, DataLoader) else ""
        most_workers = None if workers is None else workers_for_shard(source, workers)
        kind = f"stream ({type(source).__name__}{inner})"
        length = stated_length(source, shard, self._job.world_size)
        item = self._options.item
        return StreamSpec(
            name, batch_size_of(source), kind, source, most_workers, declares_samples(source, item), item, length
        )

    def _map_style_loader(
        self, loader: DataLoader[Any], name: str, shard: Shard | None, workers: int | None
    ) -> IndexedSpec | SamplerSpec:
        samplers = wrapper_chain(loader, skip=loader.dataset)
        if self._stated_seed is None:
            self._stated_seed = stated_seed(samplers)
        settings = LoaderSettings.of(loader)
        if workers is not None:
            settings = replace(settings, workers=workers)
        shuffle = only_shuffles(loader)
        # Within a shard, a sampler's split is what chooses the shard's rows.
        if shuffle is not None and (shard is None or not _sampler_splits(loader)):
            self._refuse_shuffle_option(name, shuffle)
            return IndexedSpec(name, batch_size_of(loader), settings, shuffle)
        self._refuse_shuffle_option(name, False)
        refuse_wrong_split(samplers, self._job, shard)
        kind = f"DataLoader ordered by its {sampler_name(loader)}"
        return SamplerSpec(name, batch_size_of(loader), kind, settings, loader)

    def _refuse_unusable(self, source: Any, name: str) -> None:
        what = name or "the source"
        if source is None:
            raise DataError(f"{what} is None on a rank that reads. Every first stage of tensor rank 0 needs the data.")
        is_data_itself = isinstance(source, str | bytes | Mapping | torch.Tensor | np.ndarray)
        if is_data_itself or not (hasattr(source, "__iter__") or is_map_style(source)):
            raise DataError(
                f"{what} is a {type(source).__name__}. Pass a Dataset, a DataLoader, an iterable of batches, a "
                "mix(...), or a function that returns one."
            )
        if isinstance(getattr(source, "dataset", None), IterDataPipe) and self._job.world_size > 1:
            raise DataError(
                f"{what} is a DataLoader over an IterDataPipe, which waits for every rank as each pass begins, though "
                "only first stages read. Iterate the pipe from the __iter__ of a plain IterableDataset."
            )

    def _refuse_shuffle_option(self, name: str, source_shuffles: bool) -> None:
        """Raise `DataError` if `shuffle=` contradicts the order of a single source.

        Among several parts or shards, `shuffle=` applies to the bare datasets, and the others ignore it.
        """
        shuffle = self._options.shuffle
        if not name and shuffle is not None and shuffle != source_shuffles:
            raise DataError(
                f"shuffle={shuffle} is for a bare Dataset. This source has an order of its own: "
                "set the shuffling there, and leave shuffle= out."
            )


def _resolved(source: Any) -> Any:
    """Return the source behind a RepeatingLoader or a `fn()`. A `fn(shard)` is returned unchanged."""
    source = without_repeating(source)
    if is_function(source) and not takes_shard(source):
        return _resolved(made_by(source))
    return source


def _is_shard_function(source: Any) -> bool:
    return is_function(source) and takes_shard(source)


def _is_ordered_by_library(source: Any) -> bool:
    return is_map_style(source) or (is_map_style_loader(source) and only_shuffles(source) is not None)


def _sampler_splits(source: Any) -> bool:
    return isinstance(source, DataLoader) and largest_split(wrapper_chain(source, skip=source.dataset)) > 1
