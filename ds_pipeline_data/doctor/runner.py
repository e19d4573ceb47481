"""Running a function on every rank under a deadline, and putting a failure into words."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..deadline import within
from ..distributed.faults import LostContactError
from ..distributed.init.rank_names import ranks_in_words
from ..distributed.init.rendezvous import MARGIN_SECONDS
from ..errors import DataError
from .ranks import IF_SLOW, Ranks, ranks_by_value
from .report import CheckFailed

STDERR = 2
_POLL_SECONDS = 0.05
# How long a rank's work may go on once another's has failed, in case it has a cause of its own to report.
_GRACE_SECONDS = 10.0
# Causes come before their consequences: a rank that raises leaves the others waiting, or closes its links.
_BY_PRIORITY = ("fault", "raised", "disconnected", "stuck", "abandoned")
_CAUSES_SHOWN = 3
_LONGEST_ERROR = 600
# Importing, training and saving get this many times as long as arriving and connecting.
_WORK_FACTOR = 4


class _Outcome(NamedTuple):
    """How one rank's work ended.

    Attributes:
        kind: It is "done"; has found a "fault"; has "raised" something unforeseen; was "disconnected" from another
            rank; is "stuck" at its deadline; or was "abandoned" because another rank's work had failed.
        value: What it returned if it is done, and otherwise what went wrong, in words.
        remedy: What to do about a fault, if the fault says so.
    """

    kind: Literal["done", "fault", "raised", "disconnected", "stuck", "abandoned"]
    value: Any = None
    remedy: str | None = None


class WorkHung(CheckFailed):
    """The work is still running on some rank, so a process group that it uses can't be used again."""


class _WorkThread(threading.Thread):
    """Runs one function. It is left behind if it hangs.

    Attributes:
        outcome: How the function ended, or None while it runs.
    """

    def __init__(self, work: Callable[[], Any], is_verbose: bool) -> None:
        super().__init__(name="check", daemon=True)
        self.outcome: _Outcome | None = None
        self._work = work
        self._is_verbose = is_verbose

    def run(self) -> None:
        try:
            self.outcome = _Outcome("done", self._work())
        except CheckFailed as failure:
            self.outcome = _Outcome("fault", failure.detail, failure.remedy)
        except BaseException as error:
            if self._is_verbose:
                traceback.print_exc()
            if isinstance(error, DataError):
                self.outcome = _Outcome("disconnected" if isinstance(error, LostContactError) else "fault", str(error))
            else:
                message = str(error).partition("\nException raised from")[0]
                self.outcome = _Outcome("raised", f"{type(error).__name__}: {message[:_LONGEST_ERROR]}")


class Runner:
    """Runs the checks' work. Every rank calls the same methods in the same order, and gets the same answer.

    Attributes:
        ranks: The ranks that take part.
        timeout: The seconds that a rank may take to arrive, or a link to connect.
        work_seconds: The seconds that a longer piece of work may take.
        check_name: The check that the work belongs to, for messages.
    """

    def __init__(self, ranks: Ranks, is_verbose: bool) -> None:
        self.ranks = ranks
        self.timeout = ranks.timeout
        self.work_seconds = _WORK_FACTOR * ranks.timeout
        self.check_name = ""
        self._is_verbose = is_verbose
        self._thread: _WorkThread | None = None

    def run(self, work: Callable[[], Any], remedy: str, seconds: float | None = None) -> dict[int, Any]:
        """Return what `work` returns on each rank, by rank. Once it has failed on one, the others soon give it up.

        Args:
            work: A function whose result is JSON.
            remedy: The remedy for a failure that doesn't bring its own.
            seconds: Its deadline, if that isn't `timeout`.

        Raises:
            CheckFailed: If it fails on any rank.
        """
        expected = set(self.ranks.present)
        own = self._run_here(work, seconds or self.timeout)
        outcomes = {rank: _Outcome(*sent) for rank, sent in self.ranks.exchange(own).items()}
        lost = expected - set(outcomes)
        if lost:
            raise CheckFailed(
                f"{self.ranks.describe(sorted(lost))} stopped answering.",
                "Look at that host and its output: it has died, is frozen, or is cut off.",
            )
        if any(outcome.kind != "done" for outcome in outcomes.values()):
            raise self._failure(outcomes, remedy)
        return {rank: outcome.value for rank, outcome in outcomes.items()}

    def wait_for_work(self, seconds: float) -> None:
        """Give the latest work that long to end, if it is still running."""
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(seconds)

    def _run_here(self, work: Callable[[], Any], seconds: float) -> _Outcome:
        thread = self._thread = _WorkThread(work, self._is_verbose)
        limit = seconds + self.timeout + MARGIN_SECONDS
        # For work that hangs with the GIL held. It ends the process, after a stack that has the check's name.
        faulthandler.dump_traceback_later(limit + MARGIN_SECONDS, exit=True, file=STDERR)
        try:
            thread.start()
            with self.ranks.using_store():
                is_given_up = within(limit, lambda: self._wait_for_all(thread, seconds))
        finally:
            faulthandler.cancel_dump_traceback_later()
        if thread.outcome is not None:
            return thread.outcome
        if is_given_up:
            return _Outcome("abandoned")
        stuck = f"still waiting after {seconds:g} s"
        rank = self.ranks.launch.rank
        print(f"Rank {rank} is {stuck} in the check {self.check_name!r}:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(STDERR)
        return _Outcome("stuck", f"{stuck}. The standard error there shows where.")

    def _wait_for_all(self, thread: _WorkThread, seconds: float) -> bool:
        """Wait until every rank's work has ended, or its time is up. Return True if a failure cut the wait short."""
        store = self.ranks.rendezvous.store
        key = self.ranks.new_key()
        deadline = time.monotonic() + seconds
        give_up_at = deadline
        has_reported = False
        while time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)
            if thread.outcome is not None and not has_reported:
                store.add(f"{key}/failed", int(thread.outcome.kind != "done"))
                store.add(f"{key}/ended", 1)
                has_reported = True
            if store.add(f"{key}/ended", 0) == len(self.ranks.present):
                return False
            if store.add(f"{key}/failed", 0):
                give_up_at = min(give_up_at, time.monotonic() + _GRACE_SECONDS)
        return give_up_at < deadline

    def _failure(self, outcomes: dict[int, _Outcome], remedy: str) -> CheckFailed:
        """Return the error that names the likeliest cause among the ranks' outcomes."""
        kinds = {outcome.kind for outcome in outcomes.values()}
        kind = next(kind for kind in _BY_PRIORITY if kind in kinds)
        causes = {rank: outcome for rank, outcome in outcomes.items() if outcome.kind == kind}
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
        error_type = WorkHung if kinds & {"stuck", "abandoned"} else CheckFailed
        return error_type("\n".join(lines), remedy)
