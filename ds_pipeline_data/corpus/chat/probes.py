"""Small made-up conversations, whose renderings show how a chat template behaves."""

from typing import Any

from ..schemas.contents import Message

QUESTION = "probe-question"
ANSWER = "probe-answer"
REASONING = "probe-reasoning"
ARGUMENT = "probe-argument"
RESULT = "probe-result"
FOLLOW_UP = "probe-follow-up"

_NAME = "probe_tool"
# Mistral's templates insist on nine letters or digits.
_CALL_ID = "probecall"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Any.", "parameters": _PARAMETERS}}]


def user(content: str = QUESTION) -> Message:
    """Return a user's message."""
    return {"role": "user", "content": content}


def answer(**fields: str) -> Message:
    """Return an assistant's message, with any further `fields`."""
    return {"role": "assistant", "content": ANSWER, **fields}


def call(arguments_as_text: bool) -> Message:
    """Return an assistant's message that calls the tool in `TOOLS`."""
    arguments: Any = f'{{"key": "{ARGUMENT}"}}' if arguments_as_text else {"key": ARGUMENT}
    calls = [{"id": _CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(content: str = RESULT, role: str = "tool") -> Message:
    """Return the tool's reply to `call`."""
    return {"role": role, "name": _NAME, "tool_call_id": _CALL_ID, "content": content}
