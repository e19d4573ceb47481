"""A cache of folders, each named by a hash of what it was made from, built once and shared among processes.

A folder is built under another name (`staging`) and then renamed, so one that exists is complete. If several hosts
build it, the first rename wins, and the others use the winner's folder. Opening a folder checks what is cheap to check
(`manifest`), and builds it again if it is damaged. The rest is verified as it is read (`block_verifier`).
"""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ...errors import CacheDamageError, DataError
from ..notices import log
from .block_sums import BlockSums, FolderWriter
from .block_verifier import DAMAGE_MARK
from .local_paths import local_path
from .manifest import Manifest, check_file, inspect_folder, sync_large_files, write_manifest
from .staging import clear_abandoned, lock_if_possible, staging_folder

# The version of the folders' format. What decides their content is in each one's identity.
_VERSION = 2
_DIGESTS = "digests"
# Hashing a file of up to this size takes about as long as looking up its digest.
_QUICKLY_HASHED_BYTES = 2**18
# By default NFS remembers for up to a minute that a name doesn't exist.
_STALE_LOOKUP_SECONDS = 90.0
_POLL_SECONDS = 0.25
# Another host that repairs the same folder can make it look damaged for a moment.
_LOOKS_AFTER_PUBLISHING = 4
_JUST_WRITTEN = "It has only just been written. Check the disk, or set data.cache_dir to a folder on another."

Result = TypeVar("Result")


class CacheWriteError(DataError):
    """A folder has to be built, and the cache is read-only or full."""


@dataclass(frozen=True)
class CachedFolder(Generic[Result]):
    """A complete folder of the cache.

    Attributes:
        path: The folder.
        result: What the function that built it returned, read back from JSON.
        sums: The size and checksums of each of its files, by name.
    """

    path: Path
    result: Result
    sums: dict[str, BlockSums]


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """Return the cache's own folder: the one given, or the user's default. Raise `DataError` for a URL."""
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
        _clear_abandoned_once(cache, os.getpid())
        # Looking before locking lets a complete cache be read-only.
        manifest = _open_without_writing(folder)
        if manifest is None:
            cache.mkdir(parents=True, exist_ok=True)
            with lock_if_possible(folder):
                manifest = _open_or_build(folder, build)
    except OSError as error:
        raise CacheWriteError(
            f"the cache {cache} can't be written ({error}). Free some space, or set data.cache_dir."
        ) from None
    return CachedFolder(folder, manifest.result, manifest.files)


@functools.cache
def _clear_abandoned_once(cache: Path, _process: int) -> None:
    """Clear the cache once in each process, because it may have tens of thousands of folders to list."""
    clear_abandoned(cache)


def _open_without_writing(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if there is work to do under its lock."""
    if not folder.is_dir():
        return None
    is_writable = os.access(folder, os.W_OK) and os.access(folder.parent, os.W_OK)
    try:
        manifest, suspects = inspect_folder(folder)
        if is_writable:
            return None if suspects else manifest
        # New times can't be recorded here, so a copy of a cache would be read whole at every start. Its blocks are
        # verified as they are read, like any others.
        return _verify(folder) if (folder / DAMAGE_MARK).exists() else manifest
    except CacheDamageError as damage:
        if is_writable:
            return None
        remedy = f"It is read-only here. Delete {folder} where it can be written, or set data.cache_dir."
        raise CacheDamageError(damage.finding, remedy) from None


def _open_or_build(folder: Path, build: Callable[[FolderWriter], object]) -> Manifest:
    """Look at the folder again, since another process may have done the work, and build it if need be."""
    if folder.is_dir():
        try:
            return _verify(folder)
        except CacheDamageError as damage:
            log.warning("THE CACHE IS DAMAGED: %s. Preparing that folder again.", damage.finding)
    with staging_folder(folder) as staging:
        try:
            _publish(folder, staging, _stage(staging, build))
        except (OSError, CacheDamageError):
            # What went wrong here doesn't matter if another host has succeeded.
            with contextlib.suppress(CacheDamageError):
                return _verify(folder)
            if not staging.is_dir():
                raise DataError(
                    f"{staging} was deleted while it was being written, by hand or because this process stood still "
                    "for a day. Nothing of it was used. Start again."
                ) from None
            raise
    return _inspect_published(folder)


def _verify(folder: Path) -> Manifest:
    """Read a folder's suspect files through, and return its manifest. Raise `CacheDamageError` if it is damaged."""
    manifest, suspects = inspect_folder(folder)
    for name in suspects:
        check_file(folder / name, manifest.files[name], read=True)
    if suspects:
        # This spares the next start the same reading, as after a copy of the cache. A full disk needn't stop this one.
        with contextlib.suppress(OSError):
            write_manifest(folder, dataclasses.replace(manifest, mtimes=manifest.mtimes | suspects))
            (folder / DAMAGE_MARK).unlink(missing_ok=True)
    return manifest


def _inspect_published(folder: Path) -> Manifest:
    for _ in range(_LOOKS_AFTER_PUBLISHING):
        try:
            manifest, _suspects = inspect_folder(folder)
            return manifest
        except CacheDamageError as damage:
            finding = damage.finding
        time.sleep(_POLL_SECONDS)
    raise CacheDamageError(finding, _JUST_WRITTEN)


def _stage(staging: Path, build: Callable[[FolderWriter], object]) -> Manifest:
    """Fill an empty folder with all that the published one will hold."""
    writer = FolderWriter(staging)
    result = build(writer)
    files = writer.sums()
    try:
        mtimes = {name: check_file(staging / name, sums, read=False) for name, sums in files.items()}
    except CacheDamageError as damage:
        raise CacheDamageError(damage.finding, _JUST_WRITTEN) from None
    manifest = Manifest(result, files, mtimes)
    write_manifest(staging, manifest)
    sync_large_files(staging, manifest)
    return manifest


def _publish(folder: Path, staging: Path, manifest: Manifest) -> None:
    """Rename `staging` to `folder`. If that exists, leave it as it is if it is valid, and else repair it."""
    try:
        # The server decides this, whatever the host has cached, and never replaces a folder that has files.
        staging.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) and not folder.is_dir():
            raise
        _wait_until_visible(folder)
        try:
            _verify(folder)
        except CacheDamageError:
            _repair(folder, staging, manifest)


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


def _repair(folder: Path, staging: Path, manifest: Manifest) -> None:
    """Replace the files of `folder` that differ from those in `staging`.

    Other processes may be reading the folder, so it never disappears, and its valid files stay where they are.
    """
    damaged = []
    mtimes = dict(manifest.mtimes)
    for name, sums in manifest.files.items():
        try:
            mtimes[name] = check_file(folder / name, sums, read=True)
        except CacheDamageError:
            damaged.append(name)
    # The manifest goes first, so that a folder that is left half repaired is seen to be damaged.
    write_manifest(folder, dataclasses.replace(manifest, mtimes=mtimes))
    for name in damaged:
        (staging / name).replace(folder / name)
    (folder / DAMAGE_MARK).unlink(missing_ok=True)


def content_digest(path: Path, cache: Path) -> str:
    """Return a file's SHA-256 hex digest. That of a large file is cached for as long as the file is untouched."""

    def hash_file() -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise DataError(f"{path} can't be read: {error.strerror}. Check its permissions.") from None

    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check that it is still there.") from None
    if status.st_size <= _QUICKLY_HASHED_BYTES:
        return hash_file()
    # Copying tools put the modification time back, but they can't do so with the change time.
    identity = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    try:
        return build_once(cache / _DIGESTS, "file", identity, lambda _: hash_file()).result
    except CacheWriteError:
        # A read-only cache still serves a file that has been moved or copied.
        return hash_file()
