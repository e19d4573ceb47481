"""A cache of folders, each named by a hash of what it was made from, built once and shared among processes.

A folder is built under another name and then renamed, so one that exists is complete. Its `report.json` lists the
sizes of its files, by which later damage is noticed.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock

from ..errors import DataError
from ..storage.local import sync

# Raise this when the same input would give other rows. Saved positions point into them, so keep the old way too.
_VERSION = 1
_REPORT = "report.json"

Result = TypeVar("Result")


@dataclass(frozen=True)
class CachedFolder(Generic[Result]):
    """A complete folder of the cache, and what the function that built it returned."""

    path: Path
    result: Result


def default_cache_dir() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "ds_pipeline_data"


def build_once(cache: Path, kind: str, identity: object, build: Callable[[Path], Result]) -> CachedFolder[Result]:
    """Find the folder for `identity`, or build it. Of several processes, one builds while the others wait.

    Args:
        cache: The cache's own folder.
        kind: A word that begins the folder's name, for whoever looks into the cache.
        identity: All that decides the folder's content, as plain JSON values. Their order counts too.
        build: Fills the empty folder that it is given. What it returns is stored as JSON.

    Raises:
        DataError: If the cache can't be written, or the folder has been damaged.
    """
    digest = hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()
    folder = cache / f"{kind}-{digest[:32]}"
    try:
        # Looking before locking lets a full cache be read-only.
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f".{folder.name}.lock"):
                if not folder.is_dir():
                    _build_atomically(folder, build)
    except OSError as error:
        raise DataError(
            f"the cache {cache} can't be written ({error}). Free some space, or set data.cache_dir."
        ) from None
    try:
        report = json.loads((folder / _REPORT).read_text())
        for name, size in report["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError("a file is truncated")
    except (OSError, ValueError) as error:
        raise DataError(f"{folder} is damaged ({error}). Delete that folder, and it will be made again.") from None
    return CachedFolder(folder, report["result"])


def _build_atomically(folder: Path, build: Callable[[Path], object]) -> None:
    """Make `folder` appear whole and on disk, or not at all. The caller holds its lock."""
    staging = folder.with_name(f".{folder.name}.partial")
    # A process that was killed may have left one.
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        result = build(staging)
        sizes = {path.name: path.stat().st_size for path in staging.iterdir()}
        (staging / _REPORT).write_text(json.dumps({"result": result, "sizes": sizes}))
        for path in staging.iterdir():
            sync(path)
        sync(staging)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def content_digest(path: Path, cache: Path) -> str:
    """A file's SHA-256, cached for as long as the file is untouched, so that a corpus isn't read at every start."""

    def hash_file(_folder: Path) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise DataError(f"{path} can't be read: {error.strerror}. Check its permissions.") from None

    status = path.stat()
    # Copying tools put the modification time back, but they can't do so with the change time.
    identity = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return build_once(cache / "digests", "file", identity, hash_file).result
