"""Rendering a chat template through transformers, with a fixed date."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...errors import DataError
from ..schemas.contents import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# What Llama 3's templates print when they have no clock.
FIXED_DATE = datetime.datetime(2024, 7, 26)
_DAYS_AND_MONTHS = {"%a": "Fri", "%A": "Friday", "%b": "Jul", "%h": "Jul", "%B": "July", "%p": "AM"}

_QUOTED = r"""(?:'([^'\\\n]{3,80})'|"([^"\\\n]{3,80})")"""
# A string that a template looks for in a text, as in `'</think>' in content` or `content.endswith("/nothink")`.
_SEARCHES = (
    re.compile(_QUOTED + r"\s+(?:not\s+)?in\s"),
    re.compile(r"\b(?:startswith|endswith|r?split|r?partition|replace|r?find|removeprefix|removesuffix)\(" + _QUOTED),
)


class ChatTemplate:
    """The template that a tokenizer uses for conversations with tools, or for those without.

    Attributes:
        source: Its Jinja text.
        prints_date: Whether it asks for today's date, in place of which it gets `FIXED_DATE`.
        keywords: The strings that it looks for in messages, and that may change what it writes.
        added_token: Matches the tokenizer's added tokens, special or not, but for those that are white space.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, with_tools: bool = False) -> None:
        self._tokenizer = tokenizer
        self.source = template_source(tokenizer, with_tools)
        self.prints_date = "strftime_now" in self.source
        self.keywords = _keywords(self.source)
        self.added_token = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._word = re.compile(rf"{self.added_token.pattern}|<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)
        self._dated_source = _fixed_clock() + self.source if self.prints_date else self.source

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        options: dict[str, Any] | None = None,
        prompt: bool = False,
    ) -> str:
        """Render a conversation, with the generation prompt if `prompt` is set. Raises `TemplateRefusal`."""
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._dated_source,
                add_generation_prompt=prompt,
                tokenize=False,
                **(options or {}),
            )
        except Exception as error:
            # A template is a program, and may raise anything.
            raise TemplateRefusal(str(error)) from None
        return str(text)

    def words(self, text: str) -> list[str]:
        """Split `text` into added tokens, other markers, words and single characters."""
        return self._word.findall(text)

    def shared_prefix(self, first: str, second: str) -> str:
        """Return the common prefix of two texts in whole `words`, so that `<think>` and `<tool_call>` have none."""
        shared = ""
        for word in self.words(first):
            if not second.startswith(word, len(shared)):
                break
            shared += word
        return shared


class TemplateRefusal(DataError):
    """A template raised an error, whose message is `cause`."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the chat template refuses these messages ({cause}). Fix or remove the record, or give another "
            "data.chat_template."
        )
        self.cause = cause


def template_source(tokenizer: PreTrainedTokenizerFast, with_tools: bool) -> str:
    """Return the Jinja text of the tokenizer's template. Of several, transformers picks "tool_use" or "default"."""
    if not tokenizer.chat_template:
        raise DataError(
            f"the tokenizer {tokenizer.name_or_path!r} has no chat template. Use its instruction-tuned sibling, "
            "or give one as data.chat_template, such as the chat_template.json of a multimodal model's processor."
        )
    try:
        return str(tokenizer.get_chat_template(tools=[] if with_tools else None))
    except ValueError:
        raise DataError(
            f"the tokenizer {tokenizer.name_or_path!r} has the chat templates {sorted(tokenizer.chat_template)}, and "
            "none is the default. Give one as data.chat_template."
        ) from None


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of `texts`, the longest first. With no texts it matches nothing."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _keywords(source: str) -> set[str]:
    found = {single or double for search in _SEARCHES for single, double in search.findall(source)}
    # A plain word is the name of a key, as in `'content' in message`.
    return {text.strip() for text in found if text.strip() and not text.isidentifier()}


def _fixed_clock() -> str:
    """Return a Jinja macro that shadows transformers' `strftime_now`, since a template can't be given functions."""
    fields = {}
    for letter in "CDFGHIMRSTUVWYdegjmuwyzZ":
        for directive in (f"%{letter}", f"%-{letter}"):
            fields[directive] = FIXED_DATE.strftime(directive)
    # Names are spelled out here, or they would depend on the host's language.
    fields.update(_DAYS_AND_MONTHS)
    replacements = "".join(f" | replace({directive!r}, {value!r})" for directive, value in sorted(fields.items()))
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"
