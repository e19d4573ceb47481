"""The readers' check, before the first step, that their data is shared as the user said."""

from ..ranks.faults import Fault, first_fault
from ..ranks.team import Team
from ..sources.claims import false_claim
from ..sources.protocol import Evidence
from .reader import Reader


def check_sharding(reader: Reader, team: Team) -> Fault | None:
    """Starts the reader. Every reader calls this, and gets the same answer."""
    # A quick look settles it, unless samples hold noise that we can't seed.
    for thorough in (False, True):
        found: tuple[Fault | None, list[Evidence]]
        try:
            reader.start()
            found = None, reader.source.evidence(thorough)
        except Exception as error:
            found = Fault.of(error, team.layout.rank, f"{team.layout.who}, while starting the source"), []
        fault, evidence = team.among_readers(found, lambda a, b: (first_fault(a[0], b[0]), a[1] + b[1]))
        if fault is not None or (problem := false_claim(evidence)) is None:
            return fault
    return Fault(0, problem)
