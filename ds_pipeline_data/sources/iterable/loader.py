"""A copy of the user's DataLoader for one pass over a stream, whose workers are seeded for each batch."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

from ... import upstream
from ...log import log
from ...order.seeds import StreamSeeds
from ...structure import private_copy
from ..functions.guard import FunctionGuard, Suspicion, digests_by_field
from ..functions.state import uncollated
from ..integrations import huggingface
from ..integrations.torch import CarryingBatchSampler
from ..walk import wrapper_chain
from ..workers.calls import WorkerCalls
from ..workers.collation import Collate, Leniency, collate_for, collated
from ..workers.held_generators import HeldGenerators
from ..workers.seeding import borrowed_generators, seed_all
from ..workers.worker_setup import WorkerSetup
from .generators import StreamGenerators
from .leftovers import collates_in_workers, is_saved_with_owner


@dataclass(frozen=True)
class Collated:
    """A batch that `SeededCollate` has handled, with what it recorded about the batch."""

    batch: Any = None
    # The worker that made it, if one did.
    worker: int | None = None
    # Set in place of `batch` for samples that weren't collated: their number, and if they are kept, their pickle.
    short_rows: int | None = None
    samples: bytes | None = None
    # Set in place of `samples` if they aren't kept: the reason, as a clause.
    why_dropped: str = ""
    suspicion: Suspicion | None = None

    @staticmethod
    def short(samples: list[Any], worker: int | None, why_dropped: str | None) -> "Collated":
        """Return a record of samples that make no batch by themselves. They are kept if `why_dropped` is None."""
        if why_dropped is None:
            try:
                # Pickled here, since a worker's queue would lose what it can't pickle, and the reader wait for ever.
                return Collated(worker=worker, short_rows=len(samples), samples=pickle.dumps(private_copy(samples)))
            except Exception as error:
                why_dropped = f"its samples can't be copied and pickled ({type(error).__name__}: {error})"
        return Collated(worker=worker, short_rows=len(samples), why_dropped=why_dropped)


class ShortBatches(NamedTuple):
    """What one pass does with batches that have too few samples."""

    # A batch of fewer samples is short. None where short batches are collated like any other.
    least_rows: int | None
    # The reason why their samples are dropped, as a clause; None if they are kept, to be joined.
    why_dropped: str | None
    # The number of rows that this pass takes over from the previous pass; see `Joiner.carry`.
    carried: int

    def is_short(self, samples: Any, is_first: bool) -> bool:
        """Return True if these samples aren't to be collated by themselves."""
        return self.least_rows is not None and (len(samples) < self.least_rows or bool(is_first and self.carried))


class Seeding(NamedTuple):
    """How the generators that a stream and its `collate_fn` hold are to be treated in one pass."""

    # Whether this is the pass, and the reader, that warns of generators that can't be seeded.
    warns: bool
    # The only fields that the engine is given, if that is known.
    columns: Sequence[str] | None
    # Whether the guard always repeats the calls that it checks; see `FunctionGuard`.
    probes: bool


class SeededCollate:
    """The loader's `collate_fn` and `worker_init_fn`. Each worker gets its own copy.

    A worker calls the `collate_fn` after it has read a batch's samples, so that is when it is seeded for the next.
    With `calls`, joined batches are collated in a worker too.
    """

    def __init__(
        self,
        collate: Collate,
        setup: Callable[[int], None],
        short: ShortBatches,
        seeds: StreamSeeds,
        worker_batches: tuple[int, ...],
        seeding: Seeding,
        guard: FunctionGuard | None,
        calls: WorkerCalls | None,
    ) -> None:
        self._collate = collate
        self._setup = setup
        self._short = short
        self._seeds = seeds
        self._worker_batches = worker_batches
        self._seeding = seeding
        self._guard = guard
        self._calls = calls
        # These are set in a worker.
        self._generators: StreamGenerators | None = None
        self._worker: int | None = None
        self._batches_made = 0

    def start_worker(self, worker: int) -> None:
        self._setup(worker)
        self._worker = worker
        if self._calls is not None:
            self._calls.serve(worker, self._join_here)
        self._batches_made = self._worker_batches[worker]
        info = get_worker_info()
        if info is not None:
            self._generators = StreamGenerators(info.dataset, warns=self._seeding.warns and worker == 0)
        self._seed_next_batch(worker)

    def __call__(self, samples: Any) -> Collated:
        if self._short.is_short(samples, is_first=not self._batches_made):
            result = Collated.short(samples, self._worker, self._short.why_dropped)
        else:
            result = self._batch_of(samples)
        self._batches_made += 1
        if self._worker is not None:
            self._seed_next_batch(self._worker)
            if self._calls is not None:
                self._calls.report_progress(self._worker)
        if self._generators is not None:
            self._generators.warn_of_unseeded()
        return result

    def join(
        self,
        samples: list[Any],
        seed: int,
        loader: DataLoader[Any],
        worker: int | None,
        on_progress: Callable[[], None],
    ) -> Collated:
        """Return the batch of samples that short batches have left over. Call this in the reader.

        Args:
            samples: The samples of one full batch.
            seed: The seed under which they are collated.
            loader: The loader whose `collate_fn` this is.
            worker: The worker that has read the last of the samples, if one has.
            on_progress: Called for each prefetched batch that the worker finishes before it gets to this one.
        """
        if self._calls is None or worker is None:
            return self._join_here(samples, seed)
        made: Collated = self._calls.call(loader, worker, samples, seed, on_progress=on_progress)
        return made

    def _join_here(self, samples: list[Any], seed: int) -> Collated:
        # How far a worker has read ahead by now depends on timing, so this must leave every generator as it was.
        unguarded = HeldGenerators(self._collate, "collate_fn")
        if self._worker is not None and self._guard is None:
            unguarded.search()
        with borrowed_generators(), unguarded.seeded(seed):
            seed_all(seed)
            return self._batch_of(samples)

    def _batch_of(self, samples: Any) -> Collated:
        batch, suspicion = self._collated(samples)
        return Collated(batch, self._worker, suspicion=suspicion)

    def _seed_next_batch(self, worker: int) -> None:
        seed_all(self._seeds.in_worker(worker, self._batches_made))
        if self._generators is not None:
            self._generators.seed(self._seeds.of_batch(worker + self._batches_made * self._seeds.workers))

    def _collated(self, samples: Any) -> tuple[Any, Suspicion | None]:
        seeding = self._seeding
        if self._guard is None:
            return collated(self._collate, samples), None
        # Without the columns, a timestamp that the engine never sees would pass for randomness.
        warns = seeding.warns and seeding.columns and not self._worker and not self._guard.calls
        return self._guard.run(
            lambda given: collated(self._collate, given),
            samples,
            # The seed of this batch, in a worker or not.
            torch.initial_seed(),
            lambda batch: digests_by_field(batch, seeding.columns),
            warn=log.warning if warns else None,
        )


def _needs_guard(collate: Collate) -> bool:
    """Return True if `collate` needs a `FunctionGuard`: it is the user's, and what it holds isn't saved."""
    return collate not in (default_collate, default_convert, uncollated) and not is_saved_with_owner(collate)


def loader_for_pass(
    loader: DataLoader[Any],
    seeds: StreamSeeds,
    worker_batches: tuple[int, ...],
    *,
    short: ShortBatches,
    leniency: Leniency,
    seeding: Seeding,
) -> DataLoader[Any]:
    """Return a copy of `loader` that gives `Collated`s.

    The copy starts its own workers, since `set_epoch` would never reach the user's persistent ones.

    Args:
        loader: The user's DataLoader, which stays unchanged.
        seeds: The seeds of the pass. They also say how many workers to use.
        worker_batches: The batches that each worker has made in this pass already.
        short: The handling of short batches.
        leniency: What default collation accepts.
        seeding: How to seed the generators that the loader holds.
    """
    guard = None
    if _needs_guard(loader.collate_fn):
        guard = FunctionGuard(loader.collate_fn, "collate_fn", seeding.probes)
    joins_in_workers = bool(seeds.workers) and short.why_dropped is None and collates_in_workers(loader)
    collate = SeededCollate(
        collate_for(loader.collate_fn, leniency),
        WorkerSetup(loader.worker_init_fn),
        short,
        seeds,
        worker_batches,
        seeding,
        guard,
        WorkerCalls(seeds.workers) if joins_in_workers else None,
    )
    settings: dict[str, Any] = {
        "collate_fn": collate,
        "worker_init_fn": collate.start_worker,
        "num_workers": seeds.workers,
        # Otherwise a worker exits with its last batch, before its short one has been joined.
        "persistent_workers": joins_in_workers,
        "in_order": True,
        "pin_memory": False,
        # Set so that torch draws the workers' base seed from a generator that the library seeds.
        "generator": torch.Generator(),
    }
    if not seeds.workers:
        settings.update(timeout=0, prefetch_factor=None)
    if loader.batch_size is not None and loader.drop_last:
        # The library drops short batches itself, so that it can warn of them; and evaluation keeps them.
        batch_sampler: Any = loader.batch_sampler
        settings.update(drop_last=False, batch_sampler=type(batch_sampler)(loader.sampler, loader.batch_size, False))
    if short.carried:
        settings.update(batch_sampler=CarryingBatchSampler(loader.batch_sampler, short.carried))
    return upstream.copy_loader(loader, **settings)


def workers_for_shard(loader: DataLoader[Any], share: int) -> int:
    """Return the workers for a shard's stream, whose order mustn't depend on the `share` that the layout gives it.

    With more than one, any stream has another order.
    """
    return 1 if has_other_order_in_a_worker(loader) else min(share, 1)


def has_other_order_in_a_worker(loader: DataLoader[Any]) -> bool:
    """Return True if one worker may give another order than none."""
    if not isinstance(loader.dataset, IterableDataset):
        # Torch starts a sampler twice if there are workers, so a random one then gives another order.
        return True
    return any(map(huggingface.is_stream, wrapper_chain(loader.dataset)))
