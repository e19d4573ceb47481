"""The tokens at which a run's conversations teach the model to stop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..corpus.chat.stop_tokens import stop_tokens
from ..errors import DataError
from ..log import log

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def ends_of_turn(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Those of the chat template. Row version 1 trains with templates that don't show them, which gives a warning."""
    try:
        return stop_tokens(tokenizer)
    except DataError as error:
        log.warning("An export will stop only at the end token, unless you edit its generation_config.json: %s", error)
        return []
