"""Writing `metrics.jsonl` without holding up a step, on storage that may be unable to append, or away for a while."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import DataError
from ..log import log
from ..storage.store import Store

_LEAST_SECONDS_BETWEEN_REWRITES = 10.0
# The file grows with the run. A pause this many times as long as the last rewrite keeps their cost bounded.
_PAUSE_PER_REWRITE = 20


class MetricsWriter:
    """Appends lines to a file. Where that fails or can't be done, a thread writes the whole file now and then.

    Args:
        store: The file's folder.
        name: The file's name.
        content: What the file holds already.
        confirm_writer: Raises `DataError` if the folder has become another job's.
    """

    def __init__(self, store: Store, name: str, content: bytes, confirm_writer: Callable[[], None]) -> None:
        self._store = store
        self._name = name
        self._content = bytearray(content)
        self._confirm_writer = confirm_writer
        # How much of the content the last rewrite held.
        self._rewritten_bytes = len(content)
        # Keeps an older content from arriving after a newer.
        self._rewrite_lock = threading.Lock()
        self._closed = threading.Event()
        # None once the file is being rewritten instead.
        self._path_to_append_to: Path | None = None
        if isinstance(store.location, Path):
            self._path_to_append_to = store.location / name
        else:
            self._begin_rewriting()

    def add(self, line: bytes) -> None:
        """Add a line. This never waits for an upload, and never fails."""
        self._content.extend(line)
        self._append(line, durably=False)

    def flush(self) -> None:
        """Return once every line is durable. Raises `DataError` if that can't be done; the lines are then kept."""
        if not self._append(b"", durably=True):
            self._rewrite()

    def close(self) -> None:
        """Flush if that can be done, and end the thread."""
        self._closed.set()
        try:
            self.flush()
        except DataError as error:
            log.warning("The metrics of the last steps are lost: %s", error)

    def _append(self, data: bytes, durably: bool) -> bool:
        """Returns whether the file now has all lines."""
        if self._path_to_append_to is None:
            return False
        try:
            with self._path_to_append_to.open("ab") as file:
                file.write(data)
                if durably:
                    os.fsync(file.fileno())
        except OSError:
            # A bucket's mount may never append, and a full disk may have torn the line. A rewrite mends both.
            self._begin_rewriting()
            return False
        return True

    def _begin_rewriting(self) -> None:
        self._path_to_append_to = None
        threading.Thread(target=self._keep_rewriting, daemon=True).start()

    def _keep_rewriting(self) -> None:
        pause = _LEAST_SECONDS_BETWEEN_REWRITES
        while not self._closed.wait(pause):
            began = time.monotonic()
            try:
                self._rewrite()
            except DataError as error:
                log.warning("The latest metrics are kept in memory for now: %s", error)
            else:
                pause = max(_LEAST_SECONDS_BETWEEN_REWRITES, _PAUSE_PER_REWRITE * (time.monotonic() - began))

    def _rewrite(self) -> None:
        with self._rewrite_lock:
            if len(self._content) == self._rewritten_bytes:
                return
            content = bytes(self._content)
            self._confirm_writer()
            self._store.replace(self._name, content)
            self._rewritten_bytes = len(content)
