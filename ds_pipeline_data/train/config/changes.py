"""What becomes of each setting that differs from the checkpoint's at a resume. It is applied, or it is refused."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...credentials import HIDDEN
from .keys import OnResume, resume_rule
from .schema import Config, EvaluationSet, SourceConfig
from .settings import Settings, settings_of, with_environment

# The sections whose entries the user names. One that is added or removed is one change.
_NAMED_ENTRIES = ("data.sources", "eval.sets")
# The checkpoint has the loss scale; and without ZeRO, how it moves too.
_LOSS_SCALE = ("loss_scale", "initial_scale_power")
_LOSS_SCALING = ("loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale")

_START_ANOTHER = "To go on from its weights with other settings, set another output_dir, and checkpoint.start_from={}."


@dataclass(frozen=True)
class Change:
    """A key whose value differs from the checkpoint's. None stands for a value that isn't set."""

    key: str
    saved: Any
    now: Any

    @property
    def rule(self) -> OnResume | None:
        """What the schema says of a change of this key."""
        return resume_rule(Config, self.key)

    def __str__(self) -> str:
        if self.key.rpartition(".")[0] in _NAMED_ENTRIES:
            return f"{self.key} is {'added' if self.saved is None else 'removed'}"
        return f"{self.key} was {_shown(self.saved)}, and is now {_shown(self.now)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.200}"


def changes_between(saved: Settings, now: Settings) -> list[Change]:
    """Return each key that differs. A secret never counts, and neither does a reference that gives the same value."""
    saved = _with_defaults(saved)
    as_resolved = {change.key for change in _differences("", with_environment(saved), with_environment(now))}
    changes = [change for change in _differences("", saved, now) if change.key in as_resolved]
    return [change for change in changes if not _is_default_weight(change)]


def _is_default_weight(change: Change) -> bool:
    """Return True if a source's weight of 1 has only been written out, or left out."""
    is_weight = change.key.startswith("data.sources.") and change.key.split(".")[3:] == ["weight"]
    return is_weight and change.saved in (None, 1) and change.now in (None, 1)


def _with_defaults(saved: Settings) -> Settings:
    """Return saved settings with the default of each key that the schema has gained since."""
    filled = dict(saved)
    for name, default in settings_of(Config()).items():
        filled[name] = {**default, **saved.get(name, {})} if isinstance(default, dict) else saved.get(name, default)
    for section, group, kind in (("data", "sources", SourceConfig), ("eval", "sets", EvaluationSet)):
        specs = filled[section][group]
        filled[section][group] = {name: {**dataclasses.asdict(kind()), **spec} for name, spec in specs.items()}
    return filled


def _differences(key: str, saved: Any, now: Any) -> Iterator[Change]:
    if key.startswith(("deepspeed.", "model.config.")) and (isinstance(saved, dict) or isinstance(now, dict)):
        # Here a section that is left out is one with nothing set.
        saved = {} if saved is None else saved
        now = {} if now is None else now
    if isinstance(saved, dict) and isinstance(now, dict):
        for name in {**saved, **now}:
            yield from _differences(f"{key}.{name}" if key else name, saved.get(name), now.get(name))
    elif saved != now and not any(isinstance(value, str) and HIDDEN in value for value in (saved, now)):
        yield Change(key, saved, now)


def refusal(change: Change, saved: Settings, now: Settings, *, has_only_moved: bool, checkpoint: str) -> str | None:
    """Return why a change can't be applied, and what to do instead; or None if it can be.

    Args:
        change: The change.
        saved: The checkpoint's settings.
        now: The file's settings.
        has_only_moved: Whether the key names the same files as it did.
        checkpoint: The checkpoint's location.
    """
    rule = OnResume.REFUSED if _is_saved_with_loss_scale(change.key, saved, now) else change.rule
    if rule in (OnResume.APPLIED, OnResume.DATA) or (rule is OnResume.MOVED and has_only_moved):
        return None
    if rule is OnResume.START and not change.now:
        return None

    problem = f"{change.key} is {_shown(change.now)}, but the run was trained with {_shown(change.saved)}"
    if rule is OnResume.START:
        return f"{problem}, and has begun. Put that back; or, for a new run, set another output_dir."
    if rule is OnResume.MOVED:
        problem += ", and the files aren't known to be the same"
    if change.key.startswith(("data.", "objective.")):
        return (
            f"{problem}. Put those back; or export the run, and begin another output_dir with the export as model.name."
        )
    if change.key in ("model.name", "model.adapter"):
        return f"{problem}. Put that back; or, to train the other model, set another output_dir."
    return f"{problem}. Put that back. {_START_ANOTHER.format(checkpoint)}"


def _is_saved_with_loss_scale(key: str, saved: Settings, now: Settings) -> bool:
    """Return True if loading the checkpoint would overwrite this setting of fp16."""
    section, _, name = key.rpartition(".")
    if section != "deepspeed.fp16":
        return False
    if not all((settings["deepspeed"].get("fp16") or {}).get("enabled") for settings in (saved, now)):
        return False
    zero = now["deepspeed"].get("zero_optimization")
    has_zero = zero.get("stage") if isinstance(zero, dict) else zero
    return name in _LOSS_SCALE or (name in _LOSS_SCALING and not has_zero)
