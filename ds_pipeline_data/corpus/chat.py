"""A conversation through the tokenizer's template, and where in the result the assistant speaks."""

import json
import re
from typing import Any

from ..errors import DataError

# Unicode keeps these code points for a program's own use.
_OPEN, _CLOSE, SEAM = "\ufdd0", "\ufdd1", "\ufdd2"

Span = tuple[int, int]


def as_messages(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):  # as in a CSV cell
        try:
            value = json.loads(value)
        except ValueError:
            value = [value]
    for message in value if isinstance(value, list) and value else [value]:
        speaks = isinstance(message, dict) and isinstance(message.get("role"), str) and isinstance(value, list)
        if not speaks or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise DataError(
                f'messages must be a list of {{"role": ..., "content": "..."}}, but one is {message!r:.80}.'
            )
    if not any(message["role"] == "assistant" for message in value):
        raise DataError(
            f"no message has the role 'assistant', only {[m['role'] for m in value]}, so none is trained on."
        )
    return list(value)


class Chats:
    def __init__(self, tokenizer: Any, parse_special_tokens: bool) -> None:
        if not tokenizer.chat_template:
            raise DataError(
                f"the tokenizer {tokenizer.name_or_path!r} has no chat template. Use its instruction-tuned sibling, "
                "or give one as data.chat_template."
            )
        self._tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._keep_as_text = not parse_special_tokens

    def render(self, messages: list[dict[str, Any]]) -> tuple[str, list[Span]]:
        """The text and the answers in it. A `SEAM` breaks each special token that was part of a message."""
        if self._keep_as_text:
            messages = [_with_content(m, lambda text: self._special.sub(_broken, text)) for m in messages]
        text = self._text(messages)
        spans = self._by_prefixes(messages, text) or self._by_markers(messages, text)
        if not spans:
            raise DataError(
                "the chat template rewrites the answers, so they can't be found. Give another data.chat_template."
            )
        return text, spans

    def _text(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:
            raise DataError(f"the chat template refuses these messages ({error}). Mend or remove the record.") from None

    def _by_prefixes(self, messages: list[dict[str, Any]], text: str) -> list[Span] | None:
        spans = []
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                before = self._text(messages[:turn], add_generation_prompt=True) if turn else None
                through = self._text(messages[: turn + 1]).rstrip()
                if before is None or not through.startswith(before) or not text.startswith(through):
                    return None
                spans.append((len(before), len(through)))
        return spans

    def _by_markers(self, messages: list[dict[str, Any]], text: str) -> list[Span] | None:
        """For templates that write earlier turns differently from the last."""
        marked = self._text([_with_content(m, _marked) if m["role"] == "assistant" else m for m in messages])
        pieces = re.split(f"[{_OPEN}{_CLOSE}]", marked)
        if "".join(pieces) != text or marked.count(_OPEN) != marked.count(_CLOSE):
            return None
        spans, start = [], 0
        for place, piece in enumerate(pieces):
            if place % 2:
                # The token that ends the turn belongs to the answer, or the model would never stop.
                rest = text[start + len(piece) :]
                closing = self._special.match(rest, len(rest) - len(rest.lstrip()))
                spans.append((start, start + len(piece) + (closing.end() if closing else 0)))
            start += len(piece)
        return spans


def _with_content(message: dict[str, Any], change: Any) -> dict[str, Any]:
    return {**message, "content": change(message["content"])} if isinstance(message.get("content"), str) else message


def _broken(token: re.Match[str]) -> str:
    return f"{token[0][:1]}{SEAM}{token[0][1:]}"


def _marked(content: str) -> str:
    """Inside the white space at its ends, which templates often trim."""
    start, stop = len(content) - len(content.lstrip()), len(content.rstrip())
    return f"{content[:start]}{_OPEN}{content[start:stop]}{_CLOSE}{content[max(start, stop) :]}"
