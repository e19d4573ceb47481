"""Writing `metrics.jsonl` without holding up a step, on storage that may be unable to append, or away for a while."""

import os
from collections.abc import Callable
from pathlib import Path

from ...errors import DataError
from ...log import log
from ...storage.store import Store
from .periodic_upload import PeriodicUpload


class MetricsWriter:
    """Appends lines to a file. Where that fails or can't be done, a thread writes the whole file now and then.

    Only in that case are the lines held in memory.

    Args:
        store: The file's folder.
        name: The file's name.
        kept_bytes: How much of the file's present content stays. The rest is dropped.
        confirm_writer: Raises `DataError` if the folder has become another job's.
    """

    def __init__(self, store: Store, name: str, kept_bytes: int, confirm_writer: Callable[[], None]) -> None:
        self._store = store
        self._name = name
        self._confirm_writer = confirm_writer
        # How much of the file's beginning is known to be right, and the lines that go after that.
        self._stored_bytes = kept_bytes
        self._later_lines = bytearray()
        # The file's first `_stored_bytes`, once a rewrite has read them.
        self._beginning: bytes | None = None if kept_bytes else b""
        # How much of `_later_lines` the last rewrite held. None before the first.
        self._rewritten_bytes: int | None = None
        self._upload = PeriodicUpload(self._rewrite, "The latest metrics are kept in memory for now")
        # None once the file is being rewritten instead.
        self._path_to_append_to = store.location / name if isinstance(store.location, Path) else None
        if not self._append(b"", truncate=True):
            self._begin_rewriting()

    def add(self, line: bytes) -> None:
        """Add a line. This never waits for an upload, and never fails."""
        was_appending = self._path_to_append_to is not None
        if not self._append(line):
            self._later_lines.extend(line)
            if was_appending:
                self._begin_rewriting()

    def flush(self) -> None:
        """Return once every line is durable. Raises `DataError` if that can't be done; the lines are then kept."""
        was_appending = self._path_to_append_to is not None
        if not self._append(b"", durably=True):
            if was_appending:
                self._begin_rewriting()
            self._upload.run_now()

    def close(self) -> None:
        """Flush if that can be done, and end the thread."""
        self._upload.stop()
        try:
            self.flush()
        except DataError as error:
            log.warning("The metrics of the last steps are lost: %s", error)

    def _append(self, data: bytes, *, truncate: bool = False, durably: bool = False) -> bool:
        """Return True if the file now has all lines."""
        if self._path_to_append_to is None:
            return False
        try:
            with self._path_to_append_to.open("ab") as file:
                if truncate:
                    file.truncate(self._stored_bytes)
                file.write(data)
                if durably:
                    os.fsync(file.fileno())
        except OSError:
            # A bucket's mount may never append, and a full disk may have torn the line. A rewrite fixes both.
            return False
        if data:
            self._stored_bytes += len(data)
            self._beginning = None
        return True

    def _begin_rewriting(self) -> None:
        self._path_to_append_to = None
        self._upload.start()

    def _rewrite(self) -> None:
        if len(self._later_lines) == self._rewritten_bytes:
            return
        later_lines = bytes(self._later_lines)
        if self._beginning is None:
            try:
                self._beginning = self._store.read(self._name)[: self._stored_bytes]
            except FileNotFoundError:
                self._beginning = b""
        self._confirm_writer()
        self._store.replace(self._name, self._beginning + later_lines)
        self._rewritten_bytes = len(later_lines)
