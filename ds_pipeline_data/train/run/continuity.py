"""Whether a checkpoint's weights may go on with a job: with its settings, its tokenizer and its pretrained model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import ResumeError
from ..config.changes import Change, changes_between, refusal
from ..config.settings import settings_of
from .adapter_settings import scale_difference
from .file_marks import are_same, base_config, have_same_vocabulary_files, marks_of, names_of_files
from .launches import Launch

if TYPE_CHECKING:
    from ..job.job import Job

_TOKENIZER = "data.tokenizer"
# These keys of a config.json say who saved it, and nothing about the model.
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path")


def changes_since(launch: Launch, job: Job) -> list[Change]:
    """Return the settings that differ from a launch's. Spelling out a default that the run has kept is no change."""
    kept = {f"{path}.{key}": value for path, values in launch.corpus_defaults.items() for key, value in values.items()}
    changes = changes_between(launch.settings, settings_of(job.config))
    return [change for change in changes if change.saved is not None or change.now != kept.get(change.key)]


def check_can_resume(launch: Launch, job: Job, checkpoint: str) -> None:
    """Raise `ResumeError`, with every key that is at fault, unless `job` can go on from a checkpoint of `launch`."""
    now = settings_of(job.config)
    refusals = []
    for change in changes_since(launch, job):
        has_only_moved = _has_only_moved(change, launch, job)
        refusals.append(refusal(change, launch.settings, now, has_only_moved=has_only_moved, checkpoint=checkpoint))
    # With the same keys, the folders that they name may still hold something else by now.
    if not any(refusals):
        refusals = [tokenizer_difference(launch, job), base_config_difference(launch, job)]
        if difference := scale_difference(launch.lora, job.config.model):
            refusals.append(f"{difference}. Put back the adapter that the run began from.")
    if any(refusals):
        reasons = "".join(f"\n  {reason}" for reason in refusals if reason)
        raise ResumeError(f"the run can't go on from {checkpoint} with these settings.{reasons}")


def tokenizer_difference(launch: Launch, job: Job) -> str | None:
    """Return why the job's token ids don't mean what they meant to a launch's weights, or None if they do."""
    if job.vocabulary is None:
        return None
    name = names_of_files(job.config)[_TOKENIZER]
    if launch.vocabulary is not None:
        is_same = launch.vocabulary == job.vocabulary
    else:
        is_same = have_same_vocabulary_files(launch.marks.get(_TOKENIZER, {}), marks_of(_TOKENIZER, name))
    if is_same:
        return None
    return (
        f"the tokenizer {name} has another vocabulary than the one that the weights were trained with, so their token "
        "ids would stand for other text. Put back the tokenizer that the run had."
    )


def base_config_difference(launch: Launch, job: Job) -> str | None:
    """Return how the pretrained model's config.json has changed since a launch, or None if it hasn't."""
    model = job.config.model
    saved, now = launch.base_config, base_config(model.name)
    if saved is None or now is None:
        return None
    for key in {**saved, **now}:
        if saved.get(key) != now.get(key) and key not in (*_PROVENANCE_KEYS, *model.config):
            return (
                f"the config.json of {model.name} has {key}={now.get(key)!r:.200}, but the run was trained with "
                f"{saved.get(key)!r:.200}. Put that file back, or give a folder that has it as model.name."
            )
    return None


def _has_only_moved(change: Change, launch: Launch, job: Job) -> bool:
    """Return True if a key that names files is known to name the same ones as it did."""
    names = names_of_files(job.config)
    if change.key not in names:
        return False
    name = names[change.key]
    saved_name = change.saved
    if change.key == _TOKENIZER:
        if launch.vocabulary is not None:
            return launch.vocabulary == job.vocabulary
        saved_name = saved_name or launch.settings["model"]["name"]
    if not name or not saved_name or name == saved_name:
        return name == saved_name
    saved_marks = launch.marks.get(change.key) or marks_of(change.key, saved_name)
    return are_same(change.key, saved_marks, marks_of(change.key, name))
