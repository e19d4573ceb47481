"""From what the user passed to the source that reads it."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    SequentialSampler,
)

from ..errors import DataError
from .fetcher import Loading
from .gathered import Gathered, can_gather
from .indexed import Indexed, checked_length
from .mixture import Mix, Mixture
from .nesting import nested, refuse_wrong_split, split_count, stated_seed
from .protocol import Reading, Shard, Source
from .sampled import Sampled
from .sharded import Sharded
from .stream import Stream


class _Plain(NamedTuple):
    """A loader whose sampler says only whether to shuffle."""

    batch_size: int | None
    shuffle: bool


class _Remade:
    """The re-iterable behind a function that returns a generator."""

    def __init__(self, make: Callable[[], Any], first: Iterator[Any]) -> None:
        self._make, self._unused = make, [first]

    def __iter__(self) -> Iterator[Any]:
        return self._unused.pop() if self._unused else iter(self._make())


def _is_function(source: object) -> bool:
    return callable(source) and (isinstance(source, type) or not (hasattr(source, "__iter__") or _is_map(source)))


def _takes_shard(function: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[0].name == "shard" or parameters[0].default is inspect.Parameter.empty


def _made(make: Callable[[], Any]) -> Any:
    source = _unwrapped(make())
    return _Remade(make, source) if inspect.isgenerator(source) else source


def _unwrapped(source: Any) -> Any:
    """DeepSpeed's RepeatingLoader hides where a pass ends, and never calls `set_epoch`."""
    repeats = any(kind.__name__ == "RepeatingLoader" for kind in type(source).__mro__)
    return _unwrapped(source.loader) if repeats and hasattr(source, "loader") else source


def _is_map(source: object) -> bool:
    if isinstance(source, torch.utils.data.Dataset):
        return not isinstance(source, IterableDataset)
    return hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, list | tuple)


def _is_map_loader(source: object) -> bool:
    return (
        isinstance(source, DataLoader)
        and type(source).__iter__ is DataLoader.__iter__
        and not isinstance(source.dataset, IterableDataset)
    )


def _plain(loader: DataLoader[Any]) -> _Plain | None:
    batches = loader.batch_sampler
    if batches is not None and type(batches) is not BatchSampler:
        return None
    sampler: Any = loader.sampler if batches is None else batches.sampler
    size = None if batches is None else batches.batch_size
    over: Any
    if type(sampler) is DistributedSampler:
        over, shuffle = sampler.dataset, sampler.shuffle
    elif type(sampler) is SequentialSampler:
        over, shuffle = sampler.data_source, False
    elif type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        over, shuffle = sampler.data_source, True
    else:
        return None
    covers_dataset = over is loader.dataset or (hasattr(loader.dataset, "__len__") and len(over) == len(loader.dataset))
    return _Plain(size, shuffle) if covers_dataset else None


class Recogniser:
    """Builds the source, and notes what the user's loaders say about the seed and pinned memory."""

    def __init__(
        self, reading: Reading, *, shuffle: bool | None, sharded: bool | Mapping[str, bool] | None, shards: int | None
    ) -> None:
        self._reading, self._shuffle, self._sharded, self._shards = reading, shuffle, sharded, shards
        self.seed: int | None = None
        self.pin_memory = False
        self._shards_used = self._in_mixture = False

    def open(self, source: Any) -> Source:
        opened = self._open(source, "")
        if self._shards is not None and not self._shards_used:
            raise DataError(
                f"shards={self._shards} needs a function of the shard: wrap(lambda shard: ..., shards=...)."
            )
        if isinstance(self._sharded, Mapping) and not isinstance(opened, Mixture):
            raise DataError(f"sharded={self._sharded} names parts, but the source isn't a mixture. Pass True or False.")
        return opened

    def _open(self, source: Any, name: str) -> Source:
        source = _unwrapped(source)
        claim = self._sharded.get(name) if isinstance(self._sharded, Mapping) else self._sharded
        if _is_function(source):
            if _takes_shard(source):
                return self._from_shard_function(source, name, None if name else claim)
            source = _made(source)
        if isinstance(source, Mix):
            return self._mixture(source, name)
        self._refuse_unusable(source, name)
        plain = _plain(source) if _is_map_loader(source) else None
        if plain or _is_map(source):
            # In a mixture a bare True is about the parts that order themselves.
            for_this_part = not name or isinstance(self._sharded, Mapping)
            claim = bool(claim) and for_this_part and not (plain and _splits(source))
        elif claim is None and self._reading.world_size > 1:
            refuse_wrong_split(nested(source), self._reading, None)
            raise DataError(_ask_for_sharded(source, name, self._reading))
        if not claim:
            return self._leaf(source, name, None)
        shard = Shard(self._reading.replica, self._reading.replicas)
        return Sharded({shard.index: self._leaf(source, name, shard)}, shard.count, self._reading, name)

    def _mixture(self, recipe: Mix, name: str) -> Mixture:
        if name:
            raise DataError(
                f"part {name!r} is a mixture itself. Put its parts in the outer one, and multiply the weights."
            )
        if isinstance(self._sharded, Mapping) and (unknown := set(self._sharded) - set(recipe.sources)):
            raise DataError(f"sharded= names {sorted(unknown)}, but the mixture's parts are {list(recipe.sources)}.")
        self._in_mixture = True
        return Mixture(
            recipe, {part: self._open(source, part) for part, source in recipe.sources.items()}, self._reading
        )

    def _from_shard_function(self, function: Callable[[Shard], Any], name: str, claim: bool | None) -> Sharded:
        replicas = self._reading.replicas
        count, self._shards_used = self._shards or replicas, True
        if claim is False:
            raise DataError("sharded=False contradicts a fn(shard), which gives each shard its own data. Leave it out.")
        if count % replicas:
            raise DataError(
                f"shards={count} can't be shared evenly by {replicas} replicas. Use a number of replicas that divides "
                "it; for a new run, choose a multiple of every number that you may use, such as "
                f"{math.lcm(count, replicas)}."
            )
        own = [Shard(index, count) for index in range(self._reading.replica, count, replicas)]
        leaves: dict[int, Source] = {}
        for place, shard in enumerate(own):
            label = f"{name} shard {shard.index}".strip()
            source = _made(lambda shard=shard: function(shard))  # type: ignore[misc]
            if isinstance(source, Mix):
                raise DataError("fn(shard) returned a mixture. Turn it inside out: mix({name: fn_of_shard, ...}, ...).")
            self._refuse_unusable(source, label)
            workers = None
            if self._shards is not None and isinstance(source, DataLoader):
                # The loader's workers are the budget of the whole reader.
                workers = len(range(place, source.num_workers, len(own)))
            leaves[shard.index] = self._leaf(source, label, shard, workers)
        return Sharded(leaves, count, self._reading, name)

    def _refuse_unusable(self, source: Any, name: str) -> None:
        what = name or "the source"
        if source is None:
            raise DataError(f"{what} is None on a rank that reads. Every first stage of tensor rank 0 needs the data.")
        if isinstance(source, str | bytes | Mapping | torch.Tensor | np.ndarray) or not (
            hasattr(source, "__iter__") or _is_map(source)
        ):
            raise DataError(
                f"{what} is a {type(source).__name__}. Pass a Dataset, a DataLoader, an iterable of batches, a "
                "mix(...), or a function that returns one."
            )
        if isinstance(getattr(source, "dataset", None), IterDataPipe) and self._reading.world_size > 1:
            raise DataError(
                f"{what} is a DataLoader over an IterDataPipe, which waits for every rank as each pass begins, though "
                "only first stages read. Iterate the pipe from the __iter__ of a plain IterableDataset."
            )

    def _leaf(self, source: Any, name: str, shard: Shard | None, workers: int | None = None) -> Source:
        reading = self._reading
        if _is_map(source):
            shuffle = self._shuffle is not False
            return self._indexed(Loading(source), name, shard, reading.item_rows, shuffle)
        parts = nested(source)
        if isinstance(source, DataLoader):
            self.pin_memory |= source.pin_memory
            self._check_batch_size(source, name, shard)
        if not _is_map_loader(source):
            self._check_shuffle(None, name)
            refuse_wrong_split(parts, reading, shard)
            if reading.skip_bad_samples and not self._in_mixture:
                raise DataError(
                    f"{name or 'the source'} is a stream, which can't skip: a generator that has raised is dead. "
                    'Catch the error inside its __iter__, and leave out on_error="skip".'
                )
            # A stream's order depends on its worker count, except between none and one.
            return Stream(source, reading, name, shard, None if workers is None else min(workers, 1))
        if self.seed is None:
            self.seed = stated_seed(nested(source, skip=source.dataset))
        loading = Loading.of(source) if workers is None else dataclasses.replace(Loading.of(source), workers=workers)
        if (plain := _plain(source)) is None or (shard is not None and _splits(source)):
            self._check_shuffle(None, name)
            refuse_wrong_split(nested(source, skip=source.dataset), reading, shard)
            return Sampled(source, loading, reading, name, shard)
        self._check_shuffle(plain.shuffle, name)
        rows = 1 if plain.batch_size is None else plain.batch_size if reading.once else reading.item_rows
        return self._indexed(loading, name, shard, rows, plain.shuffle)

    def _indexed(self, loading: Loading, name: str, shard: Shard | None, rows: int, shuffle: bool) -> Indexed:
        kind = Gathered if can_gather(loading, self._reading) else Indexed
        return kind(loading, self._reading, name, shard, rows=rows, shuffle=shuffle)

    def _check_batch_size(self, loader: DataLoader[Any], name: str, shard: Shard | None) -> None:
        reading, batches = self._reading, loader.batch_sampler
        size = batches.batch_size if type(batches) is BatchSampler else loader.batch_size
        allowed = reading.full_sizes[:1] if shard else reading.full_sizes
        if size is None or size in allowed or reading.once:
            return
        if reading.whole_steps:
            need = f'with item="step" it must be a step\'s rows: {" or ".join(map(str, sorted(set(allowed))))}'
        else:
            need = (
                f"the engine's train_micro_batch_size_per_gpu is {reading.item_rows}, and one item is one micro-batch"
            )
            need += '. Make them equal, or pass item="step" if an item is a whole step'
        raise DataError(f"{name or 'the loader'} has batch_size={size}, but {need}.")

    def _check_shuffle(self, loader_shuffles: bool | None, name: str) -> None:
        if not name and self._shuffle is not None and self._shuffle != bool(loader_shuffles):
            raise DataError(
                f"shuffle={self._shuffle} is for a bare Dataset. This source has an order of its own: "
                "set the shuffling there, and leave shuffle= out."
            )


def _splits(loader: DataLoader[Any]) -> bool:
    return any(split_count(part, 1) not in (None, 1) for part in nested(loader, skip=loader.dataset))


def _ask_for_sharded(source: Any, name: str, reading: Reading) -> str:
    return (
        f"{name or 'the source'} ({type(source).__name__}) orders itself, so say how it is shared. Pass sharded=False "
        "if it gives every rank the same data, and we deal it out; or sharded=True if it gives each data-parallel "
        f"replica its own. Beware of a source split by global rank: of these {reading.world_size} ranks only "
        f"{reading.replicas} read, one in each pipeline, and the other ranks' data would be lost."
    )


def steps_per_epoch(source: Any, global_batch_size: int) -> int:
    """The steps that one epoch takes, counting the one that straddles its end. Needs no engine."""
    if isinstance(global_batch_size, bool) or not isinstance(global_batch_size, int) or global_batch_size < 1:
        raise DataError(f"global_batch_size is {global_batch_size!r}. Pass the rows in a step, a whole number above 0.")
    return -(-_rows_per_epoch(_unwrapped(source)) // global_batch_size)


def _rows_per_epoch(source: Any) -> int:
    if _is_function(source) and not _takes_shard(source):
        source = _made(source)
    if isinstance(source, Mix):
        raise DataError("a mixture has no epochs. Choose a number of steps instead.")
    if _is_map(source):
        return checked_length(source, "")
    if _is_map_loader(source) and (plain := _plain(source)) and plain.batch_size:
        return checked_length(source.dataset, "")
    if isinstance(source, DataLoader) and source.batch_size:
        counted: Any = source.dataset if isinstance(source.dataset, IterableDataset) else source.sampler
        if hasattr(counted, "__len__"):
            shares = max(split_count(part, 1) or 1 for part in nested(source))
            return (len(counted) - len(counted) % source.batch_size) * shares
    if isinstance(source, IterableDataset) and hasattr(source, "__len__"):
        return len(source)
    raise DataError(
        f"the rows in an epoch of this {type(source).__name__} can't be known without reading it. "
        "Choose a number of steps instead, or divide your own count of rows by the global batch size."
    )
