"""From a path, a glob or a folder, on a disk or at a URL, to its files in an order that is the same everywhere."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fsspec.utils import glob_translate

from ...errors import DataError
from ...storage.remote_files import data_url, files_under, find_file
from ..cache.local_paths import local_path
from .record import DataFile

_WILDCARD = re.compile(r"[*\[]")


class Folder(NamedTuple):
    """A folder, and all files in it at any depth, by their paths within it."""

    location: str
    files: dict[str, DataFile]


def search(given: str) -> Sequence[DataFile] | Sequence[Folder]:
    """Return the files that a path, a prefix of token files or a glob names, sorted; or without any, the folders."""
    url = data_url(given)
    if url is None or url.startswith("file://"):
        return _search_disk(local_path(given, "path").expanduser())
    return _search_url(url)


def _search_disk(path: Path) -> Sequence[DataFile] | Sequence[Folder]:
    if path.is_dir():
        return [_local_folder(path)]
    # Literal names come first, because one may hold characters that mean something in a glob.
    for literal in (path, Path(f"{path}.idx"), Path(f"{path}.bin")):
        if literal.is_file():
            return [literal]
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    files = [match for match in matches if match.is_file()]
    return files or [_local_folder(match) for match in matches if match.is_dir()]


def _local_folder(path: Path) -> Folder:
    return Folder(str(path), dict(sorted(_walk(path, ancestors=()).items())))


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> dict[str, DataFile]:
    """Return the files under `folder`. Follow links, except into `ancestors`. A hidden folder counts as one file."""
    if folder.resolve() in ancestors:
        return {}
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise DataError(f"{folder} can't be listed: {error.strerror}. Check its permissions.") from None
    files: dict[str, DataFile] = {}
    for entry in entries:
        if entry.name.startswith(".") or not os.path.isdir(entry):
            files[entry.name] = Path(entry)
        else:
            inner = _walk(Path(entry), (*ancestors, folder.resolve()))
            files.update({f"{entry.name}/{name}": file for name, file in inner.items()})
    return files


def _search_url(url: str) -> Sequence[DataFile] | Sequence[Folder]:
    literal = None if "*" in url else find_file(url)
    if literal is not None:
        return [literal]
    # The scheme, the nothing between its slashes, and the host or bucket.
    parts = url.split("/")
    first_pattern = next((index for index in range(3, len(parts)) if _WILDCARD.search(parts[index])), None)
    if first_pattern is None:
        files: dict[str, DataFile] = dict(sorted(files_under(url).items()))
        return [Folder(url, files)] if files else []
    patterns = parts[first_pattern:]
    if any("**" in pattern and pattern != "**" for pattern in patterns):
        raise DataError(f"{url} has ** within a name. It stands for any folders, so write it as in data/**/*.jsonl.")
    found = files_under("/".join(parts[:first_pattern]), None if "**" in patterns else len(patterns))
    matches = re.compile(glob_translate("/".join(patterns))).match
    # As on a disk, a wildcard doesn't match a hidden name.
    names_hidden = any(pattern.startswith(".") for pattern in patterns)
    return [found[name] for name in sorted(found) if matches(name) and (names_hidden or "/." not in f"/{name}")]
