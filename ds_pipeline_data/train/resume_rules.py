"""What becomes of each setting that differs from the checkpoint's at a resume. It is applied, or it is refused."""

import dataclasses
import enum
import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ..credentials import settings_without_credentials
from .schema import Config

# A config as JSON, without credentials.
Settings = dict[str, Any]


class Rule(enum.Enum):
    """What a resume does about a key whose value differs."""

    APPLIED = enum.auto()
    # Applied, if the data gives the same batches from its saved position; else `checkpoint.on_mismatch` decides.
    DATA = enum.auto()
    # Applied if it names the same files in another place, and refused if not.
    MOVED = enum.auto()
    # It may be left out, since it has done its work. Any other change is refused.
    START = enum.auto()
    REFUSED = enum.auto()


# A key has the rule of the longest pattern that matches it, or a key above it.
RULES = {
    "output_dir": Rule.APPLIED,
    "python_path": Rule.APPLIED,
    "seed": Rule.REFUSED,
    "model.name": Rule.MOVED,
    "model.adapter": Rule.MOVED,
    "model.config": Rule.REFUSED,
    "model.config.*dropout*": Rule.APPLIED,
    "model.config.*pdrop": Rule.APPLIED,
    "model.config.rope_*": Rule.APPLIED,
    "model.config.use_cache": Rule.APPLIED,
    "model.stages": Rule.APPLIED,
    "model.partition": Rule.APPLIED,
    "model.activation_checkpointing": Rule.APPLIED,
    "model.attention": Rule.APPLIED,
    "model.factory": Rule.REFUSED,
    "model.arguments": Rule.REFUSED,
    "model.lora": Rule.REFUSED,
    "model.lora.lora_dropout": Rule.APPLIED,
    "model.quantize": Rule.REFUSED,
    "model.freeze": Rule.REFUSED,
    "data.tokenizer": Rule.MOVED,
    # The embedding's rows would stand for other tokens.
    "data.added_tokens": Rule.REFUSED,
    "data.added_special_tokens": Rule.REFUSED,
    "data.sources": Rule.DATA,
    "data.chat_template": Rule.DATA,
    "data.end_token": Rule.DATA,
    "data.sequence_length": Rule.DATA,
    "data.shards": Rule.DATA,
    "data.inputs": Rule.DATA,
    "data.labels": Rule.DATA,
    "data.shuffle": Rule.DATA,
    "data.prepare": Rule.DATA,
    "data.item": Rule.DATA,
    "data.group_rows": Rule.DATA,
    "data.sharded": Rule.DATA,
    "data.pad": Rule.DATA,
    "data.pad_side": Rule.DATA,
    "data.pad_multiple": Rule.DATA,
    "data.varying": Rule.DATA,
    "data.optional": Rule.DATA,
    "data.mix_per": Rule.DATA,
    "data.regroup": Rule.APPLIED,
    "data.loss_terms": Rule.APPLIED,
    "data.on_error": Rule.APPLIED,
    "data.max_skips": Rule.APPLIED,
    "data.skip_steps": Rule.APPLIED,
    "data.cache_dir": Rule.APPLIED,
    "data.stall_warning": Rule.APPLIED,
    "data.stall_timeout": Rule.APPLIED,
    "data.pin_memory": Rule.APPLIED,
    "train.steps": Rule.APPLIED,
    "train.epochs": Rule.APPLIED,
    "train.global_batch_size": Rule.DATA,
    "train.micro_batch_size": Rule.DATA,
    "train.lr": Rule.APPLIED,
    "train.lr_scale": Rule.APPLIED,
    "train.betas": Rule.APPLIED,
    "train.weight_decay": Rule.APPLIED,
    "train.warmup_steps": Rule.APPLIED,
    "train.warmup_ratio": Rule.APPLIED,
    "train.decay": Rule.APPLIED,
    "train.decay_steps": Rule.APPLIED,
    "train.decay_ratio": Rule.APPLIED,
    "train.final_lr_ratio": Rule.APPLIED,
    "eval.sets": Rule.APPLIED,
    "eval.metrics": Rule.APPLIED,
    "eval.every": Rule.APPLIED,
    "eval.at_start": Rule.APPLIED,
    "eval.max_samples": Rule.APPLIED,
    "checkpoint.every": Rule.APPLIED,
    "checkpoint.every_minutes": Rule.APPLIED,
    "checkpoint.keep": Rule.APPLIED,
    "checkpoint.background": Rule.APPLIED,
    "checkpoint.request_file": Rule.APPLIED,
    "checkpoint.on_mismatch": Rule.APPLIED,
    "checkpoint.best": Rule.APPLIED,
    "checkpoint.best_mode": Rule.APPLIED,
    "checkpoint.start_from": Rule.START,
    "checkpoint.start_with_optimizer": Rule.START,
    "stop.signals": Rule.APPLIED,
    "stop.file": Rule.APPLIED,
    "stop.after_minutes": Rule.APPLIED,
    "deepspeed": Rule.APPLIED,
    # The optimizer's type and its other parameters decide what state it has.
    "deepspeed.optimizer": Rule.REFUSED,
    "deepspeed.optimizer.params.lr": Rule.APPLIED,
    "deepspeed.optimizer.params.betas": Rule.APPLIED,
    "deepspeed.optimizer.params.eps": Rule.APPLIED,
    "deepspeed.optimizer.params.weight_decay": Rule.APPLIED,
}

# The sections whose entries the user names. One that is added or removed is one change.
_NAMED_ENTRIES = ("data.sources", "eval.sets")
# The checkpoint has the loss scale; and without ZeRO, how it moves too.
_LOSS_SCALE = ("loss_scale", "initial_scale_power")
_LOSS_SCALING = ("loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale")
# With any of these parameters, a scheduler pays no heed to the optimizer's rate.
_RATES_OF_SCHEDULERS = ("warmup_max_lr", "cycle_max_lr", "max_lr")
_START_ANOTHER = "To go on from its weights with other settings, set another output_dir, and checkpoint.start_from={}."


@dataclass(frozen=True)
class Change:
    """A key whose value differs from the checkpoint's. None stands for a value that isn't set."""

    key: str
    saved: Any
    now: Any

    def __str__(self) -> str:
        if self.key.rpartition(".")[0] in _NAMED_ENTRIES:
            return f"{self.key} is {'added' if self.saved is None else 'removed'}"
        return f"{self.key} was {_shown(self.saved)}, and is now {_shown(self.now)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.200}"


def rule_of(key: str) -> Rule | None:
    """The rule of a dotted key, or None if the table has none."""
    patterns = [pattern for pattern in RULES if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")]
    return RULES[max(patterns, key=len)] if patterns else None


def settings_of(config: Config) -> Settings:
    """A config as a checkpoint records it. Secrets are hidden, and so never count as a change."""
    settings = json.loads(json.dumps(dataclasses.asdict(config), default=str))
    # As the releases recorded it in which this was the default.
    settings["data"]["item"] = settings["data"]["item"] or "micro_batch"
    return dict(settings_without_credentials(settings))


def changes_between(saved: Settings, now: Settings) -> list[Change]:
    """Each key that differs. One that the schema has gained since the checkpoint was saved had its default then."""
    filled = dict(saved)
    for name, default in settings_of(Config()).items():
        if isinstance(default, dict):
            filled[name] = {**default, **saved.get(name, {})}
        else:
            filled.setdefault(name, default)
    # Again, since a value may be a secret in this environment and not in that one.
    return list(_differences("", settings_without_credentials(filled), now))


def _differences(key: str, saved: Any, now: Any) -> Iterator[Change]:
    if key.startswith(("deepspeed.", "model.config.")) and (isinstance(saved, dict) or isinstance(now, dict)):
        # Here a section that is left out is one with nothing set.
        saved = {} if saved is None else saved
        now = {} if now is None else now
    if isinstance(saved, dict) and isinstance(now, dict):
        for name in {**saved, **now}:
            yield from _differences(f"{key}.{name}" if key else name, saved.get(name), now.get(name))
    elif saved != now:
        yield Change(key, saved, now)


def refusal(change: Change, saved: Settings, now: Settings, *, has_only_moved: bool, checkpoint: str) -> str | None:
    """Why a change can't be applied, and what to do instead; or None if it can.

    Args:
        change: The change.
        saved: The checkpoint's settings.
        now: The file's.
        has_only_moved: Whether the key names the same files as it did.
        checkpoint: The checkpoint's location.
    """
    override = _overridden_by(change.key, now)
    if override is not None:
        return f"{change}, but {override} takes its place. Put it back, and change that instead."
    rule = rule_of(change.key)
    if _is_saved_with_loss_scale(change.key, saved, now):
        rule = Rule.REFUSED
    if rule in (Rule.APPLIED, Rule.DATA) or (rule is Rule.MOVED and has_only_moved):
        return None
    if rule is Rule.START and not change.now:
        return None
    problem = f"{change.key} is {_shown(change.now)}, but the run was trained with {_shown(change.saved)}"
    if rule is Rule.START:
        return f"{problem}, and has begun. Put that back; or, for a new run, set another output_dir."
    if rule is Rule.MOVED:
        problem += ", and the files aren't known to be the same"
    if change.key.startswith("data."):
        return (
            f"{problem}. Put those back; or export the run, and begin another output_dir with the export as model.name."
        )
    if change.key in ("model.name", "model.adapter"):
        return f"{problem}. Put that back; or, to train the other model, set another output_dir."
    return f"{problem}. Put that back. {_START_ANOTHER.format(checkpoint)}"


def _overridden_by(key: str, settings: Settings) -> str | None:
    """The setting of the `deepspeed` section that would keep a change of this key from having any effect."""
    deepspeed = settings["deepspeed"]
    scheduler = deepspeed.get("scheduler") or {}
    if key in ("train.lr", "deepspeed.optimizer.params.lr"):
        for name in _RATES_OF_SCHEDULERS:
            if name in (scheduler.get("params") or {}):
                return f"deepspeed.scheduler.params.{name}"
        if scheduler.get("type") == "LRRangeTest":
            return "deepspeed.scheduler.params.lr_range_test_min_lr"
    if key in ("train.lr", "train.betas", "train.weight_decay") and "optimizer" in deepspeed:
        return f"deepspeed.optimizer.params.{key.removeprefix('train.')}"
    return None


def _is_saved_with_loss_scale(key: str, saved: Settings, now: Settings) -> bool:
    """Whether loading the checkpoint would overwrite this setting of fp16."""
    section, _, name = key.rpartition(".")
    stays_fp16 = all((settings["deepspeed"].get("fp16") or {}).get("enabled") for settings in (saved, now))
    if section != "deepspeed.fp16" or not stays_fp16:
        return False
    zero = now["deepspeed"].get("zero_optimization")
    has_zero = zero.get("stage") if isinstance(zero, dict) else zero
    return name in _LOSS_SCALE or (name in _LOSS_SCALING and not has_zero)
