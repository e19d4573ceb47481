"""Reading one batch of a map-style dataset, each sample under its own seed. Workers run this, where there are any."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader, Subset, default_collate, default_convert

from ...errors import CacheDamageError, DataError, explain
from ...order.seeds import replacement_choice, replacement_seed
from ..digest import field_digests
from ..epoch_announcer import EpochAnnouncer, accepts_epoch
from ..functions.guard import FunctionGuard, Suspicion, copy_or_none, digests_by_field
from ..functions.state import state_holder, state_put_back, uncollated
from ..protocol import Replacement
from ..walk import wrapper_chain
from .collation import Collate, Leniency, collate_for, collated
from .held_generators import HeldGenerators
from .seeding import seed_all

# These errors mean a fault in the program or the machine, which another sample wouldn't fix.
_NEVER_SKIPPED = (
    MemoryError,
    RecursionError,
    SystemError,
    SyntaxError,
    ImportError,
    NameError,
    AttributeError,
    TypeError,
    NotImplementedError,
    CacheDamageError,
)
_STRADDLES = (
    "(These rows are of two epochs. If those can't share a batch, use a sampler of your own with drop_last=True.) "
)
_MOST_REPLACEMENTS = 100
_CAUSE_CHARACTERS = 200


@dataclass(frozen=True)
class LoaderSettings:
    """A map-style dataset, and the settings of the user's DataLoader that say how it is read."""

    dataset: Any
    collate: Collate = default_collate
    # False if each row is a ready-made batch.
    batched: bool = True
    workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    prefetch_factor: int | None = None
    timeout: float = 0
    # Whether the user may have meant each row as a whole step, though the rows are batched. Used only in messages.
    rows_may_be_steps: bool = False

    @staticmethod
    def of(loader: DataLoader[Any]) -> "LoaderSettings":
        return LoaderSettings(
            dataset=loader.dataset,
            collate=loader.collate_fn,
            batched=loader.batch_sampler is not None,
            workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            timeout=loader.timeout,
        )

    def for_a_few(self) -> "LoaderSettings":
        """Return settings for reading a few batches. They keep one worker, since the dataset may need to run in one."""
        return replace(self, workers=min(self.workers, 1))

    def for_rereads(self) -> "LoaderSettings":
        """Return settings for checking if a batch varies between reads. Two workers show what depends on the worker."""
        return replace(self, workers=min(self.workers, 2))


@dataclass(slots=True)
class Request:
    """One batch to read."""

    rows: Sequence[Any]
    # The seed of each row.
    seeds: Sequence[int]
    # The seed for collation, and whatever follows it.
    batch_seed: int
    # The epoch of each row.
    epochs: Sequence[int]
    # The position of the first row, in the run or in its pass.
    position: int
    # The rows from which a bad sample's replacement may come; None for the whole dataset.
    replacement_pool: Sequence[Any] | None = None
    # False asks for the digests of the first sample's fields, and no batch.
    collate: bool = True
    # Whether these are the run's very first samples, which are read twice to find randomness that can't be seeded.
    is_first: bool = False
    # If the rows are one reader's share of a batch: where each is in it, and the samples in all of it.
    offsets: Sequence[int] | None = None
    step_samples: int | None = None

    @property
    def straddles(self) -> bool:
        """Whether the rows are of more than one epoch."""
        return bool(self.rows) and self.epochs[0] != self.epochs[len(self.rows) - 1]

    @property
    def hint(self) -> str:
        """The text to put before an error in collating the rows."""
        return _STRADDLES if self.straddles else ""


@dataclass(slots=True)
class Answer:
    """The result of a request: a batch, digests, or an error."""

    request: Request
    batch: Any = None
    # The number of samples in the batch, if the library collated it from samples.
    samples: int | None = None
    # Whether nobody else holds the batch's memory.
    owned: bool = False
    replacements: Sequence[Replacement] = ()
    field_digests: list[int] = field(default_factory=list)
    # For a request whose samples were read twice and differ: the batch from the other read.
    rival: Any = None
    suspicion: Suspicion | None = None
    error: str | None = None


def uses_getitems(settings: LoaderSettings) -> bool:
    """Return True if the dataset reads a batch's rows in one call. A Subset's own `__getitems__` is only a loop."""
    dataset = settings.dataset
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        dataset = dataset.dataset
    return settings.batched and callable(getattr(dataset, "__getitems__", None))


def _passes_epoch_on(dataset: Any) -> bool:
    """Return True if a wrapper's own `set_epoch` decides the epoch of the datasets in it. A Subset only picks rows."""
    return accepts_epoch(dataset) and not isinstance(dataset, Subset)


def _are_samples(result: Any, rows: int) -> bool:
    """Return True if a result of `__getitems__` is what torch specifies: a list with a sample for each row."""
    return isinstance(result, list) and len(result) == rows


class _Gathered:
    """The samples of one batch that come from several calls, any of which may overwrite what an earlier one gave.

    `__getitems__` may fill one buffer at every call, and `set_epoch` may change the data that samples are views of.
    """

    def __init__(self) -> None:
        self._samples: list[Any] = []
        # The samples that couldn't be copied, each with the digests that it had when it was read.
        self._uncopied: list[tuple[Any, list[int]]] = []

    def add(self, sample: Any) -> None:
        """Append a copy of a sample, or the sample itself if it can't be copied."""
        copied = copy_or_none(sample)
        if copied is None:
            self._uncopied.append((sample, field_digests(sample)))
        self._samples.append(sample if copied is None else copied)

    def samples(self) -> list[Any]:
        """Return the samples. Raises `DataError` if one that couldn't be copied has been overwritten."""
        for sample, digests in self._uncopied:
            if field_digests(sample) != digests:
                raise DataError(
                    f"a sample, a {type(sample).__name__}, was overwritten by a later call of the dataset for the same "
                    "batch, and copy.deepcopy fails on it. Have the dataset return copies of the memory that it reuses."
                )
        return self._samples


class SampleReader:
    """Answers requests. It seeds the global generators, and leaves it to its caller to put them back.

    It seeds the generators that the dataset and the `collate_fn` hold too, and puts those back itself. `columns` are
    the only fields that the engine is given, if that is known. `probes` is as in `FunctionGuard`.
    """

    def __init__(
        self,
        settings: LoaderSettings,
        name: str,
        skip_bad_samples: bool,
        leniency: Leniency,
        columns: Sequence[str] | None = None,
        probes: bool = False,
    ) -> None:
        self.settings = settings
        self.name = name
        self._dataset = settings.dataset
        self._skip_bad_samples = skip_bad_samples
        self._collate = collate_for(settings.collate, leniency)
        self._uses_getitems = uses_getitems(settings)
        self._epochs = EpochAnnouncer(wrapper_chain(settings.dataset, stop_at=_passes_epoch_on))
        self._columns = columns
        self._generators = HeldGenerators(settings.dataset, "dataset")
        self._guard = FunctionGuard(settings.collate, "collate_fn", probes)
        self._requests_read = 0

    def read(self, request: Request) -> Answer:
        """Return the answer to a request. Whatever the user's code raises becomes the answer's error."""
        replacements: list[Replacement] = []
        rival = None
        try:
            earlier = copy_or_none(self._seeded_samples(request, [])) if request.is_first else None
            samples = self._seeded_samples(request, replacements)
            if not request.collate:
                digests = field_digests(samples if self._uses_getitems else samples[0])
                return Answer(request, replacements=replacements, field_digests=digests)
            if earlier is not None and (self._guard.probes or field_digests(earlier) != field_digests(samples)):
                rival = copy_or_none(self._collated(earlier, request)[0])
        except Exception as error:
            return Answer(request, error=explain(error))
        try:
            batch, suspicion = self._collated(samples, request)
        except Exception as error:
            return Answer(request, error=request.hint + explain(error))
        if not self.settings.batched:
            return Answer(request, batch, replacements=replacements, rival=rival, suspicion=suspicion)
        # Default collation copies; the user's own may hand out a buffer that it fills again.
        owned = self.settings.collate is default_collate
        return Answer(request, batch, len(request.rows), owned, replacements, rival=rival, suspicion=suspicion)

    def _collated(self, samples: Any, request: Request) -> tuple[Any, Suspicion | None]:
        samples = samples if self.settings.batched else samples[0]
        seed_all(request.batch_seed)
        if self.settings.collate in (default_collate, default_convert, uncollated):
            return collated(self._collate, samples, request.rows, may_be_steps=self.settings.rows_may_be_steps), None
        holder = state_holder(self.settings.collate)
        if holder is not None:
            # Only a probe gets here, and it must leave no trace.
            with state_put_back(holder, "collate_fn"):
                return collated(self._collate, samples, request.rows), None
        return self._guard.run(
            lambda given: collated(self._collate, given, request.rows),
            samples,
            request.batch_seed,
            lambda batch: digests_by_field(batch, self._columns),
        )

    def _seeded_samples(self, request: Request, replacements: list[Replacement]) -> Any:
        """Return a request's samples. Now and then, search for generators that the dataset has made in the meantime."""
        self._requests_read += 1
        if self._requests_read == 1:
            # Here and not in the constructor, since a `worker_init_fn` may make generators.
            self._announce(request.epochs[0])
            self._generators.search()
            if self._generators.found:
                self._warm_up(request.rows[0], request.seeds[0])
        samples = self._samples(request, replacements)
        if self._requests_read.bit_count() == 1 and self._generators.search():
            replacements.clear()
            return self._samples(request, replacements)
        return samples

    def _warm_up(self, row: Any, seed: int) -> None:
        """Read one row without seeding the generators that the dataset holds, and leave them borrowed.

        What a dataset draws at its first read and then keeps, such as a split, must come from the user's seed.
        """
        seed_all(seed)
        self._generators.borrow()
        # The read that counts will meet the same error.
        with contextlib.suppress(Exception):
            self._read_row(row)
        self._generators.search()

    def _announce(self, epoch: int) -> None:
        """Set the dataset's epoch if it is due. `set_epoch` sees the generators' own states, and may replace them."""
        if self._epochs.is_due(epoch):
            self._generators.give_back()
            self._epochs.announce(epoch)
            self._generators.search()

    def _seed(self, seed: int) -> None:
        seed_all(seed)
        self._generators.seed(seed)

    def _read_row(self, row: Any) -> Any:
        return self._dataset.__getitems__([row])[0] if self._uses_getitems else self._dataset[row]

    def _samples(self, request: Request, replacements: list[Replacement]) -> Any:
        try:
            if self._uses_getitems:
                samples = self._all_at_once(request)
                if samples is not None:
                    return samples
            one_by_one = (self._sample(request, index, replacements) for index in range(len(request.rows)))
            if not self._uses_getitems and not (self._epochs.has_listeners and request.straddles):
                return list(one_by_one)
            gathered = _Gathered()
            for sample in one_by_one:
                gathered.add(sample)
            return gathered.samples()
        finally:
            self._generators.give_back()

    def _all_at_once(self, request: Request) -> Any:
        """Return the result of `__getitems__`, or None if a sample is bad and may be skipped, and so must be found."""
        try:
            samples = self._getitems_by_epoch(request)
        except Exception as error:
            if not self._skip_bad_samples or isinstance(error, _NEVER_SKIPPED):
                raise
            return None
        if self._skip_bad_samples and isinstance(samples, list) and any(sample is None for sample in samples):
            return None
        return samples

    def _getitems_by_epoch(self, request: Request) -> Any:
        """Return the result of `__getitems__`, from one call for each epoch if the dataset has `set_epoch`."""
        whole = range(len(request.rows))
        if not self._epochs.has_listeners or not request.straddles:
            return self._getitems(request, whole)
        parts = [list(group) for _, group in itertools.groupby(whole, request.epochs.__getitem__)]
        if len(set(map(len, parts))) == 1 and self.settings.collate is not default_collate:
            # A ready-made batch may be a list of fields, and happen to have as many as each part has rows.
            batch = self._getitems(request, whole)
            if not _are_samples(batch, len(whole)):
                return batch
        gathered = _Gathered()
        for indices in parts:
            part = self._getitems(request, indices)
            if not _are_samples(part, len(indices)):
                # Only the dataset knows how its ready-made batches could be joined.
                return self._getitems(request, whole)
            for sample in part:
                gathered.add(sample)
        return gathered.samples()

    def _getitems(self, request: Request, indices: Sequence[int]) -> Any:
        """Return `__getitems__` of the request's rows at `indices`, under the epoch and the seed of the first."""
        self._announce(request.epochs[indices[0]])
        self._seed(request.seeds[indices[0]])
        return self._dataset.__getitems__([request.rows[index] for index in indices])

    def _sample(self, request: Request, index: int, replacements: list[Replacement]) -> Any:
        row = request.rows[index]
        self._announce(request.epochs[index])
        self._seed(request.seeds[index])
        try:
            if self._skip_bad_samples:
                return self._sample_or_replacement(request, index, replacements)
            return self._dataset[row]
        except Exception as error:
            raise DataError(f"row {row} could not be read. {explain(error)}") from error

    def _sample_or_replacement(self, request: Request, index: int, replacements: list[Replacement]) -> Any:
        row = request.rows[index]
        for attempt in range(1, _MOST_REPLACEMENTS + 1):
            try:
                sample = self._read_row(row)
                if sample is not None:
                    return sample
                cause = "the sample is None"
            except _NEVER_SKIPPED:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"[:_CAUSE_CHARACTERS]
            choice = replacement_choice(request.seeds[index], attempt)
            pool = request.replacement_pool or range(len(self._dataset))
            replacement = pool[choice % len(pool)]
            offset = index if request.offsets is None else request.offsets[index]
            replacements.append(Replacement(self.name, request.position + offset, row, replacement, cause))
            row = replacement
            self._seed(replacement_seed(choice))
        raise DataError(
            f"Nor could {_MOST_REPLACEMENTS} replacements for it, the last because of {cause}. Fix the data."
        )
