"""From a config to DeepSpeed's engine."""

from __future__ import annotations

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..distributed.job import on_every_rank
from ..errors import DataError
from ..models import pipeline_module, trainable_groups
from .config.engine_trial import check_engine
from .config.host_checks import check_precision
from .job.job import Job
from .job.own_model import own_module
from .job.tuning import tuning_options
from .job.workload import workload_of
from .optimizers import build_optimizer, build_scheduler, parameter_groups

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# DeepSpeed's sections that turn on half precision.
_DTYPE_BY_SECTION = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
# More than any number of ranks, so that no two pairs of a seed and a rank give the same dropout.
_DROPOUT_SEED_STRIDE = 1_000_003


def engine_settings(job: Job, micro_batches: int) -> dict[str, Any]:
    """Return the `deepspeed` section with the batch sizes added. Raises `DataError` if DeepSpeed doesn't accept it."""
    settings = {
        **copy.deepcopy(job.config.deepspeed),
        "train_micro_batch_size_per_gpu": job.config.train.micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
    }
    parsed = check_engine(settings)
    for name in ("optimizer", "scheduler"):
        if name in settings:
            # The engine fails on a scheduler without them.
            settings[name]["params"] = settings[name].get("params") or {}
    _check_accumulation(settings, parsed.zero_optimization_stage)
    if _offloads(settings) and "optimizer" not in settings:
        _allow_own_optimizer(settings)
    return settings


def _check_accumulation(settings: dict[str, Any], zero_stage: int) -> None:
    """Refuse a `grad_accum_dtype` that DeepSpeed would refuse only once the model is built, and with no remedy."""
    from deepspeed.runtime.config import DtypeEnum

    name = settings.get("data_types", {}).get("grad_accum_dtype")
    if name is None:
        return
    try:
        dtype = DtypeEnum(name).value
    except ValueError:
        raise DataError(f"deepspeed.data_types.grad_accum_dtype is {name!r}. Use fp32, bf16 or fp16.") from None
    if zero_stage == 0 and dtype != parameter_dtype(settings):
        raise DataError(
            f"deepspeed.data_types.grad_accum_dtype is {name!r}, but without ZeRO DeepSpeed accumulates gradients only "
            "in the weights' own dtype. Set deepspeed.zero_optimization.stage=1, or leave it out."
        )


def _offloads(settings: dict[str, Any]) -> bool:
    """Return True if the settings ask for the optimizer to run on the host, in the present or the deprecated way."""
    zero = settings.get("zero_optimization")
    if not isinstance(zero, dict):
        return False
    device = (zero.get("offload_optimizer") or {}).get("device", "none")
    return device != "none" or bool(zero.get("cpu_offload"))


def _allow_own_optimizer(settings: dict[str, Any]) -> None:
    """Let DeepSpeed offload the run's AdamW. By default it offloads only its own compiled optimizers."""
    if settings.setdefault("zero_force_ds_cpu_optimizer", False):
        raise DataError(
            "deepspeed.zero_force_ds_cpu_optimizer is true, which rules out the run's own AdamW. Leave it out; or, for "
            "DeepSpeed's compiled Adam, set deepspeed.optimizer={type: AdamW, params: {lr: ...}}."
        )


def build_engine(job: Job, settings: dict[str, Any]) -> PipelineEngine:
    """Build this rank's layers and its engine, with `settings` from `engine_settings`. Call it on every rank."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    config = job.config
    check_precision(config)
    if config.model.attention == "flex_attention" and get_accelerator().device_name() == "cpu":
        raise DataError("model.attention is 'flex_attention', which torch can't train with on a CPU. Use sdpa here.")
    if config.model.factory is not None:
        module = own_module(config)
    else:
        module = pipeline_module(
            job.model,
            config.model.stages,
            weights=config.model.name,
            seed=config.seed,
            dtype=parameter_dtype(settings),
            partition=config.model.partition,
            activation_checkpointing=config.model.activation_checkpointing,
            resize_embeddings=True,
            chunked_loss=True,
            workload=on_every_rank(lambda: workload_of(job)),
            dynamic_shape=config.regroups,
            **on_every_rank(lambda: tuning_options(job, job.model)),
        )
    groups = trainable_groups(module, parameter_groups(module))
    # Given None, DeepSpeed builds the optimizer or the scheduler that its own settings name.
    optimizer = None
    if "optimizer" not in settings:
        optimizer = build_optimizer(groups, config.train, on_host=_offloads(settings))
    scheduler_factory = None
    if "scheduler" not in settings:
        scheduler_factory = partial(build_scheduler, config.train, job.total_steps())
    engine, *_ = deepspeed.initialize(
        model=module,
        optimizer=optimizer,
        model_parameters=groups,
        lr_scheduler=scheduler_factory,
        config=settings,
    )
    torch.manual_seed((config.seed * _DROPOUT_SEED_STRIDE + engine.global_rank) % 2**64)
    return engine


def parameter_dtype(settings: dict[str, Any]) -> torch.dtype:
    """Return the dtype that the engine will train in.

    Layers are built in it, so that no float32 copy is ever held whole.
    """
    for section, dtype in _DTYPE_BY_SECTION.items():
        if settings.get(section, {}).get("enabled"):
            return dtype
    return torch.float32
