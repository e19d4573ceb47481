"""Loading a tokenizer, and telling one from another."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...errors import DataError
from ..chat.template_files import use_chat_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

BYTES = "bytes"
_END_OF_TEXT = "<|end|>"
_PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END_OF_TEXT + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(
    name: str,
    chat_template: str | os.PathLike[str] | Mapping[str, str] | None = None,
    *,
    added_tokens: Sequence[str] = (),
    added_special_tokens: Sequence[str] = (),
    end_token: str | None = None,
) -> PreTrainedTokenizerFast:
    """Load a transformers tokenizer that a corpus can be prepared with.

    Args:
        name: A hub name, a folder, or "bytes". The last needs no download: it has one token for each byte, one for
            the end of a document, and a plain chat template.
        chat_template: A template to use in place of the tokenizer's own: Jinja text, or several by name; or the path
            of a .jinja file, a tokenizer_config.json, a chat_template.json, or a model's folder.
        added_tokens: Strings that are to be one token each, wherever they occur. New ones get the next ids, in order.
        added_special_tokens: The same for markers, which come after those. They are tokens where a template writes
            them, and stay text in the data unless its spec has `parse_special_tokens`.
        end_token: The special token that ends a document or a completion, in place of the tokenizer's `eos_token`.

    Raises:
        DataError: If it can't be loaded, or lacks a vocabulary, an end-of-text token or a `tokenizer.json`; if the
            template can't be read or drops the messages; or if `end_token` isn't a special token.

    Example:
        >>> tokenizer = load_tokenizer("bytes")
        >>> tokenizer("hi")["input_ids"], tokenizer.eos_token_id
        ([104, 105], 256)
        >>> tokenizer = load_tokenizer("bytes", added_tokens=["hi"], added_special_tokens=["<eot>"], end_token="<eot>")
        >>> tokenizer("hi")["input_ids"], tokenizer.eos_token_id
        ([257], 258)
    """
    tokenizer = _byte_tokenizer() if name == BYTES else _pretrained(name)
    # Only a fast tokenizer can be fingerprinted, and gives the offsets by which a chat's answers are found.
    if not tokenizer.is_fast:
        raise DataError(f"the tokenizer {name!r} lacks a tokenizer.json. Use one that has it.")
    _add_tokens(tokenizer, added_tokens, added_special_tokens)
    if end_token is not None:
        _set_end_token(tokenizer, end_token)
    if tokenizer.eos_token_id is None:
        raise DataError(
            f"the tokenizer {name!r} lacks an end-of-text token. Name one of its special tokens as `end_token`."
        )
    if chat_template is not None:
        use_chat_template(tokenizer, chat_template)
    return tokenizer


def _add_tokens(tokenizer: PreTrainedTokenizerFast, plain: Sequence[str], special: Sequence[str]) -> None:
    for option, tokens in (("added_tokens", plain), ("added_special_tokens", special)):
        # A set would give each rank other ids, since its order differs from one process to the next.
        is_list = isinstance(tokens, Sequence) and not isinstance(tokens, str)
        if not is_list or not all(isinstance(token, str) and token for token in tokens):
            raise DataError(f"{option} is {tokens!r:.80}. Give a list of strings, none of them empty.")
    if not plain and not special:
        return
    already_special = _special_tokens(tokenizer)
    for token in plain:
        if token in special or token in already_special:
            raise DataError(f"added_tokens has {token!r}, which is a special token. Leave it out of added_tokens.")
    # Adding one a second time would reset how it treats the white space around it.
    already_added = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in dict.fromkeys(plain) if token not in already_added])
    new_special = [token for token in dict.fromkeys(special) if token not in already_special]
    if new_special:
        tokenizer.add_special_tokens({"extra_special_tokens": new_special}, replace_extra_special_tokens=False)


def _set_end_token(tokenizer: PreTrainedTokenizerFast, token: str) -> None:
    """Make a special token the end token. Any other would become special when an export is loaded, so is refused."""
    special = _special_tokens(tokenizer)
    if token not in special:
        raise DataError(
            f"end_token is {token!r}, which isn't one of the tokenizer's special tokens, such as {special[:4]}. Name "
            "one of those, or list it in added_special_tokens too."
        )
    tokenizer.eos_token = token


def _special_tokens(tokenizer: PreTrainedTokenizerFast) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def _pretrained(name: str) -> PreTrainedTokenizerFast:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise DataError(
            f"the tokenizer {name!r} can't be loaded ({error}). Give a hub name, a folder, or bytes."
        ) from None
    # From a config alone, a family's class makes one that drops all text: its markers, and at most one other token.
    # The plain class always comes from a tokenizer.json, which may well consist of added tokens.
    if type(tokenizer) is not PreTrainedTokenizerFast and len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
        raise DataError(
            f"the tokenizer {name!r} has no vocabulary, as when only a model was saved there or a download is "
            "unfinished. Put its tokenizer.json there, or name a tokenizer that is whole."
        )
    return tokenizer


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer with a token for each byte: a BPE model that knows no character, and falls back to bytes."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT, chat_template=_PLAIN_CHAT_TEMPLATE)


def fingerprint(tokenizer: PreTrainedTokenizerFast) -> str:
    """Return a SHA-256 hex digest of all that decides a tokenizer's output, whatever name it was loaded by."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    # These two are left over from whichever call came last, and aren't part of the tokenizer.
    rules["truncation"] = None
    rules["padding"] = None
    description = [rules, tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()


def vocabulary_digest(tokenizer: PreTrainedTokenizerFast) -> str:
    """Return 16 hex digits that identify which string each token id stands for, added tokens included.

    Weights that were trained with one tokenizer fit another only if the digests are equal. The chat template, the
    choice of end token and the layout of the tokenizer's files don't count. Run folders store the digest, so its
    definition must never change.

    Example:
        >>> vocabulary_digest(load_tokenizer("bytes"))
        'd8d7005d231300d2'
    """
    tokens_by_id = sorted((token_id, token) for token, token_id in tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps(tokens_by_id).encode()).hexdigest()[:16]
