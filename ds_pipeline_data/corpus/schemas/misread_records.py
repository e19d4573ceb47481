"""Cheap signs that rules which have since been corrected made another example of a record. See `corrections`."""

from typing import Any

from ...migration.rows import ROW_VERSION_1, ROW_VERSION_2, was_context_in_version_2
from ..chat.conversations import REASONING_KEYS
from ..chat.message_keys import is_trained
from ..chat.values import from_json
from .contents import Conversation, Message


def misread_under(conversation: Conversation, written: Any) -> tuple[str, ...]:
    """Return the names of the rules that got a conversation wrong.

    A lone answer with reasoning is no sign, and neither is a call whose arguments are an object, since under most
    templates those came out as they do today.

    Args:
        conversation: A record's content.
        written: The value of its column of messages, or of its completion.
    """
    messages = from_json(written)
    # A completion may be a string.
    if not isinstance(messages, list):
        return ()
    answers = [message for message in conversation.messages[-len(messages) :] if message["role"] == "assistant"]
    context = [answer for answer in answers if not is_trained(answer)]
    if not all(map(was_context_in_version_2, context)):
        return ROW_VERSION_1, ROW_VERSION_2
    signs = [
        # Every answer was trained on.
        context,
        # The columns of tools and of a system message weren't read.
        conversation.tools or len(conversation.messages) > len(messages),
        # Where a template writes the last answer unlike the others, only their content was trained on.
        len(answers) > 1 and any(map(_has_reasoning, answers)),
        # They went to the template unparsed.
        any(map(_has_arguments_as_text, messages)),
    ]
    return (ROW_VERSION_1,) if any(signs) else ()


def _has_reasoning(answer: Message) -> bool:
    return any(answer.get(key) for key in REASONING_KEYS)


def _has_arguments_as_text(written: Any) -> bool:
    """Return True if a message, as it is in the record, has a call whose arguments are a JSON string."""
    calls = written.get("tool_calls") if isinstance(written, dict) else None
    if not isinstance(calls, list):
        return False
    functions = [call.get("function", call) for call in calls if isinstance(call, dict)]
    return any(isinstance(function, dict) and isinstance(function.get("arguments"), str) for function in functions)
