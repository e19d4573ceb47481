"""Tokenizing a corpus once, into token files in the cache."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...log import log
from ...progress_bar import ProgressBar
from ..cache.block_sums import FolderWriter
from ..cache.cached_token_file import CachedTokenFile, CachedTokenFileWriter
from ..cache.folders import CachedFolder, build_once, content_digest
from ..omissions import Omissions, Tally, bad_record_error
from ..readers.inputs import Input
from ..schemas.entries import Entry, windows
from ..schemas.shapes import unused_columns
from ..spec import CorpusSpec
from .encoder import RecordEncoder
from .likely_places import LikelyPlaces
from .tokenizer import fingerprint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_WINDOW_BYTES = 2**20
# What follows a file's name in a place.
_POSITION = re.compile(r", (line|row) \d")
_KIND = "tokens"
# Part of a corpus's key in the cache. Raise it when the same files and settings would give other examples.
_TOKENIZING_RULES = 3
_TRAIN = "train"
_VALIDATION = "validation"
# Of a spec's fields, those that decide the examples once the files and the shape are known.
_DECIDING_SETTINGS = (
    *("encoding", "text", "prompt", "completion", "separator", "messages", "template", "tools", "input_ids", "labels"),
    *("documents", "parse_special_tokens", "validation"),
    *("quoting", "ignored_columns"),
    # Slices of one split, as in train[:10%], have the same files.
    "split",
)


class TokenizedPart(NamedTuple):
    """The training or the validation part, with a document for each entry. It may be empty."""

    file: CachedTokenFile
    # As in `LikelyPlaces`.
    places: dict[str, str]
    # Its documents that are empty, since they stand for entries that turned out to be bad.
    gaps: int = 0


class TokenizedCorpus(NamedTuple):
    """A corpus's two parts, and what is in neither."""

    train: TokenizedPart
    validation: TokenizedPart
    bad: Tally
    blank: Tally
    unused_columns: list[str]


def tokenize_once(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, cache: Path
) -> TokenizedCorpus:
    """Open the token files for this content, tokenizer and settings, writing them first if the cache lacks them."""
    identity = _identity(inputs, spec, tokenizer, cache)
    folder = build_once(cache, _KIND, identity, partial(_write_token_files, inputs, spec, tokenizer))
    result = folder.result or {}
    new_names = dict(zip(result.get("names", []), (part.name for part in inputs), strict=False))
    bad = _tally(result.get("bad", {}), new_names)
    if bad.count and spec.on_bad == "raise":
        raise bad_record_error(bad.places[0])
    return TokenizedCorpus(
        _open(folder, _TRAIN, new_names),
        _open(folder, _VALIDATION, new_names),
        bad,
        _tally(result.get("blank", {}), new_names),
        result.get("unused_columns", []),
    )


def _identity(inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, cache: Path) -> list[Any]:
    """All that decides the examples. The content stands in for the path, so files may move."""
    content = []
    for part in inputs:
        digests = [content_digest(file, cache) for file in part.files]
        content.append([part.format, *digests, *part.identity])
    settings = {name: getattr(spec, name) for name in _DECIDING_SETTINGS}
    return [content, fingerprint(tokenizer), settings, spec.shape == "alpaca", _TOKENIZING_RULES]


def _open(folder: CachedFolder[Any], name: str, new_names: dict[str, str]) -> TokenizedPart:
    file = CachedTokenFile(folder.path / name, folder.sums)
    facts = (folder.result or {}).get(name, {})
    places = {number: _renamed(place, new_names) for number, place in facts.get("places", {}).items()}
    return TokenizedPart(file, places, facts.get("gaps", 0))


def _tally(stored: dict[str, Any], new_names: dict[str, str]) -> Tally:
    places = [_renamed(place, new_names) for place in stored.get("places", [])]
    return Tally(stored.get("count", 0), places)


def _renamed(place: str, new_names: dict[str, str]) -> str:
    """A stored place under its file's present name. The cache serves a file that has moved, and its copies."""
    for position in _POSITION.finditer(place):
        name = place[: position.start()]
        if name in new_names:
            return new_names[name] + place[position.start() :]
    return place


def _write_token_files(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, folder: FolderWriter
) -> dict[str, Any]:
    """Tokenize a window at a time, so that memory doesn't grow with the corpus. Returns what the cache is to keep."""
    rules = RecordEncoder(spec, tokenizer)
    omissions = Omissions(skips_bad=spec.on_bad == "skip")
    places = {_TRAIN: LikelyPlaces(), _VALIDATION: LikelyPlaces()}
    gaps = {_TRAIN: 0, _VALIDATION: 0}
    with (
        CachedTokenFileWriter(folder, _TRAIN, len(tokenizer), with_targets=spec.has_answers) as train,
        CachedTokenFileWriter(folder, _VALIDATION, len(tokenizer), with_targets=spec.has_answers) as validation,
        ProgressBar("tokenizing: {n_fmt}B in {elapsed}{postfix}", unit_scale=True) as progress,
    ):
        writers = {_TRAIN: train, _VALIDATION: validation}
        for window in windows(_all_entries(inputs, spec, rules, omissions), _WINDOW_BYTES):
            for entry, example in zip(window, rules.encode(window, omissions), strict=True):
                name = _VALIDATION if entry.held_out else _TRAIN
                places[name].note(writers[name].documents, example, entry.location)
                gaps[name] += not len(example.tokens)
                writers[name].add(example.tokens, example.targets)
            progress.update(sum(entry.size for entry in window), note=spec.paths[0][-40:])
    log.info("Tokenized %s: %s tokens.", spec.path, f"{train.tokens + validation.tokens:,}")
    # Of a table, only the wanted columns are read while tokenizing, so its first record is looked at too.
    unused = list(dict.fromkeys([*unused_columns(spec, inputs[0]), *omissions.unread_columns]))
    if unused:
        log.info("Of the columns of %s, these aren't used: %s.", spec.path, ", ".join(map(str, unused)))
    return {
        **{name: {"places": places[name].places, "gaps": gaps[name]} for name in writers},
        "bad": dataclasses.asdict(omissions.bad),
        "blank": dataclasses.asdict(omissions.blank),
        "unused_columns": unused,
        "names": [part.name for part in inputs],
    }


def _all_entries(inputs: list[Input], spec: CorpusSpec, rules: RecordEncoder, omissions: Omissions) -> Iterator[Entry]:
    """Every input's entries in turn, with a warning for an input that has none, as after a failed download."""
    for part in inputs:
        is_empty = True
        for entry in rules.entries(part.records(spec), omissions):
            is_empty = False
            yield entry
        if is_empty:
            log.warning("%s has no text. If it should, make it again.", part.name)
