"""The tokens at which a model that is trained on conversations must stop generating."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import DataError
from . import probes
from .template import ChatTemplate
from .turn_ends import trailing_header, turn_ends

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def stop_tokens(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Return the ids of the tokens that end an assistant's turn: an answer's first, then a tool call's.

    Raises:
        DataError: If the tokenizer has no chat template, or one that can't be trained with.

    Example:
        >>> from ds_pipeline_data.corpus import load_tokenizer
        >>> stop_tokens(load_tokenizer("bytes"))
        [256]
    """
    stops = [token for template in _templates(tokenizer) for token in turn_ends(template).stops]
    return list(tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops))))


def has_irregular_turn_ends(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Return True if the end of a rendered conversation doesn't plainly show the chat template's stop token.

    Either the template writes none there, as GLM's, or it appends the next turn's header to an ending of several
    tokens, as Command A's. The result is False for a tokenizer without a usable template. Only probes are rendered.
    """
    try:
        return any(map(_is_irregular, _templates(tokenizer)))
    except DataError:
        return False


def _templates(tokenizer: PreTrainedTokenizerFast) -> list[ChatTemplate]:
    """Return the tokenizer's default template, and its template for tools if that is another."""
    plain = ChatTemplate(tokenizer)
    for_tools = ChatTemplate(tokenizer, with_tools=True)
    return [plain] if for_tools.source == plain.source else [plain, for_tools]


def _is_irregular(template: ChatTemplate) -> bool:
    ends = turn_ends(template)
    if ends.missing_after_answer is not None:
        return True
    if ends.writes_calls and len(ends.closers) > 1 and trailing_header(template, probes.TOOLS):
        return True
    if not trailing_header(template):
        return False
    # Where questions and answers alike end with the stop token and then the header, the header hides nothing.
    after_answer = template.render([probes.user(), probes.answer()]).rpartition(probes.ANSWER)[2]
    after_question = template.render([probes.user()], prompt=True).rpartition(probes.QUESTION)[2]
    return after_answer != after_question or template.added_token.findall(after_answer)[0] != ends.stops[0]
