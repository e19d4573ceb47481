"""Runs that a release began on a corpus whose rows have since been corrected.

The releases stored no content key, only the *row version*, which names the rules that turned records into rows. So
whether such a run's rows are still the same shows only in their number and in the digests of the next few. If they
differ, and `corpus/corrections.py` says that a corrected rule can explain it, the run goes on with today's rows.
Where it says that the rows were wrong for certain, the run is told so even if those few are the same.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..log import log

# The rules of release 29c6cda, and those of release 2c519e0.
ROW_VERSION_1 = "row version 1"
ROW_VERSION_2 = "row version 2"

# The names that release 2c519e0 left out of a folder, in any letter case, some of which are data today.
_METADATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([._-][\w-]+)?(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|index|stats|config)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|vocab)\.json|merges\.txt|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)


def rules_of(source: Mapping[str, Any]) -> str:
    """Return the rules that made the rows of a dataset or stream, given its state in format 1."""
    # It lists one version for each corpus that the source holds, unless it is from before there were two versions.
    return ROW_VERSION_2 if set(source.get("row_versions", ())) == {2} else ROW_VERSION_1


def was_taken_for_metadata(path: str) -> bool:
    """Return True if release 2c519e0 left out a folder's file that is read today, given its path or URL."""
    return bool(_METADATA.fullmatch(path.rpartition("/")[2]))


def was_context_in_version_2(answer: Mapping[str, Any]) -> bool:
    """Return True if an assistant's message has a switch by which release 2c519e0 left it out of the loss."""
    has_no_weight = any(answer.get(key) == 0 for key in ("weight", "loss_mask"))
    return has_no_weight or any(answer.get(key) is False for key in ("train", "training", "loss"))


def warn_of_corrected_rows(sources: Collection[str]) -> None:
    """Log the one warning of a resume that has moved these sources to corrected rows."""
    log.warning(
        "Corrected rows: this run began under an earlier release, whose rules for making rows had faults. Today's "
        "rules give other rows for %s. The run goes on with those, from the same share of the same epoch, so in this "
        "epoch some records may come twice and others not at all. If you have changed the data too, that can't be "
        "told apart.",
        " and ".join(sorted(sources)),
    )
