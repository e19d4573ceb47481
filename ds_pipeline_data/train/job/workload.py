"""What a run's rows are like, as far as that is known before any is read."""

from ...models import Workload
from .job import Job
from .shares import row_shares


def workload_of(job: Job) -> Workload:
    """Return the run's mean row, from the counts of the prepared corpora. It is the same on every rank."""
    data = job.config.data
    shares = row_shares(job)
    if shares is None:
        return Workload(data.sequence_length)
    positions = 0.0
    trained = 0.0
    for name, share in shares.items():
        if not share:
            continue
        row = _usual_row(job, name)
        if row is None:
            return Workload(data.sequence_length)
        positions += share * row[0]
        trained += share * row[1]
    return Workload(max(1, round(positions)), min(1.0, trained / positions))


def _usual_row(job: Job, name: str) -> tuple[float, float] | None:
    spec = job.source_specs.get(name)
    if spec is not None and spec.how_packed == "concatenate":
        # Near enough for dividing the work, and `plan` then needn't prepare the corpus.
        return job.config.data.sequence_length, job.config.data.sequence_length
    return job.usual_row(name)
