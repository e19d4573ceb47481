"""The readers' check, before the first step, that their data is shared as the user said."""

from ..ranks.faults import Fault, first_fault
from ..ranks.layout import Layout
from ..ranks.team import Team
from ..sources.claims import false_claim
from ..sources.protocol import Evidence
from .reader import Reader

_Findings = tuple[Fault | None, list[Evidence]]


def check_sharding(reader: Reader, team: Team) -> Fault | None:
    """Starts the reader. Every reader calls this, and gets the same answer."""
    # A quick look settles it, unless samples hold noise that we can't seed.
    for thorough in (False, True):
        fault, evidence = team.among_readers(_look(reader, team.layout, thorough), _merged)
        if fault is not None or (problem := false_claim(evidence)) is None:
            return fault
    return Fault(0, str(problem))


def _look(reader: Reader, layout: Layout, thorough: bool) -> _Findings:
    try:
        reader.start()
        return None, reader.source.evidence(thorough)
    except Exception as error:
        return Fault.of(error, layout.rank, f"{layout.who}, while starting the source"), []


def _merged(one: _Findings, other: _Findings) -> _Findings:
    return first_fault(one[0], other[0]), one[1] + other[1]
