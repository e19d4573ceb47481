"""From a config to the prediction of its memory, and from that to what `activation_checkpointing: auto` recomputes."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..distributed.job import from_every_rank
from ..errors import DataError
from ..log import log
from ..models import SplitModel, Workload
from ..models.partition import decoder_counts, layer_work, stage_bounds
from ..models.pipeline import head_can_be_chunked
from ..models.planning.layer_memory import UnplannableError
from ..models.planning.planner import Layout, Planner
from ..models.planning.stand_ins import WeightlessTuning
from ..models.planning.state_memory import EngineSetup
from ..models.recomputed_layers import mean_share, recomputed_counts, shares_for
from .config.schema import Config, size_in_bytes
from .job.job import Job
from .job.tuning import tuning_options
from .job.workload import workload_of
from .optimizers import most_elements, optimizer_memory

# The share of a device that is kept for what fake tensors don't show: the CUDA context, NCCL's buffers, the kernels'
# workspaces and the allocator's fragmentation.
MARGIN = 0.1


def usable(memory: int) -> float:
    """Return how many of a device's bytes a stage's predicted peak may take."""
    return memory * (1 - MARGIN)


def engine_setup(settings: dict[str, Any]) -> EngineSetup:
    """Return what decides the engine's memory, among settings that DeepSpeed accepts."""
    from deepspeed.runtime.config import DeepSpeedConfig, DtypeEnum

    # Without the batch sizes, which DeepSpeed would check against the number of ranks here.
    sections = {name: value for name, value in settings.items() if isinstance(value, dict)}
    parsed = DeepSpeedConfig({**copy.deepcopy(sections), "train_micro_batch_size_per_gpu": 1})
    dtype = torch.float32
    if parsed.float16_config.enabled or parsed.bfloat16_config.enabled:
        dtype = torch.float16 if parsed.float16_config.enabled else torch.bfloat16
    zero = parsed.zero_config
    offloads = zero.offload_optimizer is not None and zero.offload_optimizer.device != "none"
    return EngineSetup(
        dtype,
        accumulation_dtype=dtype if parsed.grad_accum_dtype is None else DtypeEnum(parsed.grad_accum_dtype).value,
        autocast=(parsed.torch_autocast_dtype or torch.float16) if parsed.torch_autocast_enabled else None,
        zero_stage=int(zero.stage),
        offloads=bool(zero.stage) and offloads,
        updates_immediately=parsed.bfloat16_config.immediate_grad_update,
        bucket_elements=zero.reduce_bucket_size if "reduce_bucket_size" in zero.model_fields_set else None,
    )


class RunPlanner(Planner):
    """The `Planner` for a config's model.

    Args:
        job: The run's.
        model: Its model, split with any attention that a CPU has.
        settings: From `engine_settings`.
        workload: What the usual row is like.
        row_length: The tokens in the longest row, if not `data.sequence_length`.
    """

    def __init__(
        self, job: Job, model: SplitModel, settings: dict[str, Any], workload: Workload, row_length: int | None = None
    ) -> None:
        self._config = config = job.config
        tuning = WeightlessTuning(model.skeleton, **tuning_options(job, model))
        longest = row_length or config.data.sequence_length
        super().__init__(
            model,
            tuning,
            workload,
            longest + -longest % config.data.pad_multiple,
            config.model.attention or model.attention,
            engine_setup(settings),
            partial(optimizer_memory, config),
            most_elements(config),
        )
        recomputes = mean_share(_fixed_recomputation(config), config.model.stages)
        work = layer_work(model, tuning, workload, is_chunked=head_can_be_chunked(model, tuning), recomputes=recomputes)
        self._layers = decoder_counts(model, stage_bounds(model, config.model.stages, config.model.partition, work))

    def layout(self, replicas: int) -> Layout:
        """Return the config's layout on this many replicas. Under `auto`, nothing in it is recomputed yet."""
        config = self._config
        train = config.train
        recomputed = recomputed_counts(bool(config.checkpoint_interval) or _fixed_recomputation(config), self._layers)
        micro_batches = train.global_batch_size // (replicas * train.micro_batch_size)
        schedule = train.pipeline_schedule
        return Layout(
            self._layers, recomputed, replicas, train.micro_batch_size, micro_batches, schedule, self.setup.zero_stage
        )

    def fitted_layout(self, replicas: int, memory: int | None) -> Layout:
        """Return `layout`, with what `auto` recomputes on devices of `memory` bytes, or of `model.gpu_memory`."""
        if self._config.checkpoint_interval > 1:
            raise UnplannableError(
                f"deepspeed.pipeline.activation_checkpoint_interval is {self._config.checkpoint_interval}, under which "
                "the memory can't be predicted. Use model.activation_checkpointing instead."
            )
        layout = self.layout(replicas)
        model = self._config.model
        memory = size_in_bytes(model.gpu_memory) if model.gpu_memory else memory
        if model.activation_checkpointing == "auto" and memory is not None:
            for stage in range(layout.stages):
                count = self.least_recomputed(layout, stage, usable(memory))
                layout = layout.recomputing(stage, layout.layers[stage] if count is None else count)
        return layout


def _fixed_recomputation(config: Config) -> bool | list[float]:
    """Return what is known to be recomputed before the stages are. `auto` takes the stages as they are."""
    setting = config.model.activation_checkpointing
    return False if isinstance(setting, str) else setting


def stages_to_build(job: Job, settings: dict[str, Any]) -> tuple[str | Sequence[int], bool | Sequence[float]]:
    """Return `partition` and `activation_checkpointing` for `pipeline_module`. Call it on every rank."""
    model = job.config.model
    if not isinstance(model.activation_checkpointing, str):
        return model.partition, model.activation_checkpointing

    replicas = dist.get_world_size() // model.stages
    by_rank = from_every_rank(lambda: _own_recomputation(job, settings, replicas), "planning what to recompute")
    layers = by_rank[0][0]
    # DeepSpeed gives each stage consecutive ranks.
    counts = [max(count for _, count in by_rank[stage * replicas :][:replicas]) for stage in range(model.stages)]
    if dist.get_rank() == 0:
        log.info("The stages recompute %s of their %s decoder layers.", counts, list(layers))
    return layers, shares_for(counts, layers)


def _own_recomputation(job: Job, settings: dict[str, Any], replicas: int) -> tuple[tuple[int, ...], int]:
    """Return each stage's number of decoder layers, and how many this rank must recompute to fit its device."""
    planner = RunPlanner(job, job.model, settings, workload_of(job))
    layout = planner.layout(replicas)
    stage = dist.get_rank() // replicas
    memory = _own_memory(job.config)
    try:
        count = planner.least_recomputed(layout, stage, usable(memory))
    except UnplannableError as error:
        raise DataError(f"model.activation_checkpointing is auto, but {error} Until then, set it to true.") from None
    if count is None:
        count = layout.layers[stage]
        if dist.get_rank() % replicas == 0:
            log.warning(
                "Stage %d may not fit: with all its layers recomputed it needs %.3g GB, of %.3g GB less a margin of "
                "%.0f%%. `ds-pipeline-data plan` lists the layouts that fit.",
                *(stage, planner.memory(layout.recomputing(stage, count), stage).peak_memory / 1e9),
                *(memory / 1e9, 100 * MARGIN),
            )
    return layout.layers, count


def _own_memory(config: Config) -> int:
    """Return the bytes of this rank's device. CPU ranks share their host's."""
    from deepspeed.accelerator import get_accelerator

    if config.model.gpu_memory is not None:
        return size_in_bytes(config.model.gpu_memory)
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return int(accelerator.total_memory()) // dist.get_world_size()
    return int(accelerator.total_memory(accelerator.current_device()))
