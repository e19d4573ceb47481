"""From a corpus's records to examples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataError
from ..chat.encoding import ChatEncoder
from ..omissions import Omissions
from ..readers.record import Record
from ..schemas.contents import Conversation, Pair, Preference, Text, Tokens
from ..schemas.entries import Entry, entries
from ..schemas.preferences import content_reader
from ..schemas.token_values import for_each_token
from ..spec import CorpusSpec
from .examples import Example
from .preference_tokens import paired
from .text_tokens import TextEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_NO_EXAMPLE = Example(np.zeros(0, np.int32), np.zeros(0, np.bool_))
_NO_PAIR = _NO_EXAMPLE._replace(rejected=_NO_EXAMPLE)


class RecordEncoder:
    """Turns one corpus's records into examples. The spec's columns must be named.

    An example's tokens are those of its whole text, and its loss is on all that the model would generate.
    """

    def __init__(self, spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._contents = content_reader(spec, bool(tokenizer.chat_template), len(tokenizer))
        self._text_encoder = TextEncoder(tokenizer, bool(spec.parse_special_tokens))
        if spec.messages is not None:
            # So that a template which is missing or unfit is refused before anything is read.
            _ = self._chat_encoder

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, bool(self._spec.parse_special_tokens))

    def entries(self, records: Iterable[Record], omissions: Omissions) -> Iterator[Entry]:
        """Yield an entry for each record that is neither bad nor blank."""
        return entries(records, self._contents, self._spec.validation, omissions)

    def encode(self, window: list[Entry], omissions: Omissions) -> list[Example]:
        """Return an example for each entry. One that turns out to be bad, and may be skipped, is empty."""
        examples = []
        for entry, result in zip(window, self._encode_all([entry.content for entry in window]), strict=True):
            if entry.numbers is not None and not isinstance(result, DataError):
                result = self._with_values(result, entry.numbers)
            if isinstance(result, DataError):
                omissions.found_bad(entry.location, str(result))
                result = _NO_PAIR if self._spec.is_paired else _NO_EXAMPLE
            examples.append(result)
        return examples

    def _with_values(self, example: Example, numbers: dict[str, Any]) -> Example | DataError:
        of_token = self._contents.value_type
        assert of_token is not None
        try:
            first, *others = (
                half._replace(values=for_each_token(numbers, of_token, len(half.tokens))) for half in example.halves
            )
        except DataError as error:
            return error
        return first._replace(rejected=next(iter(others), None))

    def _encode_all(self, contents: list[Any]) -> list[Example | DataError]:
        # Those of one kind go to the tokenizer together, which spreads them over all cores.
        by_kind: dict[type, list[Any]] = {}
        for content in contents:
            by_kind.setdefault(type(content), []).append(content)
        results = {kind: iter(self._encode_alike(kind, alike)) for kind, alike in by_kind.items()}
        return [next(results[type(content)]) for content in contents]

    def _encode_alike(self, kind: type, contents: list[Any]) -> Iterable[Example | DataError]:
        if kind is Text:
            return self._text_encoder.documents(contents)
        if kind is Pair:
            return self._text_encoder.pairs(contents)
        if kind is Conversation:
            return self._chat_encoder.encode(contents)
        if kind is Preference:
            halves = iter(self._encode_all([half for pair in contents for half in (pair.chosen, pair.rejected)]))
            return [paired(next(halves), next(halves), isinstance(pair.chosen, Pair)) for pair in contents]
        assert kind is Tokens
        return [Example(content.tokens, content.targets) for content in contents]
