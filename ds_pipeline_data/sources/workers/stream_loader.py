"""A copy of the user's DataLoader for one pass over a stream, whose workers are seeded for each batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ... import upstream
from ...order.seeds import StreamSeeds
from .collation import Collate, Leniency, collate_for, collated
from .seeding import seed_all
from .worker_setup import WorkerSetup


@dataclass(frozen=True)
class Collated:
    """A batch that passed through our hands, with what we noticed."""

    batch: Any = None
    # The worker that made it, if one did.
    worker: int | None = None
    # Set in place of `batch` if there were too few samples.
    short_rows: int | None = None


class _SeededCollate:
    """The loader's `collate_fn` and `worker_init_fn`. Each worker gets its own copy.

    A worker calls the first after it has read a batch's samples, so that is when it is seeded for the next batch's.
    """

    def __init__(
        self,
        collate: Collate,
        setup: Callable[[int], None],
        least_rows: int | None,
        seeds: StreamSeeds,
        worker_batches: tuple[int, ...],
    ) -> None:
        self._collate = collate
        self._setup = setup
        self._least_rows = least_rows
        self._seeds = seeds
        self._worker_batches = worker_batches
        # These are set in a worker.
        self._worker: int | None = None
        self._batches_made = 0

    def start_worker(self, worker: int) -> None:
        self._setup(worker)
        self._worker = worker
        self._batches_made = self._worker_batches[worker]
        seed_all(self._seeds.in_worker(worker, self._batches_made))

    def __call__(self, samples: Any) -> Collated:
        if self._least_rows is not None and len(samples) < self._least_rows:
            result = Collated(worker=self._worker, short_rows=len(samples))
        else:
            result = Collated(collated(self._collate, samples), self._worker)
        if self._worker is not None:
            self._batches_made += 1
            seed_all(self._seeds.in_worker(self._worker, self._batches_made))
        return result


def loader_for_pass(
    loader: DataLoader[Any], seeds: StreamSeeds, worker_batches: tuple[int, ...], *, drop_last: bool, leniency: Leniency
) -> DataLoader[Any]:
    """A copy that gives `Collated`s, from workers of its own, since persistent ones would never hear of a new epoch.

    Args:
        loader: The user's, which stays as it is.
        seeds: The pass's. They also say how many workers to use.
        worker_batches: The batches that each worker has made in this pass already.
        drop_last: Whether a short batch is reported as such, and not collated.
        leniency: For default collation.
    """
    collate = _SeededCollate(
        collate_for(loader.collate_fn, leniency),
        WorkerSetup(loader.worker_init_fn),
        loader.batch_size if drop_last else None,
        seeds,
        worker_batches,
    )
    settings: dict[str, Any] = {
        "collate_fn": collate,
        "worker_init_fn": collate.start_worker,
        "num_workers": seeds.workers,
        "persistent_workers": False,
        "in_order": True,
        "pin_memory": False,
        # So that torch draws the workers' base seed from a generator that we seed.
        "generator": torch.Generator(),
    }
    if not seeds.workers:
        settings.update(timeout=0, prefetch_factor=None)
    if loader.batch_size is not None and loader.drop_last:
        # We drop short batches ourselves, to be able to say so; and evaluation keeps them.
        batch_sampler: Any = loader.batch_sampler
        settings.update(drop_last=False, batch_sampler=type(batch_sampler)(loader.sampler, loader.batch_size, False))
    return upstream.copy_loader(loader, **settings)
