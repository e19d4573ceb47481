"""The `Source` protocol: a cursor over the job's sequence of items, of which each reader takes its turns.

An *item* is one batch of the user's loader. All readers move through the same sequence together, so a position
means the same on each of them, but a reader loads only the items that are its own.
"""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from ..order.step_shares import StepShare
from ..state.records import SourceState

_ROWS_SHOWN = 32


@dataclass(frozen=True)
class Shard:
    """Which part of the data a `fn(shard)` is to open: number `index` of `count`, counted from 0.

    Example:
        >>> wrap(lambda shard: stream_of(files[shard.index :: shard.count]), engine, shards=8)
    """

    index: int
    count: int


@dataclass(frozen=True)
class Description:
    """The facts known about a source without reading it. Every reader has the same, and only `reset` changes them."""

    # The kind of source, in a few words that hold for each of its shards too.
    kind: str
    # The full description, for the log and for readers to compare.
    text: str
    # The items and the samples in an epoch, where they are known.
    epoch_items: Fraction | None = None
    epoch_samples: int | None = None
    has_epochs: bool = True
    # The number of shards that take turns in the source; 1 if it isn't sharded.
    shards: int = 1
    is_sharded: bool = False
    # For a mixture by epochs whose picks are whole steps, in place of `epoch_items`: each part's items in an epoch.
    epoch_items_by_part: tuple[Fraction, ...] = ()
    # Whether the source's order depends on the size of a step, so that it must be reset when that changes.
    depends_on_step_size: bool = False
    # Whether its items depend on the number of their step too, so that it must also be reset after a skip.
    depends_on_step_number: bool = False
    # Whether the source has an iterator inside, which loses for good whatever is read from it.
    is_one_shot: bool = False
    # Whether an item holds all of a replica's micro-batches of a step, and not just one.
    whole_steps: bool = False
    # Whether such a step is that of all replicas together.
    shares_steps: bool = False

    def items_per_step(self, micro_batches: int) -> int:
        """Return the number of items that one replica takes in a step."""
        return 1 if self.whole_steps else micro_batches

    def steps_per_epoch(self, micro_batches: int, replicas: int) -> int | None:
        """Return the steps in an epoch, counting the one that straddles its end, or None if its length is unknown."""
        steps = self.epoch_steps(micro_batches, replicas)
        return None if steps is None else math.ceil(steps)

    def epoch_steps(self, micro_batches: int, replicas: int) -> Fraction | None:
        """Return the steps in an epoch as an exact fraction, or None if its length is unknown."""
        step_items = self.items_per_step(micro_batches) * replicas
        if self.epoch_items_by_part:
            return Fraction(sum(math.ceil(items / step_items) for items in self.epoch_items_by_part))
        return None if self.epoch_items is None else Fraction(self.epoch_items) / step_items


class Tolerance(enum.Enum):
    """How far the data may differ from what a state was saved from. Beyond that, `reset` raises `MismatchError`."""

    # For telling which of several sources a state belongs to: the same content, found by the quickest way alone.
    IDENTICAL = enum.auto()
    # For loading a state: the same content, except for fields with randomness that can't be seeded.
    SAME_DATA = enum.auto()
    # For going back to a position that this process has held: what the engine is given isn't compared.
    SAME_ORDER = enum.auto()
    # For on_mismatch="continue": any data that has a position to continue from, with a warning.
    SAME_KIND = enum.auto()

    @property
    def compares_content(self) -> bool:
        """Whether `reset` compares what the engine will be given with the state's digests."""
        return self is not Tolerance.SAME_ORDER


@dataclass(frozen=True)
class SourceStart:
    """Where and how a source is to begin."""

    seed: int
    # The state to resume from; None for the very beginning.
    state: SourceState | None
    # The items that are this reader's own, numbered from here on, in ascending order.
    turns: Iterator[int]
    # The items in a step, all readers' together.
    step_items: int
    tolerance: Tolerance = Tolerance.SAME_ORDER
    # The number of the run's steps that come before the first item.
    steps_done: int = 0
    # If every item is a step of all readers, the part of it that this one needs. A source may load only that.
    own_rows: StepShare | None = None
    # For a mixture's part, its share of the job's items. Each of its turns takes longer to find, the smaller that is.
    share: float = 1.0
    # A source that goes on with corrected rows adds its name, so that the whole job can warn once.
    corrected: set[str] = field(default_factory=set)


class Replacement(NamedTuple):
    """A bad sample, and the row that was read in its place."""

    source: str
    position: int
    row: Any
    replacement: Any
    cause: str


@dataclass(slots=True)
class Item:
    """One item that was read, or the error that stands in its place until its step comes."""

    # The `BatchMaker`'s result: one batch, which may later be split into several. Empty after an error.
    batches: list[Any]
    # The item's dataset rows, or for a stream its position in words.
    origin: Sequence[Any] | str
    # The name of the mixture's part or the shard; "" for a source that stands alone.
    source: str = ""
    # The number of samples, where the source batched them and so knows.
    samples: int | None = None
    error: str | None = None
    replacements: Sequence[Replacement] = ()
    # Whether the item is a whole step for all replicas, so that every reader gets the same item.
    shared: bool = False
    # If only this reader's rows of such a step were loaded: the samples in all of it.
    step_samples: int | None = None
    # For a whole step that has been split: whether all its micro-batches have as many rows, other readers' too.
    is_even: bool = True
    # For an item of a shard: the name of the part that the shard belongs to.
    sharded_part: str | None = None
    # For an item with rows of two epochs: the text to put before an error in collating it later.
    hint: str = ""

    @property
    def part(self) -> str:
        """The name of the item's part of the mixture; "" without one."""
        return self.source if self.sharded_part is None else self.sharded_part

    @property
    def place(self) -> str:
        """The item's origin in words, for messages."""
        return place_in_words(self.origin, self.source)


@dataclass(slots=True)
class Span:
    """A few consecutive items, as one reader has seen them."""

    # Returns the state from which these items come again. It is a function because its digests take time to compute,
    # and few positions are ever saved. Call it before anything changes the item's batch.
    state: Callable[[], SourceState]
    # This reader's own item, if the span has one.
    item: Item | None = None
    # The epochs at the span's start and at its end.
    epoch: int = 0
    next_epoch: int = 0
    # By source, the digests of the items that every reader had to read, and so should have found alike.
    digests: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The error that kept the source from getting to the span's end. The source won't move again until it is reset.
    failure: Item | None = None
    # Whether a finite source ends with this span.
    is_last: bool = False


class Source(Protocol):
    """A cursor over the job's items. Starting and resuming are the same operation."""

    description: Description

    def reset(self, start: SourceStart) -> None:
        """Go to a state, and check that the data there is what it was. From the beginning, this reads nothing."""

    def next(self, count: int) -> Span:
        """Move past `count` items, of which at most one is this reader's. Errors in the data are returned, not raised.

        With a count of 0 the source stays where it is, and reads only what the span's state needs.
        """

    def state(self) -> SourceState:
        """Return the current position, with the digests of whatever has been read beyond it. This reads nothing."""

    def close(self) -> None:
        """End the workers, and leave the user's objects as they were found. `reset` may follow."""


class BatchMaker(Protocol):
    """The stage after a source: it turns the loader's batch into what the engine will be given.

    A source calls it as soon as a batch is read, because a loader may reuse the batch's memory for the next, and
    because a resume must compare what the engine will be given. Its results are opaque to the source.
    """

    @property
    def columns(self) -> Sequence[str] | None:
        """The keys that the batch maker takes from a batch, if that is all it does."""

    @property
    def functions(self) -> Mapping[str, Any]:
        """The user's functions that the batch maker calls, by names that messages and saved states use."""

    @property
    def depends_on_step(self) -> bool:
        """Whether a batch must be made only as it is taken, and not when a source reads ahead."""

    def make(self, raw: Any, seed: int, owned: bool) -> Any:
        """Return the engine's batch for `raw`. They share no memory, unless `owned` says nobody else holds `raw`."""

    def make_from_columns(self, columns: Mapping[str, Any]) -> list[Any]:
        """Return several batches as `make` would, from a new array of shape (batches, rows, ...) for each column."""

    def digest(self, batch: Any) -> int:
        """Return the digest of a batch that `make` returned."""

    def field_digests(self, batch: Any) -> list[int]:
        """Return the digest of each field of a batch that `make` returned."""

    def row_count(self, batch: Any) -> int | None:
        """Return the number of rows in a batch that `make` returned; None if none of its fields has any."""

    def quick_digest(self, raw: Any) -> int | None:
        """Return the digest that `raw`'s batch would have, or None if computing it would run the user's code."""


def place_in_words(origin: Sequence[Any] | str, source: str) -> str:
    """Return an item's `origin` and `source` in words, for messages."""
    if isinstance(origin, str):
        place = origin
    else:
        shown = [str(row) for row in origin[:_ROWS_SHOWN]]
        if len(origin) > len(shown):
            shown.append(f"and {len(origin) - len(shown)} more")
        place = f"dataset rows [{', '.join(shown)}]"
    return f"{place} of {source}" if source else place
