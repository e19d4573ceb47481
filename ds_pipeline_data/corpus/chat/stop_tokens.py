"""The tokens at which a model that is trained on conversations must stop generating."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .template import ChatTemplate
from .turn_ends import turn_ends

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def stop_tokens(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """The tokens with which the chat template teaches an assistant's turn to end: an answer's first, then a call's.

    Raises:
        DataError: If the tokenizer has no chat template, or one that can't be trained with.

    Example:
        >>> from ds_pipeline_data.corpus import load_tokenizer
        >>> stop_tokens(load_tokenizer("bytes"))
        [256]
    """
    plain = ChatTemplate(tokenizer)
    stops = turn_ends(plain).stops
    for_tools = ChatTemplate(tokenizer, with_tools=True)
    if for_tools.source != plain.source:
        stops = stops + turn_ends(for_tools).stops
    return list(tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops))))
