"""`prepare`: filling the cache with a config's data, and saying what came of each corpus."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

from ..corpus import Corpus, CorpusSpec
from ..train.config import load_config
from ..train.job import Job
from .output import Report, table

_HEADINGS = ("source", "share", "packing", "tokens", "rows", "held out", "truncated", "padding")


@dataclass(frozen=True)
class _CorpusSummary:
    """One training source or evaluation set, as the report shows it."""

    name: str
    spec: CorpusSpec
    # None if it is streamed, and so has nothing to count yet.
    corpus: Corpus | None
    # Of the micro-batches. None for an evaluation set.
    share: float | None

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"share": self.share, "packing": self.spec.how_packed}
        if self.corpus is not None:
            facts.update(self.corpus.counts)
            facts["padding"] = 1 - self.corpus.fill
            facts["validation_rows"] = _validation_rows(self.corpus)
        facts["streaming"] = self.spec.streaming
        return facts

    def cells(self) -> list[object]:
        """One for each of `_HEADINGS`."""
        facts = self.facts()
        share = "eval" if self.share is None else f"{self.share:.1%}"
        counts = [facts.get(name) for name in ("tokens", "rows", "validation_rows", "truncated")]
        padding = "streamed" if self.corpus is None else f"{facts['padding']:.1%}"
        return [self.name, share, self.spec.how_packed, *counts, padding]


def _validation_rows(corpus: Corpus) -> int:
    if corpus.validation is None:
        return 0
    assert isinstance(corpus.validation, Sized)
    return len(corpus.validation)


def prepare(path: str, overrides: Sequence[str]) -> Report:
    """Tokenize and pack the data of the config at `path`, so that a job can start at once."""
    return summarise_corpora(Job(load_config(path, overrides)))


def summarise_corpora(job: Job) -> Report:
    """Each source's and evaluation set's share, size and padding. Those that the cache lacks are prepared for it."""
    config = job.config
    total_weight = sum(spec.weight for spec in config.data.sources.values())
    sources = [
        _CorpusSummary(name, spec, job.corpora.get(name), share=spec.weight / total_weight)
        for name, spec in config.data.sources.items()
    ]
    evaluation_sets = [
        _CorpusSummary(name, spec, job.evaluation_corpora.get(name), share=None)
        for name, spec in config.eval.sets.items()
    ]
    facts = {
        "sources": {summary.name: summary.facts() for summary in sources},
        "evaluation_sets": {summary.name: summary.facts() for summary in evaluation_sets},
    }
    rows = [summary.cells() for summary in sources + evaluation_sets]
    return Report(facts, [table(f"Rows of {config.data.sequence_length} tokens", _HEADINGS, rows)])
