"""Where a long text may be divided before it is tokenized, as far as that can be told without the tokenizer.

A cut changes the tokens near it, and a tokenizer is back in step a few tokens later. So a part of a text is tokenized
with a margin on either side, whose tokens are thrown away. Only within a run does it stay out of step: whether the
1,000th dash begins a token depends on where the first one is. A run is therefore kept in one part.
"""

import unicodedata
from typing import NamedTuple

# In characters, like all lengths here.
MARGIN = 128
# A passage is tokenized in one call, which takes some hundred bytes of memory for each character. At this length it
# ends even inside a run, and the tokenizer is left to show whether that did any harm.
LONGEST_PASSAGE = 2**20
_RUN_SAMPLE = MARGIN // 2
# Unicode's letters, punctuation and symbols. The rest are digits, which tokenizers group from the left; and spaces,
# marks and control characters, which they strip, collapse and reorder.
_PLAIN_CATEGORIES = "LPS"


class Passage(NamedTuple):
    """A part of a document that can be tokenized by itself."""

    # With a margin at each end at which it is cut.
    text: str
    is_cut_before: bool = False
    is_cut_after: bool = False


class Excerpt(NamedTuple):
    """The characters of a passage's text from `start` to `stop`, which aren't in its margins."""

    passage: Passage
    start: int
    stop: int


def may_cut(text: str, position: int, passage_length: int) -> bool:
    """Return True if a passage that has `passage_length` characters so far is to end at `position` of `text`."""
    if not MARGIN <= position <= len(text) - MARGIN:
        return False
    if passage_length >= LONGEST_PASSAGE:
        return True
    # A run that begins and ends within the margins is seen whole from both sides.
    far_before = text[position - MARGIN : position - MARGIN + _RUN_SAMPLE]
    far_after = text[position + MARGIN - _RUN_SAMPLE : position + MARGIN]
    return not (_is_run(far_before) or _is_run(far_after))


def _is_run(sample: str) -> bool:
    repeats_itself = sample[: len(sample) // 2] in sample[1:]
    return repeats_itself or not any(unicodedata.category(character)[0] in _PLAIN_CATEGORIES for character in sample)


def excerpt_of(text: str, start: int, stop: int) -> Excerpt:
    """Return a range of `text` as a passage. Each of its ends must be the text's, or one that `may_cut` allows."""
    is_cut_before = start > 0
    is_cut_after = stop < len(text)
    first = start - MARGIN if is_cut_before else 0
    passage = Passage(text[first : stop + MARGIN], is_cut_before, is_cut_after)
    return Excerpt(passage, start - first, stop - first)


def excerpts_of(text: str, length: int) -> list[Excerpt]:
    """Split `text` into passages of `length` characters, or of a multiple where a run is in the way."""
    excerpts = []
    start = 0
    for position in range(length, len(text), length):
        if may_cut(text, position, position - start):
            excerpts.append(excerpt_of(text, start, position))
            start = position
    excerpts.append(excerpt_of(text, start, len(text)))
    return excerpts
