"""Which examples of a token file share a row, worked out once and kept in the cache.

A plan is two files of little-endian int64. `plan.spans` has each example's start and stop in the token file, row after
row. `plan.rows` has, for each row, the number of spans up to its end. The tokens themselves aren't copied.
"""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .best_fit import assign_to_rows
from .block_sums import BlockSums, FolderWriter
from .block_verifier import BlockVerifier
from .cache import build_once, content_digest
from .mapped_files import FileBytes, MappedFile
from .token_files import TokenFile

# Examples are packed this many at a time, so that memory doesn't grow with the corpus.
_PACKING_WINDOW = 50_000
_ROW_ENDS = "plan.rows"
_SPANS = "plan.spans"
_DTYPE = "<i8"
_ROW_END_BYTES = 8
_SPAN_BYTES = 16


class PackingPlan:
    """A plan on disk, memory-mapped. Its length is its number of rows.

    With `sums`, the checksums of its files, each part is verified before it is used.

    Attributes:
        tokens: How many its rows hold, without padding.
        truncated: How many examples were longer than a row, and lost their ends.
    """

    def __init__(self, folder: Path, tokens: int, truncated: int, sums: dict[str, BlockSums] | None) -> None:
        self.tokens = tokens
        self.truncated = truncated
        self._row_ends = _open(folder / _ROW_ENDS, sums)
        self._spans = _open(folder / _SPANS, sums)

    def __len__(self) -> int:
        return self._row_ends.size // _ROW_END_BYTES

    def spans(self, row: int) -> list[slice]:
        """Where in the token file each of a row's examples is. `row` may not be negative."""
        ends = _read(self._row_ends, max(row - 1, 0) * _ROW_END_BYTES, (row + 1) * _ROW_END_BYTES)
        first = int(ends[0]) if row else 0
        spans = _read(self._spans, first * _SPAN_BYTES, int(ends[-1]) * _SPAN_BYTES)
        return [slice(start, stop) for start, stop in spans.reshape(-1, 2).tolist()]

    def most_examples(self) -> int:
        """The largest number of examples in one row."""
        row_ends = _read(self._row_ends, 0, self._row_ends.size)
        return int(np.diff(row_ends, prepend=0).max(initial=0))


def _open(path: Path, sums: dict[str, BlockSums] | None) -> FileBytes:
    if sums is None:
        return MappedFile(path)
    return BlockVerifier(path, sums[path.name])


def _read(file: FileBytes, start: int, stop: int) -> NDArray[np.int64]:
    """The numbers between two byte offsets, verified if the file has checksums."""
    if isinstance(file, BlockVerifier):
        file.notice_writes()
        file.verify(start, stop)
    return file.content[start:stop].view(_DTYPE)


def plan_once(file: TokenFile, documents: range, length: int, packing: str, cache: Path) -> PackingPlan:
    """Open the plan that puts these documents into rows of `length`, writing it first if the cache lacks it."""
    # A plan depends on the documents' lengths alone, which the index has.
    index_digest = content_digest(Path(f"{file.prefix}.idx"), cache)
    identity = [index_digest, documents.start, documents.stop, length, packing]
    cached = build_once(cache, "rows", identity, partial(_write_plan, file, documents, length, packing))
    return PackingPlan(cached.path, cached.result["tokens"], cached.result["truncated"], cached.sums)


def _write_plan(file: TokenFile, documents: range, length: int, packing: str, folder: FolderWriter) -> dict[str, int]:
    """Write a plan that leaves out empty documents and cuts long ones. Returns its counts, for the cache to keep."""
    tokens = 0
    truncated = 0
    spans_written = 0
    with folder.create(_ROW_ENDS) as row_ends_file, folder.create(_SPANS) as spans_file:
        for first in documents[::_PACKING_WINDOW]:
            edges = file.edges(first, min(first + _PACKING_WINDOW, documents.stop))
            full_lengths = np.diff(edges)
            has_tokens = full_lengths > 0
            starts = edges[:-1][has_tokens]
            lengths = np.minimum(full_lengths[has_tokens], length)

            rows = assign_to_rows(lengths.tolist(), length, packing)
            in_row_order = np.array([example for row in rows for example in row], np.int64)
            spans = np.column_stack([starts, starts + lengths])[in_row_order]
            row_ends = spans_written + np.cumsum([len(row) for row in rows])
            spans_file.write(spans.astype(_DTYPE).tobytes())
            row_ends_file.write(row_ends.astype(_DTYPE).tobytes())

            spans_written += len(spans)
            tokens += int(lengths.sum())
            truncated += int((full_lengths > length).sum())
    return {"tokens": tokens, "truncated": truncated}
