"""How a template ends an assistant's turn, and whether it can write a tool call, as learned from probes."""

import re
from typing import NamedTuple

from ...errors import DataError
from ..schemas.contents import Message
from . import probes
from .template import ChatTemplate, TemplateRefusal


class TurnEnds(NamedTuple):
    """What a template does at the end of an assistant's turn."""

    # The tokens at which generation must stop, that of a last answer first.
    stops: list[str]
    # Those, and any that the template puts in their place once the conversation has gone on.
    closers: list[str]
    # Whether a turn ends only with the marker of the next speaker, as in GLM, so that the last turn has no end.
    by_next_marker: bool
    writes_calls: bool
    # Whether the template takes a call's arguments as JSON text, and not as a dictionary.
    arguments_as_text: bool


def turn_ends(template: ChatTemplate) -> TurnEnds:
    """Raises `DataError` if the template drops the messages, or ends an answer with no token."""
    exchange = [probes.user(), probes.answer()]
    at_end = _plain_exchange(template, exchange).rpartition(probes.ANSWER)[2]
    went_on = _between(template, [*exchange, probes.user(probes.FOLLOW_UP)], probes.ANSWER, probes.FOLLOW_UP)
    by_next_marker = not template.added_token.search(at_end)
    if by_next_marker:
        marker = template.added_token.match(went_on.lstrip())
        answer_ends = [marker[0]] if marker else []
    elif _always_prompts(template, at_end):
        answer_ends = template.added_token.findall(at_end)[:1]
    else:
        answer_ends = _ends(template, at_end, went_on)
    if not answer_ends:
        raise DataError(
            f"the chat template ends an answer with {at_end!r:.60}, in which the tokenizer has no token of its own, so "
            "a model would never learn to stop. Add the template's markers to the tokenizer, or end each answer with "
            "{{ eos_token }} in data.chat_template."
        )
    arguments_as_text = not _writes_call(template, False) and _writes_call(template, True)
    writes_calls = _writes_call(template, arguments_as_text)
    call_ends = _call_ends(template, arguments_as_text, by_next_marker) if writes_calls else []
    closers = list(dict.fromkeys(answer_ends + call_ends))
    # gpt-oss closes earlier answers with the token that also closes reasoning, where generation must go on.
    thought = [probes.user(), probes.answer(reasoning_content=probes.REASONING)]
    inside_turn = _between(template, thought, probes.REASONING, probes.ANSWER)
    stops = [token for token in closers if token == closers[0] or token not in inside_turn]
    return TurnEnds(stops, closers, by_next_marker, writes_calls, arguments_as_text)


def _plain_exchange(template: ChatTemplate, exchange: list[Message]) -> str:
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


def _always_prompts(template: ChatTemplate, at_end: str) -> bool:
    """Whether `at_end` may hold the next turn's header: some templates write the generation prompt unasked."""
    after_question = [_between(template, [probes.user()], probes.QUESTION, prompt=prompt) for prompt in (False, True)]
    return after_question == [at_end, at_end]


def _ends(template: ChatTemplate, at_end: str, went_on: str) -> list[str]:
    """The last token that closes a turn wherever it stands; or else the one at the end, and the one in the middle.

    What only the last turn has beyond that, such as Phi-3's end of text, comes after generation has stopped.
    """
    last = template.added_token.findall(at_end)
    middle = template.added_token.findall(went_on)
    shared = 0
    while shared < min(len(last), len(middle)) and last[shared] == middle[shared]:
        shared += 1
    if shared:
        return [last[shared - 1]]
    return last[:1] + middle[:1]


def _writes_call(template: ChatTemplate, arguments_as_text: bool) -> bool:
    try:
        return probes.ARGUMENT in template.render([probes.user(), probes.call(arguments_as_text)], probes.TOOLS)
    except TemplateRefusal:
        return False


def _call_ends(template: ChatTemplate, arguments_as_text: bool, by_next_marker: bool) -> list[str]:
    exchange = [probes.user(), probes.call(arguments_as_text)]
    at_end = _between(template, exchange, probes.ARGUMENT)
    went_on = _between(template, [*exchange, probes.result()], probes.ARGUMENT, probes.RESULT)
    if by_next_marker:
        return template.added_token.findall(went_on.removeprefix(at_end))[:1]
    # The tokens that close the call itself come first, so it is the last one that ends the turn.
    last = template.added_token.findall(at_end)
    middle = template.added_token.findall(went_on)
    return last[-1:] + middle[len(last) - 1 : len(last)]


def _between(
    template: ChatTemplate, messages: list[Message], first: str, second: str = "\0", prompt: bool = False
) -> str:
    """What the template writes after `first`, up to `second` or the end. Nothing if it refuses, or drops `first`."""
    tools = probes.TOOLS if any("tool_calls" in message for message in messages) else None
    try:
        text = template.render(messages, tools, prompt=prompt)
    except TemplateRefusal:
        return ""
    return text.partition(first)[2].partition(second)[0]
