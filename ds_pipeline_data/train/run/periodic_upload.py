"""Uploading growing files in the background, to storage that can't append and may be away for a while."""

import threading
import time
from collections.abc import Callable

from ...errors import DataError
from ...log import log

_LEAST_PAUSE_SECONDS = 10.0
# The files grow with the run. A pause this many times as long as the last upload keeps their cost bounded.
_PAUSE_PER_UPLOAD = 20


class PeriodicUpload:
    """Runs an upload now and then in a thread, and on request, but never twice at once.

    Args:
        upload: Stores whatever is new. Raises `DataError` if it can't.
        warning: What the log says, before the cause, when an attempt has failed.
    """

    def __init__(self, upload: Callable[[], None], warning: str) -> None:
        self._upload = upload
        self._warning = warning
        # Keeps an older content from arriving after a newer.
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        """Start the thread."""
        threading.Thread(target=self._repeat, daemon=True).start()

    def stop(self) -> None:
        """Let the thread end. `run_now` still works."""
        self._stopped.set()

    def run_now(self) -> None:
        """Upload in the calling thread. Raises `DataError` if that fails."""
        with self._lock:
            self._upload()

    def attempt(self) -> bool:
        """Upload in the calling thread, and return whether that succeeded. A failure is only logged."""
        try:
            self.run_now()
        except DataError as error:
            log.warning("%s: %s", self._warning, error)
            return False
        return True

    def _repeat(self) -> None:
        pause = _LEAST_PAUSE_SECONDS
        while not self._stopped.wait(pause):
            began = time.monotonic()
            if self.attempt():
                pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_UPLOAD * (time.monotonic() - began))
