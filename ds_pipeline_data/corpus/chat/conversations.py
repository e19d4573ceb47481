"""Parsing a record's values into a `Conversation`, which is the same in every chat format."""

import difflib
from collections.abc import Collection
from typing import Any

from ...errors import DataError
from ..schemas.contents import Conversation, Message
from .message_keys import check_keys, check_part, is_trained, without_ignored_keys
from .tools import parse_calls, parse_tools
from .values import from_json, to_json, without_nones

# transformers gives a template the first of these that a message has.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
# ShareGPT and ms-swift have a turn of its own for calls, whose text is their JSON.
_CALL_ROLES = ("function_call", "tool_call")
# Other names for the roles, in lower case. An assistant that went by another would be left out of the loss.
_ROLES = {
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    "system": "system",
}
# These are arguments of `apply_chat_template`, or are set by it, and not variables for the template.
_NO_OPTIONS = frozenset(
    "self conversation conversations messages tools chat_template add_generation_prompt continue_final_message "
    "sanitize_control_tokens padding truncation max_length return_tensors return_dict return_assistant_tokens_mask "
    "tokenize tokenizer_kwargs".split()
)


def parse_messages(value: Any, column: str = "messages", ignored: Collection[str] = ()) -> list[Message]:
    """Return a column's value as a list of messages. Raise `DataError` if it isn't one, or is empty.

    Each has a "role" and a string for "content", and no key whose value is None.

    Args:
        value: A list of messages, or its JSON.
        column: The column's name.
        ignored: The spec's `ignore_columns`, which may name keys of these messages.
    """
    messages = from_json(value)
    if not isinstance(messages, list) or not messages:
        raise _not_a_message(messages)
    return [_message(message, column, ignored) for message in messages]


def parse_conversation(context: list[Message], rest: list[Message], tools: Any, template_options: Any) -> Conversation:
    """Build a conversation from `context`, which is never trained on, `rest`, and a record's two other columns."""
    roles = [message["role"] for message in rest]
    if "assistant" not in roles:
        raise DataError(f"no message has the role 'assistant', only {roles}, so none is trained on.")
    trained = [False] * len(context) + [is_trained(message) for message in rest]
    if not any(trained):
        raise DataError("every answer has a weight of 0 or is switched off, so none is trained on. Switch one on.")
    return Conversation(context + rest, trained, parse_tools(tools), _template_options(template_options))


def _message(value: Any, column: str, ignored: Collection[str]) -> Message:
    if not isinstance(value, dict):
        raise _not_a_message(value)
    message = without_ignored_keys(without_nones(value), column, ignored)
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message and message.get("content", message["value"]) != message["value"]:
            raise DataError("a message has different texts in 'value' and 'content'. Keep one of them.")
        if "value" in message:
            message["content"] = message.pop("value")
    role = message.get("role")
    if not isinstance(role, str):
        raise _not_a_message(value)
    spelling = role.strip().lower()
    message["role"] = _ROLES.get(spelling, role)
    if spelling not in _ROLES and difflib.get_close_matches(spelling, ["assistant"], cutoff=0.8):
        raise DataError(f"a message has the role {role!r}, so it wouldn't be trained on. Spell it 'assistant'.")
    if spelling in _CALL_ROLES and "function_call" not in message:
        message["function_call"] = message.pop("content", "")
    check_keys(message, column)
    _gather_refusal(message)
    _gather_calls(message)
    _check_reasoning(message)
    if "content" in message:
        message["content"] = _text(message["content"], message["role"])
    elif "tool_calls" in message or any(message.get(key) for key in REASONING_KEYS):
        message["content"] = ""
    else:
        raise _not_a_message(value)
    return message


def _gather_refusal(message: Message) -> None:
    """Move a refusal into the content. OpenAI logs it under a key that no template reads."""
    if message["role"] != "assistant" or not isinstance(message.get("refusal"), str):
        return
    if message["refusal"] and not message.get("content"):
        message["content"] = message.pop("refusal")


def _gather_calls(message: Message) -> None:
    """Put a message's calls under "tool_calls". Without any it gets no such key, which some templates test for."""
    calls = []
    for key in ("tool_calls", "function_call"):
        if key in message:
            calls += parse_calls(message.pop(key))
    if not calls:
        return
    if message["role"] != "assistant":
        raise DataError(f"a message of the role {message['role']!r} has tool calls. Give them to the assistant.")
    message["tool_calls"] = calls


def _check_reasoning(message: Message) -> None:
    given = {key: message[key] for key in REASONING_KEYS if key in message}
    for key, reasoning in given.items():
        if not isinstance(reasoning, str):
            raise DataError(f"a message's {key!r} is {reasoning!r:.60}. Make it a string.")
    if len(set(given.values())) < 2:
        return
    if len(set(given.values()) - {""}) > 1:
        raise DataError(f"a message has different texts in {list(given)}, and a template shows one. Keep one of them.")
    # An empty one would hide the other from the template.
    for key in given:
        if not given[key]:
            del message[key]


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        return "".join(_part_text(part, role) for part in content)
    if role == "tool":
        return to_json(content)
    raise DataError(f"a message's content is {content!r:.60}, not text. Make it a string, or remove the record.")


def _are_parts(content: list[Any]) -> bool:
    """Return True if a tool's result is a list of content parts: an item has a type, and a key that goes with it."""
    items = [item for item in content if isinstance(item, dict) and isinstance(item.get("type"), str)]
    return any(item["type"] in item or item["type"] in (*_TEXT_PARTS, "image", "audio", "video") for item in items)


def _part_text(part: Any, role: str) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
    if kind not in _TEXT_PARTS:
        raise DataError(
            f"a message has a part of the type {kind!r:.40}, and only text can be tokenized. Remove that part, or the "
            "record."
        )
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise DataError(f'a part of a message is {part!r:.60}. Make it {{"type": "text", "text": "..."}}.')
    if role == "assistant":
        check_part(part)
    return str(part["text"])


def _template_options(value: Any) -> dict[str, Any] | None:
    options = from_json(value)
    if options in (None, ""):
        return None
    if not isinstance(options, dict):
        raise DataError(f'chat_template_kwargs is {value!r:.60}. Make it an object, as {{"enable_thinking": false}}.')
    options = without_nones(options)
    refused = sorted(_NO_OPTIONS.intersection(options))
    if refused:
        raise DataError(f"chat_template_kwargs has {refused[0]!r}, which is no variable of a template. Remove it.")
    return options or None


def _not_a_message(value: Any) -> DataError:
    return DataError(f'messages must be a list of {{"role": ..., "content": "..."}}, but one is {value!r:.80}.')
