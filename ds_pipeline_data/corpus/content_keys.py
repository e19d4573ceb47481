"""Content keys: short digests of a corpus's rows, by which a resume notices that they have changed.

Keys are stored in checkpoints, so what goes into them is part of the format. No key depends on a file's name or place.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..errors import DataError
from ..storage.checksums import checksum
from ..storage.remote_files import data_url, find_file
from .cache.cached_token_file import CachedTokenFile
from .readers.inputs import Input
from .spec import CorpusSpec
from .token_files.megatron import TokenFile
from .tokenize.tokenizer import vocabulary_digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# The user's own files may hold terabytes, so only some stretches of them are read. A stream's may be at a URL, where
# each stretch takes a request.
_STRETCH_BYTES = 2**16
_TOKEN_FILE_STRETCHES = 512
_STREAM_STRETCHES = 64
# Settings such as `on_bad`, `on_long` and `encoding` aren't among these, since they get a stream past a record that has
# stopped it.
_STREAM_SETTINGS = ("columns", "separator", "template", "tools", "documents", "how_packed", "validation")

T = TypeVar("T")


class UsedTokens(NamedTuple):
    """The span of a token file that rows are made of, and how many of its tokens they keep."""

    file: TokenFile
    start: int
    stop: int
    kept: int


def token_rows_key(spans: Sequence[UsedTokens], length: int, packing: str) -> str:
    """Return the content key of the rows that are made of these spans.

    Files in the cache have checksums, which cover every token. The user's own token files are sampled.
    """
    checksums = []
    paths: list[Path] = []
    for file, *_ in spans:
        if isinstance(file, CachedTokenFile):
            checksums.append(file.content_key)
            continue
        mask = [] if file.targets is None else [Path(f"{file.prefix}.mask")]
        paths += dict.fromkeys([file.data_path, file.index_path, *mask])
    counts = [[span.start, span.stop, span.kept] for span in spans]
    return _digest([checksums, _sample(paths, _TOKEN_FILE_STRETCHES), counts, length, packing])


def stream_key(inputs: Sequence[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, length: int) -> str:
    """Return the content key of a stream over these inputs: a sample of its files, its tokenizer and its settings."""
    # A dataset that is streamed from the hub has neither files nor a URL, and counts only by its number of shards.
    files: list[Path | str] = []
    for part in inputs:
        files += part.files or ([part.name] if data_url(part.name) else [])
    settings = {name: getattr(spec, name) for name in _STREAM_SETTINGS}
    # YAML and Python spell the same share as 0 and as 0.0.
    settings["validation"] = float(spec.validation)
    settings["parse_special_tokens"] = bool(spec.parse_special_tokens)
    template = tokenizer.chat_template if spec.has_answers else None
    tokenizing = [_vocabulary_digest(tokenizer, len(tokenizer)), tokenizer.eos_token_id, template]
    return _digest([len(inputs), _sample(files, _STREAM_STRETCHES), settings, tokenizing, length])


@functools.lru_cache(maxsize=1)
def _vocabulary_digest(tokenizer: PreTrainedTokenizerFast, _size: int) -> str:
    """Return `vocabulary_digest(tokenizer)`, which is computed once for all shards unless tokens are added."""
    return vocabulary_digest(tokenizer)


def _sample(files: Sequence[Path | str], stretches: int) -> list[Any]:
    """Return the sizes of these local files or URLs, and the checksums of at most `stretches` stretches of them.

    A URL's size takes a request, so it counts only if the file has one of the stretches.
    """
    sample: list[Any] = [_size(file) if isinstance(file, Path) else None for file in files]
    chosen = _evenly_spread(range(len(files)), stretches)
    for number in chosen:
        with _open(files[number]) as file:
            size = file.seek(0, os.SEEK_END)
            sample[number] = [size]
            for start in _evenly_spread(range(0, size, _STRETCH_BYTES), stretches // len(chosen)):
                file.seek(start)
                sample[number].append(checksum(file.read(_STRETCH_BYTES)))
    return sample


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise DataError(f"{path} can no longer be opened: {error.strerror}. Put it back.") from None


def _open(location: Path | str) -> IO[bytes]:
    file = location if isinstance(location, Path) else find_file(location)
    if file is None:
        raise DataError(f"{location} was listed, but isn't there. Put it back, or name the other files.")
    try:
        return file.open("rb")
    except OSError as error:
        raise DataError(f"{location} can't be read: {error.strerror}. Check its permissions.") from None


def _evenly_spread(values: Sequence[T], most: int) -> list[T]:
    """Return all of `values`, or `most` of them at even distances from the first to the last."""
    if len(values) <= most:
        return list(values)
    return [values[step * (len(values) - 1) // max(1, most - 1)] for step in range(most)]


def _digest(value: Any) -> str:
    return checksum(json.dumps(value, sort_keys=True).encode())
