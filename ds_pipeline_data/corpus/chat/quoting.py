"""Tokenizing a text in which some spellings of special tokens are those tokens, and others stay text.

A tokenizer can only parse all of them or none. Tokenizing the text in pieces would change the tokens at the seams, so
a copy of the tokenizer parses none, and knows each special token under an alias that no text holds.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ...errors import DataError
from .answers import Span
from .template import any_of

if TYPE_CHECKING:
    from tokenizers import AddedToken, Encoding
    from transformers import PreTrainedTokenizerFast

# Unicode leaves this character to a program's own use, and the last two planes to private use.
_ALIAS_START = "\ufdd0"
_FIRST_PRIVATE_CHARACTER = 0xF0000


def special_tokens(tokenizer: PreTrainedTokenizerFast) -> dict[int, AddedToken]:
    """Return the tokenizer's special tokens by their ids."""
    return {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.special}


class QuotingTokenizer:
    """Tokenizes text in which chosen special tokens stay text. It copies the tokenizer, which may take a second."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        from tokenizers import AddedToken, Tokenizer

        tokens = special_tokens(tokenizer)
        self._aliases: dict[str, str] = {}
        aliased = []
        for number, token in enumerate(tokens.values()):
            # As long as the token, so that offsets hold for the text itself.
            alias = chr(_FIRST_PRIVATE_CHARACTER + number).rjust(len(token.content), _ALIAS_START)
            self._aliases[token.content] = alias
            habits = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
            aliased.append(AddedToken(alias, special=False, **habits))
        self._copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._copy.no_truncation()
        self._copy.no_padding()
        self._copy.add_tokens(aliased)
        self._copy.encode_special_tokens = True
        self._real_ids = {self._copy.token_to_id(self._aliases[token.content]): key for key, token in tokens.items()}
        self._special_token = any_of(self._aliases)
        self._alias = any_of(self._aliases.values())

    def encode(self, text: str, quoted: list[Span]) -> tuple[list[int], Encoding]:
        """Return the token ids of `text`, with the `quoted` spans as plain text, and an encoding for their offsets."""
        if self._alias.search(text):
            raise DataError(f"the text holds {_ALIAS_START!r}, which is no character. Fix or remove the record.")
        pieces = []
        position = 0
        for span in [*quoted, Span(len(text), len(text))]:
            pieces += [
                self._special_token.sub(self._aliased, text[position : span.start]),
                text[span.start : span.stop],
            ]
            position = span.stop
        encoding = self._copy.encode("".join(pieces), add_special_tokens=False)
        return [self._real_ids.get(token, token) for token in encoding.ids], encoding

    def _aliased(self, token: re.Match[str]) -> str:
        return self._aliases[token[0]]
