"""The memory and the time of a model's step, on any layout."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...engines.schedules import BACKWARD, FORWARD, WEIGHT_PASS, stage_instructions, step_duration
from ..partition import Workload, bounds_of_counts, layer_passes
from ..peft.lora import base_name
from ..pipeline import head_can_be_chunked
from ..split.layer_plans import SplitModel
from ..split.layers import DecoderLayer
from .layer_memory import LayerProbe
from .stage_memory import StageLayer, StageMemory, stage_memory
from .stand_ins import WeightlessTuning
from .state_memory import EngineSetup, OptimizerMemory, StateMemory, state_memory

# With the constants that are stored beside the quantized values.
_BYTES_BY_QUANTIZATION = {"nf4": 0.516, "int8": 1.0}


@dataclass(frozen=True)
class Layout:
    """How a step is spread over the ranks. None of it changes the step's result.

    Attributes:
        layers: Each stage's number of decoder layers.
        recomputed: How many of them, from the first on, each stage recomputes.
        replicas: The number of pipelines.
        micro_batch_size: The rows in a micro-batch.
        micro_batches: Those of one replica in a step.
        schedule: "1f1b" or "zero_bubble".
        zero_stage: 0 or 1.
    """

    layers: tuple[int, ...]
    recomputed: tuple[int, ...]
    replicas: int
    micro_batch_size: int
    micro_batches: int
    schedule: str
    zero_stage: int

    @property
    def stages(self) -> int:
        """The number of stages."""
        return len(self.layers)

    def recomputing(self, stage: int, count: int) -> "Layout":
        """Return the layout in which one stage recomputes this many layers."""
        return dataclasses.replace(self, recomputed=(*self.recomputed[:stage], count, *self.recomputed[stage + 1 :]))


@dataclass(frozen=True)
class StageWeights:
    """A stage's weights.

    Attributes:
        size: The bytes of all, quantized as they will be.
        trained: The number of elements in each that is trained.
    """

    size: int
    trained: list[int]


@dataclass(frozen=True)
class StepTime:
    """A step's passes, with one multiplication as the unit of time. Transfers and the optimizer take none.

    Attributes:
        duration: Until the last pass has ended.
        work: Each stage's time in passes.
    """

    duration: float
    work: list[float]

    @property
    def idle_share(self) -> float:
        """The share of the duration in which the average stage waits."""
        return 1 - sum(self.work) / len(self.work) / self.duration


class Planner:
    """Predicts a step of one model on any layout. Whatever needs activations may raise `UnplannableError`.

    Args:
        model: The split model.
        tuning: What is trained, adapted and quantized.
        workload: What the usual row is like, for times.
        row_length: The tokens in the longest row, for memory.
        attention: The run's attention implementation.
        setup: The engine's settings. A layout's ZeRO stage takes the place of the one here.
        measure_optimizer: Returns the optimizer's memory, given whether it steps flat vectors.
        most_elements: The most that the optimizer can step as one tensor, if it has a limit.
    """

    def __init__(
        self,
        model: SplitModel,
        tuning: WeightlessTuning,
        workload: Workload,
        row_length: int,
        attention: str | None,
        setup: EngineSetup,
        measure_optimizer: Callable[[bool], OptimizerMemory],
        most_elements: int | None = None,
    ) -> None:
        self.most_elements = most_elements
        self.model = model
        self.setup = setup
        self.row_length = row_length
        self.passes = layer_passes(model, tuning, workload, is_chunked=head_can_be_chunked(model, tuning))
        self._tuning = tuning
        self._workload = workload
        self._measure_optimizer = functools.cache(measure_optimizer)
        self._weights_by_layer = [self._layer_weights(plan.names) for plan in model.plans]
        self._sequences_in_row = 2 if workload.pairs else 1
        probe = functools.partial(LayerProbe, model, tuning, attention, setup.dtype, setup.autocast, workload.by_token)
        self._probe = functools.cache(lambda rows: probe((rows * self._sequences_in_row, row_length)))

    def _layer_weights(self, modules: list[str]) -> StageWeights:
        tuning = self._tuning
        size = 0.0
        trained = []
        for name in (f"{module}.{inner}" for module in modules for inner in tuning.parameter_names(module)):
            elements = math.prod(tuning.shapes[name])
            if tuning.quantize is not None and base_name(name) in tuning.quantized:
                size += elements * _BYTES_BY_QUANTIZATION[tuning.quantize]
            else:
                size += elements * self.setup.dtype.itemsize
            if name in tuning.trained:
                trained.append(elements)
        return StageWeights(round(size), trained)

    def _indices(self, layout: Layout, stage: int) -> range:
        """Return the indices of a stage's layers among the model's plans."""
        return range(*bounds_of_counts(self.model, layout.layers)[stage : stage + 2])

    def _recomputed(self, layout: Layout, stage: int) -> list[int]:
        decoders = [index for index in self._indices(layout, stage) if self.model.plans[index].kind is DecoderLayer]
        return decoders[: layout.recomputed[stage]]

    def weights(self, layout: Layout, stage: int) -> StageWeights:
        """Return a stage's weights."""
        indices = list(self._indices(layout, stage))
        if self.model.skeleton.tied and layout.stages == 1:
            indices.pop()
        layers = [self._weights_by_layer[index] for index in indices]
        return StageWeights(sum(layer.size for layer in layers), [size for layer in layers for size in layer.trained])

    def state(self, layout: Layout, stage: int) -> StateMemory:
        """Return what the engine holds for a stage's trained weights."""
        setup = dataclasses.replace(self.setup, zero_stage=layout.zero_stage)
        trained = self.weights(layout, stage).trained
        return state_memory(setup, self._measure_optimizer(setup.is_flat), trained, layout.replicas)

    def excess_elements(self, layout: Layout, stage: int) -> int:
        """Return by how many elements the largest tensor that a stage's optimizer steps is above `most_elements`."""
        if self.most_elements is None:
            return 0
        trained = self.weights(layout, stage).trained
        is_flat = dataclasses.replace(self.setup, zero_stage=layout.zero_stage).is_flat
        largest = math.ceil(sum(trained) / layout.replicas) if is_flat else max(trained, default=0)
        return max(0, largest - self.most_elements)

    def host_memory(self, layout: Layout, stage: int, saves_in_background: bool) -> int:
        """Return the bytes on the host of a stage's first replica: an offloaded optimizer, and a save's copy."""
        state = self.state(layout, stage)
        weights = self.weights(layout, stage)
        saved_weights = sum(weights.trained) * self.setup.dtype.itemsize if self._tuning.has_base else weights.size
        return round(state.offloaded + (saved_weights + state.saved if saves_in_background else 0))

    def memory(self, layout: Layout, stage: int) -> StageMemory:
        """Return the memory of one rank of a stage."""
        probe = self._probe(layout.micro_batch_size)
        indices = self._indices(layout, stage)
        recomputed = set(self._recomputed(layout, stage))
        defers = layout.schedule == "zero_bubble" and stage > 0
        layers = []
        # What a stage receives needs a gradient, even if all before it is frozen.
        needs_gradient = stage > 0
        for index in indices:
            memory = probe.layer(index, needs_gradient=needs_gradient, is_recomputed=index in recomputed, defers=defers)
            layers.append(StageLayer(memory, self._weights_by_layer[index].trained))
            needs_gradient = memory.gives_gradient
        received = 0
        if stage > 0:
            received = probe.layer(indices[0] - 1, needs_gradient=True, is_recomputed=False, defers=False).output

        # Further micro-batches only repeat the steady state.
        micro_batches = min(layout.micro_batches, 2 * layout.stages)
        weights = self.weights(layout, stage)
        return stage_memory(
            layers,
            stage_instructions(layout.schedule, stage, layout.stages, micro_batches),
            self.state(layout, stage),
            weights=weights.size,
            trained_elements=sum(weights.trained),
            received=received,
            has_reference_pass=self._workload.reference_pass,
            shared=probe.shared_bytes,
            is_last=stage == layout.stages - 1,
        )

    def least_recomputed(self, layout: Layout, stage: int, limit: float) -> int | None:
        """Return the fewest layers that a stage must recompute to stay within `limit` bytes. None if it can't."""
        for count in range(layout.layers[stage] + 1):
            if self.memory(layout.recomputing(stage, count), stage).peak_memory <= limit:
                return count
        return None

    def time(self, layout: Layout) -> StepTime:
        """Return how long a step's passes take."""
        tokens = layout.micro_batch_size * self._sequences_in_row * self._workload.row_length
        durations = []
        for stage in range(layout.stages):
            passes = [self.passes[index] for index in self._indices(layout, stage)]
            again = sum(self.passes[index].forward for index in self._recomputed(layout, stage))
            backward = sum(layer.backward for layer in passes) + again
            deferred = sum(layer.deferrable for layer in passes) if layout.schedule == "zero_bubble" else 0
            own = {
                FORWARD: sum(layer.forward + layer.reference for layer in passes),
                BACKWARD: backward - deferred,
                WEIGHT_PASS: deferred,
            }
            durations.append({name: tokens * work for name, work in own.items()})
        work = [layout.micro_batches * sum(own.values()) for own in durations]
        return StepTime(step_duration(layout.schedule, layout.micro_batches, durations), work)

    def may_shard_optimizer(self, replicas: int) -> bool:
        """Return True if ZeRO-1 would share out a state that each replica would otherwise hold whole."""
        return replicas > 1 and not self.setup.zero_stage and self.setup.dtype != torch.bfloat16
