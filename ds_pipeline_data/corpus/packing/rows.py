"""Rows, which are what a language model is trained on, and token files as map-style datasets of them."""

import os
from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ...batches.chunked_loss import IGNORED
from ...errors import DataError
from ..cache.cached_token_file import CachedTokenFile
from ..content_keys import UsedTokens, token_rows_key
from ..schemas.token_values import value_type
from ..spec import CorpusSpec
from ..token_files.megatron import TokenFile
from ..tokenize.examples import Example
from .plan import PackingPlan

# `input_ids`, `position_ids` and `labels`: int64, of one length. The labels aren't shifted; the loss does that.
# A preference pair's have the shape (2, length), with the chosen example first, and beside them is its `PAIR_ID`.
TokenRow = dict[str, torch.Tensor]
# Each field of a row, and the value that pads it.
PADDING = {"input_ids": 0, "position_ids": 0, "labels": IGNORED}
# The field with a hash of a pair's tokens and labels. A run stores its reference model's scores under it.
PAIR_ID = "pair_id"


def build_row(examples: Sequence[Example], length: int | None) -> TokenRow:
    """Lay examples side by side in one row, padded to `length` if one is given.

    Positions start again with each example, which is how a model keeps them apart in attention.
    """
    if examples[0].rejected is not None:
        return _build_pair_row(examples[0])
    size = length or sum(len(example.tokens) for example in examples)
    fields = {name: np.full(size, fill, np.int64) for name, fill in PADDING.items()}
    start = 0
    for example in examples:
        span = slice(start, start + len(example.tokens))
        fields["input_ids"][span] = example.tokens
        fields["position_ids"][span] = np.arange(len(example.tokens))
        fields["labels"][span] = example.tokens
        if example.targets is not None:
            fields["labels"][span][~example.targets] = IGNORED
        # Or the example before would be trained to predict this one's first token.
        fields["labels"][start] = IGNORED
        start = span.stop
    if examples[0].values is not None:
        joined = np.concatenate([example.values for example in examples])
        for name in joined.dtype.names or ():
            fields[name] = np.zeros((size, *joined[name].shape[1:]), joined[name].dtype)
            fields[name][: len(joined)] = joined[name]
    return {name: torch.from_numpy(values) for name, values in fields.items()}


def _build_pair_row(pair: Example) -> TokenRow:
    chosen, rejected = (build_row([half], pair.length) for half in pair.halves)
    row = {name: torch.stack([chosen[name], rejected[name]]) for name in chosen}
    digest = xxhash.xxh3_64_intdigest(b"".join(row[name].numpy().tobytes() for name in PADDING))
    return {**row, PAIR_ID: torch.tensor(digest >> 1, device="cpu")}


def halves_of(row: TokenRow) -> list[TokenRow]:
    """Return a pair's row as a row for each answer, and any other row alone."""
    if PAIR_ID not in row:
        return [row]
    return [{name: row[name][half] for name in PADDING} for half in range(2)]


def _is_within(tokens: NDArray[np.integer], vocabulary: int | None) -> bool:
    """Return True if all tokens are in the vocabulary, if one is given."""
    if vocabulary is None:
        return True
    # Nearly all files are uint16 or int32, and need only one pass: read as unsigned, a negative int32 is huge.
    if tokens.dtype == np.int32:
        tokens = tokens.view(np.uint32)
    if tokens.dtype.kind != "u" and tokens.min() < 0:
        return False
    return bool(tokens.max() < vocabulary)


def _read_example(file: TokenFile, span: slice, vocabulary: int | None) -> Example:
    """Read a span of a token file. A token outside the vocabulary is refused here, since it would crash the model."""
    tokens = file.tokens[span]
    if not _is_within(tokens, vocabulary):
        raise DataError(
            f"{file.data_path} has tokens from {tokens.min()} to {tokens.max()}, and the vocabulary has {vocabulary}. "
            "Use the tokenizer and the model that it was made for."
        )
    if file.targets is None:
        return Example(tokens)
    return Example(tokens, file.targets[span])


def _from_start(row: int, rows: int) -> int:
    """Return a row's index from 0. A negative one counts from the end, and one out of range raises `IndexError`."""
    return range(rows)[row]


class TokenRows(Dataset[TokenRow]):
    """A token file's documents back to back, cut into rows of one length, as a map-style dataset.

    A row is a dict of `input_ids`, `position_ids` and `labels`. Attention runs across the documents in it. The last row
    is padded, so no token is lost.

    Args:
        path: Either file of a `.bin` and `.idx` pair, or their common prefix; or the pair, already open.
        length: The tokens in a row.
        span: The start and stop of the tokens to use. By default the whole file.
        vocabulary: If given, each row's tokens are checked against it as the row is read.

    Raises:
        DataError: If the files are missing or damaged; and from reading a row with a token outside the vocabulary.

    Example:
        >>> with TokenFileWriter("stories", vocabulary=1000) as writer:
        ...     writer.add([5, 6, 7])
        ...     writer.add([8, 9])
        >>> [row["input_ids"].tolist() for row in TokenRows("stories", 4)]
        [[5, 6, 7, 8], [9, 0, 0, 0]]
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | TokenFile,
        length: int,
        *,
        span: tuple[int, int] | None = None,
        vocabulary: int | None = None,
    ) -> None:
        self._file = path if isinstance(path, TokenFile) else TokenFile(path)
        self._length = length
        self._vocabulary = vocabulary
        start, stop = span or (0, len(self._file.tokens))
        self._start = start
        self._stop = stop

    @property
    def content_key(self) -> str:
        """A digest of the rows, which `wrap` saves so that a resume notices a change. Large files are sampled."""
        used = UsedTokens(self._file, self._start, self._stop, kept=self._stop - self._start)
        return token_rows_key([used], self._length, "concatenate")

    def __len__(self) -> int:
        return (self._stop - self._start + self._length - 1) // self._length

    def __getitem__(self, row: int) -> TokenRow:
        start = self._start + _from_start(row, len(self)) * self._length
        stop = min(start + self._length, self._stop)
        span = slice(start, stop)
        self._file.verify_spans([span])
        example = _read_example(self._file, span, self._vocabulary)
        return build_row([example], self._length)

    def gather_rows(self, rows: NDArray[np.int64], field: str) -> NDArray[np.int64] | None:
        """Read one field of many rows at once, which is how `wrap` reads a whole step.

        Args:
            rows: Row numbers from 0, in an array of any shape.
            field: "input_ids", "position_ids" or "labels".

        Returns:
            A new array of shape `(*rows.shape, length)`, equal to what reading row by row and default collation give.
            Or None if the rows must be read one by one, which also reports any fault in them: when one is the padded
            last row or is out of range, the field is unknown, the file has a targets mask, or a token is outside the
            vocabulary.

        Raises:
            DataError: If the file is in the cache, and one of these rows is damaged.
        """
        if field not in PADDING or self._file.targets is not None:
            return None
        full_rows = self._full_rows()
        # As unsigned, a negative row is out of range too, so one comparison serves.
        if not rows.size or rows.astype(np.uint64).max() >= len(full_rows):
            return None
        self._file.verify_rows(rows, self._start, self._length)
        if field == "position_ids":
            # The tokens are needed only for their check.
            if self._vocabulary is not None and not _is_within(full_rows.take(rows, axis=0), self._vocabulary):
                return None
            positions = np.empty((*rows.shape, self._length), np.int64)
            positions[...] = np.arange(self._length)
            return positions
        tokens = full_rows.take(rows, axis=0)
        if not _is_within(tokens, self._vocabulary):
            return None
        values = tokens.astype(np.int64)
        if field == "labels":
            values[..., 0] = IGNORED
        return values

    def _full_rows(self) -> NDArray[np.integer]:
        """Return a view of the rows that need no padding. It isn't kept, because pickling it would copy the file."""
        count = (self._stop - self._start) // self._length
        stop = self._start + count * self._length
        return self._file.tokens[self._start : stop].reshape(-1, self._length)


class PackedRows(Dataset[TokenRow]):
    """A token file's examples, grouped into rows by a plan, as a map-style dataset.

    Under best fit, rows are padded to `length`. Otherwise each is as long as its examples.
    """

    def __init__(
        self, file: TokenFile, plan: PackingPlan, spec: CorpusSpec, length: int, vocabulary: int | None
    ) -> None:
        self._file = file
        self._plan = plan
        self._length = length if spec.how_packed == "best_fit" else None
        self._is_paired = spec.is_paired
        self._value_type = value_type(spec)
        self._vocabulary = vocabulary

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, row: int) -> TokenRow:
        spans = self._plan.spans(_from_start(row, len(self)))
        self._file.verify_spans(spans)
        examples = [self._example(span) for span in spans]
        if self._is_paired:
            examples = [examples[0]._replace(rejected=examples[1])]
        return build_row(examples, self._length)

    def _example(self, span: slice) -> Example:
        example = _read_example(self._file, span, self._vocabulary)
        if self._value_type is None:
            return example
        assert isinstance(self._file, CachedTokenFile)
        return example._replace(values=self._file.values(span, self._value_type))
