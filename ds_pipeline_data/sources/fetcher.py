"""Getting requests answered, by torch's workers with the user's settings or in this process."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from .. import upstream
from ..errors import Interrupted
from ..packing import Parcel, unpack
from .collation import DefaultCollate
from .protocol import Item, Reading, explain, finished
from .samples import Answer, Request, SampleReader
from .watch import Watch, WorkerSetup

# A message from a worker costs about 0.8 ms whatever it holds, so small micro-batches share one.
_MESSAGE_BYTES = 2**20
_MESSAGE_SECONDS = 0.02
_MESSAGE_ITEMS = 64
_PIPE_BYTES = 32 * 1024
# Each tensor held in a worker's shared memory keeps a file descriptor open.
_MOST_SHARED_TENSORS = 128
_REREADS = 8


@dataclasses.dataclass(frozen=True)
class Loading:
    """The settings of the user's loader that concern map-style data."""

    dataset: Any
    collate: Callable[[Any], Any] = default_collate
    batched: bool = True
    workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    context: Any = None
    prefetch_factor: int | None = None
    timeout: float = 0

    @property
    def is_default(self) -> bool:
        return self.collate is default_collate and self.batched and not self.workers

    @staticmethod
    def of(loader: DataLoader[Any]) -> "Loading":
        return Loading(
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            loader.num_workers,
            loader.worker_init_fn,
            loader.multiprocessing_context,
            loader.prefetch_factor,
            loader.timeout,
        )


class _Message(NamedTuple):
    skeletons: list[bytes]
    small: Any
    large: list[torch.Tensor]
    seconds: float


class _Answering(Dataset[_Message]):
    """The workers' dataset, whose index is a list of requests."""

    def __init__(self, reader: SampleReader, dataset: Any) -> None:
        self.reader, self.dataset = reader, dataset

    def __getitem__(self, requests: list[Request]) -> _Message:
        began, parcel = time.perf_counter(), Parcel()

        def stow(_: Request, answer: Answer) -> bytes:
            known = len(parcel.large)
            try:
                parcel.add((answer.batch, answer.error, answer.skips, answer.digests, answer.size))
            except Exception as error:
                parcel.add((None, f"the batch can't be sent from the worker. {explain(error)}"))
            parcel.large[known:] = map(_in_shared_memory, parcel.large[known:])
            return parcel.skeletons[-1]

        skeletons = self.reader.read(requests, stow)
        small = parcel.small if len(parcel.small) <= _PIPE_BYTES else torch.frombuffer(parcel.small, dtype=torch.uint8)
        return _Message(skeletons, small, parcel.large, time.perf_counter() - began)


def _in_shared_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_shared() else tensor.detach().clone().share_memory_()


class _MapWorkerSetup(WorkerSetup):
    def __call__(self, worker: int) -> None:
        upstream.show_dataset_to_worker(lambda answering: answering.dataset)
        super().__call__(worker)


def _unchanged(message: Any) -> Any:
    return message


Keep = Callable[[Request, Answer, bool], Item]


def as_item(reading: Reading, name: str, request: Request, answer: Answer, ours: bool) -> Item:
    item = Item(answer.batch, request.rows, name, answer.error, answer.skips, request.shared, answer.size)
    return item if answer.error else finished(reading, item, request.seeds[-1], ours)


class Fetcher:
    """What `keep` makes of the answers to an iterator of requests, in order."""

    def __init__(
        self, loading: Loading, reading: Reading, name: str, requests: Iterator[Request], keep: Keep, worker_seed: int
    ) -> None:
        self._loading, self._reading, self._name, self._requests = loading, reading, name, requests
        self._keep, self._worker_seed = keep, worker_seed
        self._fresh_batches = loading.collate is default_collate
        collate = DefaultCollate(reading.ragged) if self._fresh_batches else loading.collate
        self.reader = SampleReader(loading.dataset, collate, loading.batched, reading.skip_bad_samples, name)
        self._iterator: Iterator[_Message] | None = None
        self._sent: deque[list[Request]] = deque()
        self._arrived: deque[Item] = deque()
        self._per_message = 1
        self._broken = False

    def take(self, count: int) -> list[Item]:
        while len(self._arrived) < count and not self._broken:
            try:
                if not (self._receive() if self._loading.workers else self._read(count - len(self._arrived))):
                    break
            except (Exception, Interrupted) as error:
                self._broken = True
                self._arrived.append(Item(None, self._awaited_rows(), self._name, explain(error)))
        return [self._arrived.popleft() for _ in range(min(count, len(self._arrived)))]

    def _awaited_rows(self) -> list[Any]:
        return [row for request in (self._sent[0] if self._sent else ()) for row in request.rows]

    def _awaited(self) -> str:
        return Item(None, self._awaited_rows(), self._name).place

    def _read(self, count: int) -> bool:
        self._sent.append(list(itertools.islice(self._requests, count)))
        with self._reading.watch.waiting(self._awaited):
            self._arrived.extend(self.reader.read(self._sent[0], self._keep_from_here))
        return bool(self._sent.pop())

    def _keep_from_here(self, request: Request, answer: Answer) -> Item:
        self._reading.watch.progress()
        return self._keep(request, answer, self._fresh_batches)

    def _receive(self) -> bool:
        if self._iterator is None:
            self._iterator = self._start_workers()
        with self._reading.watch.waiting(self._awaited):
            message = next(self._iterator, None)
        if message is None:
            return False
        requests, small, large = self._sent.popleft(), message.small, message.large
        size = len(small) + sum(tensor.nbytes for tensor in large) + sum(map(len, message.skeletons))
        room = min(_MESSAGE_BYTES / size, _MESSAGE_SECONDS / max(message.seconds, 1e-6))
        self._per_message = max(1, min(int(room * len(requests)), _MESSAGE_ITEMS))
        if isinstance(small, torch.Tensor):
            small = np.array(small.numpy())
        if len(large) * self._reading.items_per_step > _MOST_SHARED_TENSORS * len(requests):
            large = [tensor.clone() for tensor in large]
        for request, skeleton in zip(requests, message.skeletons, strict=True):
            self._arrived.append(self._keep(request, Answer(*unpack(skeleton, small, large)), True))
        return True

    def _messages(self) -> Iterator[list[Request]]:
        while requests := list(itertools.islice(self._requests, self._per_message)):
            self._sent.append(requests)
            yield requests

    def _start_workers(self) -> Iterator[_Message]:
        loading = self._loading
        loader: DataLoader[Any] = DataLoader(
            _Answering(self.reader, loading.dataset),
            batch_size=None,
            sampler=self._messages(),
            collate_fn=_unchanged,
            num_workers=loading.workers,
            worker_init_fn=_MapWorkerSetup(loading.worker_init_fn),
            multiprocessing_context=loading.context,
            prefetch_factor=loading.prefetch_factor,
            timeout=loading.timeout,
            generator=torch.Generator().manual_seed(self._worker_seed),
        )
        iterator = iter(loader)
        Watch.defer_worker_deaths()
        return iterator

    def close(self) -> None:
        upstream.stop_workers(self._iterator, kill=self._broken)
        self._iterator, self._broken = None, True


def row_evidence(loading: Loading, reading: Reading, row: Any, other: Any, seed: int) -> tuple[int | None, ...]:
    """The digest of each field of a row, for comparison with other readers; nothing if it can't be read.

    Given an `other` row, fields that say nothing of the content are None: those that change from read to
    read (a private generator), and those that the other row shares (a host name).
    """
    rows = [row] if other is None else [*[row] * _REREADS, other]
    fetcher = Fetcher(
        dataclasses.replace(loading, workers=min(loading.workers, 1)),
        reading,
        "",
        (Request([row], [seed], 0, 0, probes=[0], collate=False) for row in rows),
        lambda request, answer, _: Item(answer.digests[0] if answer.digests else None, request.rows),
        seed,
    )
    try:
        reads = [item.value or [] for item in fetcher.take(len(rows))]
    finally:
        fetcher.close()
    if other is None:
        return tuple(reads[0])
    others = reads.pop()
    return tuple(
        field[0] if len(set(field)) == 1 and field[0] not in others else None for field in zip(*reads, strict=False)
    )
