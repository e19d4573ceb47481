"""A conversation's outline: the conversation with a numbered placeholder for each stretch of its text.

A rendered outline shows where the template puts each text, and which it drops. No text can confuse that, and most
conversations of a corpus share a few outlines, so each is studied once. What may change a template's course stays in
the outline as it is: white space at a text's ends, the template's keywords, tools' schemas and calls' arguments.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ..schemas.contents import Conversation, Message
from .conversations import REASONING_KEYS
from .template import ChatTemplate, any_of
from .turn_ends import TurnEnds
from .values import to_json

# ASCII without letters or quotes, which neither JSON nor a change of case alters.
PLACEHOLDER = re.compile(r"@#(\d+)#@")
_OPENING = "@#"
_ENDS_OF_REASONING = ("</think>", "[/THINK]")
# An assistant writes these itself, so in its text they are tokens wherever the tokenizer has them.
_ASSISTANT_TAGS = ("<think>", "[THINK]", *_ENDS_OF_REASONING, "<tool_call>", "</tool_call>")

# The kinds of text that a placeholder stands for, in words that fit a sentence.
CONTENT = "content"
REASONING = "reasoning"
CALL = "tool call"
TOOL = "tools"
# A token that is spelled inside something that otherwise stays in the outline.
SPELLED_TOKEN = "spelled token"
# No text at all. It shows where an empty message is.
EMPTY = "empty"


class Hole(NamedTuple):
    """The text that one placeholder stands for, with its kind and its message."""

    kind: str
    # The number of its message, or None if it belongs to none.
    turn: int | None
    text: str


class Outline(NamedTuple):
    """A conversation with placeholders, and for each placeholder, by its number, what it stands for."""

    conversation: Conversation
    holes: list[Hole]


def placeholder(number: int) -> str:
    """Return the placeholder for the hole `number`."""
    return f"@#{number}#@"


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested lists and dictionaries with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


class Outliner:
    """Makes outlines for one template.

    Args:
        template: The template.
        ends: How it ends a turn.
        quoted_token: Matches the tokens that stay text where a record spells them. Such a token must be inside a hole.
    """

    def __init__(self, template: ChatTemplate, ends: TurnEnds, quoted_token: re.Pattern[str]) -> None:
        self._arguments_as_text = ends.arguments_as_text
        others = {keyword for keyword in template.keywords if not quoted_token.search(keyword)}
        assistants = {*template.keywords, *_ASSISTANT_TAGS} - set(ends.closers)
        self._other_keyword = re.compile(f"({any_of(others).pattern})")
        self._assistant_keyword = re.compile(f"({any_of(assistants).pattern})")
        self._spelled_token = re.compile(f"{template.added_token.pattern}|{_OPENING}")

    def outline(self, conversation: Conversation, marks_empty: bool) -> Outline:
        """Return the outline of a conversation.

        With `marks_empty`, an empty message gets a placeholder too, which may change what the template writes.
        """
        holes: list[Hole] = []
        messages = [
            self._message(message, turn, marks_empty, holes) for turn, message in enumerate(conversation.messages)
        ]
        tools = conversation.tools and [self._tool(tool, holes) for tool in conversation.tools]
        options = self._kept(conversation.template_options, holes)
        return Outline(Conversation(messages, conversation.is_trained, tools, options), holes)

    def _message(self, message: Message, turn: int, marks_empty: bool, holes: list[Hole]) -> Message:
        keyword = self._assistant_keyword if message["role"] == "assistant" else self._other_keyword
        outlined = {"role": message["role"]}
        reasoning = None
        for key, value in message.items():
            if key in REASONING_KEYS:
                # Where a message has several of these keys, they hold the same text.
                reasoning = reasoning or _with_holes(value, keyword, REASONING, turn, holes)
                outlined[key] = reasoning
            elif key == "content":
                outlined[key] = _content(message, keyword, turn, marks_empty, holes)
            elif key == "tool_calls":
                outlined[key] = [self._call(call, turn, holes) for call in value]
            elif key != "role":
                outlined[key] = self._kept(value, holes)
        return outlined

    def _call(self, call: dict[str, Any], turn: int, holes: list[Hole]) -> Any:
        function = call["function"]
        name = _new_hole(Hole(CALL, turn, function["name"]), holes)
        if self._arguments_as_text:
            function = {**function, "arguments": to_json(function["arguments"])}
        outlined = self._kept({**call, "function": {**function, "name": ""}}, holes)
        outlined["function"]["name"] = name
        return outlined

    def _tool(self, tool: dict[str, Any], holes: list[Hole]) -> Any:
        """Outline a tool. Its description, or else its name, becomes a hole, which shows whether it is rendered."""
        if isinstance(tool.get("function"), dict):
            outlined = self._kept({**tool, "function": None}, holes)
            return {**outlined, "function": self._tool(tool["function"], holes)}
        for key in ("description", "name"):
            if isinstance(tool.get(key), str) and tool[key].strip():
                outlined = self._kept({**tool, key: ""}, holes)
                return {**outlined, key: _stretch(tool[key], TOOL, None, holes)}
        return self._kept(tool, holes)

    def _kept(self, value: Any, holes: list[Hole]) -> Any:
        """Return `value` with holes only for text that could be taken for an added token or a placeholder."""

        def as_hole(match: re.Match[str]) -> str:
            return _new_hole(Hole(SPELLED_TOKEN, None, match[0]), holes)

        return map_strings(value, lambda text: self._spelled_token.sub(as_hole, text))


def _content(message: Message, keyword: re.Pattern[str], turn: int, marks_empty: bool, holes: list[Hole]) -> str:
    content = message["content"]
    thought_end = 0
    if message["role"] == "assistant":
        thought_end = max((content.rfind(tag) + len(tag) for tag in _ENDS_OF_REASONING if tag in content), default=0)
    thought = _with_holes(content[:thought_end], keyword, REASONING, turn, holes)
    count = len(holes)
    said = _with_holes(content[thought_end:], keyword, CONTENT, turn, holes)
    # A call shows where its turn is, and it doesn't matter where an empty system message is.
    needs_mark = len(holes) == count and "tool_calls" not in message and message["role"] != "system"
    if marks_empty and needs_mark:
        white_space = said[: len(said) - len(said.lstrip())]
        said = white_space + _new_hole(Hole(EMPTY, turn, ""), holes) + said.lstrip()
    return thought + said


def _with_holes(text: str, keyword: re.Pattern[str], kind: str, turn: int, holes: list[Hole]) -> str:
    """Return `text` with a placeholder for each stretch between its keywords."""
    pieces = keyword.split(text)
    pieces[::2] = [_stretch(piece, kind, turn, holes) for piece in pieces[::2]]
    return "".join(pieces)


def _stretch(text: str, kind: str, turn: int | None, holes: list[Hole]) -> str:
    """Return `text` with a placeholder for all but its outer white space, which templates often trim."""
    core = text.strip()
    if not core:
        return text
    before, _, after = text.partition(core)
    # Cut through anything that looks like a placeholder, so that no hole's text holds one.
    parts = re.split("(?<=@)(?=#)", core) if _OPENING in core else [core]
    return before + "".join(_new_hole(Hole(kind, turn, part), holes) for part in parts) + after


def _new_hole(hole: Hole, holes: list[Hole]) -> str:
    holes.append(hole)
    return placeholder(len(holes) - 1)
