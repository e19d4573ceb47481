"""A row as text, with marks around what is trained on."""

from __future__ import annotations

import codecs
import itertools
import os
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.text import Text

from ..corpus.packing.rows import PAIR_ID, TokenRow, halves_of
from .output import plain

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_OPEN = "⟦"
_CLOSE = "⟧"
LEGEND = f"The loss is on the tokens between {_OPEN} and {_CLOSE}."

_SHOWN_CHARACTERS = 400
_SHOWN_PASSAGES = 10
_ELLIPSIS = " [...] "
# How a vocabulary with byte fallback names a byte.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Passage(NamedTuple):
    """Consecutive text of a row that is either all trained on, or not at all."""

    text: str
    is_trained_on: bool


def unpadded_length(row: TokenRow) -> int:
    """Return a row's length without padding, which is told by its position of 0: its token may be a real one."""
    later_positions = row["position_ids"].nonzero()
    return int(later_positions[-1]) + 1 if len(later_positions) else 1


class PairText:
    """A preference pair's two texts. It has the methods of `RowText`."""

    def __init__(self, row: TokenRow, tokenizer: PreTrainedTokenizerFast) -> None:
        self._texts = {
            name: RowText(half, tokenizer) for name, half in zip(("chosen", "rejected"), halves_of(row), strict=True)
        }

    def facts(self) -> dict[str, Any]:
        return {name: text.facts() for name, text in self._texts.items()}

    def marked(self, full: bool) -> Text:
        return Text("\n").join(
            Text.assemble((f"{name}: ", "bold"), text.marked(full)) for name, text in self._texts.items()
        )


def text_of(row: TokenRow, tokenizer: PreTrainedTokenizerFast) -> RowText | PairText:
    """Return the text of any row of a corpus."""
    return PairText(row, tokenizer) if PAIR_ID in row else RowText(row, tokenizer)


class RowText:
    """A row's text without its padding.

    Attributes:
        passages: The text, cut wherever the loss starts or stops. A character that several tokens share goes with the
            last of them.
    """

    def __init__(self, row: TokenRow, tokenizer: PreTrainedTokenizerFast) -> None:
        length = unpadded_length(row)
        self._tokenizer = tokenizer
        self._pieces = _pieces(row["input_ids"][:length].tolist(), tokenizer)
        self._positions = row["position_ids"][:length].tolist()
        self._is_target = (row["labels"][:length] >= 0).tolist()
        self._text = self._text_before(length)
        self.passages = self._cut(self._is_target)

    def facts(self) -> dict[str, Any]:
        """Return the row's entry in the JSON output."""
        # In `trained_on` a document's first token, which is never a target, goes with the token after it.
        with_first_tokens = list(self._is_target)
        for index, position in enumerate(self._positions[:-1]):
            if position == 0:
                with_first_tokens[index] = self._is_target[index + 1]
        return {
            "text": self._text,
            "trained_on": "".join(passage.text for passage in self._cut(with_first_tokens) if passage.is_trained_on),
            "passages": [passage._asdict() for passage in self.passages],
        }

    def marked(self, full: bool) -> Text:
        """Return the text with its marks. Unless `full`, long passages lose their middles, so that the seams show."""
        passages = self.passages
        if not full and len(self._text) > _SHOWN_CHARACTERS:
            passages = passages[:_SHOWN_PASSAGES]
            most = _share_of_each([len(passage.text) for passage in passages])
            passages = [passage._replace(text=_shortened(passage.text, most)) for passage in passages]
        marked = Text()
        for text, is_trained_on in passages:
            escaped = text.replace(_OPEN, ascii(_OPEN)[1:-1]).replace(_CLOSE, ascii(_CLOSE)[1:-1])
            marked.append(plain(_OPEN + escaped + _CLOSE) if is_trained_on else plain(escaped, "dim"))
        if len(passages) < len(self.passages):
            marked.append(_ELLIPSIS.rstrip())
        return marked

    def _cut(self, is_trained: list[bool]) -> list[Passage]:
        """Return the passages. Ever longer beginnings are decoded, since a passage alone could lose its first space."""
        passages = []
        tokens = 0
        start = 0
        for is_trained_on, group in itertools.groupby(is_trained):
            tokens += len(list(group))
            beginning = self._text_before(tokens)
            if not self._text.startswith(beginning):
                # It ends inside a character.
                beginning = os.path.commonprefix([beginning, self._text])  # noqa: RUF071  # These aren't paths.
            stop = max(start, len(beginning))
            if stop > start:
                passages.append(Passage(self._text[start:stop], is_trained_on))
            start = stop
        return passages

    def _text_before(self, token: int) -> str:
        names = list(itertools.chain.from_iterable(self._pieces[:token]))
        return str(self._tokenizer.convert_tokens_to_string(names))


def _pieces(tokens: list[int], tokenizer: PreTrainedTokenizerFast) -> list[list[str]]:
    """Return, for each token, the names in the vocabulary that the decoder is to get for it.

    A decoder turns a whole run of byte tokens into U+FFFD if any of it is no UTF-8, as where a row cuts a character.
    So it gets only whole characters, each at its last byte, with U+FFFD in the place of a broken one.
    """
    names = tokenizer.convert_ids_to_tokens(tokens)
    # A model may have more rows than its tokenizer has tokens.
    names = [f"<id:{token}>" if name is None else name for token, name in zip(tokens, names, strict=True)]
    byte_tokens = [_BYTE_TOKEN.fullmatch(name) for name in names]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pieces = []
    for name, byte, next_byte in zip(names, byte_tokens, [*byte_tokens[1:], None], strict=True):
        if byte is None:
            pieces.append([name])
        else:
            characters = decoder.decode(bytes.fromhex(byte[1]), final=next_byte is None)
            pieces.append([f"<0x{value:02X}>" for value in characters.encode()])
    return pieces


def _share_of_each(lengths: list[int]) -> int:
    """Return the most characters of each passage, such that short ones leave their share to the long ones."""
    left = _SHOWN_CHARACTERS
    for done, length in enumerate(sorted(lengths)):
        share = left // (len(lengths) - done)
        if length > share:
            return share
        left -= length
    return _SHOWN_CHARACTERS


def _shortened(text: str, most: int) -> str:
    if len(text) <= most + len(_ELLIPSIS):
        return text
    return text[: most // 2] + _ELLIPSIS + text[-(most // 2) :]
