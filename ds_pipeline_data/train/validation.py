"""Values that have the right type and are still wrong."""

import math
import operator
from typing import Any

from ..errors import DataError
from .schema import Config

_ABOVE_ZERO = (
    "model.stages data.shards data.stall_warning data.stall_timeout train.steps train.epochs train.global_batch_size "
    "train.micro_batch_size train.lr train.decay_steps eval.every eval.max_samples checkpoint.every "
    "checkpoint.every_minutes checkpoint.keep stop.after_minutes"
).split()
_ZERO_OR_MORE = ("seed", "train.weight_decay", "train.warmup_steps", "train.final_lr_ratio")
_CHOICES = {
    "model.partition": ("parameters", "layers"),
    "train.decay": ("none", "linear", "cosine"),
    "checkpoint.on_mismatch": ("raise", "continue", "restart"),
}
_DERIVED = {
    "train_batch_size": "train.global_batch_size",
    "gradient_accumulation_steps": "train.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
}
_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")


def _require(sound: bool, key: str, value: Any, rule: str) -> None:
    if not sound:
        raise DataError(f"{key} is {value!r}. {rule}.")


def check_values(config: Config) -> None:
    for key in (*_ABOVE_ZERO, *_ZERO_OR_MORE):
        value, zero_is_fine = operator.attrgetter(key)(config), key in _ZERO_OR_MORE
        sound = value is None or 0 < value < math.inf or (zero_is_fine and value == 0)
        _require(sound, key, value, "It must be 0 or more" if zero_is_fine else "It must be above 0")
    for key, allowed in _CHOICES.items():
        value = operator.attrgetter(key)(config)
        _require(value in allowed, key, value, f"Use one of {', '.join(allowed)}")
    _require(bool(config.output_dir), "output_dir", config.output_dir, "Name the folder for this run")
    for name in config.stop.signals:
        _require(name in _SIGNALS, "stop.signals", name, f"Use any of {', '.join(_SIGNALS)}")
    _check_data(config)
    _check_training(config)


def _check_data(config: Config) -> None:
    data = config.data
    _require(data.sequence_length > 1, "data.sequence_length", data.sequence_length, "It must be 2 or more")
    _require(bool(data.tokenizer or config.model.name), "data.tokenizer", None, "Give a hub name, a folder, or bytes")
    for name, source in data.sources.items():
        source.check(f"data.sources.{name}.")
        _require(0 <= source.weight < math.inf, f"data.sources.{name}.weight", source.weight, "It must be 0 or more")
        clash = bool(source.validation) and name in config.eval.sets
        _require(not clash, f"eval.sets.{name}", "taken", "That source's validation part has this name: use another")
    weights = {name: source.weight for name, source in data.sources.items()}
    _require(
        any(weights.values()), "data.sources", weights, "Name at least one source, with a path and a weight above 0"
    )
    for name, spec in config.eval.sets.items():
        spec.check(f"eval.sets.{name}.")
        _require(
            not spec.validation,
            f"eval.sets.{name}.validation",
            spec.validation,
            "All of a set is evaluated: leave it out",
        )
    streams = any(source.streaming for source in data.sources.values())
    _require(streams or data.shards is None, "data.shards", data.shards, "It is for streaming sources: leave it out")
    for span in data.skip_steps:
        _require(len(span) == 2 and 1 <= span[0] <= span[1], "data.skip_steps", span, "Give [[first, last], ...]")


def _check_training(config: Config) -> None:
    train, sources = config.train, list(config.data.sources.values())
    _require(bool(train.steps or train.epochs), "train.steps", None, "Set it, or train.epochs")
    _require(not train.epochs or len(sources) == 1, "train.epochs", train.epochs, "A mixture has none: set train.steps")
    ends_unknown = train.decay != "none" and sources[0].streaming and not (train.steps or train.decay_steps)
    _require(not ends_unknown, "train.decay", train.decay, "A stream's length is unknown, so set train.decay_steps")
    _require(
        len(train.betas) == 2 and all(0 <= b < 1 for b in train.betas), "train.betas", train.betas, "Give two, below 1"
    )
    _require(
        train.global_batch_size % train.micro_batch_size == 0,
        "train.global_batch_size",
        train.global_batch_size,
        f"It must be a multiple of train.micro_batch_size, {train.micro_batch_size}",
    )
    for key, ours in _DERIVED.items():
        _require(key not in config.deepspeed, f"deepspeed.{key}", config.deepspeed.get(key), f"Set {ours} instead")
    zero = config.deepspeed.get("zero_optimization")
    stage = zero.get("stage", 0) if isinstance(zero, dict) else 0
    _require(stage in (0, 1), "deepspeed.zero_optimization.stage", stage, "A pipeline takes only 0 or 1")
    scheduled = "scheduler" in config.deepspeed and (train.warmup_steps or train.decay != "none")
    _require(not scheduled, "deepspeed.scheduler", "set", "So is train.warmup_steps or train.decay: keep one schedule")


def accumulation_steps(config: Config, world_size: int) -> int:
    """The micro-batches in each replica's step, on this many ranks."""
    stages, train = config.model.stages, config.train
    _require(
        world_size % stages == 0,
        "model.stages",
        stages,
        f"The job has {world_size} rank{'s' * (world_size > 1)}, which it must divide. Launch with "
        f"`deepspeed --num_gpus {stages}`, or pass model.stages={world_size}",
    )
    rows = world_size // stages * train.micro_batch_size
    _require(
        train.global_batch_size % rows == 0,
        "train.global_batch_size",
        train.global_batch_size,
        f"It must be a multiple of {rows}: {world_size // stages} replicas with micro-batches of "
        f"{train.micro_batch_size}. Change train.micro_batch_size, model.stages or the number of ranks",
    )
    return train.global_batch_size // rows
