"""Opening the user's source on one rank that reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..batches.batch_fn import BatchFn
from ..batches.fields import FieldSelector
from ..batches.stepwise import StepClock, takes_step
from ..batches.whole_steps import Cut, SplitSource, StepShape
from ..distributed.topology import Topology
from ..errors import DataError
from ..order.step_shares import StepShare
from ..sources import assembly
from ..sources.assembly import Assembled, Leaf
from ..sources.context import ReadContext
from ..sources.detect import SourceOptions, detect
from ..sources.fitting import ItemSize
from ..sources.sharding import JobShape
from ..sources.workers.collation import Leniency
from ..sources.workers.stall_watchdog import StallWatchdog
from .options import Options
from .step.prefetch import PrefetchBuffer


class BatchSizes(NamedTuple):
    """What the engine takes from one replica in a step."""

    micro_batch_size: int
    micro_batches: int
    # Whether its model was built with `dynamic_shape=True`.
    dynamic_shape: bool


class OpenSource(NamedTuple):
    """A source that is ready to be moved to a position and read."""

    # For evaluation, the name of the source's part in a mixture; else "".
    name: str
    prefetch: PrefetchBuffer
    leaves: list[Leaf]


class Reader:
    """The user's source as detected on one reading rank, and the resources that must be closed afterwards.

    Making one calls the user's functions, and raises `DataError` for a source that can't be read safely. With
    `probes`, the user's functions are called twice now and then, to find hidden state and unseeded randomness.
    """

    def __init__(
        self,
        source: Any,
        options: Options,
        topology: Topology,
        sizes: BatchSizes,
        batch_fn: Callable[[], BatchFn | None] = lambda: None,
        probes: bool = False,
    ) -> None:
        skip_bad_samples = options.on_error == "skip"
        detected = detect(
            source,
            SourceOptions(options.shuffle, options.sharded, options.shards, skip_bad_samples, options.item),
            JobShape(topology.replica, topology.replicas, topology.world_size),
        )
        self.batch_fn = batch_fn
        # Set if `prepare` is told its step.
        self.clock = StepClock() if takes_step(options.prepare) else None
        self.micro_batch_size = sizes.micro_batch_size
        # The seed of the user's choice: the option, or else their sampler's or generator's.
        self.stated_seed = detected.stated_seed if options.seed is None else options.seed
        self.pin_memory = detected.pin_memory if options.pin_memory is None else options.pin_memory
        self.item_size = _item_size(options, sizes, topology)
        self._step_shape = StepShape(
            sizes.micro_batch_size, sizes.micro_batches, options.group_rows, sizes.dynamic_shape
        )
        self._spec = detected.spec
        self._context = ReadContext(
            FieldSelector(
                options.inputs,
                options.labels,
                options.prepare,
                options.pad or {},
                options.varying,
                options.optional,
                lambda: batch_fn() is not None,
                options.pad_dim,
                self.clock,
            ),
            StallWatchdog(options.stall_warning, options.stall_timeout, topology.who, options.heartbeat),
            topology.replica,
            topology.replicas,
            skip_bad_samples=skip_bad_samples,
            leniency=Leniency(bool(options.pad), bool(options.pad_dim), frozenset(map(str, options.optional))),
            probes=probes,
        )
        self._opened: list[OpenSource] = []

    @property
    def seed(self) -> int:
        """The seed that a new run gets, if this is replica 0's reader."""
        return torch.initial_seed() if self.stated_seed is None else self.stated_seed

    def open_for_training(self) -> list[OpenSource]:
        """Open the data as one endless source."""
        assembled = assembly.for_training(self._spec, self._context, self.item_size)
        return [self._open(assembled, self._step_shape.cut_for_training, self.clock)]

    def open_for_evaluation(self) -> list[OpenSource]:
        """Open the data as finite sources that together give each row once."""
        parts = assembly.for_evaluation(self._spec, self._context, self.item_size)
        return [self._open(part, self._evaluation_cut(part.name)) for part in parts]

    def _evaluation_cut(self, name: str) -> Cut:
        replicas, rows_vary = assembly.evaluation_cut(self._spec, name, self._context, self.item_size)
        return lambda rows, _: self._step_shape.cut_for_evaluation(rows, replicas, rows_vary)

    def close(self) -> None:
        """End the workers and the watchdog, and restore the signal handlers."""
        try:
            for opened in self._opened:
                opened.prefetch.close()
        finally:
            self._context.watchdog.close()

    def _open(self, assembled: Assembled, cut: Cut, clock: StepClock | None = None) -> OpenSource:
        context = self._context
        source = assembled.source
        if self.item_size.rows_for_all is not None:
            source = SplitSource(source, cut, context.reader, context.readers)
        opened = OpenSource(
            assembled.name, PrefetchBuffer(source, context.reader, context.readers, clock), assembled.leaves
        )
        self._opened.append(opened)
        return opened


def _item_size(options: Options, sizes: BatchSizes, topology: Topology) -> ItemSize:
    """Return the size of the source's items. Raises `DataError` if the options conflict with the engine's sizes."""
    may_change = options.prepare is not None or callable(options.inputs)
    if not options.whole_steps:
        return ItemSize(sizes.micro_batch_size, may_change=may_change)
    if sizes.micro_batch_size % options.group_rows and not sizes.dynamic_shape:
        raise DataError(
            f"a micro-batch of {sizes.micro_batch_size} rows can't hold whole groups of group_rows="
            f"{options.group_rows}. Make train_micro_batch_size_per_gpu a multiple of that."
        )
    rows = sizes.micro_batch_size * sizes.micro_batches
    return ItemSize(
        rows,
        rows_for_all=rows * topology.replicas,
        dynamic_shape=sizes.dynamic_shape,
        is_for_all=None if options.item == "step" else options.item == "global_step",
        may_change=may_change,
        own_rows=StepShare(
            topology.replica, topology.replicas, sizes.micro_batches, options.group_rows, sizes.dynamic_shape
        ),
    )
