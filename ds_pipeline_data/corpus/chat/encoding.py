"""The tokens of conversations, and which of them the assistant would generate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import DataError
from ..contents import Conversation
from ..examples import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class ChatEncoder:
    """Making one raises `DataError` if the tokenizer has no chat template, or one that is of no use."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, parse_special_tokens: bool) -> None:
        from ..spec import CorpusSpec
        from ..version_1.examples import ExampleEncoder

        self._encoder = ExampleEncoder(CorpusSpec(messages="m", parse_special_tokens=parse_special_tokens), tokenizer)

    def encode(self, conversations: list[Conversation]) -> list[Example | DataError]:
        """An example for each conversation, or the error that stands in its place."""
        from ..entries import Entry
        from ..version_1.entries import Values

        return list(
            self._encoder.encode([Entry(Values([c.messages], True, True), 0, False, "") for c in conversations])
        )
