"""Packing whole examples into rows of a fixed length."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence


def best_fit(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The examples of each row: longest first, each into the fullest row that it fits. No length is above `room`."""
    rows: list[list[int]] = []
    rows_with: dict[int, list[int]] = defaultdict(list)
    gaps: list[int] = []
    for example in sorted(range(len(lengths)), key=lambda example: -lengths[example]):
        place = bisect_left(gaps, lengths[example])
        if place == len(gaps):
            row, gap = len(rows), room
            rows.append([])
        else:
            gap = gaps[place]
            row = rows_with[gap].pop()
            if not rows_with[gap]:
                del gaps[place]
        rows[row].append(example)
        if gap := gap - lengths[example]:
            if not rows_with[gap]:
                insort(gaps, gap)
            rows_with[gap].append(row)
    return rows


def arranged(lengths: Sequence[int], room: int, packing: str) -> list[list[int]]:
    return best_fit(lengths, room) if packing == "best_fit" else [[example] for example in range(len(lengths))]
