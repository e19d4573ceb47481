"""What becomes of each corpus of a config: its shape, and how much of it is trained on, cut and dropped."""

import dataclasses
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from ..corpus import Corpus, CorpusReport, CorpusSpec
from ..corpus.packing.rows import TokenRow, halves_of
from ..corpus.readers.inputs import find_inputs
from ..corpus.schemas.shapes import unused_columns
from ..errors import DataError
from ..train.job.job import Job
from ..train.job.record_kinds import RecordKind
from ..train.job.shares import row_shares, total_rows
from .output import plain
from .passages import unpadded_length

HEADINGS = ("source", "of rows", "of tokens", "passes", "packing", "tokens", "rows", "held out", "truncated", "padding")
# Where the rows themselves must be read, as a stream's must, the corpus may be too large to wait for.
_COUNTED_TOKENS = 2**20


@dataclass(frozen=True)
class _Reading:
    """What a corpus's training rows hold, as far as they have been read."""

    report: CorpusReport
    tokens: int
    trained_tokens: int
    rows: int
    is_whole: bool
    # The first in which anything is trained on.
    example: TokenRow | None


@dataclass(frozen=True)
class _Use:
    """What the whole run draws from a source. Each is None if a length that it depends on is unknown."""

    # Of the run's rows, and of the tokens that it trains on.
    share: float | None = None
    token_share: float | None = None
    # How often the run goes through the source.
    passes: float | None = None

    def cells(self) -> list[str]:
        shares = ["?" if share is None else f"{share:.1%}" for share in (self.share, self.token_share)]
        return [*shares, "?" if self.passes is None else f"{self.passes:,.2f}"]


@dataclass(frozen=True)
class CorpusSummary:
    """One training source or evaluation set, as `check` and `prepare` show it."""

    name: str
    spec: CorpusSpec
    kind: RecordKind
    # None if it is streamed.
    corpus: Corpus | None
    # None for an evaluation set.
    use: _Use | None
    reading: _Reading

    @property
    def example(self) -> TokenRow:
        """Its first row in which anything is trained on."""
        assert self.reading.example is not None, "a corpus without one is refused"
        return self.reading.example

    def facts(self) -> dict[str, Any]:
        """Return the corpus's entry in the JSON output."""
        facts: dict[str, Any] = {**dataclasses.asdict(self.use or _Use()), "packing": self.spec.how_packed}
        if self.corpus is not None:
            facts.update(self.corpus.counts)
            facts["padding"] = 1 - self.corpus.fill
            facts["validation_rows"] = _validation_rows(self.corpus)
        facts["streaming"] = self.spec.streaming
        facts["shape"] = self.kind.shape
        facts.update(dataclasses.asdict(self.reading.report))
        facts["dropped"] = self.reading.report.dropped
        facts["trained_tokens"] = self.reading.trained_tokens
        facts["counted_tokens"] = self.reading.tokens
        facts["counted_all"] = self.reading.is_whole
        return facts

    def cells(self) -> list[object]:
        """Return a cell for each of `HEADINGS`."""
        facts = self.facts()
        use = ["eval", "", ""] if self.use is None else self.use.cells()
        counts = [facts.get(name) for name in ("tokens", "rows", "validation_rows", "truncated")]
        padding = "streamed" if self.corpus is None else f"{facts['padding']:.1%}"
        return [self.name, *use, self.spec.how_packed, *counts, padding]

    def in_words(self) -> list[RenderableType]:
        """Return a heading, and what is trained on, cut and dropped, with the places."""
        reading = self.reading
        report = reading.report
        lines = [_amount_in_words(reading, "Evaluated" if self.use is None else "Trained")]
        if report.cut.count:
            lost = f", by {report.cut_tokens:,} tokens" if report.cut_tokens else ""
            lines.append(f"{report.cut.are('example')} cut{lost}{report.cut.where}")
        lines += report.what_is_dropped()
        if report.blank.count:
            lines.append(f"{report.blank.are('blank record')} left out{report.blank.where}")
        if len(lines) == 1:
            lines.append("Nothing is cut or dropped." if reading.is_whole else "Nothing of that is cut or dropped.")
        if self.use is not None and self.use.passes is not None and round(self.use.passes, 2) > 1:
            lines.append(f"The run goes through it {self.use.passes:,.2f} times.")
        if report.unused_columns:
            lines.append(f"Columns that aren't used: {', '.join(map(str, report.unused_columns))}.")
        heading = f"{self.name}: {self.kind.in_words}"
        return [plain(heading, "bold"), *(plain("  " + line.replace("\n", "\n  ")) for line in lines)]


def summarise(job: Job, read_all: bool) -> list[CorpusSummary]:
    """Return the sources, and then the evaluation sets. Those that the cache lacks are prepared for it.

    Args:
        job: Whose corpora.
        read_all: Whether to read to the end of a stream, or of a corpus whose trained tokens the cache hasn't counted.

    Raises:
        DataError: If one of them has no token that is trained on.
    """

    def summary(name: str, spec: CorpusSpec, corpus: Corpus | None) -> CorpusSummary:
        reading = _read_stream(job, spec, read_all) if corpus is None else _read_prepared(corpus, read_all)
        if reading.example is None:
            raise _nothing_trained_error(name, spec, reading.report, job.config.data.sequence_length)
        return CorpusSummary(name, spec, job.record_kind(spec), corpus, None, reading)

    sources = [summary(name, spec, job.corpora.get(name)) for name, spec in job.source_specs.items()]
    sets = [summary(name, spec, job.evaluation_corpora.get(name)) for name, spec in job.evaluation_specs.items()]
    uses = _uses(job, sources)
    return [*(dataclasses.replace(source, use=uses[source.name]) for source in sources), *sets]


def _uses(job: Job, sources: list[CorpusSummary]) -> dict[str, _Use]:
    shares = row_shares(job)
    if shares is None:
        return {source.name: _Use() for source in sources}
    tokens = {one.name: shares[one.name] * one.reading.trained_tokens / one.reading.rows for one in sources}
    # A factory's tokens aren't counted.
    all_tokens = sum(tokens.values()) if all(name in tokens for name, share in shares.items() if share) else None
    run_rows = total_rows(job)
    uses = {}
    for source in sources:
        name = source.name
        rows = source.reading.rows if source.reading.is_whole else None
        if source.corpus is not None:
            rows = source.corpus.counts["rows"]
        passes = None if run_rows is None or rows is None else shares[name] * run_rows / rows
        uses[name] = _Use(shares[name], None if all_tokens is None else tokens[name] / all_tokens, passes)
    return uses


def _read_prepared(corpus: Corpus, read_all: bool) -> _Reading:
    report = corpus.report
    rows = (corpus.train[row] for row in range(corpus.counts["rows"]))
    if report.trained_tokens is None:
        return _read_rows(rows, report, read_all)
    example = next(filter(_trained_tokens, rows), None) if report.trained_tokens else None
    return _Reading(
        report, corpus.counts["tokens"], report.trained_tokens, corpus.counts["rows"], is_whole=True, example=example
    )


def _read_stream(job: Job, spec: CorpusSpec, read_all: bool) -> _Reading:
    stream = job.stream(spec)
    stream.report.unused_columns = unused_columns(spec, find_inputs(spec)[0])
    return _read_rows(stream, stream.report, read_all)


def _read_rows(rows: Iterable[TokenRow], report: CorpusReport, read_all: bool) -> _Reading:
    tokens = 0
    trained_tokens = 0
    rows_read = 0
    example = None
    for row in rows:
        if tokens >= _COUNTED_TOKENS and example is not None and not read_all:
            return _Reading(report, tokens, trained_tokens, rows_read, is_whole=False, example=example)
        rows_read += 1
        tokens += sum(map(unpadded_length, halves_of(row)))
        trained_tokens += _trained_tokens(row)
        if example is None and trained_tokens:
            example = row
    return _Reading(report, tokens, trained_tokens, rows_read, is_whole=True, example=example)


def _trained_tokens(row: TokenRow) -> int:
    return int((row["labels"] >= 0).sum())


def _validation_rows(corpus: Corpus) -> int:
    if corpus.validation is None:
        return 0
    assert isinstance(corpus.validation, Sized)
    return len(corpus.validation)


def _amount_in_words(reading: _Reading, verb: str) -> str:
    amount = f"{verb} on: {reading.trained_tokens:,} of"
    share = f"{reading.trained_tokens / reading.tokens:.1%}"
    if reading.is_whole:
        return f"{amount} {reading.tokens:,} tokens, {share}."
    return f"{amount} its first {reading.tokens:,} tokens, {share}. To count all of it, pass --read-all."


def _nothing_trained_error(name: str, spec: CorpusSpec, report: CorpusReport, length: int) -> DataError:
    causes = report.what_is_dropped()
    if report.cut.count:
        causes.append(f"{report.cut.are('example')} cut{report.cut.where}")
    if report.blank.count:
        causes.append(f"{report.blank.are('record')} blank{report.blank.where}")
    remedy = "Raise data.sequence_length, or fix the records" if causes else "Check the files, and `validation`"
    problem = f"nothing of {name}, {spec.path}, is left to train on, in rows of {length:,} tokens. {remedy}."
    return DataError("\n".join([problem, *causes]))
