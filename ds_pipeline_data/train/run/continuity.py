"""Whether a checkpoint's weights may go on with a job: with its settings, its tokenizer and its pretrained model."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import ResumeError
from ...log import log
from ..config.changes import Change, changes_between, refusal
from ..config.environment import changed_references
from ..config.settings import settings_of
from .adapter_settings import scale_difference
from .file_marks import Marks, are_same, base_config, have_same_vocabulary_files, marks_of, names_of_files
from .launches import Launch

if TYPE_CHECKING:
    from ..job.job import Job

_TOKENIZER = "data.tokenizer"
_KEYS_OF_ALL_ROWS = ("data.sequence_length", "data.chat_template", "data.end_token")
_KEYS_OF_OWN_ROWS = (
    *("subset", "revision", "data_files", "text", "prompt", "completion", "separator", "messages", "template"),
    *("input_ids", "documents", "packing", "validation", "chosen", "rejected"),
)
# These keys of a config.json say who saved it, and nothing about the model.
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path")


def changes_since(launch: Launch, job: Job) -> list[Change]:
    """Return the settings that differ from a launch's. Spelling out a default that the run has kept is no change."""
    kept = {f"{path}.{key}": value for path, values in launch.corpus_defaults.items() for key, value in values.items()}
    # Beside DeepSpeed's optimizer these do nothing, so neither does their removal.
    overruled = ("train.lr", "train.betas", "train.weight_decay") if "optimizer" in job.config.deepspeed else ()
    changes = [
        change
        for change in changes_between(launch.settings, settings_of(job.config))
        if change.key not in overruled and (change.saved is not None or change.now != kept.get(change.key))
    ]
    for key, reference in changed_references(job.config, launch.environment).items():
        if all(change.key != key for change in changes):
            changes.append(Change(key, f"the earlier value of {reference}", f"another value of {reference}"))
    return changes


def changes_the_rows(change: Change, launch: Launch) -> bool:
    """Return True for a change that gives a corpus other rows on purpose, unlike one that only lets it be read."""
    if change.key in _KEYS_OF_ALL_ROWS:
        return True
    section, _, key = change.key.rpartition(".")
    if section not in launch.corpus_defaults or not section.startswith("data."):
        return False
    if key != "path":
        return key in _KEYS_OF_OWN_ROWS
    # Files that are no longer where they were have moved.
    earlier = [change.saved] if isinstance(change.saved, str) else change.saved
    now = [change.now] if isinstance(change.now, str) else change.now or []
    left = _files_at(earlier, launch.working_directory or ".")
    return bool(left) and left != _files_at(now, ".")


def _files_at(patterns: list[str], folder: str) -> list[tuple[str, int]]:
    """Return the name and size of each local file that a corpus's paths lead to. A copy of it has the same."""
    matches = [
        Path(folder, match) for pattern in patterns for match in glob.glob(pattern, root_dir=folder, recursive=True)
    ]
    files = [file for match in matches for file in (match, *match.rglob("*")) if file.is_file()]
    return sorted((file.name, file.stat().st_size) for file in files)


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
    saved_marks, marks = _saved_marks(launch, _TOKENIZER), marks_of(_TOKENIZER, name)
    has_same_files = have_same_vocabulary_files(saved_marks, marks)
    if not (has_same_files if launch.vocabulary is None else launch.vocabulary == job.vocabulary):
        problem = "has another vocabulary than the one that the weights were trained with"
    # With the same files, only a new version of transformers can split otherwise, and nothing could be put back.
    elif launch.splitting not in (None, job.splitting) and not has_same_files:
        problem = "splits text otherwise than the one that the weights were trained with"
    else:
        return None
    return f"the tokenizer {name} {problem}. Put back the tokenizer that the run had."


def note_unchecked_tokenizer(launch: Launch, job: Job) -> None:
    """Say so if a launch recorded nothing that `tokenizer_difference` could compare."""
    name = names_of_files(job.config)[_TOKENIZER]
    if launch.is_migrated and not launch.marks and marks_of(_TOKENIZER, name):
        log.info("The checkpoint has no record of its tokenizer's files, so %s is taken to be unchanged.", name)


def note_restored_theta(launch: Launch, job: Job) -> None:
    """Say so if a launch had the family's default `rope_theta`, and the job has the base's. Both count as unset."""
    if launch.settings["model"]["config"].get("rope_theta", 0) is None and "rope_theta" not in job.config.model.config:
        log.warning(
            "The run so far had its family's default rope_theta. From here on it has that of %s; to keep the default, "
            "set model.config.rope_theta=null.",
            job.config.model.name,
        )


def _saved_marks(launch: Launch, key: str) -> Marks:
    """Return the marks that a launch recorded for a key; or else those of what is now where it had its files."""
    section, _, name = key.partition(".")
    place = launch.settings[section].get(name) or (launch.settings["model"]["name"] if key == _TOKENIZER else None)
    if place is not None and Path(launch.working_directory or ".", place).is_dir():
        place = str(Path(launch.working_directory or ".", place))
    return launch.marks.get(key) or marks_of(key, place)


def base_config_difference(launch: Launch, job: Job) -> str | None:
    """Return how the pretrained model's config.json has changed since a launch, or None if it hasn't."""
    model = job.config.model
    saved, now = launch.base_config, base_config(model.name)
    if saved is None or now is None:
        return None
    # A mapping only edits what the file has.
    replaced = [key for key, value in model.config.items() if not isinstance(value, dict)]
    for key in {**saved, **now}:
        if saved.get(key) != now.get(key) and key not in (*_PROVENANCE_KEYS, *replaced):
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
    return are_same(change.key, _saved_marks(launch, change.key), marks_of(change.key, name))
