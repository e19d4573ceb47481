"""Telling a run that is on row version 1 whether the newest version would give it other rows."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DataError
from ..log import log
from .entries import windows
from .examples import Example
from .inputs import Input
from .notices import is_first_rank
from .omissions import Omissions
from .row_rules import rules_for
from .spec import ROW_VERSION, CorpusSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Comparing all of a corpus would take as long as preparing it twice.
_COMPARED_BYTES = 2**20


def tell_of_corrected_rows(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, length: int
) -> None:
    """Log a warning if the corpus's beginning, or a token file's documents, differ under the newest row version."""
    place = _first_correction(inputs, spec, tokenizer, length) if is_first_rank() else None
    if place is not None:
        log.warning(
            "CORRECTED ROWS EXIST for %s, first at %s. It is read under row version 1, whose rows a run that began "
            "on them keeps. To change over, set its `row_version` to %d and resume once with on_mismatch set to "
            "restart, which begins the data afresh.",
            spec.path,
            place,
            ROW_VERSION,
        )


def needs_no_correction(inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, length: int) -> bool:
    """Whether the newest row version can be relied on to give the same rows as `spec`, which has version 1."""
    if _first_correction(inputs, spec, tokenizer, length) is not None:
        return False
    # Whole documents differ only through the tokenizer, which shows at once. But any one answer, cut in a text file,
    # or special token may have a fault of its own.
    if not (spec.has_answers or spec.parse_special_tokens or any(part.format == "text" for part in inputs)):
        return True
    entries = rules_for(spec, tokenizer).entries(inputs[0].records(spec), Omissions(skips_bad=False))
    return len(inputs) == 1 and len(list(itertools.islice(windows(entries, _COMPARED_BYTES), 2))) == 1


def _first_correction(
    inputs: list[Input], spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast, length: int
) -> str | None:
    first = inputs[0]
    if first.is_tokenized:
        differing = (
            part for part in inputs if part.open_tokens(1).documents != part.open_tokens(ROW_VERSION).documents
        )
        return next((str(part.files[0]) for part in differing), None)
    before = _first_examples(first, spec, tokenizer)
    try:
        now = dict(_first_examples(first, replace(spec, row_version=ROW_VERSION), tokenizer))
    except DataError as error:
        return f"a record that is now refused ({error})"
    for place, example in before:
        is_dropped = example.targets is not None and not example.truncated(length).trained_tokens
        if is_dropped or (place in now and not _are_alike(example, now[place])):
            return place[0]
    return None


def _first_examples(
    part: Input, spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast
) -> list[tuple[tuple[str, int], Example]]:
    """Each with its place and its number, since one line may hold several."""
    rules = rules_for(spec, tokenizer)
    omissions = Omissions(skips_bad=False)
    window = next(windows(rules.entries(part.records(spec), omissions), _COMPARED_BYTES), [])
    places = zip((entry.location for entry in window), itertools.count())
    return list(zip(places, rules.encode(window, omissions), strict=True))


def _are_alike(one: Example, other: Example) -> bool:
    if not np.array_equal(one.tokens, other.tokens):
        return False
    return one.targets is None or other.targets is None or np.array_equal(one.targets[1:], other.targets[1:])
