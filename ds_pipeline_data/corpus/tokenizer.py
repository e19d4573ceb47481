"""Loading a tokenizer, and telling one from another."""

import hashlib
import json
from typing import Any

from ..errors import DataError

BYTES = "bytes"
_END = "<|end|>"
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(name: str, chat_template: str | None = None) -> Any:
    """A hub name, a folder, or "bytes": one token for each byte, and one for the end of a document."""
    tokenizer = _byte_tokenizer() if name == BYTES else _pretrained(name)
    if tokenizer.eos_token_id is None or not tokenizer.is_fast:
        raise DataError(
            f"the tokenizer {name!r} lacks an end-of-text token or a tokenizer.json. Use one that has both."
        )
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    return tokenizer


def _pretrained(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise DataError(
            f"the tokenizer {name!r} can't be loaded ({error}). Give a hub name, a folder, or bytes."
        ) from None


def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_PLAIN_CHAT)


def fingerprint(tokenizer: Any) -> str:
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    described = [{**rules, "truncation": None, "padding": None}, tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()
