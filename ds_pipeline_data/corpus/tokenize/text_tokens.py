"""Tokenizing plain text, and prompts with their completions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...errors import DataError
from ..readers.passages import LONGEST_PASSAGE, MARGIN, Excerpt, Passage, excerpts_of
from ..schemas.contents import Pair, Text
from .bare_tokenizer import BareTokenizer, TokenArray, tokens_before, tokens_of
from .examples import Example
from .excerpt_tokens import excerpt_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# A record with more characters is tokenized in passages of this length, which bounds the memory and uses all cores.
_LONG_RECORD = 2**15
_NO_TOKENS = np.zeros(0, np.int32)


class TextEncoder:
    """Gives each document, or prompt and completion, the tokens of its whole text between a start and an end token.

    Its methods give an example for each content, or the error that stands in its place.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, parse_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._parse_special_tokens = parse_special_tokens
        start, end = _start_and_end(tokenizer)
        self._start = np.array(start, np.int32)
        self._end = np.array(end, np.int32)
        self._start_text = "".join(tokenizer.convert_ids_to_tokens(start))
        self._end_texts = ("".join(tokenizer.convert_ids_to_tokens(end)), str(tokenizer.eos_token))

    @cached_property
    def _bare(self) -> BareTokenizer:
        # It takes a while to make, and a corpus of conversations never needs it.
        return BareTokenizer(self._tokenizer, self._parse_special_tokens)

    def documents(self, texts: list[Text]) -> list[Example | DataError]:
        """Encode documents, all of whose tokens are trained on. Only a long one's outer pieces get special tokens."""
        excerpts = [text.excerpt for text in texts if text.excerpt is not None]
        of_pieces = iter(excerpt_tokens(self._bare, excerpts))
        of_short = self._bare.tokens([text.text for text in texts if text.excerpt is None and _is_short(text.text)])
        examples: list[Example | DataError] = []
        for text in texts:
            # A special token at either end of a document may lie across two pieces.
            around = text.text
            if text.excerpt is not None:
                around = text.excerpt.passage.text
                tokens = next(of_pieces)
            elif _is_short(text.text):
                tokens = next(of_short)
            else:
                tokens, _ = self._tokenize_long(text.text, 0)
            if tokens is None:
                examples.append(_out_of_step_error())
                continue
            start = self._start_for(around) if text.begins_document else _NO_TOKENS
            end = self._end_for(around) if text.ends_document else _NO_TOKENS
            examples.append(Example(np.concatenate([start, tokens, end])))
        return examples

    def pairs(self, pairs: list[Pair]) -> list[Example | DataError]:
        """Encode pairs. The end token is trained on, and each token that has any of the completion in it."""
        texts = [pair.prompt + pair.completion for pair in pairs]
        of_short = self._bare.encodings([text for text in texts if _is_short(text)])
        examples: list[Example | DataError] = []
        tokens: TokenArray | None
        for pair, text in zip(pairs, texts, strict=True):
            if _is_short(text):
                encoding = next(of_short)
                tokens = tokens_of(encoding)
                of_prompt = tokens_before(encoding, len(pair.prompt))
            else:
                tokens, of_prompt = self._tokenize_long(text, len(pair.prompt))
            if tokens is None:
                examples.append(_out_of_step_error())
                continue
            start = self._start_for(text)
            tokens = np.concatenate([start, tokens, self._end_for(text)])
            targets = np.zeros(len(tokens), np.bool_)
            targets[len(start) + of_prompt :] = True
            examples.append(Example(tokens, targets))
        return examples

    def _start_for(self, text: str) -> TokenArray:
        """Return the tokens to put before a document that begins with `text`, unless it has them already."""
        if self._parse_special_tokens and text.lstrip().startswith(self._start_text):
            return _NO_TOKENS
        return self._start

    def _end_for(self, text: str) -> TokenArray:
        """Return the tokens to put after a document that ends with `text`, unless it has them already."""
        # Chat templates put a line break after the end token.
        if self._parse_special_tokens and text.rstrip().endswith(self._end_texts):
            return _NO_TOKENS
        return self._end

    def _tokenize_long(self, text: str, position: int) -> tuple[TokenArray | None, int]:
        """Return a long record's tokens, or None if they can't be had; and how many end at or before `position`."""
        tokens, before = self._joined(excerpts_of(text, _LONG_RECORD), position)
        if tokens is None and len(text) <= 2 * LONGEST_PASSAGE:
            return self._joined([Excerpt(Passage(text), 0, len(text))], position)
        return tokens, before

    def _joined(self, excerpts: list[Excerpt], position: int) -> tuple[TokenArray | None, int]:
        before, after = _divided(excerpts, position)
        found = excerpt_tokens(self._bare, before + after)
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            return None, 0
        return np.concatenate(parts), sum(len(part) for part in parts[: len(before)])


def _start_and_end(tokenizer: PreTrainedTokenizerFast) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before and after a text, with the end token added if need be."""
    # Many tokenizers name a beginning token that their model never saw used, so see what this one does.
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens = encoded["input_ids"]
    is_added = encoded["special_tokens_mask"]
    start = tokens[: _leading(is_added)]
    end = tokens[max(len(start), len(tokens) - _leading(reversed(is_added))) :]
    if tokenizer.eos_token_id not in end:
        end.append(tokenizer.eos_token_id)
    return start, end


def _leading(flags: Iterable[int]) -> int:
    return len(list(itertools.takewhile(bool, flags)))


def _is_short(text: str) -> bool:
    return len(text) <= _LONG_RECORD


def _divided(excerpts: list[Excerpt], position: int) -> tuple[list[Excerpt], list[Excerpt]]:
    """Divide consecutive excerpts into those before and those after a position in their text. One may become two."""
    before = []
    after = []
    remaining = position
    for passage, start, stop in excerpts:
        middle = min(start + remaining, stop)
        remaining -= middle - start
        if start < middle:
            before.append(Excerpt(passage, start, middle))
        if middle < stop:
            after.append(Excerpt(passage, middle, stop))
    return before, after


def _out_of_step_error() -> DataError:
    return DataError(
        "this text is too long to tokenize at once, and in parts it would get other tokens. That comes of a run of "
        f"over {LONGEST_PASSAGE:,} repeating characters, digits or spaces, or of a token of over {MARGIN} characters. "
        "Shorten the run, or make shorter documents, as `documents: line` does of a text file."
    )
