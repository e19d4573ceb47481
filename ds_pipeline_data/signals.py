"""Installing signal handlers so that they can be given back, in any order."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

# Handlers belong to the process, and so does this list of those that we have installed.
_installed: list["InstalledHandler"] = []


def on_main_thread() -> bool:
    """Whether this thread may install signal handlers."""
    return threading.current_thread() is threading.main_thread()


def is_handled_by_us(number: int) -> bool:
    """Whether a signal's present handler is one that we installed."""
    present = signal.getsignal(number)
    return any(installed.handler is present for installed in _installed)


class InstalledHandler:
    """Makes `handler` the handler of a signal until `give_back` is called."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.number = number
        self.handler = handler
        self.previous: Any = signal.signal(number, handler)
        if self.previous is None:
            # It was installed outside Python, which can't put it back.
            self.previous = signal.SIG_DFL
        _installed.append(self)

    def give_back(self) -> None:
        """Put back the previous handler, unless the program has since installed one of its own."""
        if self not in _installed or not on_main_thread():
            return
        _installed.remove(self)
        for later in _installed:
            if later.previous is self.handler:
                later.previous = self.previous
        if signal.getsignal(self.number) is self.handler:
            signal.signal(self.number, self.previous)
