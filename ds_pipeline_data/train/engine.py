"""From a config to DeepSpeed's engine."""

import copy
import logging
import math
import os
from typing import Any

import torch

from .. import upstream
from ..errors import DataError
from ..models import pipeline_module
from .job import Job
from .schema import Train


def join_ranks() -> None:
    """Also for a process that was started without a launcher."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        upstream.skip_shared_memory_op()
        if "OMP_NUM_THREADS" not in os.environ:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
            torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        backend = accelerator.communication_backend_name()
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed()


def engine_settings(job: Job, micro_batches: int) -> dict[str, Any]:
    """The `deepspeed:` section with the batch sizes added, once DeepSpeed has accepted it."""
    from deepspeed.runtime.config import DeepSpeedConfig

    settings = {
        **copy.deepcopy(job.config.deepspeed),
        "train_micro_batch_size_per_gpu": job.config.train.micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
    }
    try:
        DeepSpeedConfig(copy.deepcopy(settings))
    except Exception as error:
        raise DataError(f"deepspeed: DeepSpeed refuses this section. {type(error).__name__}: {error}") from None
    return settings


def learning_rate_factor(train: Train, total_steps: int | None, done: int) -> float:
    """Of `train.lr`, for the step that follows `done` steps."""
    if done < train.warmup_steps:
        return (done + 1) / train.warmup_steps
    if train.decay == "none":
        return 1.0
    end = train.decay_steps or total_steps or 0
    progress = min(1.0, (done + 1 - train.warmup_steps) / max(1, end - train.warmup_steps))
    left = 1 - progress if train.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return train.final_lr_ratio + (1 - train.final_lr_ratio) * left


def build_engine(job: Job, settings: dict[str, Any]) -> Any:
    import deepspeed

    config, train = job.config, job.config.train
    halves = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((dtype for key, dtype in halves.items() if settings.get(key, {}).get("enabled")), torch.float32)
    module = pipeline_module(
        job.model,
        config.model.stages,
        weights=config.model.name,
        seed=config.seed,
        dtype=dtype,
        partition=config.model.partition,
        activation_checkpointing=config.model.activation_checkpointing,
    )
    matrices, others = ([p for p in module.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [group for group in ({"params": matrices}, {"params": others, "weight_decay": 0.0}) if group["params"]]
    optimizer = None
    if "optimizer" not in settings:
        optimizer = torch.optim.AdamW(
            groups, train.lr, (train.betas[0], train.betas[1]), weight_decay=train.weight_decay
        )
    total = job.total_steps()

    def schedule(final: Any) -> Any:
        # A plain function, so that the scheduler's state holds none of the config.
        return torch.optim.lr_scheduler.LambdaLR(final, lambda done: learning_rate_factor(train, total, done))

    engine, *_ = deepspeed.initialize(
        model=module,
        optimizer=optimizer,
        model_parameters=groups,
        lr_scheduler=None if "scheduler" in settings else schedule,
        config=settings,
    )
    # Each rank gets dropout of its own.
    torch.manual_seed(config.seed * 1_000_003 + engine.global_rank)
    return engine
