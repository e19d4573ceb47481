"""Which corpora had, or may have had, other rows under rules that have since been corrected.

A run that began under such rules goes on with today's rows, as `migration/rows.py` describes. Every condition here also
lets a real change of the data pass at that one resume, so each is as narrow as the correction that it stands for.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..migration.rows import ROW_VERSION_1, ROW_VERSION_2, was_taken_for_metadata
from .chat.stop_tokens import has_irregular_turn_ends
from .readers.inputs import Input
from .spec import CorpusSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# These go by a file's byte-order mark themselves.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")


class Corrections(NamedTuple):
    """The names of the earlier rules that bear on one corpus."""

    # Those under which it may have had other rows.
    possible: frozenset[str]
    # Those of them under which it did, even if the next few rows are the same.
    certain: frozenset[str]


def corrections_of(
    spec: CorpusSpec,
    inputs: Sequence[Input],
    tokenizer: PreTrainedTokenizerFast,
    *,
    misread_under: Iterable[str],
    has_untrained: bool,
    may_have_bad: bool,
) -> Corrections:
    """Return the earlier rules under which this corpus had other rows, or may have.

    Args:
        spec: A spec whose columns are named.
        inputs: All of the corpus's inputs.
        tokenizer: The corpus's tokenizer.
        misread_under: The rules in `Entry.misread_under` of any entry that has been read.
        has_untrained: Whether an example is dropped for having nothing to train on.
        may_have_bad: False if it is known that no record is bad.
    """
    certain = set(misread_under)
    if has_untrained:
        certain.add(ROW_VERSION_1)
    if had_other_files(inputs):
        certain |= {ROW_VERSION_1, ROW_VERSION_2}
    may_differ_from_version_2 = [
        # Fewer kinds of record counted as bad, but one with NaN in an optional column did.
        spec.on_bad == "skip" and (may_have_bad or bool(spec.optional_columns)),
        # Quotes that are text were read as quoting.
        spec.quoting == "none",
        # This mask was ignored, and an array's padding was trained on.
        spec.labels == "loss_mask",
        isinstance(spec.pad_token_id, int),
        # The loss ended at another token than generation does, and a folder's template for tools wasn't loaded.
        spec.has_answers and (has_irregular_turn_ends(tokenizer) or isinstance(tokenizer.chat_template, dict)),
        # A byte-order mark overruled it.
        spec.encoding is not None and codecs.lookup(spec.encoding).name not in _MARKED_ENCODINGS,
    ]
    possible = {ROW_VERSION_1, ROW_VERSION_2} if any(may_differ_from_version_2) else {ROW_VERSION_1}
    return Corrections(frozenset(possible | certain), frozenset(certain))


def had_other_files(inputs: Sequence[Input]) -> bool:
    """Return True if a folder's other splits were trained on, or some of its data was taken for metadata."""
    return any(part.has_other_splits or (part.is_of_folder and was_taken_for_metadata(part.name)) for part in inputs)
