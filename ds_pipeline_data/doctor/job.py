"""Running a function in every rank's worker, under a time limit, and putting a failure into words."""

import time
from collections.abc import Callable
from typing import Any

from .report import CheckFailed, ranks_in_words
from .roll_call import IF_SLOW, Ranks
from .worker import Outcome, Worker

_POLL_SECONDS = 0.5
# How long a rank's work may go on once another's has failed, in case it has a cause of its own to report.
_GRACE_SECONDS = 3.0
# Causes come before their consequences: a rank that crashes makes others raise, and one that raises leaves them stuck.
_BY_PRIORITY = ("crashed", "fault", "raised", "stuck", "stopped")
_CAUSES_SHOWN = 3
# Importing, training and saving get this many times as long as arriving and connecting.
_WORK_FACTOR = 4


class Job:
    """All present ranks' workers. Every rank calls the same methods in the same order, and gets the same answer.

    Attributes:
        ranks: Who is there.
        patience: The seconds that a rank may take to arrive, or a link to connect.
        work_seconds: Those that a longer piece of work may take.
        is_joined: Whether the present workers have a process group.
    """

    def __init__(self, ranks: Ranks, patience: float, is_verbose: bool) -> None:
        self.ranks = ranks
        self.patience = patience
        self.work_seconds = _WORK_FACTOR * patience
        self.is_joined = False
        self._is_verbose = is_verbose
        self._worker: Worker | None = None

    def run(self, work: Callable[[], Any], seconds: float, remedy: str, *, together: bool = True) -> dict[int, Any]:
        """What `work` returns on each rank.

        Args:
            work: Picklable, with a result that is JSON.
            seconds: The time limit.
            remedy: For a failure that doesn't bring its own.
            together: Whether the ranks' work depends on each other's, so that it is given up when one has failed.

        Raises:
            CheckFailed: If it fails on any rank.
        """
        expected = set(self.ranks.present)
        deadline = time.monotonic() + seconds
        own = self._run_here(work, seconds, together)
        waiting = max(0.0, deadline - time.monotonic()) + self.patience
        outcomes = {rank: Outcome(*sent) for rank, sent in self.ranks.exchange(own, waiting).items()}
        lost = expected - set(outcomes)
        has_failed = any(outcome.kind != "done" for outcome in outcomes.values())
        # A failure may have cut a collective short, after which no process group can be trusted.
        if lost or has_failed:
            self.end_workers()
        if lost:
            raise CheckFailed(
                f"{self.ranks.describe(sorted(lost))} stopped answering.",
                "Look at that host and its output: it has died, is frozen, or is cut off.",
            )
        if has_failed:
            raise self._failure(outcomes, remedy)
        return {rank: outcome.value for rank, outcome in sorted(outcomes.items())}

    def run_alone(self, work: Callable[[], Any], seconds: float) -> None:
        """Try `work` in a new worker, without a word to the other ranks."""
        self.end_workers()
        self._worker = Worker(self._is_verbose)
        self._worker.begin(work)
        self._worker.outcome(seconds)
        self.end_workers()

    def end_workers(self) -> None:
        """The next work gets fresh processes."""
        if self._worker is not None:
            self._worker.end()
        self._worker = None
        self.is_joined = False

    def _run_here(self, work: Callable[[], Any], seconds: float, together: bool) -> Outcome:
        if self._worker is None:
            self._worker = Worker(self._is_verbose)
        self._worker.begin(work)
        deadline = time.monotonic() + seconds
        give_up_at: float | None = None
        while True:
            outcome = self._worker.outcome(_POLL_SECONDS)
            if outcome is not None:
                self.ranks.keep_in_touch(has_failed=outcome.kind != "done")
                return outcome
            if time.monotonic() > deadline:
                return Outcome("stuck", f"still waiting after {seconds:g} s, {self._worker.whereabouts()}.")
            another_has_failed = self.ranks.keep_in_touch()
            if another_has_failed and together and give_up_at is None:
                give_up_at = time.monotonic() + _GRACE_SECONDS
            if give_up_at is not None and time.monotonic() > give_up_at:
                return Outcome("stopped")

    def _failure(self, outcomes: dict[int, Outcome], remedy: str) -> CheckFailed:
        kinds = {outcome.kind for outcome in outcomes.values()}
        kind = next(kind for kind in _BY_PRIORITY if kind in kinds)
        causes = {rank: outcome for rank, outcome in sorted(outcomes.items()) if outcome.kind == kind}
        groups = list(ranks_by_value({rank: outcome.value for rank, outcome in causes.items()}).items())
        lines = [f"{self.ranks.describe(ranks)}: {cause}" for cause, ranks in groups[:_CAUSES_SHOWN]]
        others = [rank for _, ranks in groups[_CAUSES_SHOWN:] for rank in ranks]
        if others:
            lines.append(f"It failed on {ranks_in_words(others)} too.")
        if kind == "fault":
            remedy = next(iter(causes.values())).remedy or remedy
        elif kind == "stuck":
            remedy = f"{remedy} {IF_SLOW}"
        else:
            remedy = f"{remedy} --verbose shows each rank's output."
        return CheckFailed("\n".join(lines), remedy)


def ranks_by_value(values: dict[int, Any]) -> dict[Any, list[int]]:
    """The ranks that have each distinct value."""
    groups: dict[Any, list[int]] = {}
    for rank, value in sorted(values.items()):
        groups.setdefault(value, []).append(rank)
    return groups
