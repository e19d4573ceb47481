"""How a chat template ends an assistant's turn, and whether it writes tool calls, found by rendering probes."""

import re
from typing import Any, NamedTuple

from ...errors import DataError
from ..schemas.contents import Message
from . import probes
from .template import ChatTemplate, TemplateRefusal


class MissingStop(NamedTuple):
    """The edit that ends a conversation's last turn as the template would if another speaker followed.

    Attributes:
        surplus: What the template writes only at the end of a conversation, and which is removed.
        ending: What is appended, up to and including the stop token.
    """

    surplus: str
    ending: str

    def added_to(self, text: str) -> str:
        """Return a rendered conversation with the stop token after its last turn."""
        return text.removesuffix(self.surplus) + self.ending


class TurnEnds(NamedTuple):
    """What a template writes at the end of an assistant's turn.

    Attributes:
        stops: The tokens at which generation must stop, that of a final answer first.
        closers: The stop tokens, and any that the template puts in their place once the conversation has gone on.
        missing_after_answer: The edit for a final answer, if a turn ends only with the next speaker's marker, as in
            GLM's templates. Otherwise None.
        missing_after_call: The same for a final tool call.
        writes_calls: Whether the template renders tool calls.
        arguments_as_text: Whether it takes a call's arguments as JSON text, and not as a dictionary.
    """

    stops: list[str]
    closers: list[str]
    missing_after_answer: MissingStop | None
    missing_after_call: MissingStop | None
    writes_calls: bool
    arguments_as_text: bool


class _Ending(NamedTuple):
    """The tokens that close one kind of turn, and the edit that supplies the first if a final turn lacks it."""

    closers: list[str]
    missing: MissingStop | None = None


def turn_ends(template: ChatTemplate) -> TurnEnds:
    """Return how `template` ends an assistant's turn.

    Raises:
        DataError: If the template drops the messages, or ends an answer with no token.
    """
    answer = _answer_ending(template)
    arguments_as_text = not _writes_call(template, False) and _writes_call(template, True)
    writes_calls = _writes_call(template, arguments_as_text)
    call = _call_ending(template, arguments_as_text, answer.missing is not None) if writes_calls else _Ending([])
    closers = list(dict.fromkeys(answer.closers + call.closers))
    # gpt-oss closes earlier answers with the token that also closes reasoning, where generation must go on.
    thought = [probes.user(), probes.answer(reasoning_content=probes.REASONING)]
    inside_turn = _between(template, thought, probes.REASONING, probes.ANSWER)
    stops = [token for token in closers if token == closers[0] or token not in inside_turn]
    return TurnEnds(stops, closers, answer.missing, call.missing, writes_calls, arguments_as_text)


def trailing_header(template: ChatTemplate, tools: list[Any] | None = None) -> str:
    """Return the assistant's header if `template` appends it to every conversation, as Command A's does; else "".

    Such a template ignores `add_generation_prompt=False`. The header begins the next turn, so it holds no stop token.
    """
    exchange = [probes.user(), probes.answer()]
    at_end = _between(template, exchange, probes.ANSWER, tools=tools)
    went_on = _between(template, [*exchange, probes.user(probes.FOLLOW_UP)], probes.ANSWER, probes.FOLLOW_UP, tools)
    closing = template.shared_prefix(at_end, went_on)
    only_at_end = at_end[len(closing) :]
    after_question = _between(template, exchange[:1], probes.QUESTION, tools=tools)
    if not went_on or not only_at_end.strip() or not after_question.endswith(only_at_end):
        return ""
    # Phi-3 ends every conversation with an end-of-text token, which unlike a header never comes before an answer.
    before_answer = _between(template, exchange, probes.QUESTION, probes.ANSWER, tools)
    if template.words(only_at_end.strip())[0] not in template.words(before_answer):
        return ""
    closing_tokens = list(template.added_token.finditer(closing))
    if not closing_tokens:
        # What is left is either the header or the turn's only closer. If it is the header, a prompt adds nothing.
        prompted = _between(template, exchange[:1], probes.QUESTION, tools=tools, prompt=True)
        return only_at_end if prompted == after_question else ""
    # All speakers' headers may begin with one token. It differs from a closer in also beginning the conversation.
    opening = re.match(rf"(?:{template.added_token.pattern}|\s)*", template.render(exchange, tools))
    opening_tokens = template.added_token.findall(opening[0]) if opening else []
    start = len(closing)
    while len(closing_tokens) > 1 and closing_tokens[-1][0] in opening_tokens:
        start = closing_tokens.pop().start()
    return at_end[start:]


def _answer_ending(template: ChatTemplate) -> _Ending:
    """Return how an answer ends. Raise `DataError` if that is with no token."""
    exchange = [probes.user(), probes.answer()]
    at_end = _render_plain_exchange(template, exchange).rpartition(probes.ANSWER)[2]
    went_on = _between(template, [*exchange, probes.user(probes.FOLLOW_UP)], probes.ANSWER, probes.FOLLOW_UP)
    last = template.added_token.findall(at_end.removesuffix(trailing_header(template)))
    if last:
        return _Ending(_answer_closers(last, template.added_token.findall(went_on)))
    if template.added_token.match(went_on.lstrip()):
        return _ending_by_next_marker(template, at_end, went_on)
    raise DataError(
        f"the chat template ends an answer with {at_end!r:.60}, in which the tokenizer has no token of its own, so "
        "a model would never learn to stop. Add the template's markers to the tokenizer, or end each answer with "
        "{{ eos_token }} in data.chat_template."
    )


def _render_plain_exchange(template: ChatTemplate, exchange: list[Message]) -> str:
    """Render a question and its answer. Raise `DataError` if the template refuses them or drops them."""
    remedy = "Set data.chat_template to a Jinja template for text, or to the path of a file that has one."
    try:
        text = template.render(exchange)
    except TemplateRefusal as refusal:
        raise DataError(f"the chat template fails on a plain question and answer ({refusal.cause}). {remedy}") from None
    if not re.search(f"{probes.QUESTION}.*{probes.ANSWER}", text, re.DOTALL):
        raise DataError(
            f"the chat template drops the messages: a question and its answer become {text!r:.80}. {remedy}"
        )
    return text


def _answer_closers(last: list[str], middle: list[str]) -> list[str]:
    """Return an answer's closers, given the tokens after a final answer and those after an earlier one.

    That is the last token which both have, or else the first of each. What only a final answer has beyond that, such
    as Phi-3's end-of-text token, comes after generation has stopped.
    """
    shared = 0
    while shared < min(len(last), len(middle)) and last[shared] == middle[shared]:
        shared += 1
    if shared:
        return [last[shared - 1]]
    return last[:1] + middle[:1]


def _writes_call(template: ChatTemplate, arguments_as_text: bool) -> bool:
    """Return True if the template renders a call whose arguments have this form."""
    try:
        return probes.ARGUMENT in template.render([probes.user(), probes.call(arguments_as_text)], probes.TOOLS)
    except TemplateRefusal:
        return False


def _call_ending(template: ChatTemplate, arguments_as_text: bool, by_next_marker: bool) -> _Ending:
    """Return how a turn with a tool call ends."""
    exchange = [probes.user(), probes.call(arguments_as_text)]
    at_end = _between(template, exchange, probes.ARGUMENT, tools=probes.TOOLS)
    went_on = _between(template, [*exchange, probes.result()], probes.ARGUMENT, probes.RESULT, probes.TOOLS)
    if by_next_marker:
        return _ending_by_next_marker(template, at_end, went_on)
    # The tokens that close the call itself come first, so it is the last one that ends the turn.
    last = template.added_token.findall(at_end.removesuffix(trailing_header(template, probes.TOOLS)))
    middle = template.added_token.findall(went_on)
    return _Ending(last[-1:] + middle[len(last) - 1 : len(last)])


def _ending_by_next_marker(template: ChatTemplate, at_end: str, went_on: str) -> _Ending:
    """Return the ending of a turn that has no closer of its own: the first token that the next speaker brings."""
    shared = len(template.shared_prefix(at_end, went_on))
    marker = template.added_token.search(went_on, shared)
    if marker is None:
        return _Ending([])
    return _Ending([marker[0]], MissingStop(at_end[shared:], went_on[shared : marker.end()]))


def _between(
    template: ChatTemplate,
    messages: list[Message],
    first: str,
    second: str = "\0",
    tools: list[Any] | None = None,
    prompt: bool = False,
) -> str:
    """Return what the template writes after `first`, up to `second` or the end; "" if it refuses or drops `first`."""
    try:
        text = template.render(messages, tools, prompt=prompt)
    except TemplateRefusal:
        return ""
    return text.partition(first)[2].partition(second)[0]
