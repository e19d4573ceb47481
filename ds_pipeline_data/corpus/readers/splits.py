"""Assign a folder's files to splits by their names, with the patterns of the `datasets` library.

`datasets.data_files.get_data_patterns` would list the folder again for each of its patterns, and takes a folder that
it fails to list for an empty one. So its patterns are matched here against the one listing that was already made.
"""

import logging
import posixpath
import re

from fsspec.utils import glob_translate

from ..notices import say_once

# The words by which `datasets` knows a validation or test file. A mere warning isn't worth the seconds to import it.
_HELD_OUT = re.compile(r"(^|[-._ 0-9/])(val(id(ation)?)?|dev|test(ing)?|eval(uation)?)[-._ 0-9/]", re.IGNORECASE)


def files_by_split(names: list[str]) -> dict[str, list[str]]:
    """Return the files of each split, or an empty dict if no name marks a split.

    As in `datasets`, the first rule that finds a split decides: shards like data/train-00000-of-00002.parquet, then
    folders like train/, then files like train.jsonl. Unlike there, letter case doesn't matter, so Test.csv is held out.

    Args:
        names: Paths within the folder. A file may turn out to be in no split, or in several.
    """
    # It takes seconds to import, so only a folder pays for it.
    from datasets import data_files

    shards = _matching(names, [data_files.SPLIT_PATTERN_SHARDED.format(split="*")])
    if shards:
        splits: dict[str, list[str]] = {}
        for name in shards:
            split = re.split(r"-\d{5}-of-\d{5}", name.partition("/")[2])[0]
            splits.setdefault(split, []).append(name)
        return splits
    for rule in (data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME):
        splits = {str(split): files for split, patterns in rule.items() if (files := _matching(names, patterns))}
        if splits:
            return splits
    return {}


def warn_of_held_out_files(pattern: str, paths: list[str]) -> None:
    """Log a warning if some of the files that a glob matches, but not all, are named as validation or test data."""
    # A folder that holds all of them says nothing about any one.
    folder = posixpath.commonpath(paths)
    names = [posixpath.normpath(path).removeprefix(f"{folder}/") for path in paths]
    held_out = list(filter(_HELD_OUT.search, names))
    if 0 < len(held_out) < len(paths):
        others = f" and {len(held_out) - 1:,} more" if len(held_out) > 1 else ""
        say_once(
            logging.WARNING,
            f"All that {pattern} matches is read, including what is named as validation or test data: "
            f"{held_out[0]}{others}. To hold that out, narrow the glob, or name the folder, which gives one `split`.",
        )


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    any_pattern = re.compile("|".join(map(glob_translate, patterns)), re.IGNORECASE)
    return [name for name in names if any_pattern.match(name)]
