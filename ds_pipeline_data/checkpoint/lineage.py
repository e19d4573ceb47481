"""Which checkpoints an engine descends from, and so which of a folder's are its own to delete."""

import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from .folder import Checkpoint

# Each manifest lists them. Older ones that still exist are known by their run.
_MOST_ANCESTORS = 1000


def new_id() -> str:
    """Return a new ID for a checkpoint or a run. It doesn't come from a generator that the program may have seeded."""
    return uuid.uuid4().hex[:16]


class SeenCheckpoint(NamedTuple):
    """The entries of a checkpoint's manifest that every later save to its folder needs."""

    id: str
    sequence: int


@dataclass
class Lineage:
    """The history of one engine's weights.

    Attributes:
        ancestors: The ids of the checkpoints that it was loaded from or saved as, in any folder, oldest first.
        runs: By a folder's identity, the run that its saves there belong to. Only loading from a folder continues a
            run in it, so that two runs which begin from one base model stay apart.
        seen: By a folder's identity and then by tag, the finished checkpoints that earlier saves found there. They
            aren't read again, or each save would take longer than the one before.
    """

    ancestors: list[str] = field(default_factory=list)
    runs: dict[str, str] = field(default_factory=dict)
    seen: dict[str, dict[str, SeenCheckpoint]] = field(default_factory=dict)

    @staticmethod
    def after_loading(checkpoint: Checkpoint, folder: str, neighbours: Callable[[], list[Checkpoint]]) -> "Lineage":
        """Return the lineage of an engine that has loaded `checkpoint` from `folder`, which `neighbours` lists."""
        if "run" in checkpoint.manifest:
            return Lineage([*checkpoint.manifest["ancestors"], checkpoint.id], {folder: checkpoint.manifest["run"]})
        # Without a record, those that could have led to it are taken to have.
        earlier = [other for other in neighbours() if _could_precede(other, checkpoint)]
        return Lineage([other.id for other in earlier] + [checkpoint.id])

    def become(self, loaded: "Lineage") -> None:
        """Take over the lineage of a checkpoint that the engine has loaded. Its runs in other folders go on."""
        self.ancestors = loaded.ancestors
        self.runs.update(loaded.runs)
        self.seen.clear()

    def seen_in(self, folder: str) -> dict[str, SeenCheckpoint]:
        """Return the entry of `seen` for the folder of this identity, for the caller to update."""
        return self.seen.setdefault(folder, {})

    def run_in(self, folder: str) -> str:
        """Return the ID of the run that saves to the folder of this identity belong to."""
        return self.runs.setdefault(folder, new_id())

    def extend(self, checkpoint_id: str) -> None:
        """Record that the engine has been saved as this checkpoint."""
        self.ancestors = [*self.ancestors, checkpoint_id][-_MOST_ANCESTORS:]

    def forget(self, checkpoint_ids: Collection[str]) -> None:
        """Drop checkpoints that have been deleted from the ancestors."""
        self.ancestors = [ancestor for ancestor in self.ancestors if ancestor not in checkpoint_ids]

    def owns(self, checkpoint: Checkpoint, folder: str) -> bool:
        """Return True if a checkpoint is one of its ancestors, or of a line that the same run has abandoned."""
        return checkpoint.id in self.ancestors or checkpoint.manifest.get("run") == self.run_in(folder)

    def surplus(self, checkpoints: list[Checkpoint], folder: str, keep: int) -> list[Checkpoint]:
        """Return the checkpoints that `keep` deletes. The engine's own line is kept first, and newer before older."""
        candidates = [
            checkpoint
            for checkpoint in checkpoints
            if has_our_name(checkpoint) and self.owns(checkpoint, folder) and checkpoint.incompleteness() is None
        ]
        candidates.sort(key=lambda found: (found.is_finite, found.id in self.ancestors, found.sequence))
        spared_steps = {kept.manifest.get("also_keep_step") for kept in candidates[-keep:]}
        return [checkpoint for checkpoint in candidates[:-keep] if checkpoint.step not in spared_steps]


def _could_precede(other: Checkpoint, checkpoint: Checkpoint) -> bool:
    is_unrecorded = bool(other.manifest) and "run" not in other.manifest
    return is_unrecorded and other.sequence < checkpoint.sequence and (other.step or 0) < (checkpoint.step or 0)


def has_our_name(checkpoint: Checkpoint) -> bool:
    """Return True if the library chose a checkpoint's name, and it hasn't been renamed since."""
    return bool(checkpoint.manifest.get("named_by_us")) and checkpoint.tag == checkpoint.manifest.get("tag")
