"""For `check`: building the user's own model in this one process, and taking a step with it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

import ds_pipeline_data as dpd

from ..train.console import without_layer_list
from ..train.evaluation import try_evaluation_sets
from ..train.job.job import Job
from ..train.job.own_model import own_module
from ..train.job.user_code import failure

if TYPE_CHECKING:
    from deepspeed.pipe import PipelineModule

# DeepSpeed's sections that decide the dtype of the weights and activations.
_PRECISION_SECTIONS = ("bf16", "bfloat16", "fp16", "torch_autocast")


def whole_module(job: Job) -> PipelineModule:
    """Return the user's model as one stage. Raises `DataError` if its factory fails, or it has too few layers."""
    from deepspeed.accelerator import get_accelerator

    if not dist.is_initialized():
        # Whatever the environment says, as it does in a batch script: no other rank will come.
        backend = get_accelerator().communication_backend_name()
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
    dpd.join_ranks()
    with without_layer_list():
        module = own_module(job.config, stages=1)
    stages = job.config.model.stages
    layers = module.parts[-1]
    if stages > layers:
        raise dpd.DataError(f"model.stages is {stages}, but the model has {layers} layers. Use fewer stages.")
    if job.config.regroups and stages > 1 and not module.dynamic_shape:
        raise dpd.DataError(
            "regroup is true, which gives each micro-batch a shape of its own. Have "
            f"{job.config.model.factory} build its PipelineModule with dynamic_shape=True."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise dpd.DataError(f"the model of {job.config.model.factory} has no parameter to train. Unfreeze some.")
    return module


def try_step(job: Job, module: PipelineModule, micro_batches: int) -> float | None:
    """Train on the first step's data without changing a weight, and try each evaluation set.

    Args:
        job: The run's.
        module: From `whole_module`.
        micro_batches: Those in a replica's step.

    Returns:
        The loss; or None if this host can't compute in the run's precision.
    """
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    config = job.config
    settings: dict[str, Any] = {
        name: config.deepspeed[name] for name in _PRECISION_SECTIONS if name in config.deepspeed
    }
    if settings.get("fp16", {}).get("enabled") and not get_accelerator().is_fp16_supported():
        return None
    settings["train_micro_batch_size_per_gpu"] = config.train.micro_batch_size
    settings["gradient_accumulation_steps"] = (
        1 if config.data.item in (None, "sample", "micro_batch") else micro_batches
    )
    # Unlike the run's own, this optimizer has no state to take memory.
    optimizer = torch.optim.SGD([parameter for parameter in module.parameters() if parameter.requires_grad], lr=0.0)
    try:
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)
        with dpd.wrap(job.source(), engine, **job.training_options()) as data:
            (loss,) = [engine.train_batch(data_iter=data).item() for _ in data.steps(max_steps=1)]
        try_evaluation_sets(job, engine)
    except dpd.DataError:
        raise
    except Exception as error:
        raise failure(f"given the data, the model of {config.model.factory}", error) from None
    return float(loss)
