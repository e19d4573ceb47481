"""Asking one of a loader's running workers for something other than its next batch."""

import functools
import multiprocessing.connection
import pickle
import time
from collections.abc import Callable
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from ... import upstream
from ...errors import DataError, Interrupted, explain

# How often a caller looks at whether the worker has finished another batch.
_POLL_SECONDS = 0.05


class WorkerCalls:
    """Calls a function in a worker, and returns its result. Make it before the workers start, and give each a copy."""

    # In a worker: its copy of this object, its number, and the function that answers calls.
    _served: ClassVar[tuple["WorkerCalls", int, Callable[..., Any]]]

    def __init__(self, workers: int) -> None:
        # One pipe serves all workers, since each call waits for its answer.
        self._receiver, self._sender = multiprocessing.Pipe(duplex=False)
        # In shared memory: for each worker, a count that rises whenever it finishes a piece of work.
        self._progress = multiprocessing.RawArray("Q", workers)

    def serve(self, worker: int, function: Callable[..., Any]) -> None:
        """Answer calls with `function`. Each worker calls this as it starts."""
        WorkerCalls._served = self, worker, function

    def report_progress(self, worker: int) -> None:
        """Show a waiting caller that this worker isn't stuck. Each worker calls this after every batch."""
        self._progress[worker] += 1

    def call(self, loader: DataLoader[Any], worker: int, *arguments: Any, on_progress: Callable[[], None]) -> Any:
        """Return what the function of one of `loader`'s persistent workers returns. Its errors become `DataError`s.

        The worker first makes all the batches that it has been asked to prefetch. Time limits are meant for one batch,
        so after each of those the loader's `timeout` starts again, and `on_progress` is called.
        """
        # Pickled here, since the worker's queue would lose what it can't pickle.
        answer = functools.partial(WorkerCalls._answer, pickle.dumps(arguments))
        sentinel = upstream.call_in_worker(loader, worker, answer)
        progress, since = self._progress[worker], time.monotonic()
        while not (ready := multiprocessing.connection.wait([self._receiver, sentinel], _POLL_SECONDS)):
            if self._progress[worker] != progress:
                progress, since = self._progress[worker], time.monotonic()
                on_progress()
            elif 0 < loader.timeout < time.monotonic() - since:
                raise Interrupted(
                    f"worker {worker} gave nothing within the DataLoader's timeout of {loader.timeout:g} s."
                )
        if self._receiver not in ready:
            raise Interrupted(f"worker {worker} died. num_workers=0 shows a crash in native code.")
        result, error = self._receiver.recv()
        if error is not None:
            raise DataError(error)
        return result

    @staticmethod
    def _answer(arguments: bytes) -> None:
        calls, worker, function = WorkerCalls._served
        # Finding the end of its stream may have taken the worker as long as a batch does.
        calls.report_progress(worker)
        sender = calls._sender  # noqa: SLF001
        try:
            sender.send((function(*pickle.loads(arguments)), None))
        except Exception as error:
            sender.send((None, explain(error)))
