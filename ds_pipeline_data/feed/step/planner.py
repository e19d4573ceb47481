"""A reader's part in each training step: read it, have it built, and agree with the others on what follows."""

import functools
import math
import textwrap
from typing import Any, NamedTuple, Protocol

from ...batches.loss import loss_scale
from ...batches.micro_batch import MicroBatch
from ...batches.shapes import Shapes, require_one_shape, require_unchanged_in_bare_loop
from ...batches.whole_steps import require_whole_step
from ...distributed.collectives import Communicator
from ...distributed.faults import Fault
from ...errors import DataError
from ...log import log
from ...sources.protocol import Description, Span
from ...state import lookup
from ...state.run import SkippedSample
from ..options import Options
from ..reader import OpenSource, Reader
from .builder import BuiltStep, Draft, StepBuilder
from .metadata import Step, StepHeader, StepMetadata
from .progress import Progress
from .sharding_check import check_sharding

# The most characters of a source's description in the log. A mixture's description names every part.
_LONGEST_DESCRIPTION = 4000


class EngineView(Protocol):
    """What planning a step needs to know of the engine. A rehearsal has these without one."""

    @property
    def global_steps(self) -> int: ...

    @property
    def micro_batch_size(self) -> int: ...

    @property
    def micro_batches(self) -> int: ...

    @property
    def fixed_shapes(self) -> bool:
        """Whether activations cross stages in buffers that are sized once."""


class StepLimits(NamedTuple):
    """Where `steps()` ends, counted from the start of the run."""

    max_steps: int | None = None
    epochs: int | None = None


class Plan(NamedTuple):
    """The header to send to the pipeline, and for a step its micro-batches as the engine takes them."""

    header: StepHeader
    pairs: list[Any]


class StepPlanner:
    """Plans one reader's training steps. `logs` says whether it is the reader that logs for the job."""

    def __init__(
        self,
        reader: Reader,
        source: OpenSource,
        options: Options,
        comm: Communicator,
        engine: EngineView,
        seed: int,
        logs: bool,
    ) -> None:
        self.progress = Progress(
            source.prefetch, seed, reader.item_size.rows, engine.micro_batches, comm.topology.replicas
        )
        # For a `Meter`: the mixture's part and the loss terms of each micro-batch of the planned step.
        self.planned_parts: list[str] = []
        self.planned_terms: list[float] = []
        self._prefetch = source.prefetch
        self._leaves = source.leaves
        self._micro_batch_size = reader.micro_batch_size
        self._takes_any_rows = reader.item_size.dynamic_shape
        self._options = options
        self._comm = comm
        self._engine = engine
        self._logs = logs
        self._builder = StepBuilder(options, comm, reader.batch_fn, source.leaves)
        # The shapes that the engine's buffers are sized for.
        self._shapes: Shapes | None = None
        # The samples that were replaced in the step that was planned last.
        self._skipped_samples: tuple[SkippedSample, ...] = ()
        self._has_warned_of_uneven = False

    @property
    def description(self) -> Description:
        """The source's description."""
        return self._prefetch.description

    def plan(self, limits: StepLimits | None, metadata: StepMetadata) -> Plan:
        """Plan the next step, or return the end or a fault. Every reader calls this, and all get the same outcome.

        Args:
            limits: Where `steps()` ends. None in a bare loop, where only the stages that take data get the header.
            metadata: The merged metadata of this reader's pipeline.
        """
        try:
            self._follow_engine(limits)
        except DataError as error:
            return Plan(StepHeader(fault=Fault.of(error, 0)), [])
        number = self.progress.run.step + 1
        if limits is not None and limits.max_steps is not None and number > limits.max_steps:
            return Plan(StepHeader(), [])
        if not self.progress.is_checked:
            fault = self._check_source()
            if fault is not None:
                return Plan(StepHeader(fault=fault), [])
        built = self._build(number, metadata, in_bare_loop=limits is None)
        if limits is not None and limits.epochs is not None and limits.epochs <= built.metadata.epoch < math.inf:
            # Before any fault, since what lies beyond the last epoch needn't be readable.
            return Plan(StepHeader(), [])
        fault = built.metadata.fault or self._too_many_skips(number, built.metadata)
        if fault is not None:
            # So that the user can fix the data and try again, with new workers.
            self.progress.rewind()
            return Plan(StepHeader(fault=fault), [])
        return self._accept(number, built, limits or StepLimits())

    def hand_over(self, micro_batches: int = 1, read_ahead: bool = True) -> None:
        """Record that the engine has taken this many more micro-batches of the planned step."""
        self.progress.hand_over(micro_batches, self._skipped_samples, read_ahead)

    def peek(self) -> Any:
        """Return a copy of the next micro-batch, as the engine would take it without `regroup=`.

        No other rank is needed.
        """
        self.progress.settle(self._engine.global_steps)
        self.progress.resize(self._engine.micro_batches)
        draft = Draft.of([self.progress.first_round()])
        if draft.first_error is not None:
            raise DataError(draft.first_error)
        batch = self._builder.padded_alone(draft.items[0].batches[0])
        return batch.map(lambda tensor: tensor.clone()).for_engine()

    # Before a step

    def _follow_engine(self, limits: StepLimits | None) -> None:
        """Sync with the engine's step and batch sizes.

        This raises only what every reader raises alike, so the error needs no collective.
        """
        engine = self._engine
        lag = self.progress.run.engine_lag
        self.progress.bind(engine.global_steps)
        if self.progress.run.engine_lag != lag and self._logs:
            log.warning("The engine is at step 0, and the data continues from step %d.", self.progress.run.step)
        if engine.micro_batch_size != self._micro_batch_size:
            raise DataError(
                f"the engine's micro-batch size has changed from {self._micro_batch_size} to "
                f"{engine.micro_batch_size}. Take data.state_dict(), wrap a loader of the new size, and load it there."
            )
        if limits is not None and limits.epochs is not None and not self.description.has_epochs:
            raise DataError(
                f"epochs={limits.epochs} can't be used with a mixture, which has none if it is by weights. Use "
                "max_steps=, or mix by epochs=."
            )
        self.progress.resize(engine.micro_batches)

    def _check_source(self) -> Fault | None:
        """Start the source and check its sharding, once after each move to another position. Return any fault."""
        topology = self._comm.topology
        fault = None
        try:
            self.progress.pass_over_skipped_steps(self._logs)
            self.progress.start()
        except Exception as error:
            fault = Fault.of(error, topology.rank, f"{topology.who}, while starting the source")
        fault = check_sharding(self._leaves, self._comm, fault)
        if fault is None:
            self.progress.is_checked = True
            self._announce()
        return fault

    def _announce(self) -> None:
        if not self._logs:
            return
        topology = self._comm.topology
        run = self.progress.run
        samples = self._micro_batch_size * self._engine.micro_batches * topology.replicas
        facts = [textwrap.shorten(self.description.text, _LONGEST_DESCRIPTION), str(topology)]
        if not self._takes_any_rows:
            facts.append(f"{samples} samples a step")
        steps_per_epoch = self.description.steps_per_epoch(self._engine.micro_batches, topology.replicas)
        # A reader knows the lengths of its own shards only.
        if steps_per_epoch is not None and self.description.shards == 1:
            facts.append(f"{steps_per_epoch:,} steps per epoch")
        facts.append(f"seed {run.seed}")
        first = self.progress.first_round()
        place = [f"{'resuming' if self.progress.is_loaded else 'starting'} at step {run.step + 1}"]
        sample = lookup.sample_position(first.state())
        if sample is not None:
            place.append(f"sample {sample:,}")
        if self.description.has_epochs:
            place.append(f"epoch {first.epoch}")
        log.info("%s; %s.", "; ".join(facts), ", ".join(place))

    # Building a step

    def _build(self, number: int, metadata: StepMetadata, in_bare_loop: bool) -> BuiltStep:
        occasion = f"step {number}"
        draft = Draft()
        try:
            rounds = self._read(is_stopping=metadata.stop_reason is not None)
            draft = Draft.of(rounds)
            self._warn_if_uneven(number, draft)
            metadata.epoch = rounds[0].epoch
            metadata.next_epoch = rounds[-1].next_epoch
        except Exception as error:
            topology = self._comm.topology
            metadata.fault = metadata.fault or Fault.of(error, topology.rank, f"{topology.who}, {occasion}")
        return self._builder.build(draft, metadata, occasion, functools.partial(self._check_fit, in_bare_loop))

    def _read(self, is_stopping: bool) -> list[Span]:
        self.progress.pass_over_skipped_steps(self._logs)
        rounds = self.progress.next_rounds()
        if is_stopping and Draft.of(rounds).first_error is not None:
            # The signal that requested the stop may have killed the workers, and one more step is owed.
            self.progress.rewind()
            return self.progress.next_rounds()
        return rounds

    def _warn_if_uneven(self, number: int, draft: Draft) -> None:
        if self._has_warned_of_uneven or not self._comm.topology.is_main_rank or self._options.loss_terms is not None:
            return
        if not all(item.is_even for item in draft.items):
            self._has_warned_of_uneven = True
            log.warning(
                "Step %d can't be cut into equal micro-batches. The engine weights them all alike, so rows in the "
                "smaller ones count for more. Pass loss_terms= to make such a step's loss that of one big batch.",
                number,
            )

    def _check_fit(self, in_bare_loop: bool, batches: list[MicroBatch]) -> None:
        """Raise `DataError` for a step that the engine can't take."""
        engine = self._engine
        if self.description.whole_steps:
            require_whole_step(batches, engine.micro_batches)
        assert len(batches) == engine.micro_batches, "a source gives each reader one item in every round"
        if engine.fixed_shapes:
            require_one_shape(batches)
            if in_bare_loop and self._shapes is not None:
                require_unchanged_in_bare_loop(self._shapes, Shapes.of(batches[0]))

    # After the all-reduce

    def _too_many_skips(self, number: int, metadata: StepMetadata) -> Fault | None:
        count = len(self.progress.run.skipped_samples) + len(metadata.replacements)
        if not metadata.replacements or count <= self._options.max_skips:
            return None
        latest = max(metadata.replacements, key=lambda replacement: (replacement.source, replacement.position))
        return Fault(
            0,
            f"step {number}: {count} bad samples are more than max_skips={self._options.max_skips}. The latest is row "
            f"{latest.row} of {latest.source or 'the dataset'} ({latest.cause}). Fix the data, or raise max_skips.",
        )

    def _accept(self, number: int, built: BuiltStep, limits: StepLimits) -> Plan:
        metadata = built.metadata
        self.planned_parts = built.parts
        self.planned_terms = built.loss_terms
        self._note_skipped_samples(number, metadata)
        is_at_limit = number == limits.max_steps or (limits.epochs is not None and metadata.next_epoch >= limits.epochs)
        counts_terms = self._options.loss_terms is not None
        step = Step(
            number,
            int(metadata.epoch),
            ends_epoch=metadata.next_epoch > metadata.epoch,
            is_last=is_at_limit or metadata.stop_reason is not None,
            save_due=metadata.save_due,
            stop_reason=metadata.stop_reason,
            stop_kind=metadata.stop_kind,
            loss_terms=metadata.loss_terms if counts_terms else None,
            skipped_samples=len(self.progress.run.skipped_samples) + len(self._skipped_samples),
            digest=f"{metadata.content_sum % 2**64:016x}" if self._options.digest else None,
            padding_share=metadata.padding / metadata.positions if metadata.positions else None,
        )
        scale = None
        if counts_terms:
            scale = loss_scale(len(built.batches) * self._comm.topology.replicas, metadata.loss_terms)
        header = StepHeader(
            step, new_shapes=self._adopt_shapes(built.batches[0]), save_has_failed=metadata.save_has_failed
        )
        return Plan(header, [batch.for_engine(scale) for batch in built.batches])

    def _note_skipped_samples(self, number: int, metadata: StepMetadata) -> None:
        in_order = sorted(metadata.replacements, key=lambda replacement: (replacement.source, replacement.position))
        self._skipped_samples = tuple(SkippedSample(number, *replacement) for replacement in in_order)
        if not self._comm.topology.is_main_rank:
            return
        for sample in self._skipped_samples:
            row = f"row {sample.row} of {sample.source}" if sample.source else f"row {sample.row}"
            log.warning("Step %d: %s is replaced by row %s (%s).", number, row, sample.replacement, sample.cause)

    def _adopt_shapes(self, batch: MicroBatch) -> bool:
        """Record the step's shapes, and return True if the engine's buffers are sized for other shapes."""
        if not self._engine.fixed_shapes:
            return False
        before = self._shapes
        self._shapes = Shapes.of(batch)
        return before is not None and before.shapes != self._shapes.shapes
