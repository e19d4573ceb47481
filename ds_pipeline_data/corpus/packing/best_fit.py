"""Packing whole examples into rows of a fixed length.

Saved positions point into the rows that come out, so the result for a given input must never change, ties included.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence


def best_fit(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """Best-fit decreasing: the longest example first, and each into the fullest row that still has space for it.

    Returns each row's examples, as indices into `lengths`. No length may be above `row_length`.
    """
    rows: list[list[int]] = []
    rows_by_space: dict[int, list[int]] = defaultdict(list)
    # The distinct amounts of space that rows have left, ascending, so that the best fit is found by bisection.
    spaces: list[int] = []
    longest_first = sorted(range(len(lengths)), key=lambda example: -lengths[example])
    for example in longest_first:
        tightest = bisect_left(spaces, lengths[example])
        if tightest == len(spaces):
            space = row_length
            row = len(rows)
            rows.append([])
        else:
            space = spaces[tightest]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[tightest]
        rows[row].append(example)
        space -= lengths[example]
        if space:
            if not rows_by_space[space]:
                insort(spaces, space)
            rows_by_space[space].append(row)
    return rows


def assign_to_rows(lengths: Sequence[int], row_length: int, packing: str) -> list[list[int]]:
    """Return each row's examples as indices into `lengths`: packed under "best_fit", else one to a row."""
    if packing == "best_fit":
        return best_fit(lengths, row_length)
    return [[example] for example in range(len(lengths))]
