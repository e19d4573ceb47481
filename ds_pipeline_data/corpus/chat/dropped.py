"""Detecting the parts of a conversation that a chat template leaves out."""

from ...errors import DataError
from . import probes
from .outline import CALL, CONTENT, PLACEHOLDER, REASONING, TOOL, Hole, Outline, placeholder
from .template import ChatTemplate, TemplateRefusal
from .turn_ends import TurnEnds

_ANOTHER = "give a data.chat_template that shows it."
_REMEDIES = {
    CALL: "Give a data.chat_template that writes every call, or remove the record.",
    REASONING: f"Remove the reasoning, or {_ANOTHER}",
}


def drops_earlier_reasoning(template: ChatTemplate, ends: TurnEnds, outline: Outline, rendering: str) -> bool:
    """Return True if a rendered outline lacks the reasoning of earlier turns, which many templates drop by design.

    Raises:
        DataError: If it lacks anything else.
    """
    shown = {int(number) for number in PLACEHOLDER.findall(rendering)}
    drops = False
    for number, hole in enumerate(outline.holes):
        if hole.kind == CALL and not ends.writes_calls:
            raise _refusal(outline, hole)
        if number in shown or hole.kind not in (CONTENT, REASONING, CALL, TOOL):
            continue
        if not _is_earlier_reasoning(template, outline, number):
            raise _refusal(outline, hole)
        drops = True
    return drops


def _is_earlier_reasoning(template: ChatTemplate, outline: Outline, number: int) -> bool:
    """Return True if a dropped hole is reasoning that isn't trained on, or would be shown if its turn came last."""
    hole = outline.holes[number]
    conversation = outline.conversation
    if hole.turn is None:
        return False
    if hole.kind == REASONING and not conversation.is_trained[hole.turn]:
        return True
    message = conversation.messages[hole.turn]
    # gpt-oss takes the text beside a call for reasoning.
    is_reasoning = hole.kind == REASONING or (hole.kind == CONTENT and "tool_calls" in message)
    if not is_reasoning or hole.turn == len(conversation.messages) - 1:
        return False
    tools = probes.TOOLS if conversation.tools else None
    try:
        return placeholder(number) in template.render([probes.user(), message], tools, conversation.template_options)
    except TemplateRefusal:
        return False


def _refusal(outline: Outline, hole: Hole) -> DataError:
    if hole.turn is None:
        return DataError(
            f"the chat template drops the tools ({hole.text!r:.40}), so a model would learn to call what it was never "
            "offered. Give a data.chat_template that shows them, or describe them in the system message and remove "
            "them from the record."
        )
    role = outline.conversation.messages[hole.turn]["role"]
    remedy = _REMEDIES.get(hole.kind, f"Move it to another message, or {_ANOTHER}")
    return DataError(
        f"the chat template drops the {hole.kind} of message {hole.turn + 1} ({role}: {hole.text!r:.40}). {remedy}"
    )
