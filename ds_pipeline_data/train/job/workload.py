"""What a run's rows are like, as far as that is known before any is read."""

from ...models import Workload
from .job import Job


def workload_of(job: Job) -> Workload:
    """Return the run's mean row, from the counts of the prepared corpora. It is the same on every rank."""
    data = job.config.data
    # All by the sources' weights.
    rows = 0.0
    positions = 0.0
    trained = 0.0
    for name, source in data.sources.items():
        if not source.weight:
            continue
        row = _usual_row(job, name)
        if row is None:
            return Workload(data.sequence_length)
        rows += source.weight
        positions += source.weight * row[0]
        trained += source.weight * row[1]
    return Workload(max(1, round(positions / rows)), min(1.0, trained / positions))


def _usual_row(job: Job, name: str) -> tuple[float, float] | None:
    """Return the positions in a source's mean row, and how many of them are trained on; None if that isn't known."""
    length = job.config.data.sequence_length
    spec = job.source_specs.get(name)
    if spec is None:
        return None
    if spec.how_packed == "concatenate":
        return length, length
    corpus = job.corpora.get(name)
    if corpus is None or corpus.report.trained_tokens is None:
        return None
    counts = corpus.counts
    positions = counts["tokens"] if spec.packing == "none" else counts["slots"]
    return positions / counts["rows"], corpus.report.trained_tokens / counts["rows"]
