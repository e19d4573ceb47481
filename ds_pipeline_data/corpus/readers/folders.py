"""Which of a folder's files hold its data."""

import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ...errors import DataError
from ..notices import say_once
from .file_names import format_by_name
from .file_search import Folder
from .record import DataFile

_SPLITS_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"
# Spark and Hadoop begin the names of their own files with an underscore.
_HIDDEN = re.compile(r"(^|/)[._]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([._-][\w-]+)?(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|index|stats|config)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|vocab)\.json|merges\.txt"
    r"|(md5|sha\d+|check)sums?(\.txt)?|.*\.(crc|md5|sha\d+|lock)"
    # What `datasets` keeps of each `map`, beside the rows that it was given.
    r"|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(^|[/._-])(test|val|valid|validation|dev|eval)[/._\d-]", re.IGNORECASE)
_MOST_NAMES = 10


def is_saved_with_splits(folder: Folder) -> bool:
    """Whether `DatasetDict.save_to_disk` wrote it."""
    return _SPLITS_FILE in folder.files


def data_files_in(folder: Folder, file_format: str | None, split: str) -> list[DataFile]:
    """At least one file, in order. The log says which others are left out.

    Args:
        folder: Any folder. Of one that `save_to_disk` wrote, the files are those that it lists.
        file_format: If it is given, files are taken whatever their suffix.
        split: Which one to take of a saved `DatasetDict`.
    """
    if is_saved_with_splits(folder):
        splits = _saved_list(folder, _SPLITS_FILE, "splits")
        if split not in splits:
            raise DataError(f"{folder.location} has no split {split!r}. Set `split` to one of {splits}.")
        return _saved_files(folder, f"{split}/")
    if _STATE_FILE in folder.files and "dataset_info.json" in folder.files:
        return _saved_files(folder, "")
    candidates = [name for name in folder.files if not _is_hidden_or_metadata(name)]
    formats = {name: file_format or format_by_name(name) for name in candidates}
    taken = [name for name in candidates if formats[name] is not None]
    if not taken:
        others = f", only {_some(list(folder.files))}" if folder.files else ""
        raise DataError(
            f"the folder {folder.location} has no data files{others}. Check the path, name the files with a glob, or "
            "set `format`."
        )
    _tell_of_choice(folder, formats)
    files = [folder.files[name] for name in taken]
    for file in files:
        if isinstance(file, Path) and not file.is_file():
            raise DataError(f"{file} is a link that leads nowhere, or no plain file. Fetch it, or remove it.")
    return files


def _is_hidden_or_metadata(name: str) -> bool:
    return bool(_HIDDEN.search(name) or _NOT_DATA.fullmatch(name.rpartition("/")[2]))


def _tell_of_choice(folder: Folder, formats: dict[str, str | None]) -> None:
    counts = Counter(filter(None, formats.values()))
    message = f"The files of {folder.location}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items())
    metadata = [name for name in folder.files if name not in formats]
    if metadata:
        message += f". Left out as hidden or as metadata: {_some(metadata)}"
    say_once(logging.INFO, f"{message}.")
    unknown = [name for name in formats if formats[name] is None]
    if unknown:
        say_once(
            logging.WARNING,
            f"In {folder.location}, these are left out, since their names give no format: {_some(unknown)}. If they "
            "are data, set `format`.",
        )
    held_out = [name for name in formats if formats[name] is not None and _HELD_OUT.search(name)]
    if 0 < len(held_out) < counts.total():
        say_once(
            logging.WARNING,
            f"All of {folder.location} is read, also {_some(held_out)}. If those are to be held out, name the others "
            "with a glob.",
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _saved_files(folder: Folder, prefix: str) -> list[DataFile]:
    """The shards of one saved `Dataset`. Other Arrow files beside them are left over from other saves."""
    shards = _saved_list(folder, prefix + _STATE_FILE, "_data_files")
    if not shards:
        raise DataError(f"the dataset saved in {folder.location}/{prefix} has no rows. Check what was saved.")
    names = [shard.get("filename") if isinstance(shard, dict) else shard for shard in shards]
    return [_saved_file(folder, f"{prefix}{name}") for name in names]


def _saved_file(folder: Folder, name: str) -> DataFile:
    if name not in folder.files:
        raise DataError(f"{folder.location}/{name} is missing from a saved dataset. Copy the whole folder again.")
    return folder.files[name]


def _saved_list(folder: Folder, name: str, key: str) -> list[Any]:
    file = _saved_file(folder, name)
    try:
        with file.open("rb") as stored:
            return list(json.load(stored)[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{file} isn't what `save_to_disk` writes ({type(error).__name__}: {error}). Copy the folder again, or "
            "name its files with a glob."
        ) from None
