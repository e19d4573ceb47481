"""A tokenizer that gives a text's own tokens: none added, none cut off, and with their true offsets."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..notices import log

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerFast

TokenArray = NDArray[np.int32]
# The results of one call are all in memory at once. A window of a megabyte fits, with its passages' margins.
_CHARACTERS_PER_CALL = 1_200_000


class BareTokenizer:
    """A copy of a transformers tokenizer's backend, which is called directly.

    Through transformers, every call would work out offsets and make several Python lists for each text. It is a copy
    because the original keeps the settings of whoever called it last, and its post-processor may trim the offsets.

    Attributes:
        added_tokens: The texts that become one token wherever they occur.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, parse_special_tokens: bool) -> None:
        from tokenizers import Tokenizer, models

        self._parse_special_tokens = parse_special_tokens
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        self._may_break_ties_otherwise = isinstance(self._backend.model, models.Unigram)
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = [token.content for token in added.values() if parse_special_tokens or not token.special]
        if not parse_special_tokens:
            special = {number: token.content for number, token in added.items() if token.special}
            special.pop(tokenizer.unk_token_id, None)
            self._keep_as_text(special)

    def tokens(self, texts: Sequence[str]) -> Iterator[TokenArray]:
        """Yield each text's tokens. This is quicker than `encodings`."""
        return map(tokens_of, self._encode(self._backend.encode_batch_fast, texts))

    def encodings(self, texts: Sequence[str]) -> Iterator[Encoding]:
        """Yield each text's tokens with their offsets."""
        return self._encode(self._backend.encode_batch, texts)

    def note_cut_word(self) -> None:
        """Note that a passage begins inside a word, and warn once if the tokenizer may then break ties otherwise."""
        if self._may_break_ties_otherwise:
            self._may_break_ties_otherwise = False
            log.warning(
                "A long document is tokenized in parts, and one begins inside a word. Where such a word can be split "
                "in two ways of equal score, a Unigram tokenizer chooses by rounding errors, and may choose otherwise "
                "than in the whole document. The tokens spell the same text."
            )

    def _encode(self, encode_batch: Callable[..., list[Encoding]], texts: Sequence[str]) -> Iterator[Encoding]:
        # Set for each use, since it is lost when the backend is pickled for a worker.
        self._backend.encode_special_tokens = not self._parse_special_tokens
        batch: list[str] = []
        characters = 0
        for text in texts:
            batch.append(text)
            characters += len(text)
            if characters >= _CHARACTERS_PER_CALL:
                yield from encode_batch(batch, add_special_tokens=False)
                batch = []
                characters = 0
        if batch:
            yield from encode_batch(batch, add_special_tokens=False)

    def _keep_as_text(self, special: dict[int, str]) -> None:
        """Stop the model from finding these special tokens in text, as T5's does by having them among its pieces."""
        # After a line break, no prefix space can merge with the first character.
        spelled = self.tokens([f"{text}\n{text}" for text in special.values()])
        found = {text for (number, text), tokens in zip(special.items(), spelled, strict=True) if number in tokens}
        # A single character has no other spelling.
        found = {text for text in found if len(text) > 1}
        if found:
            self._backend.model = _model_without(self._backend, found)


def _model_without(backend: Tokenizer, pieces: set[str]) -> Any:
    """Return the backend's model with the same numbering, in which no text has any of these pieces."""
    from tokenizers import Tokenizer

    def out_of_reach(piece: str) -> str:
        # Unicode's non-characters, which are set aside for a program's own use.
        return f"\ufdd0{piece}\ufdd1" if piece in pieces else piece

    rules = json.loads(backend.to_str())
    model = rules["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[out_of_reach(piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {out_of_reach(piece): number for piece, number in model["vocab"].items()}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if pieces.isdisjoint([*pair, "".join(pair)])]
    return Tokenizer.from_str(json.dumps({**rules, "added_tokens": []})).model


def tokens_of(encoding: Encoding) -> TokenArray:
    """Return an encoding's token ids as an array."""
    return np.fromiter(encoding.ids, np.int32, len(encoding))


def tokens_before(encoding: Encoding, position: int) -> int:
    """Return the number of tokens that end at or before a position in the text."""
    token: int | None = encoding.char_to_token(position)
    if token is not None:
        return token
    # No token stands for the character there: the tokenizer drops it, or the text has ended.
    return next((index for index, (_, end) in enumerate(encoding.offsets) if end > position), len(encoding))
