"""What a run's rows are like, as far as that is known before any is read."""

from dataclasses import replace

from ...models import Workload
from ..objectives.causal_lm import is_cross_entropy
from .job import Job
from .shares import row_shares


def workload_of(job: Job) -> Workload:
    """Return the run's mean row, from the counts of the prepared corpora. It is the same on every rank."""
    full_rows = workload_at(job, job.config.data.sequence_length)
    shares = row_shares(job)
    if shares is None:
        return full_rows
    positions = 0.0
    trained = 0.0
    for name, share in shares.items():
        if not share:
            continue
        row = _usual_row(job, name)
        if row is None:
            return full_rows
        positions += share * row[0]
        trained += share * row[1]
    length = max(1, round(positions / (2 if full_rows.pairs else 1)))
    return replace(full_rows, row_length=length, trained_share=min(1.0, trained / positions))


def workload_at(job: Job, row_length: int) -> Workload:
    """Return what the run's objective makes of rows of this length. No data is read."""
    objective = job.objective
    by_token = not is_cross_entropy(objective)
    return Workload(row_length, pairs=objective.pairs, by_token=by_token, reference_pass=job.has_reference_pass)


def _usual_row(job: Job, name: str) -> tuple[float, float] | None:
    spec = job.source_specs.get(name)
    if spec is not None and spec.how_packed == "concatenate":
        # Near enough for dividing the work, and `plan` then needn't prepare the corpus.
        return job.config.data.sequence_length, job.config.data.sequence_length
    return job.usual_row(name)
