"""Asking one of a loader's running workers for something other than its next batch."""

import functools
import multiprocessing.connection
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from ... import upstream
from ...errors import DataError, Interrupted, explain


class WorkerCalls:
    """Calls a function in a worker, and returns its result. Make it before the workers start, and give each a copy."""

    # In a worker: the function that answers calls, and the pipe for its answers.
    _served: ClassVar[tuple[Callable[..., Any], Any]]

    def __init__(self) -> None:
        # One pipe serves all workers, since each call waits for its answer.
        self._receiver, self._sender = multiprocessing.Pipe(duplex=False)

    def serve(self, function: Callable[..., Any]) -> None:
        """Answer calls with `function`. Each worker calls this as it starts."""
        WorkerCalls._served = function, self._sender

    def call(self, loader: DataLoader[Any], worker: int, *arguments: Any) -> Any:
        """Return what the function of one of `loader`'s persistent workers returns. Its errors become `DataError`s."""
        # Pickled here, since the worker's queue would lose what it can't pickle.
        answer = functools.partial(WorkerCalls._answer, pickle.dumps(arguments))
        sentinel = upstream.call_in_worker(loader, worker, answer)
        ready = multiprocessing.connection.wait([self._receiver, sentinel], loader.timeout or None)
        if not ready:
            raise Interrupted(f"worker {worker} gave nothing within the DataLoader's timeout of {loader.timeout:g} s.")
        if self._receiver not in ready:
            raise Interrupted(f"worker {worker} died. num_workers=0 shows a crash in native code.")
        result, error = self._receiver.recv()
        if error is not None:
            raise DataError(error)
        return result

    @staticmethod
    def _answer(arguments: bytes) -> None:
        function, sender = WorkerCalls._served
        try:
            sender.send((function(*pickle.loads(arguments)), None))
        except Exception as error:
            sender.send((None, explain(error)))
