"""Watching a reader while it waits: for stalls, and for workers that die."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

from ..errors import Interrupted
from ..log import log

# Ignored by default, so it is harmless to any process that doesn't expect it.
STACK_SIGNAL = signal.SIGURG
_GRACE_SECONDS = 30
_STDERR = 2


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Watch:
    """`with watch.waiting(what):` goes around everything that may block on the user's data."""

    # Signal handlers belong to the process, so these do too.
    _current: ClassVar["Watch | None"] = None
    _dead_worker: ClassVar[str | None] = None

    def __init__(self, warn_after: float | None = None, fail_after: float | None = None, who: str = "the reader"):
        self.seconds_waited = 0.0
        self._warn_after, self._fail_after, self._who = warn_after, fail_after, who
        self._what: Callable[[], str] = str
        self._since: float | None = None
        self._overdue: float | None = None
        self._closed = threading.Event()
        if limits := [limit for limit in (warn_after, fail_after) if limit is not None]:
            threading.Thread(target=self._patrol, args=(min(1.0, min(limits) / 4),), daemon=True).start()
            if _on_main_thread():
                signal.signal(STACK_SIGNAL, Watch._on_overdue)

    def waiting(self, what: Callable[[], str]) -> contextlib.AbstractContextManager[None]:
        if self._since is not None:
            return contextlib.nullcontext()
        self._what = what
        return self

    def progress(self) -> None:
        """Something came, so the limits count anew."""
        if self._since is not None:
            now = time.monotonic()
            self.seconds_waited += now - self._since
            self._since = now

    def __enter__(self) -> None:
        Watch._raise_for_dead_worker()
        self._since = time.monotonic()
        Watch._current = self

    def __exit__(self, *_: object) -> None:
        self.stop_waiting()

    def stop_waiting(self) -> None:
        Watch._current = None
        self.progress()
        self._since = None

    def close(self) -> None:
        self._closed.set()

    @classmethod
    def defer_worker_deaths(cls) -> None:
        """Torch raises a worker's death wherever the process is, even inside the engine. Keep it for the next read."""
        previous = signal.getsignal(signal.SIGCHLD)
        if not callable(previous) or hasattr(previous, "defers_deaths") or not _on_main_thread():
            return

        def on_child_exit(number: int, frame: Any) -> None:
            try:
                previous(number, frame)
            except RuntimeError as error:
                cls._dead_worker = str(error).strip()
                if cls._current is not None:
                    cls._current.stop_waiting()
                    cls._raise_for_dead_worker()

        on_child_exit.defers_deaths = True  # type: ignore[attr-defined]
        signal.signal(signal.SIGCHLD, on_child_exit)

    @classmethod
    def forget_dead_workers(cls) -> None:
        cls._dead_worker = None

    @classmethod
    def _raise_for_dead_worker(cls) -> None:
        if cls._dead_worker is not None:
            message, cls._dead_worker = cls._dead_worker, None
            raise Interrupted(
                f"a worker died: {message} The usual causes are too little memory or /dev/shm, and a crash "
                "in native code; num_workers=0 shows the latter."
            )

    @classmethod
    def _on_overdue(cls, *_: object) -> None:
        if cls._current is not None:
            cls._current.fail_if_overdue()

    def fail_if_overdue(self) -> None:
        if self._overdue == self._since:
            self.stop_waiting()
            raise Interrupted(
                f"stalled: nothing came for {self._fail_after:g} s while waiting for {self._what()}. "
                "Check the storage, or raise stall_timeout."
            )

    def _patrol(self, interval: float) -> None:
        warned = None
        while not self._closed.wait(interval):
            if (since := self._since) is None:
                continue
            waited = time.monotonic() - since
            if self._warn_after is not None and waited >= self._warn_after and warned != since:
                warned = since
                log.warning("%s has waited %.0f s for %s. Its stacks follow.", self._who, waited, self._what())
                _dump_stacks()
            if self._fail_after is not None and waited >= self._fail_after:
                self._break_in(since, waited - self._fail_after)

    def _break_in(self, since: float, overdue_seconds: float) -> None:
        if overdue_seconds > _GRACE_SECONDS:
            log.error("%s is stalled on %s, in code that can't be interrupted. Exiting.", self._who, self._what())
            os._exit(1)
        self._overdue = since
        signal.pthread_kill(threading.main_thread().ident or 0, STACK_SIGNAL)


def _dump_stacks() -> None:
    faulthandler.dump_traceback(_STDERR)
    for worker in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):
            if worker.pid is not None:
                os.kill(worker.pid, STACK_SIGNAL)


class WorkerSetup:
    """A `worker_init_fn` that runs the user's own, and fits the worker to the life of its rank."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own
        self._survived = [
            number
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
            if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
        ]

    def __call__(self, worker: int) -> None:
        faulthandler.register(STACK_SIGNAL, _STDERR, all_threads=False)
        if hasattr(signal, "sigtimedwait"):
            # A rank that handles a signal needs its workers for one more step, and launchers signal them too.
            signal.pthread_sigmask(signal.SIG_BLOCK, self._survived)
            threading.Thread(target=self._follow_parent, args=(os.getppid(),), daemon=True).start()
        if self._users_own is not None:
            self._users_own(worker)

    def _follow_parent(self, parent: int) -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(self._survived, 0.5)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)
