"""Whether every rank can write to the user's folder and sees the same one; and leaving it as it was found."""

import contextlib
import os
import shutil
import time
import uuid
from functools import partial
from pathlib import Path

import fsspec

from ..storage.locations import check_writable, identity, open_store
from ..storage.store import Store
from .job import Job, ranks_by_value
from .report import CheckFailed, ranks_in_words

# A file system may take a moment to show what another host has written.
_VISIBLE_SECONDS = 5.0
_POLL_SECONDS = 0.25
_IF_STUCK = "Check that the folder's file system or server is up, and can be reached from that host."


class Scratch:
    """A hidden folder with a new name inside the user's. The doctor writes nowhere else.

    Args:
        job: Its workers do all that touches the storage, which may hang.
        folder: The user's path or URL.
    """

    def __init__(self, job: Job, folder: str) -> None:
        self._job = job
        self._folder = folder
        # None until there may be something to remove.
        self._name: str | None = None
        # The folders that didn't exist on this rank's host, innermost first.
        self._made: list[str] = []

    def location(self, purpose: str) -> str:
        """The path or URL of a folder inside it."""
        return f"{self._folder.rstrip('/')}/{self._name}/{purpose}"

    def check(self) -> str:
        """Make it, and return what was found, in words. Raises `CheckFailed`."""
        job = self._job
        run = partial(job.run, seconds=job.patience, remedy=_IF_STUCK, together=False)
        # All ranks look before any writes.
        looks = run(partial(_look, self._folder))
        own = looks[job.ranks.launch.rank]
        self._made = own["missing"]
        self._name = job.ranks.from_first(f".doctor-{uuid.uuid4().hex}")
        marks = self.location("marks")
        run(partial(_write_mark, marks, job.ranks.launch.rank))

        # Whoever sees the first rank's mark, and is seen by it, shares its folder.
        first = job.ranks.present[0]
        wanted = job.ranks.present if job.ranks.launch.rank == first else [first]
        unseen = run(partial(_unseen_marks, marks, wanted), seconds=job.patience + _VISIBLE_SECONDS)
        apart = sorted({*unseen[first], *(rank for rank in unseen if rank != first and unseen[rank])})
        if apart:
            raise self._not_shared(first, apart, {rank: look["place"] for rank, look in looks.items()})
        who = ranks_in_words(looks)
        return f"{own['place']} is written and read by {who}"

    def remove(self) -> str:
        """Delete all that the doctor has made. Raises `CheckFailed` if something is left."""
        job = self._job
        job.end_workers()
        if self._name is None:
            return "nothing was written"
        remedy = f"Delete {self.location('')} by hand."
        # One rank goes first, so that in a shared folder the others find nothing left to do.
        is_first = job.ranks.launch.rank == job.ranks.present[0]
        removal = partial(_remove, self.location(""), self._made)
        try:
            with contextlib.suppress(CheckFailed):
                job.run(removal if is_first else int, job.patience, remedy, together=False)
            job.run(removal, job.patience, remedy, together=False)
        except CheckFailed as failure:
            raise CheckFailed(failure.detail, remedy) from None
        return f"{self._folder} is as it was found"

    def remove_alone(self) -> None:
        """Delete what this rank sees of it, when the ranks can no longer act together."""
        if self._name is not None:
            self._job.run_alone(partial(_remove, self.location(""), self._made), self._job.patience)

    def _not_shared(self, first: int, apart: list[int], places: dict[int, str]) -> CheckFailed:
        ranks = self._job.ranks
        lines = [f"{self._folder} isn't shared. For {ranks.describe([first])} it is {places[first]}."]
        groups = ranks_by_value({rank: places[rank] for rank in apart})
        for place, group in groups.items():
            where = "another folder of the same name" if place == places[first] else place
            lines.append(f"For {ranks.describe(group)} it is {where}.")
        remedy = "Use a folder on a file system that all hosts mount, or a URL such as s3://bucket/run."
        if set(groups) != {places[first]}:
            remedy = f"Give every rank the same absolute path. {remedy}"
        return CheckFailed("\n".join(lines), remedy)


def _look(folder: str) -> dict[str, object]:
    store = open_store(folder)
    missing = []
    if isinstance(store.location, Path):
        path = store.location.absolute()
        missing = [str(each) for each in (path, *path.parents) if not os.path.lexists(each)]
    return {"place": identity(store), "missing": missing}


def _write_mark(marks: str, rank: int) -> None:
    store = open_store(marks)
    store.write(str(rank), lambda file: file.write(_mark(rank)))
    check_writable(store)


def _mark(rank: int) -> bytes:
    return f"rank {rank}".encode()


def _unseen_marks(marks: str, ranks: list[int]) -> list[int]:
    store = open_store(marks)
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while True:
        ranks = [rank for rank in ranks if not _is_seen(store, rank)]
        if not ranks or time.monotonic() > deadline:
            return ranks
        time.sleep(_POLL_SECONDS)


def _is_seen(store: Store, rank: int) -> bool:
    try:
        return store.read(str(rank)) == _mark(rank)
    except FileNotFoundError:
        return False


def _remove(scratch: str, made: list[str]) -> None:
    store = open_store(scratch)
    if isinstance(store.location, Path):
        _remove_tree(store.location)
    else:
        store.delete(list(store.sizes()))
        # Some drivers, unlike object stores, have real folders.
        fs, path = fsspec.core.url_to_fs(store.location, use_listings_cache=False)
        if fs.isdir(path):
            fs.rm(path, recursive=True)
    for folder in made:
        # It fails if somebody else has put something there meanwhile.
        with contextlib.suppress(OSError):
            Path(folder).rmdir()


def _remove_tree(path: Path) -> None:
    # Other ranks may be deleting the same files, and NFS keeps a file until its last reader has let go.
    deadline = time.monotonic() + _VISIBLE_SECONDS
    shutil.rmtree(path, ignore_errors=True)
    while os.path.lexists(path):
        if time.monotonic() > deadline:
            raise OSError(f"{path} can't be deleted")
        time.sleep(_POLL_SECONDS)
        shutil.rmtree(path, ignore_errors=True)
