"""From the values in a record to a `Conversation`."""

from typing import Any

from ...errors import DataError
from ..contents import Conversation, Message


def parse_messages(value: Any) -> list[Message]:
    """A column's value as one or more messages. Raises `DataError` if it isn't that."""
    import json

    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            pass
    if not isinstance(value, list) or not value or not all(isinstance(m, dict) and "role" in m for m in value):
        raise DataError(f'messages must be a list of {{"role": ..., "content": "..."}}, but one is {value!r:.80}.')
    return value


def parse_conversation(context: list[Message], rest: list[Message], tools: Any, template_options: Any) -> Conversation:
    """The messages of `context`, which are never trained on, and then those of `rest`; with a record's raw columns."""
    roles = [message["role"] for message in rest]
    if "assistant" not in roles:
        raise DataError(f"no message has the role 'assistant', only {roles}, so none is trained on.")
    is_trained = [False] * len(context) + [role == "assistant" for role in roles]
    return Conversation(context + rest, is_trained, tools, template_options)
