"""Tokenizing a prompt that a model is to answer, as the beginning of an example is tokenized."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import DataError
from ..chat.conversations import parse_messages
from ..chat.template import ChatTemplate
from ..schemas.contents import Text
from .text_tokens import TextEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def prompt_tokens(tokenizer: PreTrainedTokenizerFast, prompt: str | list[Any]) -> list[int]:
    """Return the tokens of text that is to go on, or of messages and the header of the answer that follows them.

    Text that spells a special token becomes that token, as it does for transformers' `generate`.
    """
    if isinstance(prompt, list):
        text = ChatTemplate(tokenizer).render(parse_messages(prompt), prompt=True)
        return list(tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"])
    (example,) = TextEncoder(tokenizer, parse_special_tokens=True).documents([Text(prompt, ends_document=False)])
    if isinstance(example, DataError):
        raise example
    return list(example.tokens.tolist())
