"""Training's steps without an engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..distributed.collectives import Communicator
from ..distributed.topology import Topology
from ..state.codec import encode_state
from .options import Options, whole_number
from .reader import BatchSizes, Reader
from .resume.loading import OnMismatch, resume
from .step.metadata import Step, StepMetadata
from .step.planner import StepLimits, StepPlanner


@dataclass
class _Counters:
    """An `EngineView` with no engine behind it."""

    micro_batch_size: int
    micro_batches: int
    global_steps: int = 0
    fixed_shapes: bool = False


class Rehearsal:
    """The steps that a job of one replica would be fed, in this process and without an engine.

    Args:
        source: The data, as for `wrap`.
        micro_batch_size: The rows in a micro-batch.
        micro_batches: The micro-batches in a step.
        dynamic_shape: The `PipelineModule` option of that name. With it, whole steps may have any number of rows.
        **options: The options of `wrap`. The default seed is the sampler's or the generator's, and else 0.

    Attributes:
        description: What the source was found to be, in words.
        epoch_steps: The steps in an epoch before rounding up, as in `PipelineData`.
        depends_on_step: Whether the data depends on the steps' numbers, through `prepare` or a mixture's weights.

    Raises:
        DataError: If an option is wrong or the source can't be opened.

    Example:
        >>> with closing(Rehearsal(loader, 4, inputs="x", labels="y")) as rehearsal:
        ...     for step, micro_batches in rehearsal.steps(max_steps=2):
        ...         inputs, labels = micro_batches[0]
    """

    # The `probes` argument of `Reader`.
    _probes = False

    def __init__(
        self, source: Any, micro_batch_size: int, micro_batches: int = 1, *, dynamic_shape: bool = False, **options: Any
    ) -> None:
        chosen = Options.of(options)
        sizes = BatchSizes(
            whole_number("micro_batch_size", micro_batch_size, 1),
            whole_number("micro_batches", micro_batches, 1),
            dynamic_shape,
        )
        self._comm = self._make_communicator()
        self._counters = _Counters(sizes.micro_batch_size, sizes.micro_batches)
        self._reader = Reader(source, chosen, self._comm.topology, sizes, probes=self._probes)
        try:
            (opened,) = self._reader.open_for_training()
        except BaseException:
            self._reader.close()
            raise
        seed = self._reader.stated_seed or 0
        self._planner = StepPlanner(self._reader, opened, chosen, self._comm, self._counters, seed, logs=False)
        self.description = opened.prefetch.description.text
        self.depends_on_step = opened.prefetch.description.depends_on_step_number
        self.epoch_steps = opened.prefetch.description.epoch_steps(sizes.micro_batches, self._comm.topology.replicas)

    def steps(self, *, max_steps: int | None = None, epochs: int | None = None) -> Iterator[tuple[Step, list[Any]]]:
        """Yield each step with its `(inputs, labels)` pairs, which count as trained on once they are yielded.

        The limits count from the start of the run, as those of `PipelineData.steps` do.
        """
        limits = StepLimits(max_steps, epochs)
        while True:
            header, pairs = self._planner.plan(limits, StepMetadata())
            if header.fault is not None:
                raise header.fault.error()
            if header.step is None:
                return
            self._planner.hand_over(len(pairs))
            self._counters.global_steps += 1
            yield header.step, pairs

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last step that was yielded. `PipelineData` can load it too."""
        counters = self._counters
        return encode_state(self._planner.progress.state(counters.global_steps, counters.micro_batches))

    def load_state_dict(self, state: Mapping[str, Any], *, on_mismatch: OnMismatch = "raise") -> None:
        """Resume from a state, as `PipelineData.load_state_dict` does."""
        progress = self._planner.progress
        resume(self._comm, progress, self._counters, state, on_mismatch)
        self._counters.global_steps = progress.run.engine_step

    def close(self) -> None:
        """End the workers, and restore the signal handlers."""
        self._reader.close()

    def _make_communicator(self) -> Communicator:
        """Return a single-rank communicator. A simulation of several replicas overrides this."""
        return Communicator(Topology())
