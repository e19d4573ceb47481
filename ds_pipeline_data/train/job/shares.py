"""How many rows a whole run draws from each of its sources, as far as that is known before any is read."""

import itertools
from fractions import Fraction

from .job import Job


def row_shares(job: Job) -> dict[str, float] | None:
    """Return each source's share of the run's rows, or None if that depends on the length of a factory's source."""
    if not job.config.is_mixture:
        return dict.fromkeys(job.config.data.sources, 1.0)
    proportions = job.proportions
    amounts = dict.fromkeys(job.config.data.sources, Fraction(0))
    if proportions.passes is not None:
        if not proportions.passes.keys() <= job.corpora.keys():
            return None
        amounts |= {name: passes * job.corpora[name].counts["rows"] for name, passes in proportions.passes.items()}
    else:
        assert proportions.weights is not None
        weights: dict[str, Fraction] = {}
        end = (job.config.train.steps or 1) + 1
        changes = [(1, proportions.weights), *(change for change in proportions.changes if change.step < end)]
        for (step, changed), (next_step, _) in itertools.pairwise([*changes, (end, {})]):
            weights |= changed
            total = sum(weights.values())
            for name, weight in weights.items():
                # As a float, or the denominators would grow with every change.
                amounts[name] += Fraction(float(weight / total) * (next_step - step))
    total = sum(amounts.values())
    return {name: float(amount / total) for name, amount in amounts.items()}


def total_rows(job: Job) -> float | None:
    """Return the rows that the run trains on, or None if only epochs of an unknown length limit it."""
    train = job.config.train
    limits: list[float] = [train.steps * train.global_batch_size] if train.steps else []
    if train.epochs:
        passes = job.config.passes or dict.fromkeys(job.config.data.sources, 1.0)
        drawn = {name: count for name, count in passes.items() if count}
        if not drawn.keys() <= job.corpora.keys():
            return None
        limits.append(train.epochs * sum(count * job.corpora[name].counts["rows"] for name, count in drawn.items()))
    return min(limits)
