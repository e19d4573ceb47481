"""Building a cache folder under a lock and a temporary name, and deleting what killed builders have left.

The lock only spares processes from doing the same work. Nothing depends on it, since on NFS and Lustre it may be local
to a host, or missing. So each builder has a staging folder of its own.
"""

import contextlib
import errno
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from ...storage.checksums import checksum
from ...storage.processes import this_machine

# The errno values with which file systems say that they have no locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
# Far longer than a builder goes without writing, or than hosts' clocks differ.
_EXPIRY_SECONDS = 24 * 3600


@contextlib.contextmanager
def lock_if_possible(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold the lock for building `folder`. Yield False if the file system has no locks.

    Raises:
        filelock.Timeout: If another process holds the lock, and `wait` is False.
    """
    # A soft lock that a killed host had left would make all others wait for ever.
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"), blocking=wait, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lock)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        yield lock.is_locked


@contextlib.contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield a new, empty folder beside `folder`. Unless it has been renamed, it is deleted afterwards."""
    staging = folder.with_name(f".{folder.name}.{_machine()}.{uuid.uuid4().hex}.partial")
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _machine() -> str:
    return checksum(this_machine().encode())


def clear_abandoned(cache: Path) -> None:
    """Delete the staging folders in `cache` whose builders are gone. What can't be deleted is left."""
    for staging in cache.glob(".[a-z]*-*.partial"):
        with contextlib.suppress(OSError):
            if _is_abandoned(staging):
                # Renamed first, so that a builder which was only frozen can't publish a half-deleted folder.
                staging.rename(staging.with_suffix(".discarded"))
    for discarded in cache.glob(".[a-z]*-*.discarded"):
        shutil.rmtree(discarded, ignore_errors=True)


def _is_abandoned(staging: Path) -> bool:
    """Return True if its builder ran on this machine and no longer holds the lock, or has written nothing for a day."""
    _, name, machine, *_ = staging.name.split(".")
    with contextlib.suppress(filelock.Timeout), lock_if_possible(staging.with_name(name), wait=False) as is_locked:
        last_written = max(path.stat().st_mtime for path in (staging, *staging.iterdir()))
        return (is_locked and machine == _machine()) or time.time() - last_written > _EXPIRY_SECONDS
    return False
