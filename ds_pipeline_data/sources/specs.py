"""Descriptions of the user's source, which `detect` makes and from which `assembly` builds cursors."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from .combine.mix import Proportions
from .protocol import Shard
from .sharding import StatedLength
from .workers.samples import LoaderSettings


@dataclass(frozen=True)
class IndexedSpec:
    """A map-style dataset ordered by the library: a bare one, or one whose loader says only whether to shuffle."""

    name: str
    # The loader's batch size; None for a bare dataset, and for one of ready-made batches.
    batch_size: int | None
    settings: LoaderSettings
    shuffle: bool


@dataclass(frozen=True)
class SamplerSpec:
    """A DataLoader over a map-style dataset, in the order of its own sampler."""

    name: str
    batch_size: int | None
    kind: str
    settings: LoaderSettings
    loader: DataLoader[Any]


@dataclass(frozen=True)
class StreamSpec:
    """A stream: any iterable that is neither a map-style dataset nor a plain DataLoader over one."""

    name: str
    batch_size: int | None
    kind: str
    source: Any
    # The stream's share of the reader's workers, where several shards have to share them.
    most_workers: int | None
    # Whether the stream's items are samples. None if its first item and the `item` option of `wrap` have to show it.
    gives_samples: bool | None
    item: str | None
    # The stated length of a shard, whose first pass will show whether it was split by global rank.
    stated_length: StatedLength | None = None


DataSpec = IndexedSpec | SamplerSpec | StreamSpec


@dataclass(frozen=True)
class ShardedSpec:
    """This reader's shards, of `count` in all."""

    name: str
    count: int
    shards: dict[Shard, DataSpec]


@dataclass(frozen=True)
class MixtureSpec:
    """The parts of a mixture, and how much is drawn from each."""

    parts: list[DataSpec | ShardedSpec]
    proportions: Proportions
    per_step: bool


Spec = DataSpec | ShardedSpec | MixtureSpec
