"""One rank's reasons to stop or to save, which it brings to each step's vote."""

import os
import signal
import time
from collections.abc import Iterable

from ..errors import DataError
from ..signals import InstalledHandler
from .options import check_seconds


class StopTriggers:
    """What makes one rank ask for a stop: a call, a signal, a file or the clock."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._reason: str | None = None
        self._file: str | None = None
        self._deadline: float | None = None
        self._handlers: list[InstalledHandler] = []

    def request(self, why: str) -> None:
        """The first reason stands. Safe in a signal handler."""
        if self._reason is None:
            self._reason = f"{why} on rank {self._rank}"

    def clear_request(self) -> None:
        """The stop has been granted. A file that is still there, or a time that has passed, will ask again."""
        self._reason = None

    def watch(self, signals: Iterable[int | str], file: str | os.PathLike[str] | None, seconds: float | None) -> None:
        """Add triggers; the arguments are those of `stop_on`."""
        check_seconds("after_seconds", seconds)
        numbers = [_signal_named(given) for given in signals]
        for number in numbers:
            handler = InstalledHandler(number, lambda received, _: self.request(signal.Signals(received).name))
            self._handlers.append(handler)
        if file is not None:
            self._file = os.fspath(file)
        if seconds is not None:
            self._deadline = time.monotonic() + seconds

    def poll(self) -> str | None:
        """Look at the file and the clock, and return why this rank asks for a stop, if it does."""
        if self._file is not None and os.path.exists(self._file):
            self.request(f"the file {self._file}")
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self.request("the time limit")
        return self._reason

    def close(self) -> None:
        """Give back the signal handlers."""
        for handler in self._handlers:
            handler.give_back()


def _signal_named(given: int | str) -> signal.Signals:
    refusal = DataError(f"{given!r} isn't a signal that can be handled. Use one such as SIGTERM or SIGUSR1.")
    try:
        if isinstance(given, str):
            found = signal.Signals["SIG" + given.upper().removeprefix("SIG")]
        else:
            found = signal.Signals(given)
    except (KeyError, ValueError):
        raise refusal from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise refusal
    return found


class Timer:
    """Is due once `seconds` have passed since it was made or restarted; with None, never."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._since = time.monotonic()

    def restart(self) -> None:
        self._since = time.monotonic()

    @property
    def is_due(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds
