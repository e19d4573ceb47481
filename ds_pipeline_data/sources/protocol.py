"""What every source is given, and what it gives."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..errors import DataError, Interrupted, MismatchError
from .watch import Watch

State = dict[str, Any]

_KINDS: dict[Any, str] = {
    "indexed": "a map-style dataset in our order",
    "sampled": "a loader with its own sampler",
    "stream": "a stream",
    "shards": "a sharded source",
    "mix": "a mixture",
}


@dataclass
class Reading:
    """How one reader reads. An item is a micro-batch, or with `whole_steps` this replica's share of a step."""

    replica: int
    replicas: int
    world_size: int
    item_rows: int
    items_per_step: int
    # (batch, its seed, whether nobody else holds its memory) -> what is kept until the engine takes it
    finish: Callable[[Any, int, bool], Any]
    watch: Watch
    # The same for several items at once, given a function from a field's name to its values in all of them.
    finish_columns: Callable[[Callable[[str], Any]], list[Any]] | None = None
    whole_steps: bool = False
    skip_bad_samples: bool = False
    ragged: bool = False
    # For evaluation: one pass in the source's own order, with nothing dropped.
    once: bool = False

    @property
    def full_sizes(self) -> tuple[int, ...]:
        """The row counts of an item that isn't short."""
        return (self.item_rows, self.item_rows * self.replicas) if self.whole_steps else (self.item_rows,)


@dataclass(frozen=True)
class Shard:
    """Which part of the data `fn(shard)` is to open: number `index` of `count`."""

    index: int
    count: int


class Skip(NamedTuple):
    """A bad sample, and the row that took its place."""

    source: str
    position: int
    row: Any
    replacement: Any
    cause: str


@dataclass(slots=True)
class Item:
    """One item that was read, or the failure that stands in its place until its step comes."""

    value: Any
    # Dataset rows, or for a stream its place in words.
    origin: Sequence[Any] | str
    source: str = ""
    error: str | None = None
    skips: Sequence[Skip] = ()
    # A whole step for all replicas, of which each keeps its own micro-batches.
    shared: bool = False
    # Its samples, where the source batched them and so knows.
    size: int | None = None

    @property
    def place(self) -> str:
        where = self.origin if isinstance(self.origin, str) else f"dataset rows {shorten(self.origin)}"
        return f"{where} of {self.source}" if self.source else where


class Evidence(NamedTuple):
    """Digests by which readers can tell whether they hold the same data."""

    source: str
    # None where every reader should hold the same.
    shard: int | None
    digests: tuple[int | None, ...]


class Source(Protocol):
    """An endless sequence of items, of which this reader takes its turns.

    `used` always counts the items that all replicas together have trained on since `start`.
    """

    name: str
    # In a word or two, and the same for every shard.
    kind: str

    def describe(self) -> str:
        """What was recognised, in words that are the same on every reader."""

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        """Begin at `state`, or at the beginning. Raises `MismatchError` if that is inexact, unless lenient."""

    def take(self, count: int) -> list[Item]:
        """This reader's next items. Fewer only after a failure, or at the end when reading `once`."""

    def epoch(self, used: int) -> int:
        """The epoch of the first item not used."""

    def state(self, used: int) -> State:
        """JSON-safe state from which `start` goes on with the first item not used."""

    def release(self, used: int) -> None:
        """Forget what precedes the first item not used."""

    def evidence(self, thorough: bool) -> list[Evidence]:
        """For the check, before the first step, of what was claimed about sharding."""

    def witness(self, used: int) -> dict[str, int]:
        """By source, a digest of the unreleased items before `used` that every reader should have seen alike."""

    def close(self) -> None: ...


def expect_kind(state: State, kind: str, name: str) -> None:
    if state.get("kind") != kind:
        raise MismatchError(
            f"the state is that of {_KINDS.get(state.get('kind'), 'an unknown source')}, but {name or 'the source'} "
            f'is {_KINDS[kind]}. Pass the source as it was passed before, or on_mismatch="restart".'
        )


def finished(reading: Reading, item: Item, seed: int, ours: bool) -> Item:
    """The item with its raw batch replaced by what the reader keeps."""
    try:
        item.value = reading.finish(item.value, seed, ours)
    except Exception as error:
        item.value, item.error = None, explain(error)
    return item


def explain(error: BaseException) -> str:
    """Our own errors speak for themselves; anything else comes with its traceback."""
    if isinstance(error, DataError):
        return str(error)
    if isinstance(error, Interrupted):
        return f"{error}\nThe reader was at:\n{''.join(traceback.format_tb(error.__traceback__)[-6:-1])}".rstrip()
    headline = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{headline}\n{''.join(traceback.format_exception(error))}".rstrip()


def shorten(rows: Sequence[Any], most: int = 32) -> str:
    shown = [str(row) for row in rows[:most]] + ([f"and {len(rows) - most} more"] if len(rows) > most else [])
    return f"[{', '.join(shown)}]"
