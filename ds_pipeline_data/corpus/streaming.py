"""A corpus tokenized as it is read, a window at a time, with exact state of its own."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ..errors import DataError
from ..log import log
from ..order.keys import key
from ..order.shuffle import permute
from ..sources.protocol import Shard
from .best_fit import arranged
from .examples import Encoder, Entry, Example, entries, windows
from .inputs import Input, find_inputs
from .rows import Row, row_of
from .spec import CorpusSpec

_WINDOW_BYTES = 2**20
_WHOLE = Shard(0, 1)


class TextStream(IterableDataset[Row]):
    """Rows of `length` tokens. Each epoch takes the files in a new order, and shuffles the rows of each window."""

    def __init__(
        self,
        spec: CorpusSpec,
        tokenizer: Any,
        length: int,
        *,
        seed: int = 0,
        shard: Shard = _WHOLE,
        held_out: bool = False,
    ) -> None:
        spec.check()
        self._spec, self._length, self._shard, self._held_out = spec, length, shard, held_out
        self._seed, self._encoder, self._inputs = (
            key(seed, "stream", shard.index),
            Encoder(spec, tokenizer),
            find_inputs(spec),
        )
        if self._inputs[0].format == "tokens":
            raise DataError(f"{spec.path} is token files, which are read in place at any size. Leave out `streaming`.")
        self._by_file = len(self._inputs) >= shard.count
        if self._by_file:
            self._inputs = self._inputs[shard.index :: shard.count]
        self._epoch, self._loaded, self._place = 0, None, self._beginning()
        self.truncated = 0

    @staticmethod
    def _beginning() -> dict[str, Any]:
        """A window's place: its file, the entries before it there, the tokens left over for it, and its rows given."""
        return {"file": 0, "entries": 0, "carry": [], "given": 0}

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return dict(self._place)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = dict(state)  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Row]:
        if (worker := get_worker_info()) is not None and worker.num_workers > 1:
            raise DataError(
                "a TextStream isn't split among workers. Give each its own shard, with fn(shard) and shards=."
            )
        start, self._loaded = self._loaded or self._beginning(), None
        carry, given, count = start["carry"], start["given"], len(self._inputs)
        order = permute(np.arange(count), count, self._seed, self._epoch).tolist()
        for file in range(start["file"], count):
            done = start["entries"] if file == start["file"] else 0
            for window in windows(
                itertools.islice(self._entries(self._inputs[order[file]]), done, None), _WINDOW_BYTES
            ):
                place = {"file": file, "entries": done, "carry": carry}
                rows, carry = self._packed(self._encoder.encode(window), carry)
                shuffled = permute(np.arange(len(rows)), len(rows), key(self._seed, file, done), self._epoch)
                for number in range(given, len(rows)):
                    self._place = {**place, "given": number + 1}
                    yield row_of(rows[shuffled[number]], None if self._spec.how_packed == "none" else self._length)
                done, given = done + len(window), 0
        if carry:
            self._place = {**self._beginning(), "file": count}
            yield row_of([Example(np.array(carry), None)], self._length)
        if self.truncated:
            log.warning("%d examples of %s have been cut to %d tokens.", self.truncated, self._spec.path, self._length)

    def _entries(self, source: Input) -> Iterator[Entry]:
        records = source.read()
        if not self._by_file:
            records = itertools.islice(records, self._shard.index, None, self._shard.count)
        return (entry for entry in entries(records, self._spec) if entry.held_out == self._held_out)

    def _packed(self, examples: list[Example], carry: list[int]) -> tuple[list[list[Example]], list[int]]:
        length = self._length
        if self._spec.how_packed == "concatenate":
            tokens = np.concatenate([np.array(carry, np.int32), *(example.tokens for example in examples)])
            whole = len(tokens) - len(tokens) % length
            return [[Example(row, None)] for row in tokens[:whole].reshape(-1, length)], tokens[whole:].tolist()
        cut = sum(len(example.tokens) > length for example in examples)
        if cut and not self.truncated:
            log.warning(
                "%d of %d examples in a window of %s are cut to %d tokens.", cut, len(examples), self._spec.path, length
            )
        self.truncated += cut
        kept = [Example(tokens[:length], None if mask is None else mask[:length]) for tokens, mask in examples]
        rows = arranged([len(example.tokens) for example in kept], length, self._spec.how_packed)
        return [[kept[example] for example in row] for row in rows], []
