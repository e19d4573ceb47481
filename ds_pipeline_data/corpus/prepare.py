"""A corpus as map-style datasets for training and validation."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from ..errors import CacheDamageError, DataError
from .cache.folders import cache_folder
from .content_keys import UsedTokens, token_rows_key
from .corrections import corrections_of
from .notices import is_first_rank, log
from .omissions import Tally
from .packing.corpus_rows import corpus_rows
from .packing.plan import PlanCounts, PlanSettings, plan_once
from .packing.rows import PackedRows, TokenRow, TokenRows
from .readers.inputs import Input, find_inputs
from .report import CorpusReport, long_pair_cause, nothing_left_error, too_long_error
from .schemas.first_records import check_first_records
from .schemas.shapes import recognised
from .spec import CorpusSpec
from .token_files.megatron import TokenFile
from .token_files.padding import without_padding
from .tokenize.writing import TokenizedPart, tokenize_once

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Documents' lengths are read this many at a time, so that memory doesn't grow with the corpus.
_DOCUMENTS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Corpus:
    """A prepared corpus, as `open_corpus` returns it. A row is a dict of `input_ids`, `position_ids` and `labels`.

    Of preference pairs, each has the shape (2, length), with the chosen answer first.

    Attributes:
        train: The rows to train on, as a map-style dataset.
        validation: The rows that are held out, or None if the spec holds none out.
        counts: Of the training part: its `documents`; the `tokens` in its rows; the examples that were `truncated` to
            fit one; its `rows`; and their `slots`, which is the tokens that they would hold if all were full.
        report: How much is trained on, cut and dropped, with the places.

    Example:
        >>> _ = Path("notes.txt").write_text("Ten bytes.")
        >>> corpus = open_corpus(CorpusSpec("notes.txt"), load_tokenizer("bytes"), 8, cache_dir="cache")
        >>> corpus.counts, corpus.fill
        ({'documents': 1, 'tokens': 11, 'truncated': 0, 'rows': 2, 'slots': 16}, 0.6875)
    """

    train: Dataset[TokenRow]
    validation: Dataset[TokenRow] | None
    counts: dict[str, int]
    report: CorpusReport = field(default_factory=CorpusReport)

    @property
    def fill(self) -> float:
        """The share of the training rows' slots that hold real tokens."""
        return self.counts["tokens"] / self.counts["slots"]


class _DocumentRange(NamedTuple):
    """Consecutive documents of one token file."""

    file: TokenFile
    documents: range
    # As in `TokenizedPart`. A user's token file has no places.
    places: dict[str, str] | None = None
    gaps: int = 0
    misread_under: Sequence[str] = ()

    def places_of(self, numbers: list[int]) -> list[str]:
        """Return the files and lines that these documents came from, as far as they are known."""
        if self.places is None:
            return [f"{self.file.prefix}, document {number + 1}" for number in numbers]
        return [self.places[str(number)] for number in numbers if str(number) in self.places]

    def token_span(self) -> tuple[int, int]:
        """Return the start and the stop of these documents' tokens in the file."""
        return _first_token(self.file, self.documents.start), _first_token(self.file, self.documents.stop)

    def longest(self) -> int:
        """Return the number of tokens in the longest document."""
        longest = 0
        for first in self.documents[::_DOCUMENTS_AT_ONCE]:
            edges = self.file.edges(first, min(first + _DOCUMENTS_AT_ONCE, self.documents.stop))
            longest = max(longest, int(np.diff(edges).max()))
        return longest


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
    report: CorpusReport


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
        DataError: If the spec is wrong, a file is missing or malformed, an example is longer than a row and
            `on_long` doesn't say what to do, a part would be empty, `cache_dir` is a URL, or the cache has to be
            written and can't be.

    Example:
        >>> _ = Path("sums.csv").write_text("question,answer\\n1+1=,2\\n2+3=,5\\n")
        >>> spec = CorpusSpec("sums.csv", prompt="question", completion="answer")
        >>> tokenizer = load_tokenizer("bytes")
        >>> corpus = open_corpus(spec, tokenizer, 12, cache_dir="cache")
        >>> tokenizer.decode(corpus.train[0]["input_ids"])
        '1+1=2<|end|>2+3=5<|end|>'
    """
    spec.check()
    opener = _Opener(find_inputs(spec), tokenizer, length, cache_folder(cache_dir), vocabulary)
    return opener.open(spec)


@dataclass(frozen=True)
class _Opener:
    """The arguments of `open_corpus`, with the spec's files found."""

    inputs: list[Input]
    tokenizer: PreTrainedTokenizerFast
    length: int
    cache: Path
    vocabulary: int | None

    def open(self, spec: CorpusSpec) -> Corpus:
        spec = recognised(spec, self.inputs)
        check_first_records(spec, self.inputs, self.tokenizer)
        try:
            corpus = self._open_once(spec)
        except CacheDamageError:
            # Opening reads parts of the index. Damage there has marked its folder, which is now prepared again.
            corpus = self._open_once(spec)
        if is_first_rank():
            for sentence in corpus.report.what_is_dropped():
                log.warning("In %s, %s", spec.path, sentence)
        return corpus

    def _open_once(self, spec: CorpusSpec) -> Corpus:
        files = None
        if self.inputs[0].is_tokenized:
            split = _hold_out_last_documents(self.inputs, spec, self.tokenizer, self.cache)
        else:
            files = tokenize_once(self.inputs, spec, self.tokenizer, self.cache)
            split = _Split(train=[_whole(files.train)], validation=[_whole(files.validation)])
        has_bad = files is not None and files.bad.count > 0
        train = self._open_part(split.train, spec, has_bad)
        validation = self._open_part(split.validation, spec, has_bad)
        if spec.long_rule == "raise":
            self._refuse_long_examples(spec, split, [train.report.too_long, validation.report.too_long])
        report = train.report
        if files is not None:
            report = replace(report, bad=files.bad, blank=files.blank, unused_columns=files.unused_columns)
        if spec.is_paired:
            cause = long_pair_cause(self.length)
            report.bad.include(report.too_long.count, [f"{place}: {cause}" for place in report.too_long.places])
            report.too_long = Tally()
        if train.dataset is None and report.dropped:
            raise nothing_left_error(spec.path, report, self.length)
        if train.dataset is None or (spec.validation and validation.dataset is None):
            raise _empty_part_error(spec, train, validation)
        return Corpus(train.dataset, validation.dataset, dataclasses.asdict(train.counts), report)

    def _open_part(self, ranges: list[_DocumentRange], spec: CorpusSpec, has_bad: bool) -> _Part:
        """Turn each range into rows, as the spec's packing says, and chain them. No row spans two files."""
        datasets: list[TokenRows | PackedRows] = []
        used = []
        counts = _Counts()
        report = CorpusReport()
        halves = 2 if spec.is_paired else 1
        for part in ranges:
            if not part.documents or not len(part.file.tokens):
                continue
            if spec.how_packed == "concatenate":
                dataset, of_range = self._concatenated(part)
                datasets.append(dataset)
            else:
                settings = PlanSettings(self.length, spec.how_packed, spec.long_rule != "cut", spec.is_paired)
                plan = plan_once(part.file, part.documents, settings, self.cache)
                of_range = plan.counts
                datasets.append(PackedRows(part.file, plan, spec, self.length, self.vocabulary))
            used.append(UsedTokens(part.file, *part.token_span(), kept=of_range.tokens))
            counts.tokens += of_range.tokens
            counts.truncated += of_range.truncated
            counts.documents += len(part.documents) // halves - part.gaps - of_range.too_long - of_range.untrained
            _add_to_report(report, part, of_range)
        counts.rows = sum(len(dataset) for dataset in datasets)
        counts.slots = counts.rows * halves * self.length
        if not counts.rows:
            return _Part(None, counts, report)
        # A lone dataset stays bare, so that `wrap` finds its `gather_rows`.
        rows: Dataset[TokenRow] = datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)
        content_key = partial(token_rows_key, used, self.length, spec.how_packed)
        corrections = corrections_of(
            spec,
            self.inputs,
            self.tokenizer,
            misread_under=[rules for part in ranges for rules in part.misread_under],
            has_untrained=report.untrained.count > 0,
            may_have_bad=has_bad,
        )
        return _Part(corpus_rows(rows, content_key, corrections), counts, report)

    def _concatenated(self, part: _DocumentRange) -> tuple[TokenRows, PlanCounts]:
        start, stop = part.token_span()
        rows = TokenRows(part.file, self.length, span=(start, stop), vocabulary=self.vocabulary)
        # Counting in a mask would mean reading all of it at each start.
        trained = stop - start - len(rows) if part.file.targets is None else None
        return rows, PlanCounts(tokens=stop - start, trained_tokens=trained)

    def _refuse_long_examples(self, spec: CorpusSpec, split: _Split, tallies: list[Tally]) -> None:
        """Raise one `DataError` for the examples that are too long in all files of both parts, if there are any."""
        too_long = Tally()
        for tally in tallies:
            too_long.include(tally.count, tally.places)
        if too_long.count:
            longest = max(part.longest() for part in split.train + split.validation)
            raise too_long_error(f"in {spec.path}", too_long, longest, self.length, spec.is_paired)


def _add_to_report(report: CorpusReport, part: _DocumentRange, counts: PlanCounts) -> None:
    if report.trained_tokens is None or counts.trained_tokens is None:
        report.trained_tokens = None
    else:
        report.trained_tokens += counts.trained_tokens
    report.cut_tokens += counts.cut_tokens
    report.cut.include(counts.truncated, part.places_of(counts.first.get("truncated", [])))
    report.too_long.include(counts.too_long, part.places_of(counts.first.get("too_long", [])))
    report.untrained.include(counts.untrained, part.places_of(counts.first.get("untrained", [])))


def _whole(part: TokenizedPart) -> _DocumentRange:
    return _DocumentRange(part.file, range(part.file.documents), part.places, part.gaps, part.misread_under)


def _hold_out_last_documents(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, cache: Path
) -> _Split:
    """Split a user's token files. They are read in place, so each part must be one unbroken range of each file."""
    split = _Split(train=[], validation=[])
    for part in inputs:
        file = without_padding(part.open_tokens(), spec.pad_token_id, tokenizer, cache)
        first_held_out = file.first_held_out(spec.validation)
        split.train.append(_DocumentRange(file, range(first_held_out)))
        split.validation.append(_DocumentRange(file, range(first_held_out, file.documents)))
    return split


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
