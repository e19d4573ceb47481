"""Loading a tokenizer, and telling one from another."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING

from ..errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

BYTES = "bytes"
_END_OF_TEXT = "<|end|>"
_PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END_OF_TEXT + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(name: str, chat_template: str | None = None) -> PreTrainedTokenizerFast:
    """Load a transformers tokenizer that a corpus can be prepared with.

    Args:
        name: A hub name, a folder, or "bytes". The last needs no download: it has one token for each byte, one for
            the end of a document, and a plain chat template.
        chat_template: A Jinja template to use in place of the tokenizer's own.

    Raises:
        DataError: If it can't be loaded, or lacks an end-of-text token or a `tokenizer.json`.

    Example:
        >>> tokenizer = load_tokenizer("bytes")
        >>> tokenizer("hi")["input_ids"], tokenizer.eos_token_id
        ([104, 105], 256)
    """
    tokenizer = _byte_tokenizer() if name == BYTES else _pretrained(name)
    # Only a fast tokenizer can be fingerprinted, and gives the offsets by which a chat's answers are found.
    if tokenizer.eos_token_id is None or not tokenizer.is_fast:
        raise DataError(
            f"the tokenizer {name!r} lacks an end-of-text token or a tokenizer.json. Use one that has both."
        )
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    return tokenizer


def _pretrained(name: str) -> PreTrainedTokenizerFast:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise DataError(
            f"the tokenizer {name!r} can't be loaded ({error}). Give a hub name, a folder, or bytes."
        ) from None


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    """A BPE model that knows no character, and so falls back to bytes for all of them."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT, chat_template=_PLAIN_CHAT_TEMPLATE)


def fingerprint(tokenizer: PreTrainedTokenizerFast) -> str:
    """A hash of all that decides a tokenizer's output, whatever name it was loaded by."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    # These two are left over from whichever call came last, and aren't part of the tokenizer.
    rules["truncation"] = None
    rules["padding"] = None
    description = [rules, tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()
