"""Finding the spans that the assistant generates in a rendered outline of a conversation.

A turn begins where the generation prompt leaves off, and ends with the token at which generation stops. Many templates
write a turn differently once another follows it, so the rendering of a conversation's beginning says nothing about
positions in the whole. Only the stretch between one message's text and the next one's is compared.
"""

import functools
import json
from typing import NamedTuple

from ...errors import DataError
from ..schemas.contents import Conversation, Message
from . import probes
from .outline import CALL, PLACEHOLDER, Outline, placeholder
from .template import ChatTemplate, any_of
from .turn_ends import TurnEnds, trailing_header

_RESULT_ROLES = ("tool", "ipython", "environment")
_REMEDY = "Fix or remove the record, or give another data.chat_template."


class Span(NamedTuple):
    """A half-open range of characters."""

    start: int
    stop: int


class _Speech(NamedTuple):
    """The span from a message's first placeholder to its last, with no other message's placeholder in between."""

    turn: int
    start: int
    stop: int
    # Whether the last is a call's name, which its arguments follow.
    ends_in_call: bool


class _Prompt(NamedTuple):
    """What a template writes after a message's text, when an answer is asked for."""

    closing: str
    header: str


class AnswerFinder:
    """Finds the trained turns in one template's renderings."""

    def __init__(self, template: ChatTemplate, ends: TurnEnds) -> None:
        self._template = template
        self._ends = ends
        self._closer = any_of(ends.closers)
        self._prompt_after = functools.lru_cache(maxsize=256)(self._render_prompt)

    def answers(self, outline: Outline, rendering: str) -> list[Span]:
        """Return the span of each trained turn. Raise `DataError` if the rendering doesn't show a turn's bounds."""
        conversation = outline.conversation
        speeches = _speeches(outline, rendering)
        shown = {speech.turn for speech in speeches}
        for turn, is_trained in enumerate(conversation.is_trained):
            if is_trained and turn not in shown:
                raise DataError(f"the chat template gives message {turn + 1}, an empty answer, no place. {_REMEDY}")
        spans = []
        for number, speech in enumerate(speeches):
            if not conversation.is_trained[speech.turn]:
                continue
            previous = speeches[number - 1] if number else None
            following = speeches[number + 1] if number + 1 < len(speeches) else None
            start = self._start(conversation, rendering, previous, speech, shown)
            closer = self._closer.search(rendering, speech.stop, following.start if following else len(rendering))
            spans.append(Span(start, closer.end() if closer else self._open_end(conversation, speech, following)))
        return spans

    def _open_end(self, conversation: Conversation, speech: _Speech, following: _Speech | None) -> int:
        """Return the end of a turn that no stop token follows. Raise `DataError` unless the assistant goes on."""
        # Some templates join an assistant's messages into one turn.
        is_continued = following is not None and conversation.messages[following.turn]["role"] == "assistant"
        if is_continued and not speech.ends_in_call:
            return speech.stop
        raise DataError(
            f"the chat template ends message {speech.turn + 1} with none of its stop tokens, {self._ends.stops}, so a "
            f"model would not learn to stop there. {_REMEDY}"
        )

    def _start(
        self, conversation: Conversation, rendering: str, previous: _Speech | None, speech: _Speech, shown: set[int]
    ) -> int:
        # Some templates sort the results of several calls, so the last to be written needn't be the last message.
        is_adjacent = previous is not None and shown.issuperset(range(previous.turn + 1, speech.turn))
        role = conversation.messages[previous.turn]["role"] if previous else None
        # A conversation that has only a system message so far is one that many templates refuse.
        if previous and is_adjacent and role != "assistant" and (previous.turn > 0 or role == "user"):
            return self._start_by_prompt(conversation, rendering, previous, speech)
        start = self._start_by_header(conversation, rendering, previous.stop if previous else 0, speech)
        if start is None and previous and is_adjacent and role == "assistant":
            start = self._start_of_continuation(rendering, previous, speech)
        if start is not None:
            return start
        # Without a header, only plain text shows where it begins: a call or reasoning has markers before it.
        if rendering[speech.start : speech.stop] == conversation.messages[speech.turn]["content"].strip():
            return speech.start
        raise DataError(f"the chat template doesn't show where message {speech.turn + 1} begins. {_REMEDY}")

    def _start_by_prompt(self, conversation: Conversation, rendering: str, previous: _Speech, speech: _Speech) -> int:
        """Return where the rendering diverges from the generation prompt that would follow the previous message."""
        prompt = self._prompt(conversation, conversation.messages[previous.turn], previous.turn)
        # The prompt may go further than this turn does, as when it opens reasoning that the turn doesn't have.
        shared = self._template.shared_prefix(prompt.closing + prompt.header, rendering[previous.stop : speech.start])
        follows_user = conversation.messages[previous.turn]["role"] == "user"
        misses_header = follows_user and prompt.header.strip() and len(shared) <= len(prompt.closing)
        if misses_header or len(shared) < len(prompt.closing.rstrip()):
            raise DataError(
                f"the chat template's generation prompt is {prompt.closing + prompt.header!r:.100}, but it begins "
                f"message {speech.turn + 1} with {rendering[previous.stop : speech.start]!r:.100}, so what the model "
                f"would generate can't be told. {_REMEDY}"
            )
        return previous.stop + len(shared)

    def _start_by_header(
        self, conversation: Conversation, rendering: str, earliest: int, speech: _Speech
    ) -> int | None:
        """Return the end of the header of a turn that comes first or follows the assistant; None if it has none."""
        prompt = self._prompt(conversation, probes.user(placeholder(0)), 0)
        # Some templates have the assistant's header in what closes the user's turn.
        words = self._template.words(prompt.header or "".join(self._closer.split(prompt.closing, maxsplit=1)[1:]))
        while "".join(words).strip():
            header = "".join(words)
            found = rendering.rfind(header, earliest, speech.start)
            if found >= 0:
                return found + len(header)
            words.pop()
        return None

    def _start_of_continuation(self, rendering: str, previous: _Speech, speech: _Speech) -> int | None:
        """Return the start of a turn without a header, which continues the assistant's previous message."""
        closer = self._closer.search(rendering, previous.stop, speech.start)
        if closer:
            return speech.start - len(rendering[closer.end() : speech.start].lstrip())
        return None if previous.ends_in_call else previous.stop

    def _prompt(self, conversation: Conversation, last: Message, turn: int) -> _Prompt:
        """Return the generation prompt after the message `last`, from the shortest conversation like this one.

        Rendering all that comes before each turn would take a time that grows with the square of their number.
        """
        first = conversation.messages[0]
        messages = [first] if first["role"] in ("system", "developer") and turn > 0 else []
        if last["role"] in _RESULT_ROLES:
            call = [probes.call(self._ends.arguments_as_text)] if self._ends.writes_calls else [probes.answer()]
            messages += [probes.user(), *call, probes.result(last["content"], last["role"])]
        elif last["role"] == "user":
            messages.append(probes.user(last["content"]))
        else:
            messages += [probes.user(), {"role": last["role"], "content": last["content"]}]
        likeness = json.dumps([messages, bool(conversation.tools), conversation.template_options], default=str)
        return self._prompt_after(PLACEHOLDER.sub(placeholder(0), likeness))

    def _render_prompt(self, likeness: str) -> _Prompt:
        messages, has_tools, options = json.loads(likeness)
        tools = probes.TOOLS if has_tools else None
        closed = self._template.render(messages, tools, options).rpartition(placeholder(0))[2]
        prompted = self._template.render(messages, tools, options, prompt=True).rpartition(placeholder(0))[2]
        closing = self._template.shared_prefix(prompted, closed.removesuffix(trailing_header(self._template, tools)))
        return _Prompt(closing, prompted[len(closing) :])


def _speeches(outline: Outline, rendering: str) -> list[_Speech]:
    """Return the messages' spans in rendered order. A placeholder counts once: a result may repeat a call's name."""
    speeches: list[_Speech] = []
    seen = set()
    for match in PLACEHOLDER.finditer(rendering):
        number = int(match[1])
        hole = outline.holes[number]
        if hole.turn is None or number in seen:
            continue
        seen.add(number)
        if speeches and speeches[-1].turn == hole.turn:
            speeches[-1] = speeches[-1]._replace(stop=match.end(), ends_in_call=hole.kind == CALL)
        else:
            speeches.append(_Speech(hole.turn, match.start(), match.end(), hole.kind == CALL))
    return speeches
