"""Refusing keys that would do nothing, because another takes their place or what they tune is turned off."""

import operator
from collections.abc import Mapping
from typing import Any

from ...errors import DataError
from .errors import invalid
from .keys import fields_of
from .schema import NAMED_OBJECTIVES, Config, ObjectiveConfig

# With any of these parameters, DeepSpeed's or torch's scheduler pays no heed to the optimizer's rate.
_SCHEDULERS_OWN_RATES = ("warmup_max_lr", "cycle_max_lr", "max_lr", "lr_range_test_min_lr")
# These have a rate of their own even when none is given.
_SCHEDULERS_WITH_DEFAULT_RATE = {"LRRangeTest": "lr_range_test_min_lr"}
_SCHEDULERS_THAT_CYCLE_BETAS = ("OneCycle", "OneCycleLR", "CyclicLR")
# DeepSpeed parses these keys of its `pipeline` section and never uses them. Each has its default, and the run's key.
_UNUSED_PIPELINE_KEYS = {
    "stages": ("auto", "model.stages"),
    "partition": ("best", "model.partition"),
    "seed_layers": (False, "seed"),
}


def check_idle_keys(config: Config, given: Mapping[str, Any]) -> None:
    """Raise `DataError` for the first key that would be ignored. `given` is what the user wrote, without defaults."""
    train = config.train
    data = config.data
    if train.decay == "none":
        _refuse_changed(config, "train.final_lr_ratio", "train.decay is none")
        if train.warmup_ratio is None:
            _refuse_changed(config, "train.decay_steps", "train.decay is none")
    if not config.evaluated_sets:
        of_timing = () if config.eval.generate.prompts else ("eval.every", "eval.at_start")
        for key in (*of_timing, "eval.max_samples", "eval.metrics"):
            _refuse_changed(config, key, "nothing is evaluated without eval.sets, or a source's validation")
    if not config.eval.generate.prompts:
        _refuse_changed(config, "eval.generate.max_new_tokens", "eval.generate.prompts is empty")
    _check_objective_keys(config)
    if config.model.activation_checkpointing != "auto":
        _refuse_changed(config, "model.gpu_memory", "model.activation_checkpointing isn't auto")
    if "optimizer" in config.deepspeed:
        for key in ("train.optimizer", "train.optimizer_arguments"):
            _refuse_changed(config, key, "deepspeed.optimizer takes its place")
    if config.checkpoint.best is None:
        _refuse_changed(config, "checkpoint.best_mode", "checkpoint.best isn't set")
    if data.on_error != "skip":
        _refuse_changed(config, "data.max_skips", "data.on_error isn't skip")
    if not config.is_mixture:
        for key in ("data.mix_per", "data.weights_count"):
            _refuse_changed(config, key, "one source is no mixture")
    if config.passes is not None:
        _refuse_changed(config, "data.weights_count", "a mixture by epochs has no weights")
    if config.model.name is None and config.checkpoint.start_from is None:
        _refuse_changed(config, "model.new_vocabulary", "a new model has no vocabulary of its own")
    # A corpus without a packing may get none for its model's sake. The job knows, and checks again.
    unsaid = None if config.model.factory else "none"
    packings = [spec.packing or unsaid for spec in data.sources.values() if spec.factory is None]
    check_padding_keys(config, packings, any((spec.packing or unsaid) == "none" for spec in config.corpora.values()))
    _check_optimizer_keys(config, given.get("train"))
    _check_pipeline_keys(config)


def check_padding_keys(config: Config, packings: list[str | None], pads_rows: bool) -> None:
    """Refuse keys for padding and regrouping where no rows differ in length.

    Args:
        config: The settings.
        packings: Those of the corpora among `data.sources`.
        pads_rows: Whether any corpus, of an evaluation set too, has `packing: none`.
    """
    data = config.data
    if data.regroup and not data.pad and "none" not in packings:
        raise invalid(
            "data.regroup", True, "No rows differ in length. Give a source packing: none, or name fields in data.pad"
        )
    if not any([pads_rows, data.pad, *(spec.options.get("pad") for spec in config.eval.sets.values())]):
        for key in ("data.pad_dim", "data.pad_side", "data.pad_multiple"):
            _refuse_changed(config, key, "nothing is padded without data.pad, or packing: none")


def _refuse_changed(config: Config, key: str, reason: str, remedy: str = "Leave it out") -> None:
    value = operator.attrgetter(key)(config)
    if value != operator.attrgetter(key)(Config()):
        raise DataError(f"{key} is {value!r:.200}, which would do nothing: {reason}. {remedy}.")


def _check_objective_keys(config: Config) -> None:
    name = config.objective.type
    used = NAMED_OBJECTIVES[name][1] if name in NAMED_OBJECTIVES else ("arguments",)
    for key in fields_of(ObjectiveConfig):
        if key not in ("type", *used):
            takes = f", which takes objective.{' and objective.'.join(used)}" if used else ""
            remedy = "Leave it out" if name in NAMED_OBJECTIVES else f"Give your class objective.arguments.{key}"
            _refuse_changed(config, f"objective.{key}", f"objective.type is {name}{takes}", remedy)


def _check_optimizer_keys(config: Config, given_train: object) -> None:
    """Refuse a rate, betas or a weight decay that the `deepspeed` section would overrule."""
    given = given_train if isinstance(given_train, dict) else {}
    # Whether a key was written counts here, since even the default value would be overruled.
    written = {
        name: getattr(config.train, name) for name in ("lr", "betas", "weight_decay") if given.get(name) is not None
    }
    rate_key, rate = "train.lr", written.get("lr")
    if "optimizer" in config.deepspeed:
        params = _params(config, "optimizer")
        for name, value in written.items():
            if params.get(name) != value:
                raise _overruled(f"train.{name}", value, f"deepspeed.optimizer.params.{name}", params.get(name))
        rate_key, rate = "deepspeed.optimizer.params.lr", params.get("lr")

    params = _params(config, "scheduler")
    own_rates = [name for name in _SCHEDULERS_OWN_RATES if name in params]
    scheduler = config.deepspeed.get("scheduler")
    kind = str(scheduler.get("type")) if isinstance(scheduler, dict) else ""
    if kind in _SCHEDULERS_WITH_DEFAULT_RATE:
        own_rates.append(_SCHEDULERS_WITH_DEFAULT_RATE[kind])
    if "betas" in written and kind in _SCHEDULERS_THAT_CYCLE_BETAS and params.get("cycle_momentum", True):
        raise DataError(
            f"train.betas is {written['betas']}, but {kind} sets them itself. Leave them out, or set "
            "deepspeed.scheduler.params.cycle_momentum=false."
        )
    if own_rates and rate is not None and params.get(own_rates[0]) != rate:
        raise _overruled(rate_key, rate, f"deepspeed.scheduler.params.{own_rates[0]}", params.get(own_rates[0]))


def _check_pipeline_keys(config: Config) -> None:
    section = config.deepspeed.get("pipeline")
    for name, (default, own_key) in _UNUSED_PIPELINE_KEYS.items():
        value = section.get(name, default) if isinstance(section, dict) else default
        if value not in (default, operator.attrgetter(own_key)(config)):
            raise DataError(
                f"deepspeed.pipeline.{name} is {value!r}, which DeepSpeed never uses. Set {own_key} instead."
            )


def _params(config: Config, name: str) -> Mapping[str, Any]:
    """Return the `params` of DeepSpeed's optimizer or scheduler. `check_engine` refuses those that are malformed."""
    section = config.deepspeed.get(name)
    params = section.get("params") if isinstance(section, dict) else None
    return params if isinstance(params, dict) else {}


def _overruled(key: str, value: object, by: str, other: object) -> DataError:
    other_value = "left at its default" if other is None else repr(other)
    return DataError(
        f"{key} is {value!r}, but {by}, which is {other_value}, takes its place. Set only {by}, and leave {key} out "
        f"or pass {key}=null."
    )
