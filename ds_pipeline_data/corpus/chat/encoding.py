"""Tokenizing conversations, with a loss mask on the tokens that the assistant generates."""

from __future__ import annotations

import bisect
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...errors import DataError
from ..notices import log
from ..schemas.contents import Conversation
from ..tokenize.examples import Example
from .answers import Span
from .quoting import QuotingTokenizer, special_tokens
from .rendering import ChatRenderer, RenderedChat
from .template import FIXED_DATE, ChatTemplate, any_of

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerFast


class ChatEncoder:
    """Turns conversations into examples. Raises `DataError` if the tokenizer has no usable chat template.

    An example's tokens are those of `apply_chat_template` for the whole conversation, followed by the stop token if
    the template writes none after the last answer. A warning says once if the template leaves out earlier reasoning.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, parse_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._stripping_tokens = {number for number, token in tokenizer.added_tokens_decoder.items() if token.rstrip}
        quoted = [] if parse_special_tokens else [token.content for token in special_tokens(tokenizer).values()]
        self._quoted_token = any_of(quoted)
        self._plain_renderer = ChatRenderer(ChatTemplate(tokenizer), self._quoted_token)
        self._said: set[str] = set()

    @cached_property
    def _tool_renderer(self) -> ChatRenderer:
        if not isinstance(self._tokenizer.chat_template, dict):
            return self._plain_renderer
        return ChatRenderer(ChatTemplate(self._tokenizer, with_tools=True), self._quoted_token)

    @cached_property
    def _quoting_tokenizer(self) -> QuotingTokenizer:
        return QuotingTokenizer(self._tokenizer)

    def encode(self, conversations: list[Conversation]) -> list[Example | DataError]:
        """Return an example for each conversation, or the error that refuses it."""
        chats = [self._render(conversation) for conversation in conversations]
        ordinary = [chat.text for chat in chats if isinstance(chat, RenderedChat) and not chat.quoted]
        tokenized = iter(self._tokenize(ordinary))
        results: list[Example | DataError] = []
        for chat in chats:
            if isinstance(chat, DataError):
                results.append(chat)
            elif chat.quoted:
                results.append(self._example_with_quotes(chat))
            else:
                results.append(self._example(chat, *next(tokenized)))
        return results

    def _render(self, conversation: Conversation) -> RenderedChat | DataError:
        try:
            renderer = self._tool_renderer if conversation.tools else self._plain_renderer
            chat = renderer.render(conversation)
            # One text that the tokenizer can't take would fail its whole batch.
            chat.text.encode()
        except DataError as error:
            return error
        except UnicodeEncodeError:
            return DataError("the text has half of a \\u surrogate pair. Fix or remove the record.")
        except RecursionError:
            return DataError("a message is nested too deeply. Fix or remove the record.")
        self._tell_about(chat, renderer)
        return chat

    def _tell_about(self, chat: RenderedChat, renderer: ChatRenderer) -> None:
        if chat.drops_reasoning:
            self._warn_once(
                "The chat template leaves out the reasoning of earlier turns, so that isn't trained on. To train on "
                "it, make a record that ends with each such turn, with a weight of 0 on the answers before it; or give "
                "a data.chat_template that keeps it."
            )
        if renderer.template.prints_date:
            self._warn_once(
                f"The chat template asks for today's date, and is given {FIXED_DATE:%Y-%m-%d}, so that rows are the "
                "same on any day. For another date, write it into data.chat_template."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def _tokenize(self, texts: list[str]) -> list[tuple[list[int], Encoding]]:
        """Return each text's token ids and encoding. They are tokenized in one batch, which uses all cores."""
        if not texts:
            return []
        # With `verbose` it would warn of texts longer than the model's context, which are cut later.
        batch = self._tokenizer(
            texts, add_special_tokens=False, split_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return list(zip(batch["input_ids"], batch.encodings, strict=True))

    def _example_with_quotes(self, chat: RenderedChat) -> Example | DataError:
        try:
            return self._example(chat, *self._quoting_tokenizer.encode(chat.text, chat.quoted))
        except DataError as error:
            return error

    def _example(self, chat: RenderedChat, tokens: list[int], encoding: Encoding) -> Example:
        targets = np.zeros(len(tokens), np.bool_)
        for answer in chat.answers:
            targets[self._tokens_of(answer, tokens, encoding)] = True
        return Example(np.array(tokens, np.int32), targets)

    def _tokens_of(self, answer: Span, tokens: list[int], encoding: Encoding) -> slice:
        """Return the slice of tokens that overlap an answer. The first may begin with the header's last space."""
        positions = range(len(tokens))
        first = bisect.bisect_right(positions, answer.start, key=lambda token: _characters(encoding, token).stop)
        stop = bisect.bisect_left(positions, answer.stop, key=lambda token: _characters(encoding, token).start)
        # A header's marker may swallow the white space after it, as Phi-3's does, and is a header all the same.
        if (
            first < stop
            and tokens[first] in self._stripping_tokens
            and _characters(encoding, first).start < answer.start
        ):
            first += 1
        return slice(first, stop)


def _characters(encoding: Encoding, position: int) -> Span:
    """Return the span of characters of one token. Fetching the offsets of all tokens would take far longer."""
    offsets = encoding.token_to_chars(position)
    assert offsets is not None, "only a token that the tokenizer adds has none"
    return Span(*offsets)
