"""What each checkpoint of a run records of the run, and comparing a config with that."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ds_pipeline_data as dpd

from ..corpus.chat.template_files import ChatTemplate
from ..state.codec import decode_state
from .adapter_settings import LoraSettings, scale_difference
from .best import Best
from .file_marks import Marks, are_same, marks_of, names_of_files
from .resume_rules import Change, Settings, changes_between, refusal, settings_of
from .schedule import BatchSizes
from .schema import Config

# The record's key in a checkpoint's metadata, and in its client state.
RECORD_KEY = "run"
# By section, the keys that an export is built from, but for those that only say where files are.
_MODEL_KEYS = {
    "model": ("config", "lora"),
    "data": ("added_tokens", "added_special_tokens", "end_token", "chat_template", "sequence_length"),
}


@dataclass
class RunRecord:
    """A run up to some step. It is the same on every rank.

    Attributes:
        settings: Those in force.
        batch_sizes: Those that it has had.
        marks: By key, those of the model's and the tokenizer's files.
        total_tokens: Those trained on so far. None if that isn't known.
        best: The best evaluation that has a checkpoint, under `checkpoint.best`.
        lora: The adapters' settings, if it has any.
        chat_template: What `data.chat_template` held. None without that key, or if it wasn't recorded.
        stop_tokens: Those that the run has taught to end a turn with. None if they weren't recorded.
        is_inferred: Whether its checkpoint has no record, so that it was put together from the run's other files.
    """

    settings: Settings
    batch_sizes: BatchSizes
    marks: dict[str, Marks] = field(default_factory=dict)
    total_tokens: int | None = 0
    best: Best | None = None
    lora: LoraSettings | None = None
    chat_template: ChatTemplate | None = None
    stop_tokens: list[int] | None = None
    is_inferred: bool = False

    def to_json(self) -> dict[str, Any]:
        """What a checkpoint stores."""
        return {
            "settings": self.settings,
            "batch_sizes": self.batch_sizes.changes,
            "marks": self.marks,
            "total_tokens": self.total_tokens,
            "best": None if self.best is None else dataclasses.asdict(self.best),
            "lora": self.lora,
            "chat_template": self.chat_template,
            "stop_tokens": self.stop_tokens,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "RunRecord":
        """The inverse of `to_json`."""
        return RunRecord(
            settings=stored["settings"],
            batch_sizes=BatchSizes(tuple((step, size) for step, size in stored["batch_sizes"])),
            marks=stored["marks"],
            total_tokens=stored["total_tokens"],
            best=None if stored["best"] is None else Best(**stored["best"]),
            lora=stored.get("lora"),
            chat_template=stored.get("chat_template"),
            stop_tokens=stored.get("stop_tokens"),
        )

    @staticmethod
    def of(checkpoint: dpd.Checkpoint) -> "RunRecord | None":
        """None for a checkpoint of the first release."""
        stored = checkpoint.metadata.get(RECORD_KEY)
        return None if stored is None else RunRecord.from_json(stored)

    @staticmethod
    def inferred(checkpoint: dpd.Checkpoint, settings: Settings, tokens: dict[int, int]) -> "RunRecord":
        """For a checkpoint without a record.

        Args:
            checkpoint: The checkpoint.
            settings: Those of the run's config.yaml, which may have been written at a later resume, and ignored.
            tokens: Those of each step, as far as the metrics have them.
        """
        run = decode_state(checkpoint.data_state()).run
        size = checkpoint.manifest["global_batch_size"]
        sizes = BatchSizes(((0, size),))
        for entry in run.history:
            if entry.step < run.step:
                sizes = sizes.going_on(entry.step, entry.size.item_rows * entry.size.items)
        steps = range(1, run.step + 1)
        corrected = {
            **settings,
            "seed": run.seed,
            "train": {**settings["train"], "global_batch_size": size},
            "data": {**settings["data"], "skip_steps": [[skip.first, skip.last] for skip in run.skipped_steps]},
        }
        total_tokens = sum(tokens[step] for step in steps) if all(step in tokens for step in steps) else None
        return RunRecord(corrected, sizes, total_tokens=total_tokens, is_inferred=True)

    def restore_model(self, config: Config) -> None:
        """Give the config of a later launch the recorded settings of the model and the tokenizer."""
        for change in changes_between(self.settings, settings_of(config)):
            # Only those that differ, since the record hides what looks like a secret.
            section, _, rest = change.key.partition(".")
            key = rest.partition(".")[0]
            if key in _MODEL_KEYS.get(section, ()) and key in self.settings[section]:
                setattr(getattr(config, section), key, self.settings[section][key])

    def check(self, config: Config, checkpoint: str) -> None:
        """Raise `ResumeError`, with every key that is at fault, unless the run can go on with this config."""
        now = settings_of(config)
        changes = changes_between(self.settings, now)
        refusals = []
        for change in changes:
            has_only_moved = self._has_only_moved(change, config)
            text = refusal(change, self.settings, now, has_only_moved=has_only_moved, checkpoint=checkpoint)
            if text is not None:
                refusals.append(f"\n  {text}")
        # With the same keys, the adapter's folder may still hold another adapter by now.
        if not refusals and (difference := scale_difference(self.lora, config.model)):
            refusals.append(f"\n  {difference}. Put back the adapter that the run began from.")
        if refusals:
            raise dpd.ResumeError(f"the run can't go on from {checkpoint} with these settings.{''.join(refusals)}")

    def _has_only_moved(self, change: Change, config: Config) -> bool:
        names = names_of_files(config)
        if change.key not in names:
            return False
        name = names[change.key]
        saved_name = change.saved
        if change.key == "data.tokenizer":
            saved_name = saved_name or self.settings["model"]["name"]
        if not name or not saved_name or name == saved_name:
            return name == saved_name
        marks = marks_of(change.key, name)
        saved_marks = self.marks.get(change.key) or marks_of(change.key, saved_name)
        if saved_marks:
            return are_same(change.key, saved_marks, marks)
        # Nothing was recorded and the old place is gone, so the folder's name is all that there is to go by.
        return bool(marks) and Path(name).is_dir() and Path(name).name == Path(saved_name).name


def present_marks(config: Config) -> dict[str, Marks]:
    """For `RunRecord.marks`, once the model has been built."""
    return {key: marks_of(key, name) for key, name in names_of_files(config).items()}
