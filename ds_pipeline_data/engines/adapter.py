"""`Engine`, over DeepSpeed's pipeline engine."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..batches.batch_fn import BatchFn, ScalingBatchFn
from ..distributed.collectives import Communicator
from ..distributed.topology import Topology
from ..errors import DataError
from . import forward_only, upstream
from .buffers import buffers_preserved, first_replicas_buffers, note_first_buffers
from .failed_step import discard_failed_step
from .fingerprints import note_frozen_base
from .finite import is_finite, note_allowed_values
from .freezing import unfreezing_problem
from .gauges import Gauges
from .generators import capture_generators, restore_generators
from .model import DeepSpeedModel
from .optimizer import DeepSpeedOptimizer
from .passes import tracker_of
from .patches import apply_patches, patch_forward
from .protocol import Engine, OutputObserver, Pass, Scheduler, StageModel, StageOptimizer, StateWriter
from .records import Counters, LoadOptions
from .refusals import check_engine
from .saving import save_engine
from .schedule_runner import use_schedule


def adapt(deepspeed_engine: Any) -> Engine:
    """The user's engine, as the rest of the package sees it. This is cheap, and any rank may call it alone.

    Args:
        deepspeed_engine: The first thing that `deepspeed.initialize` returns for a `PipelineModule`.

    Raises:
        DataError: If it isn't a pipeline engine.
    """
    if not hasattr(deepspeed_engine, "train_batch") or not hasattr(deepspeed_engine, "grid"):
        raise DataError(
            f"the engine is a {type(deepspeed_engine).__name__}, not a pipeline engine. Pass the first thing that "
            "deepspeed.initialize returns for a PipelineModule."
        )
    return DeepSpeedAdapter(deepspeed_engine)


class DeepSpeedAdapter:
    """A view of a `PipelineEngine`, which keeps it alive. The members are described in `protocol.Engine`."""

    def __init__(self, deepspeed_engine: Any) -> None:
        self._engine = deepspeed_engine
        self._model = DeepSpeedModel(deepspeed_engine.module)
        grid = deepspeed_engine.grid
        self._topology = Topology(
            rank=deepspeed_engine.global_rank,
            stage=grid.get_stage_id(),
            stages=grid.get_pipe_parallel_world_size(),
            replica=grid.get_data_parallel_rank(),
            replicas=grid.get_data_parallel_world_size(),
            tensor_rank=grid.get_slice_parallel_rank(),
            tensor_ranks=grid.get_slice_parallel_world_size(),
            is_first=deepspeed_engine.is_first_stage(),
            is_last=deepspeed_engine.is_last_stage(),
        )
        self._tracker = tracker_of(deepspeed_engine, self._topology)

    # The job

    @property
    def topology(self) -> Topology:
        return self._topology

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def communicator(self) -> Communicator:
        return self._tracker.comm

    @property
    def current_pass(self) -> Pass | None:
        return self._tracker.current

    def prepare_for_training(self, schedule: str) -> None:
        check_engine(self._engine, self.communicator())
        use_schedule(self._engine, schedule, self.communicator())
        apply_patches(self._engine, self.communicator())
        note_allowed_values(self._engine.module)
        note_frozen_base(self._engine.module, has_trained=self.global_steps > 0)
        note_first_buffers(self._engine.module, has_trained=self.global_steps > 0)

    # Steps

    @property
    def global_steps(self) -> int:
        return self._engine.global_steps

    @property
    def micro_batch_size(self) -> int:
        return self._engine.train_micro_batch_size_per_gpu()

    @property
    def micro_batches(self) -> int:
        return self._engine.micro_batches

    @property
    def global_batch_size(self) -> int:
        return self._engine.train_batch_size()

    @property
    def dynamic_shape(self) -> bool:
        return bool(self._engine.dynamic_shape)

    @property
    def fixed_shapes(self) -> bool:
        return self._topology.stages > 1 and not self._engine.dynamic_shape

    @property
    def has_batch_fn(self) -> bool:
        return self._engine.batch_fn is not None

    @property
    def has_loss_fn(self) -> bool:
        return self._engine.module.loss_fn is not None

    def batch_fn_probe(self) -> Callable[[], BatchFn | None]:
        reference = weakref.ref(self._engine)
        return lambda: getattr(reference(), "batch_fn", None)

    def accept_scaled_batches(self) -> None:
        if self.has_batch_fn and not isinstance(self._engine.batch_fn, ScalingBatchFn):
            self._engine.set_batch_fn(ScalingBatchFn(self._engine.batch_fn))

    @property
    def forward_passes(self) -> int:
        return self._engine.module.micro_offset

    @property
    def has_run_forward(self) -> bool:
        return self.forward_passes != 0

    def reset_activation_shapes(self) -> None:
        self._engine.reset_activation_shape()

    def discard_failed_step(self) -> None:
        discard_failed_step(self._engine)

    def step_problem(self) -> str | None:
        return unfreezing_problem(self._engine)

    def gauges(self) -> Gauges:
        return Gauges(self._engine, self._topology)

    # Evaluation

    @property
    def evaluates_whole_steps(self) -> bool:
        return forward_only.has_own_eval_batch(self._engine)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        engine = self._engine
        patch_forward(engine)
        generators = self.capture_generators()
        training_modes = {module: module.training for module in engine.module.modules()}
        forward_passes = engine.module.micro_offset
        micro_batches = engine.micro_batches
        training_iterator = engine.data_iterator
        monitor_was_on = engine.monitor.enabled
        # With a monitor on, eval_batch can't return the loss of each micro-batch.
        engine.monitor.enabled = False
        try:
            with buffers_preserved(engine.module):
                yield
        finally:
            engine.monitor.enabled = monitor_was_on
            engine.micro_batches = micro_batches
            engine.data_iterator = training_iterator
            engine.module.micro_offset = forward_passes
            for module, training in training_modes.items():
                module.training = training
            self.reset_activation_shapes()
            self.restore_generators(generators)

    def micro_batch_losses(self, pairs: list[Any], count: int, observe: OutputObserver) -> list[Any]:
        return forward_only.micro_batch_losses(self._engine, self._topology, pairs, count, observe)

    # What a checkpoint holds

    @property
    def model(self) -> StageModel:
        return self._model

    def is_finite(self) -> bool:
        return is_finite(self._engine, self._topology.replica, self._topology.replicas)

    def first_replicas_buffers(self) -> AbstractContextManager[dict[str, Any]]:
        return first_replicas_buffers(self._engine)

    def capture_generators(self) -> dict[str, Any]:
        return capture_generators(self._engine.module)

    def restore_generators(self, states: dict[str, Any]) -> None:
        restore_generators(self._engine.module, states)

    @property
    def optimizer(self) -> StageOptimizer | None:
        if self._engine.optimizer is None:
            return None
        return DeepSpeedOptimizer(self._engine)

    @property
    def scheduler(self) -> Scheduler | None:
        return self._engine.lr_scheduler

    @property
    def gradient_scaler(self) -> torch.amp.GradScaler | None:
        of_zero = getattr(self._engine.optimizer, "torch_autocast_gradscaler", None)
        return of_zero or self._engine.torch_autocast_z0_gradscaler

    @property
    def optimizer_name(self) -> str | None:
        return None if self.optimizer is None else self.optimizer.name

    @property
    def scheduler_name(self) -> str | None:
        return None if self.scheduler is None else type(self.scheduler).__name__

    @property
    def precision(self) -> str:
        if self._engine.bfloat16_enabled():
            return "bf16"
        if self._engine.fp16_enabled():
            return "fp16"
        return "fp32"

    @property
    def zero_stage(self) -> int:
        return int(self._engine.zero_optimization_stage())

    def restore_counters(self, counters: Counters) -> None:
        self._engine.global_steps = counters.global_steps
        self._engine.global_samples = counters.global_samples
        self._engine.skipped_steps = counters.skipped_steps
        self._engine.module.micro_offset = counters.forward_passes

    # The engine's own files

    @property
    def stage_file(self) -> str:
        return upstream.stage_file(self._engine)

    @property
    def uses_node_local_storage(self) -> bool:
        return bool(self._engine.use_node_local_storage())

    @property
    def has_expert_layers(self) -> bool:
        return bool(self._engine.has_moe_layers)

    def save(
        self, writer: StateWriter, client_state: Mapping[str, Any], options: Mapping[str, Any]
    ) -> dict[str, bytes]:
        return save_engine(self._engine, writer, client_state, options)

    def load(self, folder: Path, options: LoadOptions) -> None:
        engine_options = dataclasses.asdict(options)
        del engine_options["load_client_state"]
        self._engine.load_checkpoint(str(folder.parent), folder.name, **engine_options)
