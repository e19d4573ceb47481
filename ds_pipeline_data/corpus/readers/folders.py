"""Choose the files of a folder that hold its data, and among those the files of one split."""

import json
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...errors import DataError
from ..notices import say_once
from .file_names import format_by_name
from .file_search import Folder
from .record import DataFile
from .splits import files_by_split

_SPLITS_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"
# Spark and Hadoop begin the names of their own files with an underscore.
_HIDDEN = re.compile(r"(^|/)[._]")
# Whole names only: citation.jsonl and license_agreements.txt are data.
_METADATA = re.compile(
    r"(?i:(readme|licen[cs]e|copying|notice|changelog|citation)(\.(md|txt))?)"
    r"|(README|LICEN[CS]E)[._-][\w-]+\.(md|txt)"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|index|stats|config)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|vocab)\.json|merges\.txt"
    r"|(?i:(md5|sha\d+|check)sums?(\.txt)?|.*\.(crc|md5|sha\d+|lock))"
    # What `datasets` keeps of each `map`, beside the rows that it was given.
    r"|cache-[0-9a-f]{16}.*\.arrow"
)
_MOST_NAMES = 10


class FolderFiles(NamedTuple):
    """The files to read of a folder."""

    # At least one, in order.
    files: list[DataFile]
    # Whether `split` chose them.
    has_splits: bool
    # Whether files are left out because their names put them in another split.
    has_other_splits: bool = False


def data_files_in(folder: Folder, file_format: str | None, split: str) -> FolderFiles:
    """Return the data files of `folder`, and log which others are left out.

    Args:
        folder: Any folder. Of one that `save_to_disk` wrote, the files are those that it lists.
        file_format: If it is given, files are taken whatever their suffix.
        split: The split to take, if the folder has splits.
    """
    if _SPLITS_FILE in folder.files:
        _require_split(folder, split, _saved_list(folder, _SPLITS_FILE, "splits"))
        return FolderFiles(_saved_files(folder, f"{split}/"), has_splits=True)
    if _STATE_FILE in folder.files and "dataset_info.json" in folder.files:
        return FolderFiles(_saved_files(folder, ""), has_splits=False)

    metadata = [name for name in folder.files if _is_hidden_or_metadata(name)]
    candidates = sorted(folder.files.keys() - metadata)
    data = [name for name in candidates if file_format or format_by_name(name)]
    unknown = sorted(set(candidates).difference(data))
    _require_data(folder, data, unknown)
    splits = files_by_split(data)
    taken = _files_of_split(folder, data, splits, split) if splits else data
    _log_choice(folder, taken, sorted(set(data).difference(taken)), unknown, metadata)

    files = [folder.files[name] for name in taken]
    for file in files:
        if isinstance(file, Path) and not file.is_file():
            raise DataError(f"{file} is a link that leads nowhere, or no plain file. Fetch it, or remove it.")
    return FolderFiles(files, has_splits=bool(splits), has_other_splits=len(taken) < len(data))


def _is_hidden_or_metadata(name: str) -> bool:
    return bool(_HIDDEN.search(name) or _METADATA.fullmatch(name.rpartition("/")[2]))


def _require_data(folder: Folder, data: list[str], unknown: list[str]) -> None:
    """Raise if the folder has no data files, or has some that can't be read, such as a.jsonl.lz4 or a.csv.part."""
    if not data:
        others = f", only {_some(list(folder.files))}" if folder.files else ""
        raise DataError(
            f"the folder {folder.location} has no data files{others}. Check the path, name the files with a glob, or "
            "set `format`."
        )
    unreadable = [name for name in unknown if format_by_name(PurePosixPath(name).stem)]
    if unreadable:
        raise DataError(
            f"the folder {folder.location} has {_some(unreadable)}, which may be data, but whose last suffix is no "
            "known format or compression. Unpack, rename or remove such files, or name the others with a glob."
        )


def _files_of_split(folder: Folder, data: list[str], splits: dict[str, list[str]], split: str) -> list[str]:
    """Return the files of `split`. Raise if any data file is in no split, or in two."""
    split_of: dict[str, str] = {}
    remedy = "Rename it, or name the files to read with a glob or a list in `path`."
    for candidate, names in splits.items():
        for name in names:
            if split_of.setdefault(name, candidate) != candidate:
                raise DataError(
                    f"in the folder {folder.location}, the name of {name} puts it in the splits {split_of[name]!r} and "
                    f"{candidate!r}. {remedy}"
                )
    for name in data:
        if name not in split_of:
            examples = ", ".join(names[0] for names in splits.values())
            raise DataError(
                f"the folder {folder.location} has files that are named for a split ({examples}), but {name} is in no "
                f"split, so it may or may not belong to {split!r}. {remedy}"
            )
    _require_split(folder, split, list(splits))
    return splits[split]


def _require_split(folder: Folder, split: str, splits: list[str]) -> None:
    if split not in splits:
        raise DataError(f"{folder.location} has no split {split!r}. Set `split` to one of {splits}.")


def _log_choice(
    folder: Folder, taken: list[str], other_splits: list[str], unknown: list[str], metadata: list[str]
) -> None:
    """Log one line with the files that are read and those that aren't. It is a warning if those could be data."""
    message = f"Reading {_some(taken)} of the folder {folder.location}."
    for cause, names in (
        ("as another `split`", other_splits),
        ("since the name gives no `format`", unknown),
        ("as hidden or as metadata", metadata),
    ):
        if names:
            message += f" Left out {cause}: {_some(names)}."
    say_once(logging.WARNING if other_splits or unknown else logging.INFO, message)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _saved_files(folder: Folder, prefix: str) -> list[DataFile]:
    """Return the shards of one saved `Dataset`. Other Arrow files beside them are left over from other saves."""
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
