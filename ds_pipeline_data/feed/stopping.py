"""One rank's reasons to stop or to save, which it brings to each step's vote."""

import os
import signal
import time
from collections.abc import Iterable
from typing import Any

from ..errors import DataError
from .options import check_seconds


class Triggers:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.requested: str | None = None
        self._file: str | None = None
        self._deadline: float | None = None
        self._replaced: dict[int, Any] = {}

    def request(self, why: str) -> None:
        self.requested = self.requested or f"{why} on rank {self._rank}"

    def arm(self, signals: Iterable[int | str], file: str | os.PathLike[str] | None, seconds: float | None) -> None:
        check_seconds("after_seconds", seconds)
        for number in [parse_signal(given) for given in signals]:
            previous = signal.signal(number, lambda received, _: self.request(signal.Signals(received).name))
            self._replaced.setdefault(number, previous)
        if file is not None:
            self._file = os.fspath(file)
        if seconds is not None:
            self._deadline = time.monotonic() + seconds

    def reason(self) -> str | None:
        if self._file is not None and os.path.exists(self._file):
            self.request(f"the file {self._file}")
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self.request("the time limit")
        return self.requested

    def disarm(self) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._replaced = {}


def parse_signal(given: int | str) -> signal.Signals:
    try:
        found = (
            signal.Signals["SIG" + given.upper().removeprefix("SIG")]
            if isinstance(given, str)
            else signal.Signals(given)
        )
    except (KeyError, ValueError):
        found = signal.SIGKILL
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise DataError(f"{given!r} isn't a signal that can be handled. Use one such as SIGTERM or SIGUSR1.")
    return found


class Timer:
    """Goes off once in every period."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    @property
    def due(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds
