"""Whether every rank can write to the user's folder and sees the same one; and leaving it as it was found."""

import contextlib
import os
import shutil
import time
import uuid
from functools import partial
from pathlib import Path

import fsspec

from ..deadline import within
from ..distributed.init.rank_names import ranks_in_words
from ..log import log
from ..storage.locations import check_writable, identity, open_store
from .ranks import ranks_by_value
from .report import CheckFailed
from .runner import Runner

# A file system may take a moment to show what another host has written.
_VISIBLE_SECONDS = 5.0
_POLL_SECONDS = 0.25
_SAVE_SECONDS = 3.0
_IF_STUCK = "Check that the folder's file system or server is up, and can be reached from that host."


class Scratch:
    """A hidden folder with a new name inside the user's. The doctor writes nowhere else.

    Args:
        runner: Runs all that touches the storage, which may hang.
        folder: The user's path or URL.
    """

    def __init__(self, runner: Runner, folder: str) -> None:
        self._runner = runner
        self._folder = folder
        # None until there may be something to remove.
        self._name: str | None = None
        # The folders that didn't exist on this rank's host, innermost first.
        self._made: list[str] = []

    def location(self, purpose: str) -> str:
        """Return the path or URL of a subfolder."""
        return f"{self._folder.rstrip('/')}/{self._name}/{purpose}"

    def check(self) -> str:
        """Make the folder, and return what was found, in words. Raises `CheckFailed`."""
        runner = self._runner
        first = runner.ranks.present[0]
        # All ranks look before any writes.
        looks = runner.run(partial(_look, self._folder), _IF_STUCK)
        own = looks[runner.ranks.launch.rank]
        self._made = own["missing"]
        self._name = runner.ranks.exchange(f".doctor-{uuid.uuid4().hex}")[first]
        marks = self.location("marks")
        runner.run(partial(_write_mark, marks, runner.ranks.launch.rank), _IF_STUCK)

        # Whoever sees the first rank's mark, and is seen by it, shares its folder.
        wanted = runner.ranks.present if runner.ranks.launch.rank == first else [first]
        unseen = runner.run(partial(_unseen_marks, marks, wanted), _IF_STUCK, runner.timeout + _VISIBLE_SECONDS)
        apart = sorted({*unseen[first], *(rank for rank in unseen if rank != first and unseen[rank])})
        if apart:
            raise self._not_shared(first, apart, {rank: look["place"] for rank, look in looks.items()})
        return f"{own['place']} is written and read by {ranks_in_words(looks)}"

    def remove(self) -> str:
        """Delete all that the doctor has made. Raises `CheckFailed` if something is left."""
        runner = self._runner
        if self._name is None:
            return "nothing was written"
        remedy = f"Delete {self.location('')} by hand."
        # One rank goes first, so that in a shared folder the others find nothing left to do.
        is_first = runner.ranks.launch.rank == runner.ranks.present[0]
        try:
            with contextlib.suppress(CheckFailed):
                runner.run(self._delete if is_first else lambda: None, remedy)
            runner.run(self._delete, remedy)
        except CheckFailed as failure:
            raise CheckFailed(failure.detail, remedy) from None
        return f"{self._folder} is as it was found"

    def remove_alone(self) -> None:
        """Delete what this rank sees of the folder, when the ranks can no longer act together."""
        if self._name is None:
            return
        with contextlib.suppress(Exception):
            # At once, since the launcher may kill this rank soon; and again, since a check may still have been saving.
            within(self._runner.timeout, self._delete)
        self._runner.wait_for_work(_SAVE_SECONDS)
        try:
            within(self._runner.timeout, self._delete)
        except Exception as error:
            log.error("Delete %s by hand. The doctor couldn't: %r", self.location(""), error)

    def _delete(self) -> None:
        _remove(self.location(""), self._made)

    def _not_shared(self, first: int, apart: list[int], places: dict[int, str]) -> CheckFailed:
        ranks = self._runner.ranks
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
    store.replace(str(rank), b"")
    check_writable(store)


def _unseen_marks(marks: str, ranks: list[int]) -> list[int]:
    store = open_store(marks)
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while True:
        ranks = [rank for rank in ranks if store.stamp(str(rank)) is None]
        if not ranks or time.monotonic() > deadline:
            return ranks
        time.sleep(_POLL_SECONDS)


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
