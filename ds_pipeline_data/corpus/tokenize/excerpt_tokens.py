"""The tokens that parts of a document have within the whole of it, without tokenizing the whole.

A token belongs to the part in which it ends. At each cut between two passages, the two margins are tokenized once more
as a text of their own, the seam. Both passages must have the seam's tokens there. Then they agree with each other, and
since the first passage begins where the document does, each in turn is in step with the whole. No passage needs another
to be at hand, so a stream may read any of them alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..readers.passages import MARGIN, Excerpt, Passage
from .bare_tokenizer import BareTokenizer, TokenArray, tokens_before, tokens_of


class _Seam(NamedTuple):
    """The tokens of the text around a cut, and how many of them end before it."""

    tokens: TokenArray
    before: int


class _TokenizedPassage(NamedTuple):
    """A passage's tokens, margins and all."""

    tokens: TokenArray
    # For each position at which one of the excerpts begins or ends, the number of tokens before it.
    counts: dict[int, int]


def excerpt_tokens(tokenizer: BareTokenizer, excerpts: Sequence[Excerpt]) -> list[TokenArray | None]:
    """Return each excerpt's tokens; or None where they depend on text beyond its passage."""
    positions: dict[Passage, set[int]] = {}
    for excerpt in excerpts:
        positions.setdefault(excerpt.passage, set()).update((excerpt.start, excerpt.stop))
    seams = _tokenize_seams(tokenizer, list(positions))
    passages = _tokenize_passages(tokenizer, positions)
    in_step = {passage: _count_margins(passage, tokenized, seams) for passage, tokenized in passages.items()}
    results: list[TokenArray | None] = []
    for passage, start, stop in excerpts:
        tokens, counts = passages[passage]
        results.append(tokens[counts[start] : counts[stop]] if in_step[passage] else None)
    return results


def _tokenize_seams(tokenizer: BareTokenizer, passages: list[Passage]) -> dict[str, _Seam]:
    """Return the passages' seams by their text, without those that may lie inside an added token."""
    distinct = {passage.text[: 2 * MARGIN] for passage in passages if passage.is_cut_before}
    distinct |= {passage.text[-2 * MARGIN :] for passage in passages if passage.is_cut_after}
    for token in tokenizer.added_tokens:
        if len(token) > MARGIN:
            distinct = {text for text in distinct if text[:MARGIN] not in token and text[MARGIN:] not in token}
    texts = list(distinct)
    seams = {}
    for text, encoding in zip(texts, tokenizer.encodings(texts), strict=True):
        before = tokens_before(encoding, MARGIN)
        if encoding.token_to_word(before) == 0:
            tokenizer.note_cut_word()
        seams[text] = _Seam(tokens_of(encoding), before)
    return seams


def _tokenize_passages(
    tokenizer: BareTokenizer, positions: dict[Passage, set[int]]
) -> dict[Passage, _TokenizedPassage]:
    """Tokenize the passages, and count the tokens before each position inside one. Only such need offsets."""
    inner = {passage: sorted(wanted - set(_ends_of(passage))) for passage, wanted in positions.items()}
    undivided = [passage for passage in inner if not inner[passage]]
    divided = [passage for passage in inner if inner[passage]]
    tokenized = {}
    for passage, tokens in zip(undivided, tokenizer.tokens([passage.text for passage in undivided]), strict=True):
        tokenized[passage] = _TokenizedPassage(tokens, {})
    for passage, encoding in zip(divided, tokenizer.encodings([passage.text for passage in divided]), strict=True):
        counts = {position: tokens_before(encoding, position) for position in inner[passage]}
        tokenized[passage] = _TokenizedPassage(tokens_of(encoding), counts)
    return tokenized


def _ends_of(passage: Passage) -> tuple[int, int]:
    """Return where a passage's own text begins and ends, between its margins."""
    return MARGIN * passage.is_cut_before, len(passage.text) - MARGIN * passage.is_cut_after


def _count_margins(passage: Passage, tokenized: _TokenizedPassage, seams: dict[str, _Seam]) -> bool:
    """Fill in the counts for a passage's two ends. Return True if it has its seams' tokens at both."""
    tokens, counts = tokenized
    start, stop = _ends_of(passage)
    counts[start] = 0
    counts[stop] = len(tokens)
    if passage.is_cut_before:
        seam = seams.get(passage.text[: 2 * MARGIN])
        if seam is None:
            return False
        # With the first token after the cut, which both sides must have.
        shared = seam.tokens[: seam.before + 1]
        if not np.array_equal(tokens[: len(shared)], shared):
            return False
        counts[start] = seam.before
    if passage.is_cut_after:
        seam = seams.get(passage.text[-2 * MARGIN :])
        if seam is None:
            return False
        shared = seam.tokens[seam.before :]
        counts[stop] = len(tokens) - len(shared)
        if not np.array_equal(tokens[counts[stop] :], shared):
            return False
    return counts[start] <= counts[stop]
