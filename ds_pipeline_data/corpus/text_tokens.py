"""Tokenizing plain text, and prompts with their completions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..errors import DataError
from .contents import Pair, Text
from .examples import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class TextEncoder:
    """Its methods give an example for each content, or the error that stands in its place."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, parse_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._parse_special_tokens = parse_special_tokens
        first_token = tokenizer("a")["input_ids"][0]
        self._start = [first_token] if first_token == tokenizer.bos_token_id else []
        self._end = [tokenizer.eos_token_id]

    def documents(self, texts: list[Text]) -> list[Example | DataError]:
        """All trained on. Of a long document's pieces, only the outer ones get its start and end tokens."""
        examples: list[Example | DataError] = []
        for text, tokens in zip(texts, self._tokenize([text.text for text in texts]), strict=True):
            start = self._start if text.begins_document else []
            end = self._end if text.ends_document else []
            examples.append(Example(np.array(start + tokens + end, np.int32)))
        return examples

    def pairs(self, pairs: list[Pair]) -> list[Example | DataError]:
        """Trained on the completion and the end token."""
        prompts = self._tokenize([pair.prompt for pair in pairs])
        completions = self._tokenize([pair.completion for pair in pairs])
        examples: list[Example | DataError] = []
        for prompt, completion in zip(prompts, completions, strict=True):
            tokens = np.array(self._start + prompt + completion + self._end, np.int32)
            examples.append(Example(tokens, np.arange(len(tokens)) >= len(self._start + prompt)))
        return examples

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, split_special_tokens=not self._parse_special_tokens, **options)["input_ids"])
