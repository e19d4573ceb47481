"""Opening the user's source on one rank that reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..batches.fields import FieldSelector
from ..batches.whole_steps import SplitSource
from ..ranks.layout import Layout
from ..sources import assembly
from ..sources.assembly import Assembled, ItemSize, Leaf
from ..sources.context import ReadContext
from ..sources.detect.detector import SourceOptions, detect
from ..sources.detect.splits import JobShape
from ..sources.workers.stall_watchdog import StallWatchdog
from .look_ahead import LookAhead
from .options import Options


class BatchSizes(NamedTuple):
    """What the engine takes from one replica in a step."""

    micro_batch_size: int
    micro_batches: int


class OpenSource(NamedTuple):
    """A source that is ready to be moved to a position and read."""

    # For evaluation, the mixture's part that it is; else "".
    name: str
    look_ahead: LookAhead
    leaves: list[Leaf]


class Reader:
    """What a reading rank has found the user's source to be, and all that must be closed afterwards.

    Making one calls the user's functions, and raises `DataError` for a source that can't be read safely.
    """

    def __init__(
        self,
        source: Any,
        options: Options,
        layout: Layout,
        sizes: BatchSizes,
        has_batch_fn: Callable[[], bool] = lambda: False,
    ) -> None:
        skip_bad_samples = options.on_error == "skip"
        detected = detect(
            source,
            SourceOptions(options.shuffle, options.sharded, options.shards, skip_bad_samples),
            JobShape(layout.replica, layout.replicas, layout.world_size),
        )
        self.micro_batch_size = sizes.micro_batch_size
        # The seed of the user's choice: the option, or else their sampler's or generator's.
        self.stated_seed = detected.stated_seed if options.seed is None else options.seed
        self.pin_memory = detected.pin_memory if options.pin_memory is None else options.pin_memory
        self.item_size = ItemSize(sizes.micro_batch_size)
        if options.item == "step":
            step_rows = sizes.micro_batch_size * sizes.micro_batches
            self.item_size = ItemSize(step_rows, rows_for_all=step_rows * layout.replicas)
        self._spec = detected.spec
        self._context = ReadContext(
            FieldSelector(
                options.inputs, options.labels, options.prepare, options.pad or {}, options.varying, has_batch_fn
            ),
            StallWatchdog(options.stall_warning, options.stall_timeout, layout.who),
            layout.replica,
            layout.replicas,
            skip_bad_samples=skip_bad_samples,
            allow_ragged=bool(options.pad),
        )
        self._opened: list[OpenSource] = []

    def open_for_training(self) -> list[OpenSource]:
        """One endless source."""
        return [self._open(assembly.for_training(self._spec, self._context, self.item_size))]

    def open_for_evaluation(self) -> list[OpenSource]:
        """Finite sources that together give each row once."""
        return [self._open(part) for part in assembly.for_evaluation(self._spec, self._context, self.item_size)]

    def close(self) -> None:
        """End the workers and the watchdog, and give back its signal handlers."""
        try:
            for opened in self._opened:
                opened.look_ahead.close()
        finally:
            self._context.watchdog.close()

    def _open(self, assembled: Assembled) -> OpenSource:
        context = self._context
        source = assembled.source
        if self.item_size.rows_for_all is not None:
            source = SplitSource(source, self.micro_batch_size, context.reader, context.readers)
        opened = OpenSource(assembled.name, LookAhead(source, context.reader, context.readers), assembled.leaves)
        self._opened.append(opened)
        return opened
