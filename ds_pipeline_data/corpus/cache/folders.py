"""A cache of folders, each named by a hash of what it was made from, built once and shared among processes.

A folder is built under another name and then renamed, so one that exists is complete. Opening it checks what is cheap
to check (`folder_records`), and builds it again if it is damaged. The rest is verified as it is read
(`block_verifier`).

A lock spares processes from doing the same work, but nothing depends on it: on NFS and Lustre it may be local to a
host, or missing. Each builder has its own folder (`staging`), the first rename wins, and the losers use the winner's.
"""

import contextlib
import dataclasses
import errno
import fcntl
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ...errors import CacheDamageError, DataError
from ...log import log
from ...storage.local import sync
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
from .staging import clear_abandoned, staging_folder

# Of the folders' format. What decides their content is in each one's identity.
_VERSION = 1
_DIGESTS = "digests"
# How file systems say that they have no locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
# By default NFS remembers for up to a minute that a name doesn't exist.
_STALE_LOOKUP_SECONDS = 90.0
_POLL_SECONDS = 0.25
# Another host that repairs the same folder can make it look damaged for a moment.
_LOOKS_AFTER_PUBLISHING = 4
_JUST_WRITTEN = "It has only just been written. Check the disk, or set data.cache_dir to a folder on another."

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
    folder = _folder_of(cache, kind, identity)
    _clear_abandoned_once(cache, os.getpid())
    try:
        # Looking before locking lets a full cache be read-only.
        state = _open_without_writing(folder)
        if state is None:
            cache.mkdir(parents=True, exist_ok=True)
            with _lock_if_possible(cache / f".{folder.name}.lock"):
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


def _folder_of(cache: Path, kind: str, identity: object) -> Path:
    digest = hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()
    return cache / f"{kind}-{digest[:32]}"


@functools.cache
def _clear_abandoned_once(cache: Path, _process: int) -> None:
    """Once for each process, because a cache may have tens of thousands of folders to list."""
    clear_abandoned(cache)


@contextlib.contextmanager
def _lock_if_possible(path: Path) -> Iterator[None]:
    """Wait for the other processes that the file system's locks reach."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        try:
            yield
        finally:
            # Closing isn't enough if a process has been forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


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
    """Look again, since another process may have done the work, and do what is left."""
    if folder.is_dir():
        try:
            return _verified_state(folder)
        except CacheDamageError as damage:
            log.warning("THE CACHE IS DAMAGED: %s. Preparing that folder again.", damage.finding)
    with staging_folder(folder) as staging:
        try:
            _publish(folder, staging, _stage(staging, build))
        except (OSError, CacheDamageError):
            # What went wrong here doesn't matter if another host has succeeded.
            if _is_valid(folder):
                return inspect_folder(folder)
            if not staging.is_dir():
                raise DataError(
                    f"{staging} was deleted while it was being written, by hand or because this process stood still "
                    "for an hour. Nothing of it was used. Start again."
                ) from None
            raise
    return _inspect_published(folder)


def _verified_state(folder: Path) -> FolderState:
    """A folder's state, once all that is suspect in it has been read through. Raises `CacheDamageError`."""
    state = inspect_folder(folder)
    _verify_suspects(folder, state)
    _record_as_valid(folder, state)
    return state


def _is_valid(folder: Path) -> bool:
    try:
        _verified_state(folder)
    except CacheDamageError:
        return False
    return True


def _inspect_published(folder: Path) -> FolderState:
    for _ in range(_LOOKS_AFTER_PUBLISHING):
        try:
            return inspect_folder(folder)
        except CacheDamageError as damage:
            finding = damage.finding
        time.sleep(_POLL_SECONDS)
    raise CacheDamageError(finding, _JUST_WRITTEN)


def _verify_suspects(folder: Path, state: FolderState) -> None:
    if state.checksums is None:
        return
    for name in state.suspects:
        verify_file(folder / name, state.checksums.files[name])


def _record_as_valid(folder: Path, state: FolderState) -> None:
    """Spare the next start from verifying the same files again, as after a copy of the cache."""
    if state.checksums is None or not state.suspects:
        return
    mtimes = state.checksums.mtimes | state.suspects
    # A full disk is no reason to refuse a valid folder.
    with contextlib.suppress(OSError):
        write_checksums(folder, dataclasses.replace(state.checksums, mtimes=mtimes))
        (folder / DAMAGE_MARK).unlink(missing_ok=True)


def _stage(staging: Path, build: Callable[[FolderWriter], object]) -> Checksums:
    """Fill an empty folder with all that the published one will hold, durably."""
    writer = FolderWriter(staging)
    result = build(writer)
    report = write_report(staging, result)
    for path in staging.iterdir():
        sync(path)
    files = writer.sums()
    mtimes = {}
    for name, sums in files.items():
        status = (staging / name).stat()
        if status.st_size != sums.size:
            raise CacheDamageError(f"{staging / name} has {status.st_size:,} bytes, not {sums.size:,}", _JUST_WRITTEN)
        mtimes[name] = status.st_mtime_ns
    checksums = Checksums(report, files, mtimes)
    write_checksums(staging, checksums)
    sync(staging)
    return checksums


def _publish(folder: Path, staging: Path, checksums: Checksums) -> None:
    """Make `staging` the folder; or, if there is one, leave it as it is if it is valid, and else repair it."""
    try:
        # The server decides this, whatever the host has cached, and never replaces a folder that has files.
        staging.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) and not folder.is_dir():
            raise
        _wait_until_visible(folder)
        if not _is_valid(folder):
            _repair(folder, staging, checksums)


def _wait_until_visible(folder: Path) -> None:
    """Wait until this host no longer remembers that a folder, which another host has since made, doesn't exist."""
    deadline = time.monotonic() + _STALE_LOOKUP_SECONDS
    while not folder.is_dir():
        if time.monotonic() > deadline:
            raise DataError(
                f"another host has made {folder}, but after {_STALE_LOOKUP_SECONDS:.0f} s this one still can't see it. "
                "Start again, or mount the cache with lookupcache=positive."
            )
        time.sleep(_POLL_SECONDS)


def _repair(folder: Path, staging: Path, checksums: Checksums) -> None:
    """Replace the files of `folder` that differ from those in `staging`.

    Other processes may be reading the folder, so it never disappears, and its valid files stay where they are.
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
    # The checksums go first, so that a folder that is left half repaired is seen to be damaged.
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

    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check that it is still there.") from None
    # Copying tools put the modification time back, but they can't do so with the change time.
    identity = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return build_once(cache / _DIGESTS, "file", identity, hash_file).result
