"""The rules that involve several keys, checked before any model is built. Those of single keys are in `schema`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf

import ds_pipeline_data as dpd

from ...corpus.readers.file_names import format_by_name
from ...errors import DataError
from ...storage.locations import as_url, open_store
from ..run.best import split_figure
from ..run.monitor_files import output_paths
from .errors import invalid
from .factory_checks import check_factory_keys
from .idle_keys import check_idle_keys
from .references import is_reference
from .schema import NAMED_OBJECTIVES, NAMED_OPTIMIZERS, Config

# DeepSpeed's keys that the run fills in, and the key that each follows from.
_DERIVED_DEEPSPEED_KEYS = {
    "train_batch_size": "train.global_batch_size",
    "gradient_accumulation_steps": "train.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
}
_HALF_PRECISION_SECTIONS = ("bf16", "bfloat16", "fp16", "torch_autocast")
# Rank 0 holds the events of all ranks until the last of these steps.
_MOST_TRACED_STEPS = 100

# Each of these is a path or a URL, or unset.
_LOCATIONS = ("output_dir", "stop.file", "checkpoint.request_file", "checkpoint.start_from")


def check_config(config: Config, given: Mapping[str, Any]) -> None:
    """Raise `DataError` for the first wrong setting, with its key and the remedy. No file is opened.

    `given` is what the user wrote, without the defaults.
    """
    if not config.output_dir:
        raise invalid("output_dir", config.output_dir, "Name the folder for this run")
    if not config.data.sources:
        raise invalid("data.sources", {}, "Name at least one source, with a path or a factory")
    check_factory_keys(config)
    _check_objective(config)
    _check_stages(config)
    _check_data(config)
    _check_evaluation_splits(config, given)
    _check_training(config)
    _check_optimizer(config)
    _check_pipeline_schedule(config)
    _check_schedule(config)
    _check_checkpointing(config, given)
    _check_deepspeed(config)
    _check_attention(config)
    check_idle_keys(config, given)
    _try_locations(_own_locations(config), as_url)


def check_drivers(config: Config) -> None:
    """Raise `DataError` for a URL whose scheme is unknown, or whose driver is missing. No server is asked.

    This is apart from `check_config`, so that a run that was copied from a bucket can be read without the driver.
    """
    of_monitors = {f"deepspeed.{name}.output_path": path for name, path in output_paths(config.deepspeed).items()}
    _try_locations({**_own_locations(config), **of_monitors}, open_store)


def _own_locations(config: Config) -> dict[str, str | None]:
    return {key: operator.attrgetter(key)(config) for key in _LOCATIONS}


def _try_locations(locations: dict[str, str | None], attempt: Callable[[str], object]) -> None:
    for key, location in locations.items():
        if location is None:
            continue
        try:
            attempt(location)
        except DataError as error:
            raise DataError(f"{key}: {error}") from None


def _check_objective(config: Config) -> None:
    """Check the objective's name. What depends on its class is checked once that is imported."""
    name = config.objective.type
    if name not in NAMED_OBJECTIVES and not is_reference(name):
        raise invalid("objective.type", name, f"Use one of {', '.join(NAMED_OBJECTIVES)}, or module:Class")
    if config.model.factory is not None:
        if not config.has_default_objective:
            raise invalid(
                "objective.type", name, "The model of model.factory has its own loss: leave one of the two out"
            )
        if config.eval.generate.prompts:
            raise invalid(
                "eval.generate", "set", "Only a transformers model can generate, and not that of model.factory"
            )
    for prompt in config.eval.generate.prompts:
        if not prompt or not isinstance(prompt, str | list):
            raise DataError(
                f"eval.generate.prompts has {prompt!r:.200}. Give text, in quotes if it holds a colon; or a list of "
                "messages."
            )


def _check_corpus(config: Config, path: str) -> None:
    """Check a corpus's keys; or only its path, if the objective has a say in the others. The job checks those."""
    spec = config.corpora.get(path)
    if spec is None:
        return
    if config.has_default_objective and not spec.is_paired:
        spec.check(f"{path}.")
    else:
        spec.check_path(f"{path}.")


def _check_stages(config: Config) -> None:
    """Check the keys that have a value for each stage, and that nothing else decides what is recomputed."""
    model = config.model
    for name in ("partition", "activation_checkpointing"):
        values = getattr(model, name)
        if isinstance(values, list) and len(values) != model.stages:
            raise invalid(f"model.{name}", values, f"model.stages is {model.stages}: give one value for each stage")
    if isinstance(model.activation_checkpointing, bool):
        return
    if config.checkpoint_interval:
        raise invalid(
            "deepspeed.pipeline.activation_checkpoint_interval",
            config.checkpoint_interval,
            "model.activation_checkpointing says what is recomputed: leave it out",
        )
    if model.activation_checkpointing == "auto" and config.data.has_factories:
        raise invalid(
            "model.activation_checkpointing",
            "auto",
            "It needs the longest row, which a factory doesn't say. Use true, or the list that "
            "`ds-pipeline-data plan --row-length N` gives",
        )


def _check_optimizer(config: Config) -> None:
    """Check the optimizer's name. Its arguments are checked once its class is imported."""
    train = config.train
    if train.optimizer not in NAMED_OPTIMIZERS and not is_reference(train.optimizer):
        raise invalid("train.optimizer", train.optimizer, f"Use one of {', '.join(NAMED_OPTIMIZERS)}, or module:Class")
    for name in ("lr", "betas", "weight_decay"):
        if name in train.optimizer_arguments:
            raise invalid(
                f"train.optimizer_arguments.{name}", train.optimizer_arguments[name], f"Set train.{name} instead"
            )


def _check_pipeline_schedule(config: Config) -> None:
    """Check what goes with `zero_bubble`, and the steps to trace."""
    train = config.train
    steps = train.trace_steps
    if steps and (len(steps) != 2 or not 0 <= steps[1] - steps[0] < _MOST_TRACED_STEPS):
        raise invalid("train.trace_steps", steps, f"Give [first, last], for at most {_MOST_TRACED_STEPS} steps")
    if steps and train.steps and steps[0] > train.steps:
        raise invalid("train.trace_steps", steps, f"The run ends at step {train.steps}: give earlier steps")
    if train.pipeline_schedule != "zero_bubble":
        return
    conflict = config.why_no_zero_bubble
    if conflict is not None:
        raise invalid("train.pipeline_schedule", "zero_bubble", f"{conflict}: leave one of the two out")


def _check_data(config: Config) -> None:
    """Check the `data` section and the evaluation sets. Afterwards there is at least one source."""
    data = config.data
    if config.corpora and not data.tokenizer and not config.model.name:
        raise invalid("data.tokenizer", None, "Give a hub name, a folder, or bytes")
    for name, spec in data.sources.items():
        _check_corpus(config, f"data.sources.{name}")
        if spec.validation and name in config.eval.sets:
            raise invalid(f"eval.sets.{name}", "taken", "That source's validation part has this name: use another")
    _check_shares(config)
    for name, set_spec in config.eval.sets.items():
        _check_corpus(config, f"eval.sets.{name}")
        if set_spec.validation:
            raise invalid(
                f"eval.sets.{name}.validation", set_spec.validation, "All of a set is evaluated: leave it out"
            )
    if data.shards is not None and not data.has_streams and not data.has_factories:
        raise invalid("data.shards", data.shards, "It is for streaming sources: leave it out")
    for steps in data.skip_steps:
        if len(steps) != 2 or steps[0] > steps[1]:
            raise invalid("data.skip_steps", steps, "Give [[first, last], ...]")


def _check_shares(config: Config) -> None:
    """Check that the sources have either weights or epochs, and that something is left to train on."""
    sources = config.data.sources
    if not any(spec.is_drawn for spec in sources.values()):
        amounts = {name: spec.weight if spec.epochs is None else spec.epochs for name, spec in sources.items()}
        raise invalid(
            "data.sources", amounts, "Name at least one source, with a path or a factory, and a weight above 0"
        )
    for name, spec in sources.items():
        key = f"data.sources.{name}"
        if config.passes is not None and spec.weight is not None:
            if config.train.epochs and all(other.epochs is None for other in sources.values()):
                remedy = f"A mixture by weights has none: set train.steps, or give {key} epochs in place of its weight"
                raise invalid("train.epochs", config.train.epochs, remedy)
            raise invalid(f"{key}.weight", spec.weight, "A mixture goes by weights or by epochs: leave one kind out")
        if config.passes is not None and spec.streaming and spec.is_drawn:
            raise invalid(
                f"{key}.streaming",
                True,
                "A mixture by epochs needs its length: prepare it, or use train.steps and weights",
            )
        if isinstance(spec.weight, dict):
            if len(sources) == 1:
                raise invalid(
                    f"{key}.weight", spec.weight, "One source has nothing to be weighed against: leave it out"
                )
            if min(spec.weight, default=2) > 1:
                raise DataError(
                    f"{key}.weight is {spec.weight}, which doesn't say what it is at first. Add its weight at step 1."
                )
    if config.is_mixture and config.passes is None:
        dpd.mix(sources, {name: 1 if spec.weight is None else spec.weight for name, spec in sources.items()})


def _check_evaluation_splits(config: Config, given: Mapping[str, Any]) -> None:
    """Refuse a set that would be the training data only because `split` is train by default."""
    trained = [spec.paths for spec in config.data.sources.values() if spec.factory is None and spec.split == "train"]
    for name, spec in config.eval.sets.items():
        if spec.factory is not None or spec.data_files is not None or spec.paths not in trained:
            continue
        written = OmegaConf.create(dict(given)).eval.sets[name]
        # A file, or a glob of files, has no splits.
        has_splits = spec.format in (None, "hub") and not any(map(format_by_name, spec.paths))
        if has_splits and written.get("split") is None and "*" not in "".join(spec.paths):
            raise DataError(
                f"eval.sets.{name} has a source's path and no split, so it would be the training data. Set its split, "
                "to test or validation; or to train, if that is meant."
            )


def _check_training(config: Config) -> None:
    """Check that the run has an end, and that the batch sizes fit each other."""
    train = config.train
    if not train.steps and not train.epochs:
        raise invalid("train.steps", None, "Set it, or train.epochs")
    if train.epochs and train.epochs % 1 and config.data.has_streams:
        raise invalid("train.epochs", train.epochs, "A stream's length is unknown: give whole epochs, or train.steps")
    if train.global_batch_size % train.micro_batch_size:
        raise invalid(
            "train.global_batch_size",
            train.global_batch_size,
            f"It must be a multiple of train.micro_batch_size, {train.micro_batch_size}",
        )


def _check_schedule(config: Config) -> None:
    """Check that the schedule's parts fit into the run, and that its length is known where they need it."""
    train = config.train
    if train.warmup_ratio is not None and train.warmup_steps:
        raise invalid("train.warmup_ratio", train.warmup_ratio, "There are two warm-ups: set train.warmup_steps=0")
    if train.final_lr_ratio > 1:
        raise invalid("train.final_lr_ratio", train.final_lr_ratio, "The rate would rise: give a share up to 1")
    if train.decay_ratio is not None:
        if train.decay == "none":
            raise invalid("train.decay_ratio", train.decay_ratio, "Set train.decay to linear or cosine too")
        if train.decay_ratio + (train.warmup_ratio or 0) > 1:
            raise invalid("train.decay_ratio", train.decay_ratio, "With train.warmup_ratio it must be 1 at most")
    if config.data.has_streams and not (train.steps or train.decay_steps):
        if train.decay != "none":
            raise invalid("train.decay", train.decay, "A stream's length is unknown, so set train.decay_steps")
        if train.warmup_ratio:
            raise invalid("train.warmup_ratio", train.warmup_ratio, "A stream's length is unknown, so set train.steps")


def _check_checkpointing(config: Config, given: Mapping[str, Any]) -> None:
    """Check what the best checkpoint goes by, and where a new run starts."""
    checkpoint = config.checkpoint
    if checkpoint.start_with_optimizer and checkpoint.start_from is None:
        raise invalid("checkpoint.start_with_optimizer", True, "Set checkpoint.start_from too, or leave it out")
    if checkpoint.start_from == "":
        raise invalid("checkpoint.start_from", "", "Give another run's output_dir, or null")
    if config.stop.patience is not None and (checkpoint.best is None or config.eval.every is None):
        raise invalid("stop.patience", config.stop.patience, "Set checkpoint.best and eval.every too, or leave it out")
    if checkpoint.best is None:
        return
    sets = config.evaluated_sets
    if not sets:
        raise invalid(
            "checkpoint.best", checkpoint.best, "Nothing is evaluated: add eval.sets, or a source's validation"
        )
    parts = split_figure(checkpoint.best, sets)
    examples = ", ".join(f"{name}.loss" for name in sets)
    if parts is None:
        raise invalid("checkpoint.best", checkpoint.best, f"Give a set and one of its figures, such as {examples}")
    name, metric = parts
    has_mode = (given.get("checkpoint") or {}).get("best_mode") is not None
    if not config.has_default_objective and metric not in ("loss", "perplexity") and not has_mode:
        raise invalid(
            "checkpoint.best", checkpoint.best, "Say which way is better: set checkpoint.best_mode to max, or to min"
        )
    # Which names a function of the user's gives shows only at the first evaluation.
    if metric not in ("loss", "perplexity") and not config.has_metrics_function(name) and config.has_default_objective:
        raise invalid("checkpoint.best", checkpoint.best, f"That set has only {name}.loss and {name}.perplexity")


def _check_deepspeed(config: Config) -> None:
    """Refuse what in the `deepspeed` section conflicts with the run's own keys, or with a pipeline."""
    for key, our_key in _DERIVED_DEEPSPEED_KEYS.items():
        if key in config.deepspeed:
            raise invalid(f"deepspeed.{key}", config.deepspeed[key], f"Set {our_key} instead")
    zero = config.deepspeed.get("zero_optimization")
    if isinstance(zero, dict) and zero.get("stage", 0) not in (0, 1):
        raise invalid("deepspeed.zero_optimization.stage", zero["stage"], "A pipeline takes only 0 or 1")
    has_our_schedule = config.train.warmup_steps or config.train.warmup_ratio or config.train.decay != "none"
    if has_our_schedule and "scheduler" in config.deepspeed:
        raise invalid("deepspeed.scheduler", "set", "So is a warm-up or a decay under train: keep one schedule")
    if config.train.lr_scale != 1 and "scheduler" in config.deepspeed:
        raise invalid("train.lr_scale", config.train.lr_scale, "It doesn't reach deepspeed.scheduler: leave it out")


def _check_attention(config: Config) -> None:
    """Check that flash attention gets half precision. transformers says later which implementations there are."""
    attention = config.model.attention
    if attention is None:
        return
    # Not at the top, since it imports torch, and most configs are checked without.
    from ...models.split.attention import is_flash

    if not is_flash(attention):
        return
    sections = [config.deepspeed.get(name) for name in _HALF_PRECISION_SECTIONS]
    if not any(isinstance(section, dict) and section.get("enabled") for section in sections):
        raise invalid("model.attention", attention, "It needs half precision: set deepspeed.bf16.enabled=true")


def accumulation_steps(config: Config, world_size: int) -> int:
    """Return the micro-batches in each replica's step. Raises `DataError` if the config doesn't fit these ranks."""
    stages = config.model.stages
    train = config.train
    if world_size % stages:
        ranks = "ranks" if world_size > 1 else "rank"
        raise invalid(
            "model.stages",
            stages,
            f"The job has {world_size} {ranks}, which it must divide. Launch it on {stages} ranks, or "
            f"pass model.stages={world_size}",
        )
    replicas = world_size // stages
    rows_at_once = replicas * train.micro_batch_size
    if train.global_batch_size % rows_at_once:
        raise invalid(
            "train.global_batch_size",
            train.global_batch_size,
            f"It must be a multiple of {rows_at_once}: {replicas} replicas with micro-batches of "
            f"{train.micro_batch_size}. Change train.micro_batch_size, model.stages or the number of ranks",
        )
    return train.global_batch_size // rows_at_once
