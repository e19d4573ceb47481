"""Making a staged checkpoint count. A kill at any instant leaves the old checkpoint or the new one."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from . import folder
from .files import compact_json, sync, write_text
from .names import FORMAT, MANIFEST, OURS


@dataclass(frozen=True)
class Manifest:
    """What manifest.json says of a checkpoint, after the `format` and `sequence` that `commit` puts first.

    Attributes:
        step: The number of steps that the data has been trained on.
        layout: The job's `stages`, `replicas` and `tensor_ranks`.
        global_batch_size: The rows in a step.
        named_by_us: Whether the user gave no tag. Only such checkpoints are deleted for `keep`.
        files: The size of every other file, by its name.
    """

    step: int
    layout: dict[str, int]
    global_batch_size: int
    named_by_us: bool
    files: dict[str, int]


def commit(root: Path, tag: str, manifest: Manifest, *, move_latest: bool, keep: int | None) -> None:
    """Put a staged checkpoint in its place. Only then does `latest` move, and only then is anything deleted.

    One rank calls this, once all have written and synced their files.

    Args:
        root: The folder of checkpoints.
        tag: The checkpoint's name. One that has it already is replaced.
        manifest: What to record of it.
        move_latest: Whether `latest` is to name it.
        keep: How many of the checkpoints that we named to keep; None for all.
    """
    staged = folder.staged_path(root, tag)
    staged_latest = root / folder.STAGING / folder.LATEST
    target = root / tag
    replaced = root / f"{folder.REPLACED}{tag}"

    # All that needs space is written first, so that a full disk can't stop us between two renames.
    stored = {"format": FORMAT, "sequence": _next_sequence(root), **dataclasses.asdict(manifest)}
    write_text(staged / MANIFEST, compact_json(stored))
    write_text(staged_latest, tag)
    sync(staged / OURS)
    sync(staged)

    if target.exists():
        target.rename(replaced)
    staged.rename(target)
    sync(root)
    if move_latest:
        staged_latest.replace(root / folder.LATEST)
        sync(root)
    # DeepSpeed puts its recovery scripts beside the checkpoint's folder.
    for script in (root / folder.STAGING).glob("*.py"):
        script.replace(root / script.name)

    if replaced.exists():
        folder.remove(replaced)
    if keep is not None:
        _keep_newest(root, keep)
    folder.discard_staging(root)


def _next_sequence(root: Path) -> int:
    return 1 + max((checkpoint.sequence for checkpoint in folder.list_checkpoints(root)), default=0)


def _keep_newest(root: Path, keep: int) -> None:
    """Of the complete checkpoints that we named, delete all but the newest `keep` and the one that is `latest`."""
    candidates = [
        checkpoint
        for checkpoint in folder.list_checkpoints(root)
        if checkpoint.manifest.get("named_by_us") and checkpoint.problem() is None
    ]
    latest = folder.latest_tag(root)
    for checkpoint in candidates[:-keep]:
        if checkpoint.tag != latest:
            folder.remove(checkpoint.path)
