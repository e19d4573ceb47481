"""Rendering a conversation, with the spans that are trained on and the special tokens that stay text."""

import itertools
import re
from typing import NamedTuple

from ...errors import DataError
from ..schemas.contents import Conversation
from .answers import AnswerFinder, Span
from .dropped import drops_earlier_reasoning
from .outline import EMPTY, PLACEHOLDER, Outline, Outliner, map_strings
from .template import ChatTemplate, TemplateRefusal
from .turn_ends import turn_ends
from .values import to_json

_MOST_LAYOUTS = 1024
# A longer outline, as with many tools, is unlikely to come again.
_LONGEST_KEPT_OUTLINE = 8192
_ENCLOSED_TEXT = re.compile(r"@#(\d+)#@(.*?)@#\1#@", re.DOTALL)


class RenderedChat(NamedTuple):
    """A conversation as the model sees it."""

    text: str
    # What is trained on.
    answers: list[Span]
    # The special tokens in `text` that the record spells, and that are to stay text.
    quoted: list[Span]
    drops_reasoning: bool


class _Layout(NamedTuple):
    """A rendered outline, split at its placeholders, with its trained spans."""

    rendering: str
    # The template's own text: before the first placeholder, between each two, and after the last.
    literals: list[str]
    # The placeholders' numbers, in rendered order.
    numbers: list[int]
    answers: list[Span]
    drops_reasoning: bool


class _OutlineDiffers(DataError):
    """A conversation's rendering isn't its outline's with the holes filled."""


class ChatRenderer:
    """Renders conversations through one template. Raises `DataError` if the template can't be trained with.

    The text is always the template's rendering of the conversation itself. The positions come from its outline, and
    are used only if filling the outline's holes gives that very text.
    """

    def __init__(self, template: ChatTemplate, quoted_token: re.Pattern[str]) -> None:
        self.template = template
        self.ends = turn_ends(template)
        self._quoted_token = quoted_token
        self._outliner = Outliner(template, self.ends, quoted_token)
        self._finder = AnswerFinder(template, self.ends)
        self._layouts: dict[str, _Layout] = {}

    def render(self, conversation: Conversation) -> RenderedChat:
        """Render a conversation. Raise `DataError` if the template refuses it, drops a part, or hides its answers."""
        text = self._apply(_with_arguments_as_text(conversation) if self.ends.arguments_as_text else conversation)
        outline = self._outliner.outline(conversation, marks_empty=True)
        try:
            return self._located(text, outline)
        except (_OutlineDiffers, TemplateRefusal):
            if all(hole.kind != EMPTY for hole in outline.holes):
                raise
        return self._located(text, self._outliner.outline(conversation, marks_empty=False))

    def _apply(self, conversation: Conversation) -> str:
        """Render a conversation, and add the stop token after a trained last turn if the template writes none."""
        text = self.template.render(conversation.messages, conversation.tools, conversation.template_options)
        ends_in_call = "tool_calls" in conversation.messages[-1]
        missing = self.ends.missing_after_call if ends_in_call else self.ends.missing_after_answer
        return missing.added_to(text) if missing and conversation.is_trained[-1] else text

    def _located(self, text: str, outline: Outline) -> RenderedChat:
        layout = self._layout(outline)
        fillings = _likely_fillings(layout, outline, text)
        if _filled(layout, fillings) != text:
            fillings = self._as_written(outline)
            if len(fillings) != len(layout.numbers) or _filled(layout, fillings) != text:
                raise _OutlineDiffers(
                    "the chat template rewrites these messages, so the answers can't be found in its text. Fix or "
                    "remove the record, or give another data.chat_template."
                )
        answers = _moved(layout.answers, layout.rendering, fillings)
        quoted = []
        position = 0
        for literal, filling in zip(layout.literals, fillings, strict=False):
            position += len(literal)
            for token in self._quoted_token.finditer(filling):
                quoted.append(Span(position + token.start(), position + token.end()))
            position += len(filling)
        return RenderedChat(text, answers, quoted, layout.drops_reasoning)

    def _layout(self, outline: Outline) -> _Layout:
        key = repr((outline.conversation, [hole.kind for hole in outline.holes]))
        if key in self._layouts:
            return self._layouts[key]
        rendering = self._apply(outline.conversation)
        pieces = PLACEHOLDER.split(rendering)
        drops_reasoning = drops_earlier_reasoning(self.template, self.ends, outline, rendering)
        answers = self._finder.answers(outline, rendering)
        layout = _Layout(rendering, pieces[::2], list(map(int, pieces[1::2])), answers, drops_reasoning)
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        if len(key) <= _LONGEST_KEPT_OUTLINE:
            self._layouts[key] = layout
        return layout

    def _as_written(self, outline: Outline) -> list[str]:
        """Return the holes' texts as the template spells them, in rendered order."""

        def enclosed(match: re.Match[str]) -> str:
            return match[0] + outline.holes[int(match[1])].text + match[0]

        marked = map_strings(outline.conversation, lambda text: PLACEHOLDER.sub(enclosed, text))
        return [text for _, text in _ENCLOSED_TEXT.findall(self._apply(Conversation(*marked)))]


def _with_arguments_as_text(conversation: Conversation) -> Conversation:
    messages = []
    for message in conversation.messages:
        calls = [
            {**call, "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])}}
            for call in message.get("tool_calls", [])
        ]
        messages.append({**message, "tool_calls": calls} if calls else message)
    return conversation._replace(messages=messages)


def _likely_fillings(layout: _Layout, outline: Outline, text: str) -> list[str]:
    """Return the holes' texts in rendered order, each verbatim or else escaped for JSON."""
    fillings = []
    position = 0
    for before, number, after in zip(layout.literals, layout.numbers, layout.literals[1:], strict=False):
        position += len(before)
        filling = outline.holes[number].text
        if not text.startswith(filling + after, position):
            filling = to_json(filling)[1:-1]
        fillings.append(filling)
        position += len(filling)
    return fillings


def _filled(layout: _Layout, fillings: list[str]) -> str:
    return "".join(itertools.chain.from_iterable(zip(layout.literals, [*fillings, ""], strict=True)))


def _moved(spans: list[Span], rendering: str, fillings: list[str]) -> list[Span]:
    """Return the sorted `spans` of a rendered outline at their positions once its holes are filled."""
    bounds = [bound for span in spans for bound in span]
    moved: list[int] = []
    shift = 0
    for match, filling in zip(PLACEHOLDER.finditer(rendering), fillings, strict=True):
        while len(moved) < len(bounds) and bounds[len(moved)] <= match.start():
            moved.append(bounds[len(moved)] + shift)
        shift += len(filling) - len(match[0])
    moved += [bound + shift for bound in bounds[len(moved) :]]
    return list(map(Span, moved[::2], moved[1::2]))
