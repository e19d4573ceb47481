"""From a record's columns to its content. Whatever is wrong with a record is a `DataError` that says how to fix it."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...batches.chunked_loss import IGNORED
from ...errors import DataError
from ..chat.conversations import parse_conversation, parse_messages
from ..readers.record import Record
from ..spec import LOSS_MASKS, CorpusSpec, template_parts
from .contents import Content, Conversation, Message, Pair, Text, Tokens

_BLANK_LINE = "\n\n"


class ContentReader:
    """Takes the columns that a spec names out of records.

    Args:
        spec: With its columns named.
        has_chat_template: Whether the tokenizer has one, which then serves for Alpaca's records too.
        vocabulary: The tokenizer's size.
    """

    def __init__(self, spec: CorpusSpec, has_chat_template: bool, vocabulary: int) -> None:
        self.separator = spec.separator
        self._spec = spec
        self._columns = spec.columns
        self._template = None if spec.template is None else template_parts(spec.template)
        self._has_chat_template = has_chat_template
        self._vocabulary = vocabulary
        self._read_of_conversations = columns_read(spec, as_conversation=True)
        self._read_of_others = columns_read(spec, as_conversation=False)

    def content_of(self, record: Record) -> Content:
        spec = self._spec
        fields = record.fields
        for column in self._columns:
            if column not in fields:
                raise DataError(
                    f"there is no column {column!r}, only {list(fields)}. Name the ones to use with `text`, "
                    "`prompt` and `completion`, `messages`, `template` or `input_ids`."
                )
        if spec.input_ids is not None:
            return self._tokens(fields, spec.input_ids)
        if spec.messages is not None:
            return self._conversation(fields, [], parse_messages(fields[spec.messages]))
        if spec.shape == "alpaca":
            return self._alpaca(fields)
        if spec.completion is not None:
            return self._prompt_and_completion(fields, spec.completion)
        if self._template is None:
            return Text(_text(fields, spec.text), record.begins_document, record.ends_document, record.excerpt)
        if not (record.begins_document and record.ends_document):
            raise DataError(
                "this file is one long document, which is read in pieces and so can't fill a `template`. Set "
                "`documents` to line or paragraph."
            )
        return Text(self._filled_template(fields))

    def unread_columns(self, record: Record, content: Content) -> list[str]:
        """Those that have a value in the record, and no part in the content that was made of it."""
        read = self._read_of_conversations if isinstance(content, Conversation) else self._read_of_others
        return [name for name, value in record.fields.items() if name not in read and value is not None]

    def _filled_template(self, fields: dict[str, Any]) -> str:
        parts = self._template or []
        return "".join(text if column is None else text + _text(fields, column) for text, column in parts)

    def _prompt_and_completion(self, fields: dict[str, Any], completion: str) -> Pair | Conversation:
        prompt = self._filled_template(fields) if self._spec.prompt is None else fields[self._spec.prompt]
        if _is_conversation(prompt) or _is_conversation(fields[completion]):
            return self._conversation(
                fields, _as_messages(prompt, "user"), _as_messages(fields[completion], "assistant")
            )
        if self._spec.prompt is not None:
            prompt = _text(fields, self._spec.prompt)
        return Pair(prompt + self._spec.separator, _text(fields, completion))

    def _conversation(self, fields: dict[str, Any], context: list[Message], rest: list[Message]) -> Conversation:
        """The messages of `context` are not trained on, whoever speaks."""
        system = _optional_text(fields, "system")
        if system and system != (context + rest)[0].get("content"):
            context = [{"role": "system", "content": system}, *context]
        return parse_conversation(context, rest, fields.get(self._spec.tools), fields.get("chat_template_kwargs"))

    def _alpaca(self, fields: dict[str, Any]) -> Pair | Conversation:
        question = _BLANK_LINE.join(filter(None, [_text(fields, "instruction"), _optional_text(fields, "input")]))
        answer = _text(fields, "output")
        history = _history(fields.get("history"))
        if self._has_chat_template:
            turns = [text for exchange in [*history, [question, answer]] for text in exchange]
            roles = ["user", "assistant"] * (len(turns) // 2)
            messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
            return self._conversation(fields, [], messages)
        earlier = [_optional_text(fields, "system"), *(text for exchange in history for text in exchange)]
        prompt = _BLANK_LINE.join(filter(None, [*earlier, question]))
        return Pair(prompt + (self._spec.separator or _BLANK_LINE), answer)

    def _tokens(self, fields: dict[str, Any], column: str) -> Tokens:
        tokens = _whole_numbers(fields, column)
        targets = None
        if self._spec.labels is None:
            for name in ("labels", *LOSS_MASKS):
                if fields.get(name) is not None:
                    raise DataError(
                        f"this record has {name}, which would be ignored. Set `labels: {name}` beside {column!r}."
                    )
        elif self._spec.labels in LOSS_MASKS and fields.get("labels") is not None:
            raise DataError("this record has labels, which would be ignored. Set `labels: labels`; masks still count.")
        elif self._spec.labels in LOSS_MASKS:
            targets = _mask(fields, self._spec.labels, len(tokens))
        else:
            labels = _whole_numbers(fields, self._spec.labels, len(tokens))
            targets = labels != IGNORED
            if (labels != tokens)[targets].any():
                raise DataError(
                    f"{self._spec.labels!r} must be {column!r} with {IGNORED} at what isn't trained on, but it has "
                    "other tokens. If it is shifted, shift it back: the loss does that."
                )
        for mask in LOSS_MASKS:
            if targets is not None and fields.get(mask) is not None:
                targets &= _mask(fields, mask, len(tokens))
        if fields.get("attention_mask") is not None:
            # What it masks is padding, which rows get anew.
            is_real = _mask(fields, "attention_mask", len(tokens))
            tokens = tokens[is_real]
            targets = None if targets is None else targets[is_real]
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self._vocabulary:
            raise DataError(
                f"{column!r} has tokens from {tokens.min()} to {tokens.max()}, and the tokenizer has "
                f"{self._vocabulary}. Use the tokenizer that made them."
            )
        return Tokens(tokens, targets)


def columns_read(spec: CorpusSpec, as_conversation: bool) -> list[str]:
    """The columns that count in a record. A prompt and a completion that are text have no place for tools and such."""
    if as_conversation or not spec.has_answers or spec.input_ids is not None:
        return [*spec.columns, *spec.optional_columns]
    if spec.shape == "alpaca":
        return [*spec.columns, "input", "history", "system"]
    return spec.columns


def _text(fields: dict[str, Any], column: str) -> str:
    value = fields[column]
    # A whole number has one spelling. A float or a bool, which `isinstance` would let by, may have lost the file's.
    if type(value) not in (str, int):
        raise DataError(f"column {column!r} is {value!r:.60}, not text. Make it a string, or remove the record.")
    return str(value)


def _optional_text(fields: dict[str, Any], column: str) -> str:
    return "" if fields.get(column) is None else _text(fields, column)


def _from_cell(value: Any) -> Any:
    """A list, also from a CSV cell, which can hold one only as JSON. Any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _is_conversation(value: Any) -> bool:
    """Only a real list is. A string stays text even if it spells one, since a model may be taught to write that."""
    return isinstance(value, list)


def _as_messages(value: Any, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else parse_messages(value)


def _history(value: Any) -> list[list[str]]:
    history = _from_cell(value) or []
    is_pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    if not is_pairs or not all(isinstance(text, str) for pair in history for text in pair):
        raise DataError(f"column 'history' is {value!r:.60}. Make it a list of [question, answer] pairs.")
    return list(history)


def _mask(fields: dict[str, Any], column: str, length: int) -> NDArray[np.bool_]:
    value = _from_cell(fields[column])
    if isinstance(value, list):
        value = [int(flag) if isinstance(flag, bool) else flag for flag in value]
    return _whole_numbers({column: value}, column, length) != 0


def _whole_numbers(fields: dict[str, Any], column: str, length: int | None = None) -> NDArray[np.int64]:
    value = _from_cell(fields[column])
    if not isinstance(value, list) or not all(type(number) is int and abs(number) < 2**63 for number in value):
        raise DataError(f"column {column!r} is {value!r:.60}. Make it a list of whole numbers, or remove the record.")
    if length is not None and len(value) != length:
        raise DataError(f"column {column!r} has {len(value)} numbers for {length} tokens. Give it one for each.")
    return np.array(value, np.int64)
