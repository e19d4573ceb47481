"""A cache of folders, each named by a hash of what it was made from, built once and shared among processes.

A folder is built under another name and then renamed, so one that exists is complete. Opening it checks what is cheap
to check (`folder_records`), and builds it again if it is damaged. The rest is verified as it is read
(`block_verifier`).
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock

from ..errors import CacheDamageError, DataError
from ..log import log
from ..storage.local import sync
from .block_sums import BlockSums, FolderWriter
from .block_verifier import DAMAGE_MARK
from .folder_records import (
    REPORT,
    Checksums,
    FolderState,
    inspect_folder,
    read_checksums,
    verify_file,
    write_checksums,
    write_report,
)
from .local_paths import local_path

# Raise this when the same input would give other rows. Saved positions point into them, so keep the old way too.
_VERSION = 1
_DIGESTS = "digests"

Result = TypeVar("Result")


@dataclass(frozen=True)
class CachedFolder(Generic[Result]):
    """A complete folder of the cache, and what the function that built it returned."""

    path: Path
    result: Result
    # What each file must hold, by its name. None for a folder that has no checksums.
    sums: dict[str, BlockSums] | None


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """The cache's own folder: the one given, or the user's default. Raises `DataError` for a URL."""
    if cache_dir:
        return local_path(cache_dir, "cache_dir").expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return local_path(user_cache, "XDG_CACHE_HOME").expanduser() / "ds_pipeline_data"


def build_once(
    cache: Path, kind: str, identity: object, build: Callable[[FolderWriter], Result]
) -> CachedFolder[Result]:
    """Find the folder for `identity`; or build it, if it is missing or damaged. One process builds while others wait.

    Args:
        cache: The cache's own folder.
        kind: A word that begins the folder's name, for whoever looks into the cache.
        identity: All that decides the folder's content, as plain JSON values. Their order counts too.
        build: Fills the empty folder that it is given. What it returns is stored as JSON.

    Raises:
        DataError: If the cache can't be written, and the folder is missing or damaged.
    """
    digest = hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()
    folder = cache / f"{kind}-{digest[:32]}"
    try:
        # Looking before locking lets a full cache be read-only.
        state = _open_without_writing(folder)
        if state is None:
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f".{folder.name}.lock"):
                state = _open_or_build(folder, build)
    except OSError as error:
        raise DataError(
            f"the cache {cache} can't be written ({error}). Free some space, or set data.cache_dir."
        ) from None
    if state.checksums is not None:
        return CachedFolder(folder, state.result, state.checksums.files)
    # A wrong digest leads to a folder that doesn't exist yet, and so can't change a row.
    if cache.name != _DIGESTS:
        _say_once_that_checksums_are_missing(cache)
    return CachedFolder(folder, state.result, None)


@functools.cache
def _say_once_that_checksums_are_missing(cache: Path) -> None:
    """Checksums taken now would vouch for any damage that is already there, so none are added."""
    log.info(
        "Folders in %s that lack a checksums.json are used as they are, and only their files' sizes are checked. "
        "Delete them to have them prepared again, with checksums.",
        cache,
    )


def _open_without_writing(folder: Path) -> FolderState | None:
    """The folder's state; or None if there is work to do under its lock."""
    if not folder.is_dir():
        return None
    is_writable = os.access(folder, os.W_OK) and os.access(folder.parent, os.W_OK)
    try:
        state = inspect_folder(folder)
        if is_writable:
            return None if state.suspects else state
        # New times can't be recorded here, so a copy of a cache would be read whole at every start. Its blocks are
        # verified as they are read, like any others.
        if (folder / DAMAGE_MARK).exists():
            _verify_suspects(folder, state)
        return state
    except CacheDamageError as damage:
        if is_writable:
            return None
        remedy = f"It is read-only here. Delete {folder} where it can be written, or set data.cache_dir."
        raise CacheDamageError(damage.finding, remedy) from None


def _open_or_build(folder: Path, build: Callable[[FolderWriter], object]) -> FolderState:
    """Look again, since another process may have done the work, and do what is left. The caller holds the lock."""
    if folder.is_dir():
        try:
            state = inspect_folder(folder)
            _verify_suspects(folder, state)
        except CacheDamageError as damage:
            log.warning("THE CACHE IS DAMAGED: %s. Preparing that folder again.", damage.finding)
        else:
            _record_as_sound(folder, state)
            return state
    _build(folder, build)
    try:
        return inspect_folder(folder)
    except CacheDamageError as damage:
        remedy = "It has only just been written. Check the disk, or set data.cache_dir to a folder on another."
        raise CacheDamageError(damage.finding, remedy) from None


def _verify_suspects(folder: Path, state: FolderState) -> None:
    if state.checksums is None:
        return
    for name in state.suspects:
        verify_file(folder / name, state.checksums.files[name])


def _record_as_sound(folder: Path, state: FolderState) -> None:
    """Spare the next start from verifying the same files again, as after a copy of the cache."""
    if state.checksums is None or not state.suspects:
        return
    mtimes = state.checksums.mtimes | state.suspects
    # A full disk is no reason to refuse a sound folder.
    with contextlib.suppress(OSError):
        write_checksums(folder, dataclasses.replace(state.checksums, mtimes=mtimes))
        (folder / DAMAGE_MARK).unlink(missing_ok=True)


def _build(folder: Path, build: Callable[[FolderWriter], object]) -> None:
    """Make `folder` appear whole and on disk, or mend the one that is there. The caller holds its lock."""
    staging = folder.with_name(f".{folder.name}.partial")
    # A process that was killed may have left one.
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        writer = FolderWriter(staging)
        result = build(writer)
        report = write_report(staging, result)
        for path in staging.iterdir():
            sync(path)
        files = writer.sums()
        mtimes = {name: (staging / name).stat().st_mtime_ns for name in files}
        checksums = Checksums(report, files, mtimes)
        if folder.is_dir():
            _mend(folder, staging, checksums)
        else:
            write_checksums(staging, checksums)
            sync(staging)
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _mend(folder: Path, staging: Path, checksums: Checksums) -> None:
    """Replace the files of `folder` that differ from those in `staging`.

    Other processes may be reading the folder, so it never disappears, and its sound files stay where they are.
    """
    _warn_if_content_differs(folder, checksums)
    damaged = []
    mtimes = dict(checksums.mtimes)
    for name, sums in checksums.files.items():
        try:
            verify_file(folder / name, sums)
        except CacheDamageError:
            damaged.append(name)
        else:
            mtimes[name] = (folder / name).stat().st_mtime_ns
    # The checksums go first, so that a folder that is left half mended is seen to be damaged.
    write_checksums(folder, dataclasses.replace(checksums, mtimes=mtimes))
    for name in (*damaged, REPORT):
        (staging / name).replace(folder / name)
    (folder / DAMAGE_MARK).unlink(missing_ok=True)
    sync(folder)


def _warn_if_content_differs(folder: Path, new: Checksums) -> None:
    try:
        old = read_checksums(folder)
    except CacheDamageError:
        return
    if old is not None and old.files != new.files:
        log.warning(
            "THE DATA HAS CHANGED: preparing %s again gave other content than the first time, so its rows differ. "
            "A chat template that writes the date does that, and so may another version of the tokenizer's library.",
            folder,
        )


def content_digest(path: Path, cache: Path) -> str:
    """A file's SHA-256, cached for as long as the file is untouched, so that a corpus isn't read at every start."""

    def hash_file(_folder: FolderWriter) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise DataError(f"{path} can't be read: {error.strerror}. Check its permissions.") from None

    status = path.stat()
    # Copying tools put the modification time back, but they can't do so with the change time.
    identity = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return build_once(cache / _DIGESTS, "file", identity, hash_file).result
