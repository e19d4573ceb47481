"""A corpus tokenized as it is read, a window at a time, with exact state of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ..errors import DataError
from ..order.keys import key
from ..order.shuffle import permute
from ..sources.protocol import Shard
from .content_keys import stream_key
from .corrections import Corrections, corrections_of, had_other_files
from .omissions import Omissions
from .packing.best_fit import assign_to_rows
from .packing.rows import TokenRow, build_row
from .readers.inputs import Input, find_inputs
from .report import CorpusReport
from .schemas.entries import Entry, windows
from .schemas.first_records import check_first_records
from .schemas.shapes import recognised
from .spec import CorpusSpec
from .stream_report import StreamReport
from .tokenize.encoder import RecordEncoder
from .tokenize.examples import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Saved states count rows within a window, so its size can't change.
_WINDOW_BYTES = 2**20
_WHOLE = Shard(0, 1)


class _Position(NamedTuple):
    """A point in an epoch: what it takes to make one window's rows again, and how many of them have been yielded.

    The fields' names are the keys of the saved state.
    """

    # The window's file, counted in this epoch's order.
    file: int
    # The entries of that file before the window.
    entries: int
    # The tokens that earlier windows left over, too few for a row.
    carry: list[int]
    # The rows of the window that have been yielded.
    given: int

    @staticmethod
    def start_of(file: int) -> _Position:
        return _Position(file=file, entries=0, carry=[], given=0)

    @staticmethod
    def from_state(state: dict[str, Any]) -> _Position:
        return _Position(file=state["file"], entries=state["entries"], carry=state["carry"], given=state["given"])


class _PackedWindow(NamedTuple):
    """The examples of each of a window's rows, and the tokens that are left over for the next window."""

    rows: list[list[Example]]
    carry: list[int]


class TextStream(IterableDataset[TokenRow]):
    """A corpus as an iterable dataset of rows, tokenized while it is read, for one too large to prepare.

    One iteration is one epoch. It takes the files in an order that depends on the seed and the epoch, reads each in
    windows of about a megabyte, and shuffles the rows within each window. A row is a dict of `input_ids`,
    `position_ids` and `labels`. The state is exact: a resume reads the current file again up to its place, but
    tokenizes only from the current window.

    Args:
        spec: Where the corpus is, and how to read it.
        tokenizer: A fast transformers tokenizer, as from `load_tokenizer`.
        length: The tokens in a row. Under `packing="none"` it is the most, and rows aren't padded.
        seed: Decides the order.
        shard: The part to read. Shards share out the files, or the records if there are fewer files than shards.
        held_out: Whether to give the validation part in place of the training part.

    Raises:
        DataError: If the spec is wrong, matches no file or names token files; and from iterating, for a malformed
            record, for an example that is longer than a row unless `on_long` says what to do, or in a DataLoader with
            more than one worker.

    Example:
        >>> spec = CorpusSpec("builtin:python-docs", streaming=True)
        >>> stream = TextStream(spec, load_tokenizer("bytes"), 64)
        >>> rows = iter(stream)
        >>> first = next(rows)
        >>> resumed = TextStream(spec, load_tokenizer("bytes"), 64)
        >>> resumed.load_state_dict(stream.state_dict())
        >>> next(iter(resumed))["input_ids"].equal(next(rows)["input_ids"])
        True
    """

    # Tells `wrap` that the items are samples, whatever their shape.
    yields_samples = True

    def __init__(
        self,
        spec: CorpusSpec,
        tokenizer: PreTrainedTokenizerFast,
        length: int,
        *,
        seed: int = 0,
        shard: Shard = _WHOLE,
        held_out: bool = False,
    ) -> None:
        spec.check()
        self._length = length
        self._shard = shard
        self._held_out = held_out
        self._seed = key(seed, "stream", shard.index)
        inputs = find_inputs(spec)
        if inputs[0].is_tokenized:
            raise DataError(f"{spec.path} is token files, which are read in place at any size. Leave out `streaming`.")
        # By the first of all files, so that every shard finds the same shape.
        self._spec = recognised(spec, inputs)
        check_first_records(self._spec, inputs, tokenizer)
        self._tokenizer = tokenizer
        self._all_inputs = inputs
        self._encoder = RecordEncoder(self._spec, tokenizer)
        self._report = StreamReport(self._spec, length)
        # Leaving out a lone file is no remedy, and a hub dataset's shards aren't the user's to make again.
        self._empty_file_is_bad = len(inputs) > 1 and any(part.format != "hub" for part in inputs)
        if self._empty_file_is_bad and spec.on_bad == "raise":
            self._refuse_files_of_no_bytes(inputs)
        self._is_sharded_by_file = len(inputs) >= shard.count
        if self._is_sharded_by_file:
            inputs = inputs[shard.index :: shard.count]
        self._inputs = inputs
        self._epoch = 0
        self._position = _Position.start_of(file=0)
        # Applies to the next iteration alone.
        self._loaded_state: dict[str, Any] | None = None

    @cached_property
    def content_key(self) -> str:
        """A digest of the settings, the tokenizer and a sample of the files, by which a resume notices a change."""
        return stream_key(self._inputs, self._spec, self._tokenizer, self._length)

    # `wrap` reads the next three only when it loads a state that has no content key.
    @property
    def corrected_rules(self) -> frozenset[str]:
        """The names of the earlier rules under which the stream may have had other rows."""
        return self._corrections.possible

    @property
    def faulty_rules(self) -> frozenset[str]:
        """The names of those under which its files or its first window show that it did."""
        return self._corrections.certain

    @property
    def may_have_had_other_files(self) -> bool:
        """Whether those rules chose other files of a folder."""
        return had_other_files(self._all_inputs)

    @cached_property
    def _corrections(self) -> Corrections:
        window: list[Entry] = []
        examples: list[Example] = []
        if self._spec.has_answers:
            # What is wrong with the records is left for the stream to report, when it reaches them.
            omissions = Omissions(skips_bad=True)
            with contextlib.suppress(DataError):
                entries = self._encoder.entries(self._inputs[0].records(self._spec), omissions)
                first = next(windows(entries, _WINDOW_BYTES), [])
                window = [entry for entry in first if entry.held_out == self._held_out]
                examples = self._encoder.encode(window, omissions)
        cut = [example.truncated(self._length) for example in examples if len(example.tokens)]
        return corrections_of(
            self._spec,
            self._all_inputs,
            self._tokenizer,
            misread_under=[rules for entry in window for rules in entry.misread_under],
            has_untrained=not all(example.trained_tokens for example in cut),
            may_have_bad=True,
        )

    @property
    def report(self) -> CorpusReport:
        """The counts of what has been trained on, cut and dropped so far."""
        return self._report.totals

    @property
    def truncated(self) -> int:
        """The number of examples that have been cut to `length` so far."""
        return self.report.cut.count

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next iteration."""
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last row that was yielded, as JSON values. The epoch isn't part of it."""
        return self._position._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from `state`. Set the epoch in which it was saved, too."""
        self._loaded_state = dict(state)

    def __iter__(self) -> Iterator[TokenRow]:
        """Yield the rest of an epoch. Leftover tokens go to the next window, across files, and end in a padded row."""
        worker = get_worker_info()
        if worker is not None and worker.num_workers > 1:
            raise DataError(
                "a TextStream isn't split among workers. Give each its own shard, with fn(shard) and shards=."
            )
        start = self._take_start()
        files = len(self._inputs)
        file_order = permute(np.arange(files), files, self._seed, self._epoch).tolist()
        carry = start.carry
        rows_given = start.given
        for file in range(start.file, files):
            entries_before = start.entries if file == start.file else 0
            remaining = itertools.islice(self._entries(self._inputs[file_order[file]]), entries_before, None)
            for window in windows(remaining, _WINDOW_BYTES):
                packed = self._pack(window, carry)
                yield from self._shuffled_rows(packed.rows, _Position(file, entries_before, carry, rows_given))
                entries_before += len(window)
                carry = packed.carry
                rows_given = 0
        if carry:
            self._position = _Position.start_of(file=files)
            yield build_row([Example(np.array(carry))], self._length)
        self._report.end_epoch(is_whole=start == _Position.start_of(file=0) and not self._held_out)

    def _refuse_files_of_no_bytes(self, inputs: list[Input]) -> None:
        """Raise for an empty local file at the start, since the stream may take days to reach it."""
        for part in inputs:
            if any(file.stat().st_size == 0 for file in part.files):
                self._report.omissions.found_empty_file(part.name)

    def _take_start(self) -> _Position:
        """Return where this iteration begins: at a loaded state, which is used up, or else at the epoch's start."""
        state = self._loaded_state
        self._loaded_state = None
        if not state:
            return _Position.start_of(file=0)
        return _Position.from_state(state)

    def _entries(self, part: Input) -> Iterator[Entry]:
        """Yield the entries of one input that belong to this shard, and to the wanted training or validation part."""
        records = part.records(self._spec)
        if not self._is_sharded_by_file:
            records = itertools.islice(records, self._shard.index, None, self._shard.count)
        has_entries = False
        for entry in self._encoder.entries(records, self._report.omissions):
            has_entries = True
            if entry.held_out == self._held_out:
                yield entry
        if not has_entries and self._empty_file_is_bad and self._has_no_text(part):
            self._report.omissions.found_empty_file(part.name)

    def _has_no_text(self, part: Input) -> bool:
        """Return True if an input has neither an entry nor a bad record, for this shard or for any other."""
        omissions = Omissions(skips_bad=True)
        first = next(self._encoder.entries(part.records(self._spec), omissions), None)
        return first is None and not omissions.bad.count

    def _shuffled_rows(self, rows: list[list[Example]], start: _Position) -> Iterator[TokenRow]:
        """Yield a window's rows from `start` on. The position moves first, so a state counts the row as given."""
        window_key = key(self._seed, start.file, start.entries)
        order = permute(np.arange(len(rows)), len(rows), window_key, self._epoch)
        padded_length = None if self._spec.how_packed == "none" else self._length
        for index in range(start.given, len(rows)):
            self._position = start._replace(given=index + 1)
            yield build_row(rows[order[index]], padded_length)

    def _pack(self, window: list[Entry], carry: list[int]) -> _PackedWindow:
        """Group a window's examples into rows, as the spec's packing says. Only concatenation leaves tokens over."""
        examples = self._report.kept(window, self._encoder.encode(window, self._report.omissions))
        if self._spec.how_packed == "concatenate":
            return _concatenate(examples, carry, self._length)
        lengths = [len(example.tokens) for example in examples]
        rows = []
        for indices in assign_to_rows(lengths, self._length, self._spec.how_packed):
            rows.append([examples[index] for index in indices])
        return _PackedWindow(rows, carry=[])


def _concatenate(examples: list[Example], carry: list[int], length: int) -> _PackedWindow:
    """Join the carried tokens and the examples, and cut them into as many full rows as they make."""
    tokens = np.concatenate([np.array(carry, np.int32), *(example.tokens for example in examples)])
    in_full_rows = len(tokens) - len(tokens) % length
    rows = [[Example(row)] for row in tokens[:in_full_rows].reshape(-1, length)]
    return _PackedWindow(rows, carry=tokens[in_full_rows:].tolist())
