"""What a source that reads data is given, beside the data."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import explain
from .digest import digest
from .protocol import BatchMaker, Item, Shard
from .workers.collation import Leniency
from .workers.stall_watchdog import StallWatchdog


@dataclass(frozen=True)
class ReadContext:
    """The surroundings of one dataset or stream on one reader."""

    batch_maker: BatchMaker
    watchdog: StallWatchdog
    # This reader's number, and how many readers share the job's items.
    reader: int
    readers: int
    # Whether a bad sample of map-style data is replaced.
    skip_bad_samples: bool = False
    leniency: Leniency = field(default_factory=Leniency)
    # The mixture's part, the shard, or both; "" for a source that stands alone.
    name: str = ""
    shard: Shard | None = None

    @property
    def shard_index(self) -> int | None:
        return None if self.shard is None else self.shard.index

    @property
    def called(self) -> str:
        """The source's name in a sentence."""
        return self.name or "the source"

    @property
    def logs(self) -> bool:
        """Whether this is the one reader that logs about the source."""
        return self.shard is not None or self.reader == 0

    def fill(self, item: Item, raw: Any, seed: int, owned: bool) -> Item:
        """Give an item the batch that is made of `raw`, or the error that making it raises."""
        try:
            item.batches = [self.batch_maker.make(raw, seed, owned)]
        except Exception as error:
            item.error = explain(error)
        return item

    def digest_of(self, item: Item | None) -> int | None:
        """The digest of what the engine will be given for an item, if it was read without an error."""
        if item is None or item.error:
            return None
        return self.batch_maker.digest(item.batches[0])

    def comparable_digest(self, raw: Any) -> int:
        """A digest for readers to compare: of the selected fields if they are known, and else of all."""
        selected = self.batch_maker.quick_digest(raw)
        return digest(raw) if selected is None else selected
