"""Noticing a file that the user makes, to ask a running job for something."""

import contextlib
import threading
from pathlib import Path

from .locations import Location, open_file_store
from .store import StorageError

_POLL_SECONDS = 2.0


class FileWatcher:
    """Tells at once whether a file exists. Object storage is polled by a thread, so that no step waits for it."""

    def __init__(self, location: Location) -> None:
        self._store, self._name = open_file_store(location)
        self.location = f"{self._store.location}/{self._name}"
        self._was_seen = False
        # Keeps a poll from reporting a file that has been removed meanwhile.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if not isinstance(self._store.location, Path):
            threading.Thread(target=self._keep_polling, daemon=True).start()

    def is_there(self) -> bool:
        """For object storage, as of a few seconds ago."""
        folder = self._store.location
        return (folder / self._name).exists() if isinstance(folder, Path) else self._was_seen

    def remove(self) -> None:
        """Delete the file, once its request has been granted."""
        with self._lock:
            self._store.delete([self._name])
            self._was_seen = False

    def close(self) -> None:
        """End the thread."""
        self._closed.set()

    def _keep_polling(self) -> None:
        while not self._closed.is_set():
            # If the storage is away, the next save will say so.
            with self._lock, contextlib.suppress(StorageError):
                self._was_seen = self._store.stamp(self._name) is not None
            self._closed.wait(_POLL_SECONDS)
