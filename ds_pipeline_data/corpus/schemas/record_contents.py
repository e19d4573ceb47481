"""From a record's columns to its content. Whatever is wrong with a record is a `DataError` that says how to fix it."""

from collections.abc import Collection
from itertools import cycle
from typing import Any

from ...errors import DataError
from ..chat.conversations import REASONING_KEYS, parse_conversation, parse_messages
from ..readers.record import Record
from ..spec import CorpusSpec, template_parts
from .contents import Content, Conversation, Message, Pair, Text
from .misread_records import misread_under
from .token_records import tokens_in
from .token_values import value_type
from .unread_columns import meanings, objection
from .values import (
    from_cell,
    is_missing,
    optional_text_in,
    refuse_printed_messages,
    refuse_whole_column,
    spells_messages,
    text_in,
)

BLANK_LINE = "\n\n"
_SAYS_NOTHING = "so the model would learn to say nothing. Fill it in, or remove the record."


class ContentReader:
    """Takes the columns that a spec names out of records.

    Args:
        spec: A spec whose columns are named.
        has_chat_template: Whether the tokenizer has one, which then serves for Alpaca's records too.
        vocabulary: The tokenizer's size.
    """

    def __init__(self, spec: CorpusSpec, has_chat_template: bool, vocabulary: int) -> None:
        self.separator = spec.separator
        self.value_type = value_type(spec)
        self._spec = spec
        self._columns = spec.columns
        self._ignored = spec.ignored_columns
        self._template = None if spec.template is None else template_parts(spec.template)
        self._has_chat_template = has_chat_template
        self._vocabulary = vocabulary
        self._meanings = meanings(spec)
        self._read_of_conversations = columns_read(spec, as_conversation=True)
        self._read_of_others = columns_read(spec, as_conversation=False)

    def content_of(self, record: Record) -> Content:
        """Return what is trained on of `record`. Raise `DataError` if it is a bad record."""
        for column in self._columns:
            if column not in record.fields:
                # Such as a preference pair, for which naming other columns would be the wrong advice.
                self._refuse_to_leave_out(record, self._unread(record.fields, self._read_of_conversations))
                raise self._missing_column_error(column, record)
        refuse_whole_column(record.fields[self._columns[0]], self._columns[0])
        content = self._content(record)
        if len(record.fields) > len(self._columns):
            self._refuse_to_leave_out(record, self.unread_columns(record, content))
        return content

    def _missing_column_error(self, column: str, record: Record) -> DataError:
        remedy = "Name the ones to use with `text`, `prompt` and `completion`, `messages`, `template` or `input_ids`"
        if column in self._spec.token_values:
            remedy = "The objective reads it: add it to the records"
        return DataError(f"there is no column {column!r}, only {list(record.fields)}. {remedy}.")

    def unread_columns(self, record: Record, content: Content) -> list[str]:
        """Return the columns that have a value in `record`, and no part in the content that was made of it."""
        is_conversation = isinstance(content, Conversation)
        return self._unread(record.fields, self._read_of_conversations if is_conversation else self._read_of_others)

    def misread_under(self, record: Record, content: Content) -> tuple[str, ...]:
        """Return the names of the earlier rules that are known to have made another example of `record`."""
        column = self._spec.messages or self._spec.completion
        if column is None or not isinstance(content, Conversation):
            return ()
        return misread_under(content, record.fields[column])

    @staticmethod
    def _unread(fields: dict[str, Any], read: Collection[str | None]) -> list[str]:
        return [name for name, value in fields.items() if name not in read and not is_missing(value)]

    def _refuse_to_leave_out(self, record: Record, unread: list[str]) -> None:
        """Raise if one of the `unread` columns would make another trainer treat the record differently."""
        for column in unread:
            if column in self._meanings:
                cause = objection(column, record.fields[column], self._meanings[column])
                if cause is not None:
                    raise DataError(cause)

    def _content(self, record: Record) -> Content:
        spec = self._spec
        fields = record.fields
        if spec.input_ids is not None:
            return tokens_in(fields, spec.input_ids, spec.labels, self._vocabulary)
        if spec.messages is not None:
            refuse_printed_messages(fields[spec.messages], spec.messages)
            return self._conversation(fields, [], parse_messages(fields[spec.messages], spec.messages, self._ignored))
        if spec.shape == "alpaca":
            return self._alpaca(fields)
        if spec.completion is not None:
            return self._prompt_and_completion(fields, spec.completion)
        if self._template is None:
            return Text(text_in(fields, spec.text), record.begins_document, record.ends_document, record.excerpt)
        if not (record.begins_document and record.ends_document):
            raise DataError(
                "this file is one long document, which is read in pieces and so can't fill a `template`. Set "
                "`documents` to line or paragraph."
            )
        return Text(self._filled_template(fields))

    def _filled_template(self, fields: dict[str, Any]) -> str:
        parts = self._template or []
        return "".join(text if column is None else text + text_in(fields, column) for text, column in parts)

    def _prompt_and_completion(self, fields: dict[str, Any], column: str) -> Pair | Conversation:
        prompt = self._filled_template(fields) if self._spec.prompt is None else fields[self._spec.prompt]
        # Only a real list makes a conversation. A string may spell one, since a model may be taught to write that.
        if isinstance(prompt, list) or isinstance(fields[column], list):
            context = self._as_messages(prompt, self._spec.prompt or "template", "user")
            return self._conversation(fields, context, self._as_messages(fields[column], column, "assistant"))
        if self._spec.prompt is not None:
            prompt = text_in(fields, self._spec.prompt)
        completion = text_in(fields, column)
        if spells_messages(prompt) and spells_messages(completion):
            raise DataError(
                "the prompt and the completion are both strings that spell a list of messages, and would be trained on "
                "as JSON text. Store them as lists, in JSON Lines or Parquet, or as one column of `messages`."
            )
        return text_pair(prompt, self._spec.separator, completion, column)

    def _as_messages(self, value: Any, column: str, role: str) -> list[Message]:
        """Return the messages in a column's value. A string is one message of `role`."""
        if isinstance(value, str):
            return [{"role": role, "content": value}]
        return parse_messages(value, column, self._ignored)

    def _conversation(
        self, fields: dict[str, Any], context: list[Message], rest: list[Message], may_be_blank: bool = False
    ) -> Conversation:
        """Return the conversation of `context`, which is never trained on, and `rest`."""
        system = optional_text_in(fields, "system")
        if system and system != (context + rest)[0].get("content"):
            context = [{"role": "system", "content": system}, *context]
        tools, options = (_optional(fields, column) for column in (self._spec.tools, "chat_template_kwargs"))
        conversation = parse_conversation(context, rest, tools, options)
        for number, message in enumerate(conversation.messages):
            if conversation.is_trained[number] and _says_nothing(message) and not may_be_blank:
                raise DataError(f"the answer in message {number + 1} is blank, {_SAYS_NOTHING}")
        return conversation

    def _alpaca(self, fields: dict[str, Any]) -> Pair | Conversation:
        prompt = self._alpaca_prompt(fields)
        answer = text_in(fields, "output")
        if isinstance(prompt, list):
            return self._conversation(fields, [], [*prompt, {"role": "assistant", "content": answer}])
        return text_pair(prompt, self._spec.separator or BLANK_LINE, answer, "output")

    def _alpaca_prompt(self, fields: dict[str, Any]) -> str | list[Message]:
        """Return all that comes before the last answer: as messages if the tokenizer has a chat template."""
        question = BLANK_LINE.join(filter(None, [text_in(fields, "instruction"), optional_text_in(fields, "input")]))
        turns = [*(text for exchange in _history(_optional(fields, "history")) for text in exchange), question]
        if self._has_chat_template:
            return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]
        return BLANK_LINE.join(filter(None, [optional_text_in(fields, "system"), *turns]))


def columns_read(spec: CorpusSpec, as_conversation: bool) -> list[str]:
    """Return the columns that are read of a record. A pair of strings has no place for tools and such."""
    if as_conversation or not spec.has_answers or spec.input_ids is not None:
        return [*spec.columns, *spec.optional_columns]
    if spec.shape == "alpaca":
        return [*spec.columns, "input", "history", "system"]
    return spec.columns


def text_pair(prompt: str, separator: str, completion: str, column: str) -> Pair:
    """Return a prompt with its completion, which is from `column`. Raise `DataError` if that alone is blank."""
    # With no prompt either it is a blank row, which is passed over.
    if not completion.strip() and (prompt + completion).strip(" \t\r\n"):
        raise DataError(f"column {column!r} is blank, {_SAYS_NOTHING}")
    return Pair(prompt + separator, completion)


def _says_nothing(message: Message) -> bool:
    return not message["content"].strip() and not any(message.get(key) for key in ("tool_calls", *REASONING_KEYS))


def _optional(fields: dict[str, Any], column: str) -> Any:
    value = fields.get(column)
    return None if is_missing(value) else value


def _history(value: Any) -> list[list[str]]:
    history = from_cell(value) or []
    is_pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    if not is_pairs or not all(isinstance(text, str) for pair in history for text in pair):
        raise DataError(f"column 'history' is {value!r:.60}. Make it a list of [question, answer] pairs.")
    return list(history)
