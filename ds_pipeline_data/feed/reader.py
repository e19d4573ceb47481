"""A source and its look-ahead: what one reader holds between the data and the engine."""

import itertools
import time
from collections import deque
from typing import Any

from ..batches.fields import Fields
from ..batches.micro_batch import MicroBatch
from ..errors import DataError
from ..ranks.layout import Layout
from ..sources.indexed import Indexed
from ..sources.mixture import Mixture
from ..sources.protocol import Item, Reading, State
from ..sources.recognise import Recogniser
from ..sources.watch import Watch
from .options import Options

# Reading this much at one go delays nothing, and spreads the cost of each call.
_BRIEF_SECONDS = 0.001


class ItemError(DataError):
    """An error whose text begins with the rows that it is about."""


class Reader:
    def __init__(
        self,
        source: Any,
        options: Options,
        layout: Layout,
        micro_batch_size: int,
        micro_batches: int,
        once: bool = False,
    ) -> None:
        self.micro_batch_size, self.micro_batches = micro_batch_size, micro_batches
        self.fields = Fields(options.inputs, options.labels, options.prepare, options.pad or {}, options.varying)
        self.watch = Watch(options.stall_warning, options.stall_timeout, layout.who)
        whole_steps = options.item == "step"
        self.reading = Reading(
            layout.replica,
            layout.replicas,
            layout.world_size,
            item_rows=micro_batch_size * (micro_batches if whole_steps else 1),
            items_per_step=1 if whole_steps else micro_batches,
            finish=self._split if whole_steps else self.fields.select,
            watch=self.watch,
            finish_columns=self.fields.select_columns
            if self.fields.selects_by_name and not (whole_steps or once)
            else None,
            whole_steps=whole_steps,
            skip_bad_samples=options.on_error == "skip",
            ragged=bool(options.pad),
            once=once,
        )
        found = Recogniser(self.reading, shuffle=options.shuffle, sharded=options.sharded, shards=options.shards)
        try:
            self.source = found.open(source)
        except BaseException:
            self.watch.close()
            raise
        self.stated_seed, self.wants_pinning = found.seed, found.pin_memory
        self._ahead: deque[Item] = deque()
        self._seconds_per_item = 0.0
        self._started = False
        self.move_to(0, None)

    def _split(self, batch: Any, seed: int, ours: bool) -> list[MicroBatch]:
        return self.fields.select(batch, seed, ours).split(self.micro_batch_size)

    # Position

    def move_to(self, seed: int, state: State | None) -> None:
        """Set where the source will start. Nothing is read until something is needed."""
        if self._started:
            self.source.close()
        self.seed, self._origin, self._started = seed, state, False
        self._ahead.clear()
        self._failed = False
        self.used = self._handed_over = 0

    def start(self, lenient: bool = False) -> None:
        if not self._started:
            Watch.forget_dead_workers()
            turns = itertools.count(self.reading.replica, self.reading.replicas)
            try:
                self.source.start(self.seed, turns, self._origin, lenient)
            except BaseException:
                self.source.close()
                raise
            self._started = True

    def resting_state(self) -> State | None:
        """The state, or None for the very beginning. Unlike `state`, it starts nothing."""
        return self.source.state(self.used) if self._started else self._origin

    def state(self) -> State:
        if self._origin is None:
            self.start()
        state = self.resting_state()
        assert state is not None
        return state

    def rewind(self) -> None:
        """Drop the look-ahead and the workers. The next step is read afresh."""
        self.move_to(self.seed, self.resting_state())

    @property
    def known_rows(self) -> int | None:
        return self.source.length if isinstance(self.source, Indexed) and self.source.counts_samples else None

    @property
    def step_items(self) -> int:
        """The items in a step, all replicas' together."""
        return self.reading.items_per_step * self.reading.replicas

    def resize(self, micro_batches: int) -> None:
        if micro_batches != self.micro_batches and not self.reading.whole_steps:
            if isinstance(self.source, Mixture) and self.source.per_step:
                self.rewind()  # Its look-ahead was cut for the old size.
            self.reading.items_per_step = micro_batches
        self.micro_batches = micro_batches

    # Steps

    def take(self, count: int) -> list[Item]:
        """Items straight from the source, past the look-ahead."""
        self.start()
        return self.source.take(count)

    def read_ahead(self, count: int) -> None:
        """Hold `count` items, or as many as precede a failure."""
        missing = count - len(self._ahead)
        if missing > 0 and not self._failed:
            began = time.perf_counter()
            items = self.take(missing)
            self._seconds_per_item = (time.perf_counter() - began) / missing
            self._failed = len(items) < missing or any(item.error for item in items)
            self._ahead.extend(items)

    def next_step(self, items: int | None = None) -> tuple[list[MicroBatch], list[Item]]:
        """This replica's micro-batches of the next step, which stay held until each is handed over."""
        if self._handed_over:
            self.rewind()
        wanted = items or self.reading.items_per_step
        self.read_ahead(wanted)
        step = list(itertools.islice(self._ahead, wanted))
        for item in step:
            if item.error:
                raise ItemError(f"{item.place}: {item.error}")
        assert len(step) == wanted, "a source gives fewer items only after one that failed"
        return (self._share_of(step[0]) if self.reading.whole_steps else [item.value for item in step]), step

    def _share_of(self, item: Item) -> list[MicroBatch]:
        rows, own = sum(batch.row_count() for batch in item.value), self.micro_batch_size * self.micro_batches
        if rows != own * (self.reading.replicas if item.shared else 1):
            raise ItemError(
                f'{item.place}: with item="step" an item must have {own} rows for each replica that it is meant for '
                f"({self.micro_batches} micro-batches of {self.micro_batch_size}), but this one has {rows}. Make the "
                "loader's batches that size, and don't change the engine's."
            )
        return list(item.value[self.reading.replica :: self.reading.replicas] if item.shared else item.value)

    def hand_over(self) -> None:
        """The engine has taken a micro-batch: read on, up to the end of the next step."""
        self._handed_over += 1
        per_step, last = self.reading.items_per_step, self._handed_over == self.micro_batches
        if not self.reading.whole_steps or self._handed_over == 1:
            self._ahead.popleft()
        # Every stage waits for the first micro-batch, so nothing is read before it is on its way.
        owed_seconds = (per_step - len(self._ahead)) * self._seconds_per_item
        if last or (self._handed_over > 1 and owed_seconds > _BRIEF_SECONDS):
            self.read_ahead(per_step)

    @property
    def step_is_taken(self) -> bool:
        return self._handed_over == self.micro_batches

    def commit(self) -> None:
        """The step has been trained on."""
        self.used += self.step_items
        self._handed_over = 0
        self.source.release(self.used)

    def pass_over_step(self) -> None:
        """Leave a step's data out, even if it can't be read."""
        self.start()
        for _ in range(self.reading.items_per_step):
            if self._ahead:
                self._ahead.popleft()
            else:
                self.take(1)
        self.source.witness(self.used + self.step_items)
        self._failed = any(item.error for item in self._ahead)
        self.commit()

    def close(self) -> None:
        self.source.close()
        self.watch.close()
        self._ahead.clear()
