"""Distinguishing changed data from randomness that can't be seeded, and refusing a resume on changed data.

A batch that differs from its saved digest is read again and again under the same seeds. A field that varies between
those reads is random, and says nothing about the data. A field that differs from its digest and never varies has
changed. Unchanged data without such randomness is never read again.
"""

import itertools
import time
from collections.abc import Callable, Generator
from contextlib import closing

from ..errors import MismatchError
from ..log import log
from .context import ReadContext
from .protocol import Tolerance

# Stands for a whole batch in a set of field numbers.
WHOLE_BATCH = -1

# Noise that fires in a share p of all reads passes for a change if it fired at the save and in none of these reads.
# The chance of that is p * (1 - p) ** 256, which is at most 1 in 700.
_MOST_REREADS = 256
# The minimum applies to data that is slow to read, and to a verdict that only decides the wording of a warning.
_LEAST_REREADS = 8
_REREAD_SECONDS = 10
# The resolution of int(time.time()), which is a common seed.
_CLOCK_TICK_SECONDS = 1.0

# A function that reads the data repeatedly, and yields the fields in which each read differs from the resume's first
# read. It ends at an error. Its argument counts the calls from 1, so that each can start workers under another seed.
Rereads = Callable[[int], Generator[set[int], None, None]]


def has_changed(fields: set[int], rereads: Rereads, tolerance: Tolerance) -> bool:
    """Return True if any of `fields`, which differ from their saved digests, comes out the same in every read."""
    if tolerance is Tolerance.IDENTICAL:
        return True
    would_refuse = tolerance is not Tolerance.SAME_KIND
    stable = set(fields)
    next_tick = (time.time() // _CLOCK_TICK_SECONDS + 1) * _CLOCK_TICK_SECONDS
    deadline = time.monotonic() + (_REREAD_SECONDS if would_refuse else 0)
    with closing(rereads(1)) as reads:
        for count, varying in enumerate(itertools.islice(reads, _MOST_REREADS), 1):
            stable -= varying
            if not stable or (count >= _LEAST_REREADS and time.monotonic() >= deadline):
                break
    if stable and would_refuse:
        time.sleep(min(max(next_tick - time.time(), 0), _CLOCK_TICK_SECONDS))
        # A new call, since workers have read ahead of the clock.
        with closing(rereads(2)) as reads:
            stable -= next(reads, set())
    return bool(stable)


def report_change(place: str, causes: str, context: ReadContext, tolerance: Tolerance) -> None:
    """Raise `MismatchError` for a batch that has changed since the save, or log it if `tolerance` allows the change."""
    problem = f"for {place}, the engine would be given something else than when the state was saved"
    _report(problem, causes, context, tolerance)


def report_other_content(context: ReadContext, tolerance: Tolerance) -> None:
    """Raise or log like `report_change`, for a dataset whose content key isn't the saved one."""
    problem = f"{context.called} has another content key than when the state was saved"
    causes = "Some of its records, its tokenizer or the settings that make its rows are different."
    _report(problem, causes, context, tolerance)


def _report(problem: str, causes: str, context: ReadContext, tolerance: Tolerance) -> None:
    if tolerance is not Tolerance.SAME_KIND:
        raise MismatchError(f"the data has changed: {problem}. {causes} {_remedies('Put that back')}")
    if context.logs:
        log.warning("THE DATA HAS CHANGED: %s. %s The run keeps its position, as on_mismatch asks.", problem, causes)


def report_unreadable(place: str, error: str, context: ReadContext, tolerance: Tolerance) -> None:
    """Raise or log like `report_change`, for a batch that was readable at the save and now fails with `error`."""
    problem = f"{place} could be read when the state was saved, and now can't"
    if tolerance is not Tolerance.SAME_KIND:
        raise MismatchError(
            f"the data may have changed: {problem}. {_remedies('Fix the error below')} The error: {error}"
        )
    if context.logs:
        log.warning(
            "THE DATA MAY HAVE CHANGED: %s. The run keeps its position, as on_mismatch asks. The error: %s",
            problem,
            error,
        )


def report_randomness(place: str, context: ReadContext) -> None:
    """Log that a batch differs from its saved digest only in fields that vary from read to read."""
    if context.logs:
        log.warning(
            "Unseeded randomness: under one seed, some fields of %s differ from read to read. The run keeps "
            "its position, but a change of the data in those fields can't be noticed. Draw from the global "
            "generators, or from one that is made once and kept in an attribute.",
            place,
        )


def _remedies(first: str) -> str:
    return (
        f'{first}, or pass on_mismatch="continue" to keep the position, or on_mismatch="restart" to begin the data '
        "afresh."
    )
