"""Runs that a release began on a corpus whose rows have since been corrected.

The releases stored no content key, only the *row version*, which names the rules that turned records into rows. So
whether such a run's rows are still the same shows only in their number and in the digests of the next few. If they
differ, and `corpus/corrections.py` says that a corrected rule can explain it, the run goes on with today's rows.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ..log import log

# The rules of release 29c6cda, and those of release 2c519e0.
ROW_VERSION_1 = "row version 1"
ROW_VERSION_2 = "row version 2"


def rules_of(source: Mapping[str, Any]) -> str:
    """Return the rules that made the rows of a dataset or stream, given its state in format 1."""
    # It lists one version for each corpus that the source holds, unless it is from before there were two versions.
    return ROW_VERSION_2 if set(source.get("row_versions", ())) == {2} else ROW_VERSION_1


def warn_of_corrected_rows(sources: Collection[str]) -> None:
    """Log the one warning of a resume that has moved these sources to corrected rows."""
    log.warning(
        "Corrected rows: this run began under an earlier release, whose rules for making rows had faults. Today's "
        "rules give other rows for %s. The run goes on with those, from the same share of the same epoch, so in this "
        "epoch some records may come twice and others not at all. If you have changed the data too, that can't be "
        "told apart.",
        " and ".join(sorted(sources)),
    )
