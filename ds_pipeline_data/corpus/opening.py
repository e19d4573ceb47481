"""A corpus as map-style datasets for training and validation."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch.utils.data import ConcatDataset, Dataset

from ..errors import CacheDamageError, DataError
from .cache import cache_folder
from .inputs import Input, find_inputs
from .packing_plan import plan_once
from .rows import PackedRows, TokenRow, TokenRows
from .spec import CorpusSpec
from .token_files import TokenFile
from .tokenizing import tokenize_once

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Corpus:
    """A prepared corpus, as `open_corpus` returns it. A row is a dict of `input_ids`, `position_ids` and `labels`.

    Attributes:
        train: The rows to train on, as a map-style dataset.
        validation: The rows that are held out, or None if the spec holds none out.
        counts: Of the training part: its `documents`; the `tokens` in its rows; the examples that were `truncated` to
            fit one; its `rows`; and their `slots`, which is the tokens that they would hold if all were full.

    Example:
        >>> _ = Path("notes.txt").write_text("Ten bytes.")
        >>> corpus = open_corpus(CorpusSpec("notes.txt"), load_tokenizer("bytes"), 8, cache_dir="cache")
        >>> corpus.counts, corpus.fill
        ({'documents': 1, 'tokens': 11, 'truncated': 0, 'rows': 2, 'slots': 16}, 0.6875)
    """

    train: Dataset[TokenRow]
    validation: Dataset[TokenRow] | None
    counts: dict[str, int]

    @property
    def fill(self) -> float:
        """The share of the training rows' slots that hold real tokens."""
        return self.counts["tokens"] / self.counts["slots"]


class _DocumentRange(NamedTuple):
    """Consecutive documents of one token file."""

    file: TokenFile
    documents: range


class _Split(NamedTuple):
    """A corpus's documents, divided into its two parts."""

    train: list[_DocumentRange]
    validation: list[_DocumentRange]


@dataclass
class _Counts:
    """`Corpus.counts` while it is being added up."""

    documents: int = 0
    tokens: int = 0
    truncated: int = 0
    rows: int = 0
    slots: int = 0


class _Part(NamedTuple):
    """The training or the validation part, as rows."""

    # None if it has no rows.
    dataset: Dataset[TokenRow] | None
    counts: _Counts


def open_corpus(
    spec: CorpusSpec,
    tokenizer: PreTrainedTokenizerFast,
    length: int,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    vocabulary: int | None = None,
) -> Corpus:
    """Open a corpus as datasets of rows, tokenizing and packing it first unless the cache has it.

    The cache is keyed by the files' content, the tokenizer and the settings. Any number of processes may call this at
    once: one prepares, and the others wait. Where locks don't reach across hosts, each host prepares, and all use what
    the first has published. Token files are read where they are, and there may be any number of them.

    What is in the cache has checksums. Damage that is found here is prepared again, with a warning. Large files are
    verified block by block as rows are read: a damaged row raises `DataError`, and the next call prepares it again.

    Args:
        spec: Where the corpus is, and how to read it.
        tokenizer: A fast transformers tokenizer, as from `load_tokenizer`.
        length: The tokens in a row. Under `packing="none"` it is the most, and rows aren't padded.
        cache_dir: Where prepared corpora go: a path, not a URL. By default `ds_pipeline_data` under `$XDG_CACHE_HOME`
            or `~/.cache`.
        vocabulary: The model's vocabulary size. If given, reading a row with a token outside it raises `DataError`.

    Raises:
        DataError: If the spec is wrong, a file is missing or malformed, a part would be empty, `cache_dir` is a URL,
            or the cache has to be written and can't be.

    Example:
        >>> _ = Path("sums.csv").write_text("question,answer\\n1+1=,2\\n2+3=,5\\n")
        >>> spec = CorpusSpec("sums.csv", prompt="question", completion="answer")
        >>> tokenizer = load_tokenizer("bytes")
        >>> corpus = open_corpus(spec, tokenizer, 12, cache_dir="cache")
        >>> tokenizer.decode(corpus.train[0]["input_ids"])
        '1+1=2<|end|>2+3=5<|end|>'
    """
    spec.check()
    cache = cache_folder(cache_dir)
    inputs = find_inputs(spec)
    try:
        return _open_inputs(inputs, spec, tokenizer, length, cache, vocabulary)
    except CacheDamageError:
        # Opening reads parts of the index. Damage there has marked its folder, which is now prepared again.
        return _open_inputs(inputs, spec, tokenizer, length, cache, vocabulary)


def _open_inputs(
    inputs: list[Input],
    spec: CorpusSpec,
    tokenizer: PreTrainedTokenizerFast,
    length: int,
    cache: Path,
    vocabulary: int | None,
) -> Corpus:
    if inputs[0].format == "tokens":
        split = _hold_out_last_documents(inputs, spec.validation)
    else:
        files = tokenize_once(inputs, spec, tokenizer, cache)
        split = _Split(train=[_whole(files.train)], validation=[_whole(files.validation)])
    train = _open_part(split.train, spec, length, cache, vocabulary)
    validation = _open_part(split.validation, spec, length, cache, vocabulary)
    if train.dataset is None or (spec.validation and validation.dataset is None):
        raise _empty_part_error(spec, train, validation)
    return Corpus(train.dataset, validation.dataset, dataclasses.asdict(train.counts))


def _whole(file: TokenFile) -> _DocumentRange:
    return _DocumentRange(file, range(file.documents))


def _hold_out_last_documents(inputs: list[Input], share: float) -> _Split:
    """Split a user's token files. They are read in place, so each part must be one unbroken range of each file."""
    split = _Split(train=[], validation=[])
    for part in inputs:
        file = TokenFile(part.files[0])
        first_held_out = file.documents - math.ceil(file.documents * share)
        split.train.append(_DocumentRange(file, range(first_held_out)))
        split.validation.append(_DocumentRange(file, range(first_held_out, file.documents)))
    return split


def _open_part(
    ranges: list[_DocumentRange], spec: CorpusSpec, length: int, cache: Path, vocabulary: int | None
) -> _Part:
    """Turn each range into rows, as the spec's packing says, and chain them. No row spans two files."""
    datasets: list[TokenRows | PackedRows] = []
    counts = _Counts()
    for file, documents in ranges:
        if not documents or not len(file.tokens):
            continue
        if spec.how_packed == "concatenate":
            start = _first_token(file, documents.start)
            stop = _first_token(file, documents.stop)
            datasets.append(TokenRows(file, length, span=(start, stop), vocabulary=vocabulary))
            counts.tokens += stop - start
        else:
            plan = plan_once(file, documents, length, spec.how_packed, cache)
            padded_length = length if spec.how_packed == "best_fit" else None
            datasets.append(PackedRows(file, plan, padded_length, vocabulary))
            counts.tokens += plan.tokens
            counts.truncated += plan.truncated
        counts.documents += len(documents)
    counts.rows = sum(len(dataset) for dataset in datasets)
    counts.slots = counts.rows * length
    if not counts.rows:
        return _Part(None, counts)
    # A lone dataset stays bare, so that `wrap` finds its `gather_rows`.
    if len(datasets) == 1:
        return _Part(datasets[0], counts)
    return _Part(ConcatDataset(datasets), counts)


def _first_token(file: TokenFile, document: int) -> int:
    return int(file.edges(document, document)[0])


def _empty_part_error(spec: CorpusSpec, train: _Part, validation: _Part) -> DataError:
    if train.dataset is None and validation.dataset is None:
        problem = "there is no text in"
    else:
        empty = "training" if train.dataset is None else "validation"
        problem = f"with validation: {spec.validation}, no {empty} part is left of"
    remedy = "Check the files, or change the share" if spec.validation else "Check the files"
    return DataError(f"{problem} {spec.path}. {remedy}.")
