"""The objects nested in a user's loader: telling them the epoch, seeding them, and seeing how they are split."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import upstream
from ..errors import DataError
from ..order.keys import key
from .protocol import Reading, Shard

_HOLDS_ONE = ("dataset", "loader", "sampler", "batch_sampler")
_HOLDS_MANY = ("datasets", "pipeline")


def nested(root: object, *, skip: object = None) -> list[Any]:
    """`root` and the loaders, datasets and samplers inside it, outermost first."""
    found = [root]
    for holder in found:
        attributes = getattr(holder, "__dict__", {})
        inside = [attributes.get(name) for name in _HOLDS_ONE]
        inside += [held for name in _HOLDS_MANY if isinstance(attributes.get(name), list) for held in attributes[name]]
        for held in inside:
            if held is not None and held is not skip and not any(held is seen for seen in found):
                found.append(held)
    return found


def from_webdataset(part: Any) -> bool:
    return str(getattr(part, "__module__", "")).startswith("webdataset.")


def announce_epoch(parts: list[Any], epoch: int) -> None:
    # Innermost first, so that a wrapper which passes on an epoch of its own has the last word.
    for part in reversed(parts):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
        elif from_webdataset(part) and isinstance(getattr(part, "epoch", None), int):
            part.epoch = epoch - 1  # It counts up as a pass begins, which is lost when that happens in a worker.


class OwnGenerators:
    """Generators for one pass, put in place of the samplers' own only while we draw from them."""

    def __init__(self, parts: list[Any], seed: int) -> None:
        holders = [
            part for part in parts if isinstance(getattr(part, "__dict__", {}).get("generator"), torch.Generator)
        ]
        self._generators = [
            (holder, torch.Generator().manual_seed(key(seed, "generator", index)))
            for index, holder in enumerate(holders)
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        theirs = [holder.generator for holder, _ in self._generators]
        for holder, ours in self._generators:
            holder.generator = ours
        try:
            yield
        finally:
            for (holder, _), generator in zip(self._generators, theirs, strict=True):
                holder.generator = generator


def stated_seed(parts: list[Any]) -> int | None:
    """The seed that the user gave a loader or its sampler."""
    for part in reversed(parts):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            return generator.initial_seed()
        if isinstance(part, torch.utils.data.Sampler) and isinstance(seed := getattr(part, "seed", None), int):
            return seed
    return None


def split_count(part: Any, world_size: int) -> int | None:
    """Into how many pieces an object shows that it splits the data."""
    if (split := upstream.node_split(part)) is not None:
        return split[1]
    if from_webdataset(part) and getattr(part, "__name__", "") == "split_by_node":
        return world_size
    attributes = getattr(part, "__dict__", {})
    count = attributes.get("num_replicas", attributes.get("world_size"))
    return count if isinstance(count, int) and isinstance(attributes.get("rank"), int) else None


def refuse_wrong_split(parts: list[Any], reading: Reading, shard: Shard | None) -> None:
    wanted = reading.replicas if shard is None else shard.count
    for part in parts:
        count = split_count(part, reading.world_size)
        if count is None or count in (1, wanted) or (shard is None and count != reading.world_size):
            continue
        how = "by global rank" if count == reading.world_size else "another way"
        index = reading.replica if shard is None else shard.index
        raise DataError(
            f"{getattr(part, '__name__', type(part).__name__)} splits the data {how}, into {count} parts, but only "
            f"{wanted} would be read: one for each data-parallel replica or shard, not for each of the "
            f"{reading.world_size} ranks. Split it into {wanted} parts and take part {index} here "
            "(engine.grid.get_data_parallel_world_size() and get_data_parallel_rank(), or shard.count and "
            "shard.index in a fn(shard)), with sharded=True."
        )
