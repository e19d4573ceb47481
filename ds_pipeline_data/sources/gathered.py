"""The quick way through a dataset that can gather a field of many rows in one call, as token files can."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ..errors import Interrupted
from .digest import combine
from .fetcher import Loading, row_evidence
from .indexed import Block, Indexed
from .protocol import Item, Reading, State, explain


def can_gather(loading: Loading, reading: Reading) -> bool:
    """`gather_rows(rows, field)` must give what default collation would, use no randomness, or else raise."""
    # Only in the dataset's own class: a subclass may have changed what a row is.
    own = vars(type(loading.dataset)).get("gather_rows")
    return own is not None and reading.finish_columns is not None and loading.is_default


class Gathered(Indexed):
    """Whatever the quick way can't do goes the usual way, which also knows how to report a bad row."""

    def _blocks_to_request(self, blocks: Iterator[Block]) -> Iterator[Block]:
        self._blocks_ahead, self._declined = blocks, deque[Block]()
        self._block: Block = (np.empty((0, self._rows), np.int64),) * 2
        return iter(self._declined.popleft, None)

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        super().start(seed, turns, state, lenient)
        if self._expected is not None:
            self._digest_row_at(self._expected["position"])
            self._compare_with_saved(self._expected)

    def take(self, count: int) -> list[Item]:
        items: list[Item] = []
        while len(items) < count:
            if not len(self._block[0]):
                self._block = next(self._blocks_ahead)
            (positions, rows), wanted = self._block, count - len(items)
            self._block = positions[wanted:], rows[wanted:]
            items += self._gather(positions[:wanted], rows[:wanted])
            if items[-1].error:
                break
        return items

    def _gather(self, positions: np.ndarray, rows: np.ndarray) -> list[Item]:
        assert self._reading.finish_columns is not None
        try:
            with self._reading.watch.waiting(lambda: Item(None, rows.ravel().tolist(), self.name).place):
                values = self._reading.finish_columns(lambda field: self._loading.dataset.gather_rows(rows, field))
        except Interrupted as error:
            return [Item(None, rows.ravel().tolist(), self.name, explain(error))]
        except Exception:
            self._declined.append((positions, rows))
            return super().take(len(rows))
        return [Item(value, own, self.name) for value, own in zip(values, rows.tolist(), strict=True)]

    def _digest_row_at(self, position: int) -> None:
        self._digests.clear()
        if fields := row_evidence(self._loading, self._reading, self._row_at(position), None, 0):
            self._note(position, combine(fields))

    def state(self, used: int) -> State:
        self._digest_row_at(self._position + used * self._rows)
        return super().state(used)
