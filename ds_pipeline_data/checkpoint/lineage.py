"""Which checkpoints an engine descends from, and so which of a folder's are its own to delete."""

import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from .folder import Checkpoint

# Each manifest lists them. Older ones that still exist are known by their run.
_MOST_ANCESTORS = 1000


def new_id() -> str:
    """For a checkpoint or a run. It doesn't come from a generator that the program may have seeded."""
    return uuid.uuid4().hex[:16]


@dataclass
class Lineage:
    """The history of one engine's weights.

    Attributes:
        ancestors: The ids of the checkpoints that it was loaded from or saved as, in any folder, oldest first.
        runs: By a folder's identity, the run that its saves there belong to. Only loading from a folder continues a
            run in it, so that two runs which begin from one base model stay apart.
    """

    ancestors: list[str] = field(default_factory=list)
    runs: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def after_loading(checkpoint: Checkpoint, folder: str, neighbours: Callable[[], list[Checkpoint]]) -> "Lineage":
        """That of an engine which has loaded `checkpoint`, from the folder of this identity that `neighbours` lists."""
        if "run" in checkpoint.manifest:
            return Lineage([*checkpoint.manifest["ancestors"], checkpoint.id], {folder: checkpoint.manifest["run"]})
        # Without a record, those that could have led to it are taken to have.
        earlier = [other for other in neighbours() if _could_precede(other, checkpoint)]
        return Lineage([other.id for other in earlier] + [checkpoint.id])

    def become(self, loaded: "Lineage") -> None:
        """The engine has loaded a checkpoint. Its runs in other folders go on."""
        self.ancestors = loaded.ancestors
        self.runs.update(loaded.runs)

    def run_in(self, folder: str) -> str:
        """The run that saves to the folder of this identity belong to."""
        return self.runs.setdefault(folder, new_id())

    def extend(self, checkpoint_id: str) -> None:
        """The engine has been saved as this checkpoint."""
        self.ancestors = [*self.ancestors, checkpoint_id][-_MOST_ANCESTORS:]

    def forget(self, checkpoint_ids: Collection[str]) -> None:
        """These checkpoints are gone."""
        self.ancestors = [ancestor for ancestor in self.ancestors if ancestor not in checkpoint_ids]

    def owns(self, checkpoint: Checkpoint, folder: str) -> bool:
        """Whether a checkpoint is one of its ancestors, or of a line that the same run has abandoned."""
        return checkpoint.id in self.ancestors or checkpoint.manifest.get("run") == self.run_in(folder)

    def surplus(self, checkpoints: list[Checkpoint], folder: str, keep: int) -> list[Checkpoint]:
        """Of a folder's checkpoints, those that `keep` deletes. Its own line is kept first, and newer before older."""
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
    """Whether we chose its name, and it has it still."""
    saved_as = checkpoint.manifest.get("tag", f"global_step{checkpoint.step}")
    return bool(checkpoint.manifest.get("named_by_us")) and checkpoint.tag == saved_as
