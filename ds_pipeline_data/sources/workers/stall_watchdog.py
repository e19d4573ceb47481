"""Watching a reader while it waits for the user's data: for stalls, and for workers that die."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ClassVar

from ...errors import Interrupted
from ...log import log
from ...signals import InstalledHandler, is_handled_by_us, on_main_thread

# It breaks the reader's wait, and makes a worker print its stack. Any process that doesn't expect it ignores it.
STALL_SIGNAL = signal.SIGURG
STDERR = 2
# How long a read may ignore that signal, as native code does, before the process is ended.
_GRACE_SECONDS = 30


class StallWatchdog:
    """`with watchdog.waiting(what):` goes around everything that may block on the user's data.

    A thread logs a wait that lasts `warn_after` seconds, and raises `Interrupted` inside one that lasts `fail_after`.
    Either may be None. `who` names the reader in the log.
    """

    # Signal handlers belong to the process, so what they look at does too.
    _waiting: ClassVar["StallWatchdog | None"] = None
    _worker_death: ClassVar[str | None] = None

    def __init__(self, warn_after: float | None, fail_after: float | None, who: str) -> None:
        self._warn_after = warn_after
        self._fail_after = fail_after
        self._who = who
        # While the reader waits: what for, and when something last came.
        self._what: Callable[[], str] = str
        self._since: float | None = None
        # The start of the wait that the thread has found overdue. By the time its signal arrives, that may be over.
        self._overdue_since: float | None = None
        self._closed = threading.Event()
        self._handlers: list[InstalledHandler] = []
        self._defers_deaths = False
        limits = [limit for limit in (warn_after, fail_after) if limit is not None]
        if limits:
            interval = min(1.0, min(limits) / 4)
            threading.Thread(target=self._patrol, args=(interval,), daemon=True).start()
        if fail_after is not None and on_main_thread():
            self._handlers.append(InstalledHandler(STALL_SIGNAL, lambda *_: StallWatchdog._on_stall_signal()))

    @contextlib.contextmanager
    def waiting(self, what: Callable[[], str]) -> Iterator[None]:
        """`what` says what is waited for. Inside another wait, this does nothing."""
        if self._since is not None:
            yield
            return
        StallWatchdog._raise_for_dead_worker()
        self._what = what
        self._since = time.monotonic()
        StallWatchdog._waiting = self
        try:
            yield
        finally:
            self._stop_waiting()

    def progress(self) -> None:
        """Something came, so the limits count anew."""
        if self._since is not None:
            self._since = time.monotonic()

    def close(self) -> None:
        """End the thread, and give back the signal handlers."""
        self._closed.set()
        for handler in self._handlers:
            handler.give_back()

    def _stop_waiting(self) -> None:
        StallWatchdog._waiting = None
        self._since = None

    # Workers that die

    def defer_worker_deaths(self) -> None:
        """Torch raises a worker's death wherever the process is, even inside the engine. Keep it for the next wait.

        Call this whenever workers may have been started, since torch installs its handler with the first of them.
        """
        if not on_main_thread() or not callable(signal.getsignal(signal.SIGCHLD)):
            return
        if self._defers_deaths and is_handled_by_us(signal.SIGCHLD):
            return

        # Torch's, or another watchdog's around torch's, which works on even after it has been given back.
        previous: Any = signal.getsignal(signal.SIGCHLD)

        def on_child_exit(number: int, frame: FrameType | None) -> None:
            try:
                previous(number, frame)
            except RuntimeError as error:
                StallWatchdog._on_worker_death(str(error).strip())

        self._handlers.append(InstalledHandler(signal.SIGCHLD, on_child_exit))
        self._defers_deaths = True

    @classmethod
    def forget_dead_workers(cls) -> None:
        """For a source that starts again, with new workers."""
        cls._worker_death = None

    @classmethod
    def _on_worker_death(cls, message: str) -> None:
        cls._worker_death = message
        if cls._waiting is not None:
            cls._waiting._stop_waiting()  # noqa: SLF001
            cls._raise_for_dead_worker()

    @classmethod
    def _raise_for_dead_worker(cls) -> None:
        message = cls._worker_death
        if message is not None:
            cls._worker_death = None
            raise Interrupted(
                f"a worker died: {message} The usual causes are too little memory or /dev/shm, and a crash "
                "in native code; num_workers=0 shows the latter."
            )

    # Stalls

    @classmethod
    def _on_stall_signal(cls) -> None:
        if cls._waiting is not None:
            cls._waiting.raise_if_overdue()

    def raise_if_overdue(self) -> None:
        """On the main thread, inside the wait."""
        if self._overdue_since == self._since:
            self._stop_waiting()
            raise Interrupted(
                f"stalled: nothing came for {self._fail_after:g} s while waiting for {self._what()}. "
                "Check the storage, or raise stall_timeout."
            )

    def _patrol(self, interval: float) -> None:
        warned_since = None
        while not self._closed.wait(interval):
            since = self._since
            if since is None:
                continue
            waited = time.monotonic() - since
            if self._warn_after is not None and waited >= self._warn_after and warned_since != since:
                warned_since = since
                log.warning("%s has waited %.0f s for %s. Its stacks follow.", self._who, waited, self._what())
                _print_stacks()
            if self._fail_after is not None and waited >= self._fail_after:
                self._interrupt(since, waited - self._fail_after)

    def _interrupt(self, since: float, seconds_overdue: float) -> None:
        if seconds_overdue > _GRACE_SECONDS:
            log.error("%s is stalled on %s, in code that can't be interrupted. Exiting.", self._who, self._what())
            os._exit(1)
        self._overdue_since = since
        signal.pthread_kill(threading.main_thread().ident or 0, STALL_SIGNAL)


def _print_stacks() -> None:
    """Of this process's threads, and of its workers."""
    faulthandler.dump_traceback(STDERR)
    for worker in multiprocessing.active_children():
        if worker.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, STALL_SIGNAL)
