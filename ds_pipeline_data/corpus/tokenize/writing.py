"""Tokenizing a corpus once, into token files in the cache."""

from __future__ import annotations

import dataclasses
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...progress_bar import ProgressBar
from ..cache.block_sums import FolderWriter
from ..cache.cached_token_file import CachedTokenFile, CachedTokenFileWriter
from ..cache.folders import CachedFolder, build_once, content_digest
from ..notices import log
from ..omissions import Omissions, Tally, bad_record_error
from ..readers.inputs import Input
from ..schemas.entries import Entry, windows
from ..schemas.shapes import unused_columns
from ..schemas.token_values import value_type
from ..spec import PAIR_COLUMNS, CorpusSpec
from .encoder import RecordEncoder
from .examples import Example
from .likely_places import LikelyPlaces
from .tokenizer import fingerprint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_WINDOW_BYTES = 2**20
# What follows a file's name in a place: a position in it, or what is wrong with all of it.
_AFTER_NAME = re.compile(r", (line|row) \d|: ")
_KIND = "tokens"
# Part of a corpus's key in the cache. Raise it when the same files and settings would give other examples.
_TOKENIZING_RULES = 4
_TRAIN = "train"
_VALIDATION = "validation"
# The fields of a spec that can't change the examples. All others are part of a corpus's key in the cache.
_SETTINGS_OUTSIDE_KEY = (
    # These choose the inputs, whose format and content are in the key.
    *("path", "format", "subset", "revision", "data_files"),
    # These act on the examples once they are made. Bad records are counted in the cache, and refused from there.
    *("packing", "on_long", "on_bad", "streaming"),
)


class TokenizedPart(NamedTuple):
    """A corpus's training or validation part, which may be empty.

    Attributes:
        file: The tokens, with a document for each entry; or two for each preference pair, the chosen one first.
        places: The file and line of some documents, as `LikelyPlaces` chose them.
        gaps: The number of entries that turned out to be bad, and whose documents are empty.
        misread_under: The rules in any entry's `misread_under`.
    """

    file: CachedTokenFile
    places: dict[str, str]
    gaps: int
    misread_under: list[str]


class TokenizedCorpus(NamedTuple):
    """A corpus's two parts, and the records and columns that are in neither."""

    train: TokenizedPart
    validation: TokenizedPart
    bad: Tally
    blank: Tally
    unused_columns: list[str]


class _EncodedWindow(NamedTuple):
    """Consecutive entries, an example for each, and the entries that turned out to be bad."""

    entries: list[Entry]
    examples: list[Example]
    bad: Tally


def tokenize_once(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, cache: Path
) -> TokenizedCorpus:
    """Open the token files for this content, tokenizer and settings, writing them first if the cache lacks them."""
    identity = _identity(inputs, spec, tokenizer, cache)
    folder = build_once(cache, _KIND, identity, partial(_write_token_files, inputs, spec, tokenizer))
    result = folder.result
    new_names = dict(zip(result["names"], (part.name for part in inputs), strict=True))
    bad = _tally(result["bad"], new_names)
    if bad.count and spec.on_bad == "raise":
        raise bad_record_error(bad.places[0])
    return TokenizedCorpus(
        _open(folder, _TRAIN, new_names),
        _open(folder, _VALIDATION, new_names),
        bad,
        _tally(result["blank"], new_names),
        result["unused_columns"],
    )


def _identity(inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, cache: Path) -> list[Any]:
    """Return all that decides the examples. The content stands in for the path, so files may move."""
    content = []
    for part in inputs:
        digests = [content_digest(file, cache) for file in part.files]
        content.append([part.format, *digests, *part.identity])
    # A subclass's own fields, such as a source's weight, are left out.
    names = sorted(field.name for field in dataclasses.fields(CorpusSpec) if field.name not in _SETTINGS_OUTSIDE_KEY)
    settings = {name: getattr(spec, name) for name in names if spec.is_paired or name not in PAIR_COLUMNS}
    if spec.token_values:
        settings["token_values"] = str(value_type(spec))
    return [content, fingerprint(tokenizer), settings, _TOKENIZING_RULES]


def _open(folder: CachedFolder[Any], name: str, new_names: dict[str, str]) -> TokenizedPart:
    file = CachedTokenFile(folder.path / name, folder.sums)
    facts = folder.result[name]
    places = {number: _renamed(place, new_names) for number, place in facts["places"].items()}
    return TokenizedPart(file, places, facts["gaps"], facts["misread_under"])


def _tally(stored: dict[str, Any], new_names: dict[str, str]) -> Tally:
    places = [_renamed(place, new_names) for place in stored["places"]]
    return Tally(stored["count"], places)


def _renamed(place: str, new_names: dict[str, str]) -> str:
    """Return a stored place under its file's present name, since the cache also serves moved and copied files."""
    for position in _AFTER_NAME.finditer(place):
        name = place[: position.start()]
        if name in new_names:
            return new_names[name] + place[position.start() :]
    return place


def _write_token_files(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, folder: FolderWriter
) -> dict[str, Any]:
    """Tokenize a window at a time, so that memory doesn't grow with the corpus. Return the facts to be cached."""
    encoder = RecordEncoder(spec, tokenizer)
    omissions = Omissions(skips_bad=spec.on_bad == "skip")
    places = {_TRAIN: LikelyPlaces(), _VALIDATION: LikelyPlaces()}
    gaps = {_TRAIN: 0, _VALIDATION: 0}
    misread_under: dict[str, set[str]] = {_TRAIN: set(), _VALIDATION: set()}
    files = {"with_targets": spec.has_answers, "with_values": bool(spec.token_values)}
    with (
        CachedTokenFileWriter(folder, _TRAIN, len(tokenizer), **files) as train,
        CachedTokenFileWriter(folder, _VALIDATION, len(tokenizer), **files) as validation,
        ProgressBar("tokenizing: {n_fmt}B in {elapsed}{postfix}", unit_scale=True) as progress,
        ThreadPoolExecutor(1, "tokenizing") as thread,
    ):
        writers = {_TRAIN: train, _VALIDATION: validation}
        all_windows = windows(_all_entries(inputs, spec, encoder, omissions), _WINDOW_BYTES)
        for window, examples, bad in _encode_ahead(all_windows, encoder, omissions.skips_bad, thread):
            omissions.bad.include(bad.count, bad.places)
            for entry, example in zip(window, examples, strict=True):
                name = _VALIDATION if entry.held_out else _TRAIN
                places[name].note(writers[name].documents, example, entry.location)
                gaps[name] += not len(example.tokens)
                misread_under[name].update(entry.misread_under)
                for half in example.halves:
                    writers[name].add(half.tokens, half.targets)
                    if half.values is not None:
                        writers[name].add_values(half.values)
            progress.update(sum(entry.size for entry in window), note=spec.paths[0][-40:])
    log.info("Tokenized %s: %s tokens.", spec.path, f"{train.tokens + validation.tokens:,}")
    # Of a table, only the wanted columns are read while tokenizing, so its first record is looked at too.
    names = dict.fromkeys([*unused_columns(spec, inputs[0]), *omissions.unread_columns])
    # pandas gives the column of its index no name.
    unused = [name or "(unnamed)" for name in names]
    if unused:
        log.info("Of the columns of %s, these aren't used: %s.", spec.path, ", ".join(map(str, unused)))
    return {
        **{
            name: {"places": places[name].places, "gaps": gaps[name], "misread_under": sorted(misread_under[name])}
            for name in writers
        },
        "bad": dataclasses.asdict(omissions.bad),
        "blank": dataclasses.asdict(omissions.blank),
        "unused_columns": unused,
        "names": [part.name for part in inputs],
    }


def _encode_ahead(
    all_windows: Iterable[list[Entry]], encoder: RecordEncoder, skips_bad: bool, thread: ThreadPoolExecutor
) -> Iterator[_EncodedWindow]:
    """Encode each window on `thread`, while the caller writes the window before it and reads the one after it.

    The tokenizer releases the GIL, so the cores that it uses don't stand idle during the reading and the writing.
    """

    def encode(window: list[Entry]) -> _EncodedWindow:
        # With a count of its own, the order of the bad records doesn't depend on the threads' timing.
        omissions = Omissions(skips_bad=skips_bad)
        return _EncodedWindow(window, encoder.encode(window, omissions), omissions.bad)

    pending: deque[Future[_EncodedWindow]] = deque()
    for window in all_windows:
        pending.append(thread.submit(encode, window))
        if len(pending) > 1:
            yield pending.popleft().result()
    if pending:
        yield pending.popleft().result()


def _all_entries(
    inputs: list[Input], spec: CorpusSpec, encoder: RecordEncoder, omissions: Omissions
) -> Iterator[Entry]:
    """Yield every input's entries in turn. An input without any, as after a failed download, counts as a bad record."""
    for part in inputs:
        is_empty = True
        bad_before = omissions.bad.count
        for entry in encoder.entries(part.records(spec), omissions):
            is_empty = False
            yield entry
        # Leaving out a lone input is no remedy. `open_corpus` refuses a corpus that has no text at all.
        if is_empty and omissions.bad.count == bad_before and len(inputs) > 1:
            omissions.found_empty_file(part.name)
