"""From records to tokens, and to which of them are trained on."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from .chat import SEAM, Chats, as_messages
from .spec import CorpusSpec
from .text_files import Record


class Example(NamedTuple):
    tokens: NDArray[Any]
    # None where every token is a target.
    targets: NDArray[Any] | None


class Entry(NamedTuple):
    """A record's wanted columns, checked."""

    values: list[Any]
    record: Record
    size: int
    # Decided by its content alone: the same on any layout and in any file order, and for its duplicates.
    held_out: bool


def entries(records: Iterable[Record], spec: CorpusSpec) -> Iterator[Entry]:
    """Those that aren't blank."""
    for record in records:
        try:
            values = [_value(record.fields, column, spec) for column in spec.columns]
            content = (
                json.dumps(values, ensure_ascii=False, default=str) if spec.messages else "\0".join(values)
            ).encode()
        except UnicodeEncodeError:
            raise DataError(
                f"{record.place}: the text has half of a \\u surrogate pair. Mend or remove the record."
            ) from None
        except DataError as error:
            raise DataError(f"{record.place}: {error}") from None
        if content.strip(b"\0 \t\r\n") or not (record.begins and record.ends):
            draw = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) if spec.validation else 0
            yield Entry(values, record._replace(fields={}), len(content), draw < spec.validation * 2**64)


def _value(fields: dict[str, Any], column: str, spec: CorpusSpec) -> Any:
    if column not in fields:
        raise DataError(
            f"there is no column {column!r}, only {list(fields)}. Name the ones to use with `text`, "
            "`prompt` and `completion`, or `messages`."
        )
    if spec.messages is not None:
        return as_messages(fields[column])
    if type(value := fields[column]) not in (str, int):
        raise DataError(f"column {column!r} is {value!r:.60}, not text. Make it a string, or remove the record.")
    return str(value)


def windows(stream: Iterable[Entry], size: int) -> Iterator[list[Entry]]:
    """Runs of entries of about `size` bytes."""
    window, total = [], 0
    for entry in stream:
        window.append(entry)
        # Each one costs memory, however short.
        if (total := total + entry.size + 64) >= size:
            yield window
            window, total = [], 0
    if window:
        yield window


class Encoder:
    def __init__(self, spec: CorpusSpec, tokenizer: Any) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        self._chats = Chats(tokenizer, spec.parse_special_tokens) if spec.messages is not None else None
        first = tokenizer("a")["input_ids"][0]
        self._start, self._end = [first] * (first == tokenizer.bos_token_id), [tokenizer.eos_token_id]

    def encode(self, window: list[Entry]) -> list[Example]:
        """The tokenizer spreads each window over all cores."""
        if not window:
            return []
        if self._chats is not None:
            return self._conversations(window, self._chats)
        if self._spec.has_answers:
            prompts = self._plain([entry.values[0] + self._spec.separator for entry in window])
            answers = self._plain([entry.values[1] for entry in window])
            return [self._answered(self._start + p, a + self._end) for p, a in zip(prompts, answers, strict=True)]
        return [
            Example(
                np.array(self._start * entry.record.begins + tokens + self._end * entry.record.ends, np.int32), None
            )
            for entry, tokens in zip(window, self._plain([entry.values[0] for entry in window]), strict=True)
        ]

    def _tokenized(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _plain(self, texts: list[str]) -> list[list[int]]:
        return list(self._tokenized(texts, split_special_tokens=not self._spec.parse_special_tokens)["input_ids"])

    @staticmethod
    def _answered(prompt: list[int], answer: list[int]) -> Example:
        return Example(np.array(prompt + answer, np.int32), np.arange(len(prompt) + len(answer)) >= len(prompt))

    def _conversations(self, window: list[Entry], chats: Chats) -> list[Example]:
        rendered = []
        for entry in window:
            try:
                text, answers = chats.render(entry.values[0])
            except DataError as error:
                raise DataError(f"{entry.record.place}: {error}") from None
            rendered.append((text.split(SEAM), answers))
        every_piece = [piece for pieces, _ in rendered for piece in pieces]
        encoded = self._tokenized(every_piece, split_special_tokens=False, return_offsets_mapping=True)
        results = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        examples = []
        for pieces, answers in rendered:
            tokens: list[int] = []
            ends: list[int] = []
            for start in itertools.accumulate((len(piece) + 1 for piece in pieces[:-1]), initial=0):
                piece_tokens, offsets = next(results)
                tokens += piece_tokens
                ends += [start + end for _, end in offsets]
            at = np.array(ends)
            examples.append(Example(np.array(tokens, np.int32), np.any([(a < at) & (at <= b) for a, b in answers], 0)))
        return examples
