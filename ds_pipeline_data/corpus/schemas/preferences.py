"""From a record's columns to a preference pair, in the forms that TRL, LLaMA-Factory and axolotl read."""

import json
import os
import re
from typing import Any

from ...errors import DataError
from ..chat.conversations import parse_messages
from ..readers.record import Record
from ..spec import PROMPT_COLUMNS, CorpusSpec
from .contents import Content, Conversation, Message, Pair, Preference
from .record_contents import BLANK_LINE, ContentReader, text_pair
from .values import is_missing, refuse_printed_messages, spells_messages, text_in

Answer = str | list[Message]
# These hold messages even as a string, which is then their JSON.
_COLUMNS_OF_MESSAGES = ("conversations", "messages")
_BEGINS_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def content_reader(spec: CorpusSpec, has_chat_template: bool, vocabulary: int) -> ContentReader:
    """Return the reader for a spec's records. The arguments are those of `ContentReader`."""
    return (PreferenceReader if spec.is_paired else ContentReader)(spec, has_chat_template, vocabulary)


class PreferenceReader(ContentReader):
    """Reads each record as two answers to one prompt. Each is then what it would be as a record of its own."""

    def _missing_column_error(self, column: str, record: Record) -> DataError:
        if column in self._spec.token_values:
            return super()._missing_column_error(column, record)
        return DataError(
            f"there is no column {column!r}, only {list(record.fields)}. Name a pair's columns with `prompt`, `chosen` "
            "and `rejected`; or, if the records are no pairs, set another objective.type."
        )

    def _content(self, record: Record) -> Content:
        fields = record.fields
        columns = (str(self._spec.chosen), str(self._spec.rejected))
        chosen, rejected = (self._answer(fields, column) for column in columns)
        if isinstance(chosen, str) and isinstance(rejected, str):
            if not any(str(value).strip() for value in fields.values() if not is_missing(value)):
                # A blank row, which is passed over.
                return Preference(Pair("", ""), Pair("", ""), "")
            if all(spells_messages(text) or spells_messages(f"[{text}]") for text in (chosen, rejected)):
                raise DataError(
                    "both answers are strings that spell messages, and would be trained on as JSON text. Store them "
                    "as lists, in JSON Lines or Parquet."
                )
        if chosen == rejected:
            raise DataError(
                f"{columns[0]!r} and {columns[1]!r} are identical, so neither is preferred. Fix or remove it."
            )

        answers = [self._as_answer_messages(answer) for answer in (chosen, rejected)]
        if any(messages[0]["role"] != "assistant" for messages in answers):
            self._check_repeated_prompt(fields, answers[0])
            return self._of_conversations(fields, [], *answers)
        prompt = self._prompt(fields)
        if isinstance(prompt, str) and not prompt.strip():
            raise DataError("the prompt is blank, so the answers answer nothing. Fill it in, or remove the record.")
        if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list):
            if prompt is None:
                return self._of_whole_texts(fields, chosen, rejected)
            usual_separator = BLANK_LINE if self._prompt_column(fields) == "instruction" else ""
            better = text_pair(prompt, self._spec.separator or usual_separator, chosen, columns[0])
            return Preference(better, better._replace(completion=rejected), prompt)
        if prompt is None:
            raise self._no_prompt_error()
        context = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._of_conversations(fields, context, *answers)

    def _answer(self, fields: dict[str, Any], column: str) -> Answer:
        value = fields[column]
        if isinstance(value, dict | list):
            # ShareGPT's form has one message, in no list.
            return parse_messages([value] if isinstance(value, dict) else value, column, self._ignored)
        refuse_printed_messages(f"[{value}]", column)
        return text_in(fields, column)

    @staticmethod
    def _as_answer_messages(answer: Answer) -> list[Message]:
        return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer

    def _prompt_column(self, fields: dict[str, Any]) -> str | None:
        """Return the column of a record's prompt, or None if it has none, or a template makes it."""
        if self._spec.pair_prompt is not None or self._template is not None:
            return self._spec.pair_prompt
        found = [column for column in PROMPT_COLUMNS if not is_missing(fields.get(column))]
        if len(found) > 1:
            raise DataError(f"the prompt may be in {found[0]!r} or in {found[1]!r}. Name its column as `prompt`.")
        return next(iter(found), None)

    def _prompt(self, fields: dict[str, Any]) -> Answer | None:
        """Return a record's prompt as text or as messages, or None if it isn't given apart from the answers."""
        if self._template is not None:
            return self._filled_template(fields)
        column = self._prompt_column(fields)
        if column is None:
            return None
        value = fields[column]
        if column == self._spec.messages and isinstance(value, str) and not _BEGINS_LIST_OF_OBJECTS.match(value):
            return [{"role": "user", "content": value}] if value.strip() else value
        if isinstance(value, list) or column in (*_COLUMNS_OF_MESSAGES, self._spec.messages):
            refuse_printed_messages(value, column)
            return parse_messages(value, column, self._ignored)
        return self._alpaca_prompt(fields) if column == "instruction" else text_in(fields, column)

    def _check_repeated_prompt(self, fields: dict[str, Any], whole: list[Message]) -> None:
        """Beside whole conversations, a column may repeat their prompt. One that says more would be left out."""
        column = self._spec.pair_prompt or "prompt"
        prompt = self._filled_template(fields) if self._template is not None else fields.get(column)
        if is_missing(prompt):
            return
        if isinstance(prompt, list):
            messages = parse_messages(prompt, column, self._ignored)
            is_repeated = whole[: len(messages)] == messages
        else:
            is_repeated = any(str(prompt).strip() in message["content"] for message in whole)
        if not is_repeated:
            raise DataError(
                f"the answers are whole conversations, and don't hold the prompt {prompt!r:.60}. Give only the answers "
                f"beside it; or, to do without it, set `ignore_columns: [{column}]`."
            )

    def _of_conversations(
        self, fields: dict[str, Any], context: list[Message], chosen: list[Message], rejected: list[Message]
    ) -> Preference:
        """Return the pair whose prompt is `context`, and all the messages that both answers begin with."""
        shared = 0
        while shared < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        context = context + chosen[:shared]
        rests = chosen[shared:], rejected[shared:]
        if not all(rest and rest[0]["role"] == "assistant" for rest in rests):
            raise DataError(
                f"the two conversations part at message {len(context) + 1}, which isn't an answer in both, so they "
                "don't answer the same prompt. Fix or remove the record."
            )
        better = self._conversation(fields, context, rests[0])
        # To say nothing may well be the worse answer.
        worse = self._conversation(fields, context, rests[1], may_be_blank=True)
        return Preference(better, worse, json.dumps([message["content"] for message in context], ensure_ascii=False))

    def _of_whole_texts(self, fields: dict[str, Any], chosen: str, rejected: str) -> Preference:
        """Return the pair of two texts that each hold the prompt, which is their shared beginning."""
        # Two answers may begin alike by chance, so that alone doesn't show that the prompt is in no other column.
        # pandas gives the column of its index no name.
        others = [name for name in self._unread(fields, self._columns) if name and isinstance(fields[name], str)]
        if others:
            raise DataError(
                f"no column has a usual name for the prompt. If it is among {others}, name it as `prompt`. If both "
                f"answers begin with it, set `ignore_columns: [{', '.join(others)}]`."
            )
        # The space before an answer belongs to its first token.
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071  # These aren't paths.
        if not prompt.strip():
            raise self._no_prompt_error()
        return Preference(Pair(prompt, chosen[len(prompt) :]), Pair(prompt, rejected[len(prompt) :]), prompt)

    @staticmethod
    def _no_prompt_error() -> DataError:
        return DataError(
            "the answers have no prompt: no column holds one, nor do they begin alike. Name it as `prompt`."
        )

    def unread_columns(self, record: Record, content: Content) -> list[str]:
        assert isinstance(content, Preference)
        fields = record.fields
        read = [*self._columns]
        prompts = [self._spec.pair_prompt] if self._spec.pair_prompt or self._template else PROMPT_COLUMNS
        read += [column for column in prompts if column in fields][:1]
        if "instruction" in read and self._template is None:
            read += ["input", "history", "system"]
        if isinstance(content.chosen, Conversation):
            read += [self._spec.tools, "system", "chat_template_kwargs"]
        return self._unread(fields, read)
