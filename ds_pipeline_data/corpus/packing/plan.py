"""Packing plans, which say which examples of a token file share a row. Each is computed once and cached.

A plan is two files of little-endian int64. `plan.spans` has each example's start and stop in the token file, row after
row. `plan.rows` has, for each row, the number of spans up to its end. The tokens themselves aren't copied.
"""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache.block_sums import BlockSums, FolderWriter
from ..cache.block_verifier import BlockVerifier
from ..cache.folders import build_once, content_digest
from ..omissions import MOST_PLACES
from ..token_files.mapped_files import FileBytes, MappedFile
from ..token_files.megatron import TokenFile
from .best_fit import assign_to_rows

# Examples are packed this many at a time, so that memory doesn't grow with the corpus. It must be even.
_PACKING_WINDOW = 50_000
_ROW_ENDS = "plan.rows"
_SPANS = "plan.spans"
_DTYPE = "<i8"
_ROW_END_BYTES = 8
_SPAN_BYTES = 16
_MASK_BLOCK = 2**20
# Part of a plan's key in the cache. Raise it when the same documents would get another plan.
_PLAN_RULES = 2


@dataclass
class PlanCounts:
    """The counts of a plan's kept, cut and dropped examples. The fields' names are keys in the cache."""

    # The tokens in its rows, without padding.
    tokens: int = 0
    # The examples that lost their ends.
    truncated: int = 0
    trained_tokens: int | None = None
    cut_tokens: int = 0
    # The examples that are dropped: for their length, and for having nothing to train on.
    too_long: int = 0
    untrained: int = 0
    # For "truncated", "too_long" and "untrained": the numbers of the first few such documents.
    first: dict[str, list[int]] = field(default_factory=dict)

    def note(self, fate: str, documents: NDArray[np.int64]) -> None:
        """Count these documents under `fate`, which is "truncated", "too_long" or "untrained"."""
        setattr(self, fate, getattr(self, fate) + len(documents))
        self.first[fate] = (self.first.get(fate, []) + documents[:MOST_PLACES].tolist())[:MOST_PLACES]


class PlanSettings(NamedTuple):
    """The settings that decide a plan, together with the token file."""

    length: int
    packing: str
    skips_long: bool
    # Whether each two documents are a preference pair, which has one row, and is kept or dropped as one.
    is_paired: bool = False


class PackingPlan:
    """A plan on disk, memory-mapped. Its length is its number of rows.

    With `sums`, the checksums of its files, each part is verified before it is used.

    Attributes:
        counts: The counts of kept, cut and dropped examples.
    """

    def __init__(self, folder: Path, counts: PlanCounts, sums: dict[str, BlockSums] | None) -> None:
        self.counts = counts
        self._row_ends = _open(folder / _ROW_ENDS, sums)
        self._spans = _open(folder / _SPANS, sums)

    def __len__(self) -> int:
        return self._row_ends.size // _ROW_END_BYTES

    def spans(self, row: int) -> list[slice]:
        """Return the span in the token file of each of a row's examples. `row` may not be negative."""
        ends = _read(self._row_ends, max(row - 1, 0) * _ROW_END_BYTES, (row + 1) * _ROW_END_BYTES)
        first = int(ends[0]) if row else 0
        spans = _read(self._spans, first * _SPAN_BYTES, int(ends[-1]) * _SPAN_BYTES)
        return [slice(start, stop) for start, stop in spans.reshape(-1, 2).tolist()]


def _open(path: Path, sums: dict[str, BlockSums] | None) -> FileBytes:
    if sums is None:
        return MappedFile(path)
    return BlockVerifier(path, sums[path.name])


def _read(file: FileBytes, start: int, stop: int) -> NDArray[np.int64]:
    """Return the numbers between two byte offsets, verified if the file has checksums."""
    if isinstance(file, BlockVerifier):
        file.notice_writes()
        file.verify(start, stop)
    return file.content[start:stop].view(_DTYPE)


def plan_once(file: TokenFile, documents: range, settings: PlanSettings, cache: Path) -> PackingPlan:
    """Open the plan that puts these documents into rows, writing it first if the cache lacks it."""
    # A plan depends on the documents' lengths, which the index has, and on which of them have anything to train on.
    identity: list[Any] = [content_digest(file.index_path, cache), documents.start, documents.stop]
    identity += [settings.length, settings.packing]
    mask_digest = None if file.targets is None else content_digest(Path(f"{file.prefix}.mask"), cache)
    identity += [settings.skips_long, _PLAN_RULES, mask_digest, *(["pairs"] if settings.is_paired else [])]
    cached = build_once(cache, "rows", identity, partial(_write_plan, file, documents, settings))
    return PackingPlan(cached.path, PlanCounts(**cached.result), cached.sums)


def _write_plan(file: TokenFile, documents: range, settings: PlanSettings, folder: FolderWriter) -> dict[str, Any]:
    """Write a plan's files into `folder`, and return its counts for the cache to keep."""
    counts = PlanCounts()
    spans_written = 0
    with folder.create(_ROW_ENDS) as row_ends_file, folder.create(_SPANS) as spans_file:
        for first in documents[::_PACKING_WINDOW]:
            window = range(first, min(first + _PACKING_WINDOW, documents.stop))
            starts, lengths = _kept_spans(file, window, settings, counts)
            if settings.is_paired:
                rows = [[chosen, chosen + 1] for chosen in range(0, len(starts), 2)]
            else:
                rows = assign_to_rows(lengths.tolist(), settings.length, settings.packing)
            in_row_order = np.array([example for row in rows for example in row], np.int64)
            spans = np.column_stack([starts, starts + lengths])[in_row_order]
            row_ends = spans_written + np.cumsum([len(row) for row in rows])
            spans_file.write(spans.astype(_DTYPE).tobytes())
            row_ends_file.write(row_ends.astype(_DTYPE).tobytes())
            spans_written += len(spans)
    return asdict(counts)


def _kept_spans(
    file: TokenFile, window: range, settings: PlanSettings, counts: PlanCounts
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and lengths of the documents that go into rows, and add all of them to `counts`."""
    edges = file.edges(window.start, window.stop)
    numbers = np.arange(window.start, window.stop)
    starts = edges[:-1]
    full_lengths = np.diff(edges)
    lengths = np.minimum(full_lengths, settings.length)
    is_long = full_lengths > settings.length
    is_kept = full_lengths > 0
    if settings.is_paired:
        is_long = is_long.reshape(-1, 2).any(axis=1).repeat(2)
    if settings.skips_long:
        counts.note("too_long", numbers[is_long][:: 2 if settings.is_paired else 1])
        is_kept &= ~is_long
    # An example's first token is never predicted.
    trained = np.maximum(lengths - 1, 0)
    if file.targets is not None:
        trained = _targets_between(file, starts + lengths - trained, starts + lengths)
        if not settings.is_paired:
            counts.note("untrained", numbers[is_kept & (trained == 0)])
            is_kept &= trained > 0
    counts.note("truncated", numbers[is_kept & is_long])
    counts.tokens += int(lengths[is_kept].sum())
    counts.cut_tokens += int((full_lengths - lengths)[is_kept].sum())
    counts.trained_tokens = (counts.trained_tokens or 0) + int(trained[is_kept].sum())
    return starts[is_kept], lengths[is_kept]


def _targets_between(file: TokenFile, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the number of tokens that are trained on in each of these ascending spans."""
    points = np.concatenate([starts, stops])
    targets_before = np.zeros(len(points), np.int64)
    total = 0
    for first in range(int(starts[0]), int(stops[-1]), _MASK_BLOCK):
        size = min(_MASK_BLOCK, int(stops[-1]) - first)
        file.verify_spans([slice(first, first + size)])
        # Not through the file's mapping, whose pages would stay in memory.
        running = total + np.cumsum(np.fromfile(f"{file.prefix}.mask", np.bool_, size, offset=first))
        is_inside = (first < points) & (points <= first + size)
        targets_before[is_inside] = running[points[is_inside] - first - 1]
        total = int(running[-1])
    return targets_before[len(starts) :] - targets_before[: len(starts)]
