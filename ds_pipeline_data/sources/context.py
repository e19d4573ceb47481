"""The settings and helpers that a source needs to read data."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError, MismatchError, explain
from ..log import log
from ..state.records import FunctionStates
from .digest import digest
from .functions.guard import FunctionGuard, Suspicion
from .protocol import BatchMaker, Item, Shard, Tolerance
from .workers.collation import Leniency
from .workers.stall_watchdog import StallWatchdog


@dataclass(frozen=True)
class ReadContext:
    """The settings and helpers for reading one dataset or stream on one reader."""

    batch_maker: BatchMaker
    watchdog: StallWatchdog
    # This reader's number, and how many readers share the job's items.
    reader: int
    readers: int
    # Whether a bad sample of map-style data is replaced.
    skip_bad_samples: bool = False
    leniency: Leniency = field(default_factory=Leniency)
    # The name of the mixture's part, the shard, or both; "" for a source that stands alone.
    name: str = ""
    shard: Shard | None = None
    # The guard for the batch maker's functions, if it has any.
    guard: FunctionGuard | None = None
    # Whether guards always repeat the calls that they check; see `FunctionGuard`.
    probes: bool = False
    # Takes the place of `trial_digest` where `batch_maker` leaves the real work to a later stage.
    later_trial: Callable[[Any, int], int | None] | None = None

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

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Return a context in which the guard probes, for reads that are repeated anyway."""
        if self.guard is not None:
            self.guard.probes = True
        try:
            yield
        finally:
            if self.guard is not None:
                self.guard.probes = self.probes

    def fill(self, item: Item, raw: Any, seed: int, owned: bool) -> Item:
        """Return `item`, filled with the batch that is made from `raw`, or with the error that making it raises."""
        try:
            item.batches = [self._make(raw, seed, owned)]
        except Exception as error:
            item.error = explain(error)
        return item

    def _make(self, raw: Any, seed: int, owned: bool) -> Any:
        maker = self.batch_maker
        if self.guard is None:
            return maker.make(raw, seed, owned)
        made, suspicion = self.guard.run(
            lambda batch: maker.make(batch, seed, owned),
            raw,
            seed,
            lambda result: {"": maker.digest(result)},
            warn=log.warning if self.logs and not self.guard.calls else None,
        )
        # The guard has compared what the engine is given, so a suspicion needs no confirming.
        if suspicion is not None:
            raise DataError(suspicion.error)
        return made

    def confirms(self, suspicion: Suspicion, raw: Any, seed: int) -> bool:
        """Return True if the engine would be given something else for `suspicion.rival` than for `raw`."""
        own = self.trial_digest(raw, seed)
        if own == self.trial_digest(suspicion.rival, seed):
            return False
        # If the same batch comes out differently too, the cause is in `prepare`, which has a guard of its own.
        return own == self.trial_digest(raw, seed)

    def trial_digest(self, raw: Any, seed: int) -> int | None:
        """Return the digest of what the engine would be given for `raw`, or None for an error, which `fill` reports."""
        if self.later_trial is not None:
            return self.later_trial(raw, seed)
        make = functools.partial(self.batch_maker.make, seed=seed, owned=False)
        try:
            made = make(raw) if self.guard is None else self.guard.run_unchecked(make, raw, seed)
        except Exception:
            return None
        return self.batch_maker.digest(made)

    def require_no_function_states(self, saved: FunctionStates | None, tolerance: Tolerance) -> None:
        """Call `report_lost_states` if `saved` has function states, for a source whose functions have no state."""
        if saved is not None and saved.names:
            self.report_lost_states(sorted(saved.names), tolerance)

    def report_lost_states(self, names: list[str], tolerance: Tolerance) -> None:
        """Warn or raise, as `tolerance` says, that the saved states of these functions can't be loaded."""
        problem = f"a state was saved for the {' and '.join(names)} of {self.called}, which now has no state_dict"
        if tolerance is not Tolerance.SAME_KIND:
            raise MismatchError(
                f'{problem}. Pass the function as it was passed before, or on_mismatch="continue" to drop what it held.'
            )
        if self.logs:
            log.warning("%s. What it held is dropped.", problem)

    def digest_of(self, item: Item | None) -> int | None:
        """Return the digest of what the engine will be given for an item, if it was read without an error."""
        if item is None or item.error:
            return None
        return self.batch_maker.digest(item.batches[0])

    def comparable_digest(self, raw: Any) -> int:
        """Return a digest for readers to compare: of the selected fields if they are known, or else of all fields."""
        selected = self.batch_maker.quick_digest(raw)
        return digest(raw) if selected is None else selected
