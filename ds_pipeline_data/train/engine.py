"""From a config to DeepSpeed's engine."""

from __future__ import annotations

import copy
import logging
import random
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..corpus.notices import say_once
from ..distributed.job import on_every_rank
from ..errors import DataError
from ..models import SplitModel, pipeline_module, trainable_groups
from ..models.planning.state_memory import default_bucket
from ..models.reference_pass import ReferencePass
from ..models.split.score_head import has_score_head
from .config.engine_trial import check_engine
from .config.host_checks import check_precision
from .job.job import Job
from .job.model_settings import pad_token_of_scores
from .job.own_model import own_module
from .job.tuning import tuning_options
from .job.workload import workload_of
from .objectives.stage_loss import StageLoss, take_pairs_as_sequences
from .optimizers import build_optimizer, build_scheduler, check_sizes, optimizer_memory, parameter_groups
from .planning import engine_setup, stages_to_build

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# More than any number of ranks, so that no two pairs of a seed and a rank give the same dropout.
_DROPOUT_SEED_STRIDE = 1_000_003


def engine_settings(job: Job, micro_batches: int) -> dict[str, Any]:
    """Return the `deepspeed` section with the batch sizes, and with the defaults that save memory.

    Raises:
        DataError: If DeepSpeed doesn't accept it, or the optimizer can't step under it.
    """
    settings = {
        **copy.deepcopy(job.config.deepspeed),
        "train_micro_batch_size_per_gpu": job.config.train.micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
    }
    check_engine(settings)
    for name in ("optimizer", "scheduler"):
        if name in settings:
            # The engine fails on a scheduler without them.
            settings[name]["params"] = settings[name].get("params") or {}
    _check_accumulation(settings)
    if _offloads(settings) and "optimizer" not in settings:
        _allow_own_optimizer(settings)
    for section in ("bf16", "bfloat16"):
        if settings.get(section, {}).get("enabled"):
            # Each gradient is then freed as soon as it is added to the step's sum.
            settings[section].setdefault("immediate_grad_update", True)
    if job.config.train.optimizer != "adamw" or job.config.train.optimizer_arguments:
        # DeepSpeed knows only Adam's kin. This trial on flat vectors takes the place of its list.
        optimizer_memory(job.config, engine_setup(settings).is_flat)
        settings.setdefault("zero_allow_untested_optimizer", True)
    return settings


def _check_accumulation(settings: dict[str, Any]) -> None:
    """Refuse a `grad_accum_dtype` that DeepSpeed would refuse only once the model is built, and with no remedy."""
    from deepspeed.runtime.config import DtypeEnum

    name = settings.get("data_types", {}).get("grad_accum_dtype")
    if name is None:
        return
    try:
        DtypeEnum(name)
    except ValueError:
        raise DataError(f"deepspeed.data_types.grad_accum_dtype is {name!r}. Use fp32, bf16 or fp16.") from None
    setup = engine_setup(settings)
    if setup.zero_stage == 0 and setup.accumulation_dtype != setup.dtype:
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


def scores_pad_token(job: Job, model: SplitModel) -> int | None:
    """Return the token that a score head passes over, or None for logits. `model` is the job's, with any attention."""
    if not model.skeleton.scores:
        return None
    pad_token = pad_token_of_scores(job.config, job.tokenizer)
    own = getattr(job.model_config.get_text_config(), "pad_token_id", None)
    if has_score_head(job.model_config) and own not in (None, pad_token):
        say_once(
            logging.WARNING,
            f"{job.config.model.name} has pad_token_id={own}, but as in TRL the run takes the tokenizer's, "
            f"{pad_token}, and so may score a text at another token. To keep it, set "
            f"model.config.pad_token_id={own}.",
        )
    return pad_token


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
        partition, recomputed = stages_to_build(job, settings)
        loss = StageLoss(job.objective, job.model.skeleton, scores_pad_token(job, job.model))
        module = pipeline_module(
            job.model,
            config.model.stages,
            weights=config.model.name,
            seed=config.seed,
            # So that no float32 copy of the stage is ever held whole.
            dtype=engine_setup(settings).dtype,
            partition=partition,
            activation_checkpointing=recomputed,
            resize_embeddings=True,
            chunked_loss=True,
            workload=on_every_rank(lambda: workload_of(job)),
            dynamic_shape=config.regroups,
            compile=config.model.compile,
            loss_fn=loss,
            **on_every_rank(lambda: tuning_options(job, job.model)),
        )
        if job.objective.pairs:
            take_pairs_as_sequences(module)
        if job.has_reference_pass:
            loss.reference_pass = ReferencePass(module)
    groups = trainable_groups(module, parameter_groups(module))
    # Given None, DeepSpeed builds the optimizer or the scheduler that its own settings name.
    optimizer = None
    if "optimizer" not in settings:
        optimizer = on_every_rank(lambda: build_optimizer(groups, config))
    scheduler_factory = None
    if "scheduler" not in settings:
        scheduler_factory = partial(build_scheduler, config.train, job.total_steps())
    zero = settings.get("zero_optimization")
    if isinstance(zero, dict):
        trained = sum(parameter.numel() for group in groups for parameter in group["params"])
        zero.setdefault("reduce_bucket_size", default_bucket(trained))
    engine, *_ = deepspeed.initialize(
        model=module,
        optimizer=optimizer,
        model_parameters=groups,
        lr_scheduler=scheduler_factory,
        config=settings,
    )
    on_every_rank(lambda: check_sizes(engine))
    if config.model.factory is None:
        loss.current_step = partial(_current_step, engine)
    _seed_training((config.seed * _DROPOUT_SEED_STRIDE + engine.global_rank) % 2**64)
    return engine


def _current_step(engine: PipelineEngine) -> int:
    """Return the number of the step in training, or in an evaluation that of the last. `prepare` gets the same."""
    return engine.global_steps + 1 if engine.module.training else max(1, engine.global_steps)


def _seed_training(seed: int) -> None:
    """Seed all global generators, since the user's layers or loss may draw from any. Checkpoints hold their states."""
    torch.manual_seed(seed)
    random.seed(f"training with {seed}")
    # From the same number, numpy would make torch's stream.
    np.random.seed(random.getrandbits(32))
