"""The generators that a stream holds. Only those of known transforms are seeded.

Any other generator may decide the stream's order. Workers or shards that shuffle their files alike, and then take
their share, would lose rows if each had a seed of its own.
"""

import enum
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ...log import log
from ...state.generators import generator_state
from ..digest import digest
from ..epoch_announcer import accepts_epoch
from ..integrations import albumentations, huggingface
from ..integrations import grain as grain_pipelines
from ..integrations.rank_split import is_shipped, orders_as_shipped
from ..walk import Holding, wrapper_chain
from ..workers.held_generators import HeldGenerators
from .own_state import has_state


class _Role(enum.Enum):
    # The generator is in a known transform, so it can be seeded for each batch.
    TRANSFORM = enum.auto()
    UNKNOWN = enum.auto()
    # The generator is drawn from at any time, so seeding and restoring it would repeat draws.
    IN_THREADS = enum.auto()
    # The generator is seeded by the library that holds it.
    LIBRARY = enum.auto()


class StreamGenerators(HeldGenerators):
    """The generators of a stream's known transforms, for one pass. Create this after calling the stream's `set_epoch`.

    Attributes:
        unseeded: The other generators, apart from those that are seeded in another way.
    """

    def __init__(self, stream: Any, *, warns: bool) -> None:
        super().__init__(stream, "stream")
        self.search()
        by_role: dict[_Role, list[Holding]] = {role: [] for role in _Role}
        for holding in self.found:
            by_role[_role(holding)].append(holding)
        self.found = by_role[_Role.TRANSFORM]
        wrappers = wrapper_chain(stream)
        # `PassGenerators` seeds these generators.
        seeded_for_the_pass = [getattr(part, "__dict__", {}).get("generator") for part in wrappers]
        pass_ids = {id(held) for held in seeded_for_the_pass if isinstance(held, torch.Generator)}
        self.unseeded = [holding for holding in by_role[_Role.UNKNOWN] if id(holding.value) not in pass_ids]
        # The generators to warn of if a read advances them, each with a digest of its state.
        self._watched: list[tuple[Holding, int]] = []
        if warns:
            _warn_of_threads([holding.path for holding in by_role[_Role.IN_THREADS]])
            # A stream with `set_epoch` or a state manages its own generators, but hardly those that a function holds.
            manages_its_own = any(map(_may_manage_its_generators, wrappers))
            watched = [holding for holding in self.unseeded if not manages_its_own or _is_in_a_callable(holding)]
            self._watched = [(holding, digest(generator_state(holding.value))) for holding in watched]

    def warn_of_unseeded(self) -> None:
        """Log the unseeded generators that have been drawn from. Call this after a read; it checks only once."""
        drawn = [held.path for held, before in self._watched if digest(generator_state(held.value)) != before]
        self._watched = []
        if drawn:
            log.warning(
                "The stream draws from %s, which isn't seeded because it may decide the stream's order. Unless you "
                "seed it, workers all repeat its draws, and without workers a pass after the first can't be resumed. "
                "If it decides the order, seed it in a set_epoch(epoch) method. If it makes noise, keep it in a "
                "transform that is a torch.nn.Module, or draw from the global generators.",
                " and ".join(drawn),
            )


def _way_to(generator: Holding) -> list[Any]:
    """Return the objects through which a generator is reached, outermost first, and then the generator."""
    way = []
    holding: Holding | None = generator
    while holding is not None:
        way.append(holding.value)
        holding = holding.holder
    return way[::-1]


def _from_innermost_stream(way: list[Any]) -> list[Any]:
    streams = [index for index, value in enumerate(way) if _gives_an_order(value)]
    return way[max(streams, default=0) :]


def _role(generator: Holding) -> _Role:
    way = _way_to(generator)
    if any(map(grain_pipelines.is_generator_pool, way)) or any(map(grain_pipelines.is_iterator, way[-2:])):
        return _Role.LIBRARY
    if any(map(grain_pipelines.reads_ahead, way)):
        return _Role.IN_THREADS
    way = _from_innermost_stream(way)
    if _gives_an_order(way[0]) and (orders_as_shipped(way[0]) or grain_pipelines.is_shipped(way[0])):
        return _Role.TRANSFORM
    return _Role.TRANSFORM if any(map(_is_known_transform, way, way[1:])) else _Role.UNKNOWN


def _is_known_transform(holder: Any, value: Any) -> bool:
    if issubclass(type(holder), DataLoader):
        return value is holder.collate_fn
    is_module = issubclass(type(value), torch.nn.Module)
    return is_module or albumentations.is_transform(value) or huggingface.is_map_function(holder, value)


def _is_in_a_callable(generator: Holding) -> bool:
    return any(map(callable, _from_innermost_stream(_way_to(generator))[1:]))


def _gives_an_order(value: Any) -> bool:
    return issubclass(type(value), IterableDataset | Sampler) or grain_pipelines.is_stage(value)


def _may_manage_its_generators(part: Any) -> bool:
    """Return True if `part` can seed its generators for an epoch, or save them.

    Methods inherited from a library don't count, since they know nothing of a subclass's generators.
    """
    if accepts_epoch(part) and not is_shipped(getattr(part, "set_epoch", None)):
        return True
    return has_state(part) and not is_shipped(part.state_dict)


def _warn_of_threads(paths: list[str]) -> None:
    if paths:
        log.warning(
            "Unseeded randomness: Grain may draw from %s in threads or processes of its own. If the model "
            "sees those draws, the run can't be resumed exactly. Draw from the generator that random_map is given; or "
            "read without threads, by to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).",
            paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more generators",
        )
