"""Reading one micro-batch of a map-style dataset, seeded. This runs in the workers, where there are any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from ..errors import DataError
from ..order.keys import draw
from .collation import collated
from .digest import field_digests
from .protocol import Skip, explain
from .seeding import Borrowed, drawn_from, seed_all, seed_torch

NEVER_SKIPPED = (
    MemoryError,
    RecursionError,
    SystemError,
    SyntaxError,
    ImportError,
    NameError,
    AttributeError,
    TypeError,
    NotImplementedError,
)
_REPLACEMENTS = 100
_TRIAL_READS = 32
_TRIPWIRE = 0x5EED


@dataclass(slots=True)
class Request:
    """One micro-batch to read. `seeds` has one entry per row, and a last one for the batch as a whole."""

    rows: Sequence[Any]
    seeds: Sequence[int]
    position: int
    epoch: int
    # The row from which on the epoch is a later one, and the dataset's length; None if there is none.
    edge: tuple[int, int] | None = None
    # Rows of which to return digests.
    probes: Sequence[int] = ()
    # Where a replacement for a bad sample may come from; None for anywhere.
    pool: Sequence[Any] | None = None
    collate: bool = True
    shared: bool = False

    def epoch_of(self, index: int) -> int:
        return self.epoch if self.edge is None else self.epoch + 1 + (index - self.edge[0]) // self.edge[1]


@dataclass(slots=True)
class Answer:
    batch: Any = None
    error: str | None = None
    skips: Sequence[Skip] = ()
    digests: Sequence[list[int]] = ()
    size: int | None = None


class SampleReader:
    """Turns requests into batches.

    Seeding python and numpy costs more than a cheap sample. So a dataset that leaves both alone for its first
    reads is from then on read behind a tripwire: if it draws after all, those rows are read again, seeded,
    as are all later ones. The results are those of seeding every time.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool, skip: bool, name: str) -> None:
        self._dataset, self._collate, self._batched, self._skip, self._name = dataset, collate, batched, skip, name
        inner = dataset
        while isinstance(inner, Subset) and type(inner).__getitems__ is Subset.__getitems__:
            inner = inner.dataset
        self._inner = inner
        self.reads_in_bulk = batched and callable(getattr(inner, "__getitems__", None))
        self._has_epochs = callable(getattr(inner, "set_epoch", None))
        self._epoch: int | None = None
        self._draws = False
        self._trials_left = _TRIAL_READS

    def read(self, requests: Sequence[Request], keep: Callable[[Request, Answer], Any]) -> list[Any]:
        """What `keep` makes of each answer. It is called before the next read, which may reuse the buffers."""
        with Borrowed():
            if not self._draws and self._trials_left <= 0:
                seed_all(_TRIPWIRE)
                kept = [keep(request, self._answer(request, seed_torch)) for request in requests]
                if not drawn_from(_TRIPWIRE):
                    return kept
                self._draws = True
            return [keep(request, self._seeded_answer(request)) for request in requests]

    def _seeded_answer(self, request: Request) -> Answer:
        if self._draws:
            return self._answer(request, seed_all)
        last = None

        def seed_and_look(seed: int) -> None:
            nonlocal last
            self._draws = self._draws or (last is not None and drawn_from(last))
            self._trials_left -= 1
            seed_all(last := seed)

        answer = self._answer(request, seed_and_look)
        seed_and_look(0)
        return answer

    def _answer(self, request: Request, seed: Callable[[int], Any]) -> Answer:
        skips: list[Skip] = []
        try:
            samples = self._samples(request, seed, skips)
            digests = [field_digests(samples if self.reads_in_bulk else samples[index]) for index in request.probes]
            if not request.collate:
                return Answer(digests=digests)
            seed(request.seeds[-1])
            batch = collated(self._collate, samples if self._batched else samples[0], request.rows)
            return Answer(batch, None, skips, digests, len(request.rows) if self._batched else None)
        except Exception as error:
            return Answer(error=explain(error))

    def _samples(self, request: Request, seed: Callable[[int], Any], skips: list[Skip]) -> Any:
        if self.reads_in_bulk:
            self._enter(request.epoch)
            seed(request.seeds[0])
            try:
                samples = self._dataset.__getitems__(list(request.rows))
                if not (self._skip and isinstance(samples, list) and any(sample is None for sample in samples)):
                    return samples
            except Exception as error:
                if not self._skip or isinstance(error, NEVER_SKIPPED):
                    raise
        samples = []
        for index, row in enumerate(request.rows):
            if self._has_epochs:
                self._enter(request.epoch_of(index))
            seed(request.seeds[index])
            try:
                samples.append(self._replacing(request, index, seed, skips) if self._skip else self._dataset[row])
            except Exception as error:
                raise DataError(f"row {row} could not be read. {explain(error)}") from error
        return samples

    def _enter(self, epoch: int) -> None:
        if self._has_epochs and epoch != self._epoch:
            self._epoch = epoch
            self._inner.set_epoch(epoch)

    def _replacing(self, request: Request, index: int, seed: Callable[[int], Any], skips: list[Skip]) -> Any:
        row = request.rows[index]
        for attempt in range(1, _REPLACEMENTS + 1):
            try:
                sample = self._dataset.__getitems__([row])[0] if self.reads_in_bulk else self._dataset[row]
                if sample is not None:
                    return sample
                cause = "the sample is None"
            except NEVER_SKIPPED:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"[:200]
            choice = draw(request.seeds[index], attempt)
            pool = request.pool or range(len(self._dataset))
            skips.append(Skip(self._name, request.position + index, row, row := pool[choice % len(pool)], cause))
            seed(draw(choice, 1))
        raise DataError(f"Nor could {_REPLACEMENTS} replacements for it, the last because of {cause}. Mend the data.")
