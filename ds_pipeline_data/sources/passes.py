"""Playing a source that orders itself, pass after pass, as one sequence of full batches."""

import copy
from typing import Any, NamedTuple, Protocol

from ..errors import DataError
from ..log import log
from .protocol import Reading

END = object()


class Short(NamedTuple):
    """Stands for a batch that is known to have too few rows."""

    rows: int


class Passes(Protocol):
    """A source that can be read from the start of any pass, and perhaps from a snapshot of its own state."""

    kind: str
    # Whether an item is only indices, so that reading a whole pass costs little.
    cheap: bool
    # Settings that its order may depend on, for the message when a resume fails.
    settings: dict[str, int | None]

    def open(self, seed: int, epoch: int, offset: int = 0, snapshot: Any = None) -> None: ...

    def next(self) -> Any:
        """The pass's next item, `Short`, or `END`."""

    def rows(self, item: Any) -> int | None: ...

    def digest(self, item: Any) -> int: ...

    def snapshot(self) -> Any:
        """JSON-safe state from which `open` continues, or None."""

    def reset(self) -> bool:
        """Undo what reading and loading have done to the source's own state. False if it has none."""

    def close(self, kill: bool = False) -> None: ...


class Mark(NamedTuple):
    """An item's place."""

    epoch: int
    offset: int
    # The row count that the pass's earlier items all had; 0 if they differed, or if there are none.
    size: int = 0


class Player:
    def __init__(self, passes: Passes, reading: Reading, name: str) -> None:
        self._passes, self._reading, self._name = passes, reading, name or "the source"
        self.mark = Mark(0, 0)
        self.passes_opened = 0
        self._peeked: list[Any] = []
        self._told_of_short = False
        self._may_reset = False
        # The digest of the first item after a loaded snapshot; see `_restarts_at_snapshot`.
        self._after_snapshot: int | None = None

    def open(self, seed: int, mark: Mark, snapshot: Any = None) -> None:
        self._seed, self.mark, self._peeked = seed, mark, []
        self._gave_any, self._dropped = mark.offset > 0, False
        self._just_loaded, self._after_snapshot = snapshot is not None, None
        self.passes_opened += 1
        self._passes.open(seed, mark.epoch, mark.offset, snapshot)

    def snapshot(self) -> dict[str, Any] | None:
        state = None if self._peeked or not self.mark.offset else self._passes.snapshot()
        return None if state is None else {"mark": list(self.mark), "state": state}

    def pull(self) -> tuple[Mark, Any] | None:
        """The next item and its place. None only at the end of a source that is read once."""
        while True:
            item = self._peeked.pop() if self._peeked else self._passes.next()
            if item is END:
                if self._reading.once:
                    return None
                self._next_pass()
                continue
            mark, rows = self.mark, None if isinstance(item, Short) else self._passes.rows(item)
            size = (rows or 0) if mark.offset == 0 or rows == mark.size else 0
            self.mark = Mark(mark.epoch, mark.offset + 1, size)
            if rows and rows < mark.size and mark.size in self._reading.full_sizes and not self._reading.once:
                item = self._unless_last(item, rows)
            if isinstance(item, Short):
                self._drop(item)
            elif not self._restarts_at_snapshot(mark, item):
                self._gave_any = True
                return mark, item

    def _unless_last(self, item: Any, rows: int) -> Any:
        item = copy.deepcopy(item)  # The source may reuse its buffers for the next.
        self._peeked.append(self._passes.next())
        return Short(rows) if self._peeked[0] is END else item

    def _drop(self, short: Short) -> None:
        self._dropped = True
        if not self._told_of_short:
            self._told_of_short = True
            log.warning(
                "%s ends a pass with a short batch of %d rows; such batches are dropped.", self._name, short.rows
            )

    def _restarts_at_snapshot(self, mark: Mark, item: Any) -> bool:
        """Some sources begin every later pass where a loaded state left them. If so, reset and open it again."""
        if self._just_loaded:
            self._just_loaded = False
            self._after_snapshot = self._passes.digest(item)
        elif self._after_snapshot is not None and mark.offset == 0:
            suspect, self._after_snapshot = self._after_snapshot, None
            if self._passes.digest(item) == suspect and self._passes.reset():
                self.open(self._seed, Mark(mark.epoch, 0))
                return True
        return False

    def _next_pass(self) -> None:
        suspect, loaded = self._after_snapshot, self._just_loaded or self._after_snapshot is not None
        if self._gave_any:
            self.open(self._seed, Mark(self.mark.epoch + 1, 0))
            self._after_snapshot, self._may_reset = suspect, loaded
        elif self._may_reset and self._passes.reset():
            self._may_reset = False
            self.open(self._seed, Mark(self.mark.epoch, 0))
        else:
            raise DataError(self._why_empty())

    def _why_empty(self) -> str:
        if self._dropped:
            return f"{self._name} has too few rows for one full batch. Use more data, or a smaller micro-batch."
        if self.mark.epoch:
            return (
                f"{self._name} is exhausted: pass {self.mark.epoch} over it gave nothing, as a generator or an "
                "iterator does the second time. Pass the function that makes it, or an object whose __iter__ starts "
                "afresh."
            )
        return f"{self._name} is empty. Check its path and its filters, and that every shard gets some of the data."
