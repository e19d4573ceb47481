"""From entries to examples: their tokens, and which of those are trained on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...errors import DataError
from ..entries import Entry
from ..examples import Example
from ..spec import CorpusSpec
from .chat import TOKEN_BREAK, ChatRenderer, RenderedChat

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerFast


class _TokenizedSegment(NamedTuple):
    """The tokens of the text between two `TOKEN_BREAK`s, and the characters of it that each stands for."""

    tokens: list[int]
    offsets: list[tuple[int, int]]


class ExampleEncoder:
    """Tokenizes a corpus's entries, be they plain text, prompts with completions, or conversations."""

    def __init__(self, spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._chat_renderer: ChatRenderer | None = None
        if spec.messages is not None:
            self._chat_renderer = ChatRenderer(tokenizer, spec.parse_special_tokens)
        # Many tokenizers name a beginning token that their model never saw used, so see whether this one adds it.
        first_token = tokenizer("a")["input_ids"][0]
        self._document_start = [first_token] if first_token == tokenizer.bos_token_id else []
        self._document_end = [tokenizer.eos_token_id]

    def encode(self, window: list[Entry]) -> list[Example]:
        """An example for each entry. They go to the tokenizer together, which spreads them over all cores."""
        if not window:
            return []
        if self._chat_renderer is not None:
            return self._encode_chats(window, self._chat_renderer)
        if self._spec.has_answers:
            return self._encode_completions(window)
        return self._encode_documents(window)

    def _call_tokenizer(self, texts: list[str], **options: bool) -> BatchEncoding:
        # With `verbose` it would warn of texts longer than the model's context, which are cut later.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = self._call_tokenizer(texts, split_special_tokens=not self._spec.parse_special_tokens)
        return list(encoded["input_ids"])

    def _encode_documents(self, window: list[Entry]) -> list[Example]:
        """Plain text, all trained on. Of a long document's chunks, only the outer ones get its start and end tokens."""
        texts = [entry.content.values[0] for entry in window]
        examples = []
        for entry, tokens in zip(window, self._tokenize(texts), strict=True):
            if entry.content.begins_document:
                tokens = self._document_start + tokens
            if entry.content.ends_document:
                tokens = tokens + self._document_end
            examples.append(Example(np.array(tokens, np.int32)))
        return examples

    def _encode_completions(self, window: list[Entry]) -> list[Example]:
        """Prompts and completions, tokenized apart so that no token straddles the two."""
        prompts = self._tokenize([entry.content.values[0] + self._spec.separator for entry in window])
        completions = self._tokenize([entry.content.values[1] for entry in window])
        examples = []
        for prompt, completion in zip(prompts, completions, strict=True):
            context = self._document_start + prompt
            tokens = np.array(context + completion + self._document_end, np.int32)
            targets = np.arange(len(tokens)) >= len(context)
            examples.append(Example(tokens, targets))
        return examples

    def _encode_chats(self, window: list[Entry], renderer: ChatRenderer) -> list[Example]:
        """Conversations, trained on their answers. Any start and end tokens come from the template."""
        chats = []
        segments = []
        for entry in window:
            try:
                chat = renderer.render(entry.content.values[0])
            except DataError as error:
                raise DataError(f"{entry.location}: {error}") from None
            chats.append(chat)
            segments += chat.text.split(TOKEN_BREAK)
        encoded = self._call_tokenizer(segments, split_special_tokens=False, return_offsets_mapping=True)
        tokenized = map(_TokenizedSegment, encoded["input_ids"], encoded["offset_mapping"])
        return [_chat_example(chat, tokenized) for chat in chats]


def _chat_example(chat: RenderedChat, tokenized: Iterator[_TokenizedSegment]) -> Example:
    """Join a chat's segments, which come next in `tokenized`. A token is a target if it ends inside an answer."""
    tokens: list[int] = []
    token_ends: list[int] = []
    segment_start = 0
    for text in chat.text.split(TOKEN_BREAK):
        segment = next(tokenized)
        tokens += segment.tokens
        token_ends += [segment_start + end for _, end in segment.offsets]
        segment_start += len(text) + len(TOKEN_BREAK)
    ends = np.array(token_ends)
    targets = np.zeros(len(tokens), np.bool_)
    for answer in chat.answers:
        targets |= (answer.start < ends) & (ends <= answer.stop)
    return Example(np.array(tokens, np.int32), targets)
