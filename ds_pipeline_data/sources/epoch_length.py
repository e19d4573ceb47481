"""The length of an epoch, where that can be known without reading."""

import copy
import math
from collections.abc import Collection, Sized
from fractions import Fraction
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..errors import DataError
from ..order.shuffle import MAX_ROWS
from ..state.generators import GENERATOR_TYPES
from ..structure import row_count
from .combine.mix import Mix
from .factories import is_function, made_by, takes_shard
from .integrations.deepspeed import without_repeating
from .integrations.grain import is_endless_map_dataset
from .integrations.rank_split import library_parts, whole_rows
from .integrations.torch import (
    batch_size_of,
    index_source,
    is_map_style,
    is_map_style_loader,
    iterates_like_torch,
    keeps_leftovers,
    only_shuffles,
)
from .iterable.leftovers import joins_leftovers
from .sharding import largest_split
from .walk import wrapper_chain
from .workers.seeding import borrowed_generators


def steps_per_epoch(
    source: Any, global_batch_size: int, *, item: str = "micro_batch", micro_batch_size: int | None = None
) -> int:
    """Return the number of steps in one epoch, counting the step that straddles its end. No engine is needed.

    Args:
        source: The data, in any form that `wrap` takes.
        global_batch_size: The rows in a step, all replicas' together.
        item: "global_step" if each of the loader's items is a step of all replicas, whatever its size.
        micro_batch_size: For a mixture by epochs of bare datasets, each of which fills whole micro-batches. It is asked
            for if the result depends on it.

    Raises:
        DataError: The source is a mixture by weights, or its length can't be known without reading it.

    Example:
        >>> scheduler = CosineAnnealingLR(optimizer, T_max=3 * steps_per_epoch(loader, 256))
    """
    if isinstance(global_batch_size, bool) or not isinstance(global_batch_size, int) or global_batch_size < 1:
        raise DataError(f"global_batch_size is {global_batch_size!r}. Pass the rows in a step, a whole number above 0.")
    if item not in ("micro_batch", "global_step"):
        raise DataError(f'item={item!r} can\'t be counted without an engine. Pass "global_step", or leave it out.')
    if micro_batch_size is not None and (type(micro_batch_size) is not int or micro_batch_size < 1):
        raise DataError(f"micro_batch_size is {micro_batch_size!r}. Pass a whole number above 0.")
    source = _made(source)
    if not isinstance(source, Mix):
        return math.ceil(_steps_in_pass(source, global_batch_size, item))
    if source.proportions.passes is None:
        raise DataError("a mixture has no epochs if it is by weights. Choose a number of steps, or mix by epochs=.")
    parts = []
    for name, passes in source.proportions.passes.items():
        part = _made(source.sources[name])
        try:
            rows = passes * _steps_in_pass(part, global_batch_size, item) * global_batch_size
        except DataError as error:
            raise DataError(f"the part {name!r}: {error}") from None
        picks_steps = source.per == "step" or item == "global_step"
        parts.append((rows, global_batch_size if picks_steps else batch_size_of(part) or micro_batch_size))
    return _steps_of_mixture(parts, global_batch_size)


def _steps_of_mixture(parts: list[tuple[Fraction, int | None]], step_rows: int) -> int:
    """Return the steps in an epoch, given each part's rows in it, and in one of its picks if that is known."""

    def steps_with(unknown_size: int) -> int:
        sizes = [(rows, size or unknown_size) for rows, size in parts]
        return math.ceil(Fraction(sum(math.ceil(rows / size) * size for rows, size in sizes), step_rows))

    answers = {steps_with(size) for size in range(1, step_rows + 1) if step_rows % size == 0}
    if len(answers) > 1:
        raise DataError(
            "the steps in an epoch of this mixture depend on how its parts' rows fill micro-batches. Pass "
            "micro_batch_size=, or take data.steps_per_epoch after wrap."
        )
    return answers.pop()


def _made(source: Any) -> Any:
    source = without_repeating(source)
    return made_by(source) if is_function(source) and not takes_shard(source) else source


def _steps_in_pass(source: Any, global_batch_size: int, item: str) -> Fraction:
    if item == "global_step" and not _is_batched_by_library(source):
        return Fraction(_items_per_epoch(source))
    return Fraction(_rows_per_epoch(source), global_batch_size)


def checked_length(dataset: object, name: str, may_be_empty: bool = False) -> int:
    """Return the length of a map-style dataset. Raises `DataError` if it has none that the library can order."""
    what = f"{name or 'the dataset'} ({type(dataset).__name__})"
    if not hasattr(dataset, "__len__"):
        raise DataError(f"{what} has no __len__, so it can't be ordered. Add one, or give its DataLoader a sampler.")
    if is_endless_map_dataset(dataset):
        raise DataError(
            f"{what} repeats for ever, so it has no rows to put in order. Leave out repeat(), and the library repeats "
            "it; or to keep Grain's order, pass the dataset without a DataLoader, and with sharded=False."
        )
    # Not by len(), which raises OverflowError for the lengths that are refused below.
    length = int(dataset.__len__())
    if length > MAX_ROWS:
        raise DataError(f"{what} has {length:,} rows, and the limit is 2**62. Use a subset of it.")
    if length <= 0 and not may_be_empty:
        raise DataError(f"{what} is empty. Check its path and its filters.")
    return length


def _is_batched_by_library(source: Any) -> bool:
    return is_map_style(source) or isinstance(source, IterableDataset)


def _items_per_epoch(source: Any) -> Fraction | int:
    batch_size = batch_size_of(source)
    if is_map_style_loader(source) and only_shuffles(source) is not None and batch_size:
        return Fraction(checked_length(source.dataset, ""), batch_size)
    items = items_in_pass(source, full_sizes=(), is_shard=False)
    if items is None:
        raise DataError(
            f"this {type(source).__name__} has no length, so its steps can't be counted without reading it. "
            "Give it a __len__, or choose a number of steps instead."
        )
    return items


def _rows_per_epoch(source: Any) -> int:
    # The dataset's `len()` would be that of one global rank's part.
    rows_of_all_ranks = whole_rows(source)
    if rows_of_all_ranks is not None:
        return rows_of_all_ranks
    if is_map_style(source):
        return checked_length(source, "")
    if is_map_style_loader(source) and only_shuffles(source) is not None and batch_size_of(source):
        return checked_length(source.dataset, "")
    if isinstance(source, DataLoader) and source.batch_size:
        counted: Any = source.dataset if isinstance(source.dataset, IterableDataset) else source.sampler
        if hasattr(counted, "__len__"):
            rows = int(_batches_in(len(counted), source.batch_size, source) * source.batch_size)
            return rows * largest_split(wrapper_chain(source))
    if isinstance(source, IterableDataset) and hasattr(source, "__len__"):
        return len(source)
    raise DataError(
        f"the rows in an epoch of this {type(source).__name__} can't be known without reading it. "
        'If each of its items is a whole step, pass item="global_step". Otherwise choose a number of steps instead, '
        "or take data.steps_per_epoch after wrap."
    )


def items_in_pass(source: Any, full_sizes: Collection[int], is_shard: bool) -> Fraction | int | None:
    """Return the items in one pass over a sampler or a stream; None if it has no length that is sure to mean that.

    A short last batch counts for its share where it is joined with the next pass's rows, and else for nothing.

    Args:
        source: A DataLoader, or any other iterable of batches.
        full_sizes: The row counts of a batch that isn't short.
        is_shard: Whether `source` gives one replica's part. A stream's length may then be that of the whole.
    """
    if isinstance(source, list | tuple):
        return len(source) - _ends_short(source, full_sizes)
    if iterates_like_torch(source) and not isinstance(source.dataset, IterableDataset):
        return _batches_of_indices(source)
    if is_shard or is_endless_map_dataset(source):
        return None
    if library_parts(source):
        # The source's length is that of one global rank's part.
        return None
    if iterates_like_torch(source):
        length = _stated_length(source.dataset)
        if length is None or source.batch_size is None:
            return length
        # Each worker would end with a short batch of its own.
        return _batches_in(length, source.batch_size, source) if source.num_workers < 2 else None
    # A bare dataset's length may count samples or batches.
    return None if isinstance(source, IterableDataset) else _stated_length(source)


def _ends_short(batches: list[Any] | tuple[Any, ...], full_sizes: Collection[int]) -> bool:
    if len(batches) < 2:
        return False
    usual = row_count(batches[0])
    last = row_count(batches[-1])
    if usual is None or usual not in full_sizes or not last or last >= usual:
        return False
    return all(row_count(batch) == usual for batch in batches[:-1])


def _batches_in(rows: int, batch_size: int, loader: DataLoader[Any]) -> Fraction | int:
    joins = keeps_leftovers(loader) if is_map_style_loader(loader) else joins_leftovers(loader)
    return Fraction(rows, batch_size) if joins and rows >= batch_size else rows // batch_size


def _batches_of_indices(loader: DataLoader[Any]) -> Fraction | int | None:
    sampler = index_source(loader)
    if not isinstance(sampler, BatchSampler) or (type(sampler) is not BatchSampler and loader.batch_size is None):
        return _stated_length(sampler)
    rows = _stated_length(sampler.sampler)
    return None if rows is None else _batches_in(rows, sampler.batch_size, loader)


def _stated_length(iterable: Any) -> int | None:
    if not isinstance(iterable, Sized):
        return None
    try:
        with borrowed_generators():
            return len(_stand_in(iterable))
    except Exception:  # A length is a convenience, and `__len__` refuses in every way there is.
        return None


def _stand_in(iterable: Any) -> Any:
    """Return a copy that can be iterated without advancing the original, since some `__len__` methods iterate."""
    if not hasattr(iterable, "__dict__"):
        return iterable
    twin = object.__new__(type(iterable))
    for name, value in vars(iterable).items():
        if isinstance(value, GENERATOR_TYPES):
            value = copy.deepcopy(value)
        elif type(value) in (list, dict):
            value = copy.copy(value)
        vars(twin)[name] = value
    return twin
