"""The files of DeepSpeed's TensorBoard and CSV monitors, which need a folder in which they can append."""

import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...storage.local import LocalStore
from ...storage.locations import as_url, open_store
from ...storage.store import StorageError, Store
from .periodic_upload import PeriodicUpload

# DeepSpeed's sections that have an `output_path`.
_FILE_MONITORS = ("tensorboard", "csv_monitor")


def output_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the `output_path` of each enabled monitor in DeepSpeed's settings, by the name of its section."""
    paths = {}
    for monitor in _FILE_MONITORS:
        section = settings.get(monitor)
        # Values of other types are left for DeepSpeed's parser to refuse.
        if isinstance(section, Mapping) and section.get("enabled") and isinstance(section.get("output_path"), str):
            paths[monitor] = section["output_path"]
    return paths


class MonitorFiles:
    """Gives a temporary folder to each monitor whose `output_path` can't be appended to, and uploads its files there.

    A failed upload is a warning, and the next one makes up for it.

    Args:
        confirm_writer: Raises `DataError` if the run has become another job's.
    """

    def __init__(self, confirm_writer: Callable[[], None]) -> None:
        self._confirm_writer = confirm_writer
        self._mirrors: list[_Mirror] = []

    def redirect(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return DeepSpeed's settings with a local `output_path` for each monitor, and start uploading."""
        redirected = dict(settings)
        for monitor, output_path in output_paths(settings).items():
            # As for `output_dir`, from which it is usually made. DeepSpeed would make a folder named "~" or "file:".
            target = open_store(as_url(output_path) or Path(output_path).expanduser())
            folder = target.location
            if not isinstance(folder, Path) or _refuses_appends(folder):
                folder = Path(tempfile.mkdtemp(prefix=f"ds_pipeline_data-{monitor}-"))
                self._mirrors.append(_Mirror(folder, target, self._confirm_writer))
            redirected[monitor] = {**settings[monitor], "output_path": str(folder)}
        return redirected

    def flush(self) -> None:
        """Upload all that the monitors have written so far, if the storage can be reached."""
        for mirror in self._mirrors:
            mirror.flush()

    def close(self) -> None:
        """Flush, and delete the temporary folders. One that couldn't be uploaded stays, and the log names it."""
        while self._mirrors:
            self._mirrors.pop().close()


def _refuses_appends(folder: Path) -> bool:
    """Return True if a file in `folder` can be written but not appended to, as on some mounts of buckets."""
    store = LocalStore(folder)
    name = f".probe-{uuid.uuid4().hex}"
    try:
        store.replace(name, b"first")
    except StorageError:
        # The monitor writes to a subfolder, which may be writable all the same.
        return False
    try:
        with (folder / name).open("ab") as file:
            file.write(b"second")
    except OSError:
        return True
    finally:
        store.delete([name])
    return False


class _Mirror:
    """Uploads a local folder whose files only grow. Each is appended to what `target` had under its name before."""

    def __init__(self, folder: Path, target: Store, confirm_writer: Callable[[], None]) -> None:
        self._local = LocalStore(folder)
        self._target = target
        self._confirm_writer = confirm_writer
        # By file, what earlier launches have stored. The CSV monitor uses the same names in every launch.
        self._earlier: dict[str, bytes] = {}
        self._uploaded_bytes: dict[str, int] = {}
        self._upload = PeriodicUpload(self._upload_changes, f"A monitor's latest values are only in {folder}")
        self._upload.start()

    def flush(self) -> None:
        self._upload.attempt()

    def close(self) -> None:
        self._upload.stop()
        if self._upload.attempt():
            shutil.rmtree(self._local.location, ignore_errors=True)

    def _upload_changes(self) -> None:
        changed = [name for name, size in self._local.sizes().items() if size > self._uploaded_bytes.get(name, 0)]
        if changed:
            self._confirm_writer()
        for name in changed:
            # Read once, before the first upload: even one that seems to have failed may have arrived.
            if name not in self._earlier:
                self._earlier[name] = self._stored(name)
            content = self._local.read(name)
            self._target.replace(name, self._earlier[name] + content)
            self._uploaded_bytes[name] = len(content)

    def _stored(self, name: str) -> bytes:
        try:
            return self._target.read(name)
        except FileNotFoundError:
            return b""
