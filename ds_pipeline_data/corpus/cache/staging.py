"""The folders in which processes build what they will publish in a cache, and clearing away those that were abandoned.

Locks may not reach across hosts, so each builder has a folder of its own, whose name says who it is. A folder is
abandoned if its builder ran on this machine and has ended, or if nothing has touched it for an hour.
"""

import contextlib
import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from ...storage.checksums import checksum
from ...storage.processes import start_time, this_machine

_SUFFIX = ".partial"
_DISCARDED_SUFFIX = ".discarded"
_BUILDER = re.compile(r"\.(?P<machine>[0-9a-f]+)_(?P<pid>\d+)_(?P<started>\d+)_[0-9a-f]+\.partial$")
_TOUCH_SECONDS = 30.0
# Far longer than a file system caches times, or than hosts' clocks differ.
_EXPIRY_SECONDS = 3600.0


@contextlib.contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A new, empty folder beside `folder`, which no other process uses. Unless it is renamed, it is deleted after."""
    builder = f"{_machine_hash()}_{os.getpid()}_{start_time(os.getpid())}_{uuid.uuid4().hex[:8]}"
    staging = folder.with_name(f".{folder.name}.{builder}{_SUFFIX}")
    staging.mkdir()
    finished = threading.Event()
    toucher = threading.Thread(target=_keep_touching, args=(staging, finished), daemon=True)
    toucher.start()
    try:
        yield staging
    finally:
        finished.set()
        toucher.join()
        shutil.rmtree(staging, ignore_errors=True)


def _keep_touching(staging: Path, finished: threading.Event) -> None:
    while not finished.wait(_TOUCH_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(staging)


def _machine_hash() -> str:
    return checksum(this_machine().encode())


def clear_abandoned(cache: Path) -> None:
    """Delete the staging folders in `cache` whose builders are gone. What can't be deleted is left."""
    try:
        names = [name for name in os.listdir(cache) if name.startswith(".")]
    except OSError:
        return
    for name in names:
        path = cache / name
        with contextlib.suppress(OSError):
            if name.endswith(_SUFFIX) and _is_abandoned(path):
                # Renamed first: a builder that was only frozen then can't publish a folder that is half deleted.
                path = path.rename(path.with_suffix(_DISCARDED_SUFFIX))
            if path.suffix == _DISCARDED_SUFFIX:
                shutil.rmtree(path, ignore_errors=True)


def _is_abandoned(staging: Path) -> bool:
    builder = _BUILDER.search(staging.name)
    is_from_here = builder is not None and builder["machine"] == _machine_hash()
    # Where /proc hides other users' processes, only our own can be looked up.
    if builder is not None and is_from_here and staging.stat().st_uid == os.getuid():
        return start_time(int(builder["pid"])) != builder["started"]
    last_touched = max(path.stat().st_mtime for path in (staging, *staging.iterdir()))
    return _file_system_time(staging.parent) - last_touched > _EXPIRY_SECONDS


def _file_system_time(folder: Path) -> float:
    """The present, by the clock that stamps the files in `folder`, which may be a server's."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime
