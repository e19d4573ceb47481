"""Tokenizing a corpus once, into token files in the cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm.auto import tqdm

from ..log import log
from .block_sums import FolderWriter
from .cache import CachedFolder, build_once, content_digest
from .cached_token_file import CachedTokenFile, CachedTokenFileWriter
from .entries import Entry, entries, windows
from .examples import ExampleEncoder
from .inputs import Input
from .spec import CorpusSpec
from .token_files import TokenFile
from .tokenizer import fingerprint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_WINDOW_BYTES = 2**20
_TRAIN = "train"
_VALIDATION = "validation"


class TokenizedCorpus(NamedTuple):
    """The token files of a corpus's two parts, with a document for each entry. Either may be empty."""

    train: TokenFile
    validation: TokenFile


def tokenize_once(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, cache: Path
) -> TokenizedCorpus:
    """Open the token files for this content, tokenizer and settings, writing them first if the cache lacks them."""
    settings = dataclasses.asdict(spec)
    # The content stands in for the path, so files may move; and packing comes after tokenizing.
    del settings["path"]
    del settings["packing"]
    content = []
    for part in inputs:
        digests = [content_digest(file, cache) for file in part.files]
        content.append([part.format, *digests])
    identity = [content, fingerprint(tokenizer), settings]
    folder = build_once(cache, "tokens", identity, partial(_write_token_files, inputs, spec, tokenizer))
    return TokenizedCorpus(_open(folder, _TRAIN), _open(folder, _VALIDATION))


def _open(folder: CachedFolder[None], name: str) -> TokenFile:
    if folder.sums is None:
        return TokenFile(folder.path / name)
    return CachedTokenFile(folder.path / name, folder.sums)


def _write_token_files(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, folder: FolderWriter
) -> None:
    """Tokenize a window at a time, so that memory doesn't grow with the corpus."""
    encoder = ExampleEncoder(spec, tokenizer)
    with (
        CachedTokenFileWriter(folder, _TRAIN, len(tokenizer), with_targets=spec.has_answers) as train,
        CachedTokenFileWriter(folder, _VALIDATION, len(tokenizer), with_targets=spec.has_answers) as validation,
        tqdm(desc=f"tokenizing {spec.paths[0][-40:]}", unit="B", unit_scale=True, leave=False) as progress,
    ):
        for window in windows(_all_entries(inputs, spec), _WINDOW_BYTES):
            for entry, example in zip(window, encoder.encode(window), strict=True):
                writer = validation if entry.held_out else train
                writer.add(example.tokens, example.targets)
            progress.update(sum(entry.size for entry in window))
    log.info("Tokenized %s: %s tokens.", spec.path, f"{train.tokens + validation.tokens:,}")


def _all_entries(inputs: list[Input], spec: CorpusSpec) -> Iterator[Entry]:
    """Every input's entries in turn, with a warning for an input that has none, as after a failed download."""
    for part in inputs:
        is_empty = True
        for entry in entries(part.read(), spec):
            is_empty = False
            yield entry
        if is_empty:
            log.warning("%s has no text. If it should, make it again.", ", ".join(map(str, part.files)))
