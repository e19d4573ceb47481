"""A folder of checkpoints: which it has, which of them to load, and clearing up after an interrupted save.

<tag>/             a checkpoint
latest             the tag to load, as DeepSpeed has it
.saving/           the staging folder: what is being written or deleted, and never counts
.replaced-<tag>/   a checkpoint that was moved aside for another of its tag; it counts until that is in place
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import DataError, ResumeError
from ..log import log
from .files import read_json
from .names import FORMAT, MANIFEST, OURS, STATE

LATEST = "latest"
STAGING = ".saving"
REPLACED = ".replaced-"


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint on disk, complete or not. Reading about it needs no engine.

    Attributes:
        tag: Its name in its folder, which `load_checkpoint` takes as `tag`.
        path: Where its files are.
        manifest: The content of its manifest.json. Empty if it has none that can be read.

    Example:
        for checkpoint in list_checkpoints("run/checkpoints"):
            print(checkpoint.tag, checkpoint.step, checkpoint.problem() or "complete")
    """

    tag: str
    path: Path
    manifest: dict[str, Any]

    @staticmethod
    def at(path: Path) -> "Checkpoint":
        """The checkpoint whose own folder is `path`. If it is damaged, `problem` says so."""
        return Checkpoint(path.name.removeprefix(REPLACED), path, _read_manifest(path))

    @property
    def step(self) -> int | None:
        """The number of steps that the data had been trained on. None without a manifest."""
        return self.manifest.get("step")

    @property
    def layout(self) -> dict[str, int]:
        """The `stages`, `replicas` and `tensor_ranks` of the job that saved it. Empty without a manifest."""
        return dict(self.manifest.get("layout", {}))

    @property
    def sequence(self) -> int:
        """Its place in the order in which its folder's checkpoints were saved, from 1. 0 without a manifest."""
        return self.manifest.get("sequence", 0)

    @property
    def is_ours(self) -> bool:
        """Whether it was saved by `data.save_checkpoint`, and not by DeepSpeed alone."""
        return (self.path / OURS).is_dir()

    @property
    def is_newer(self) -> bool:
        """Whether its format is newer than this release reads."""
        return bool(self.manifest.get("format", FORMAT) > FORMAT)

    def problem(self) -> str | None:
        """Why it can't be loaded, or None if it is complete. This goes by the sizes of its files."""
        if not self.is_ours:
            return "it has no data state: it wasn't saved by data.save_checkpoint"
        if self.is_newer:
            return f"it has format {self.manifest['format']}, and this release reads up to {FORMAT}: upgrade"
        if "files" not in self.manifest:
            return "it is incomplete: its manifest is missing or unreadable"
        return missing_file(self.path, self.manifest["files"])

    def data_state(self) -> dict[str, Any]:
        """The data state that all readers share: all of it, unless the source is sharded.

        Raises:
            ResumeError: If its file can't be read.
        """
        return dict(read_json(self.path / STATE))


def _read_manifest(path: Path) -> dict[str, Any]:
    """Empty if it can't be read: a damaged checkpoint is still listed, with its problem."""
    try:
        manifest = read_json(path / MANIFEST)
    except ResumeError:
        return {}
    return manifest if isinstance(manifest, dict) else {}


def missing_file(path: Path, sizes: dict[str, int]) -> str | None:
    """A sentence on the first file under `path` that is missing or hasn't its size; None if there is none."""
    for name, size in sizes.items():
        try:
            found = (path / name).stat().st_size
        except FileNotFoundError:
            return f"it is incomplete: {name} is missing"
        if found != size:
            return f"it is incomplete: {name} has {found:,} bytes, not {size:,}"
    return None


# Finding checkpoints


def list_checkpoints(dir: str | os.PathLike[str]) -> list[Checkpoint]:
    """The checkpoints in a folder, complete or not, in the order in which they were saved.

    Args:
        dir: The folder that was given to `save_checkpoint`. If it doesn't exist, it has none.

    Example:
        complete = [checkpoint for checkpoint in list_checkpoints("run/checkpoints") if not checkpoint.problem()]
    """
    root = Path(dir)
    if not root.is_dir():
        return []
    found = []
    for path in root.iterdir():
        hidden = path.name.startswith(".") and not _awaits_replacement(path)
        if not hidden and _looks_like_checkpoint(path):
            found.append(Checkpoint.at(path))
    return sorted(found, key=lambda checkpoint: (checkpoint.sequence, checkpoint.tag))


def find_checkpoint(dir: str | os.PathLike[str], tag: str | None = None) -> Checkpoint | None:
    """The checkpoint that `load_checkpoint` would load.

    Args:
        dir: The folder that was given to `save_checkpoint`.
        tag: The checkpoint's name. By default the latest; if that is incomplete, the newest complete one, with a
            warning.

    Returns:
        A complete checkpoint. None if no tag is given, and the folder has no checkpoint at all or doesn't exist.

    Raises:
        ResumeError: If `tag` is missing or incomplete; if no checkpoint is complete; if the latest is DeepSpeed's
            alone or of a newer format; or if `dir` is itself a checkpoint.

    Example:
        checkpoint = find_checkpoint("run/checkpoints")
        steps_done = 0 if checkpoint is None else checkpoint.step
    """
    root = Path(dir)
    by_tag = {checkpoint.tag: checkpoint for checkpoint in list_checkpoints(root)}
    if tag is not None:
        return _find_tagged(root, by_tag, tag)
    if root.is_file() or _looks_like_checkpoint(root):
        raise ResumeError(f"{root} isn't a folder of checkpoints. Pass {str(root.parent)!r}, with tag={root.name!r}.")
    return _find_latest(root, by_tag)


def _find_tagged(root: Path, by_tag: dict[str, Checkpoint], tag: str) -> Checkpoint:
    if tag not in by_tag:
        raise ResumeError(f"{root} has no checkpoint {tag!r}. Its checkpoints are {list(by_tag)}.")
    checkpoint = by_tag[tag]
    problem = checkpoint.problem()
    if problem:
        raise ResumeError(f"{checkpoint.path} can't be loaded: {problem}. Its folder also has {list(by_tag)}.")
    return checkpoint


def _find_latest(root: Path, by_tag: dict[str, Checkpoint]) -> Checkpoint | None:
    tag = latest_tag(root)
    if tag is None and not by_tag:
        return None
    if tag is None:
        return _fall_back(root, by_tag, "no checkpoint is marked latest")
    if tag not in by_tag:
        return _fall_back(root, by_tag, f"the latest checkpoint, {tag}, can't be loaded: it is missing")
    latest = by_tag[tag]
    problem = latest.problem()
    if problem is None:
        return latest
    # These aren't damaged, so falling back would throw away training that can still be had.
    if latest.is_newer or not latest.is_ours:
        raise ResumeError(
            f"{latest.path} can't be loaded: {problem}. To go on from a checkpoint of DeepSpeed's alone, use "
            "engine.load_checkpoint, and then data.load_state_dict or data.restart."
        )
    return _fall_back(root, by_tag, f"the latest checkpoint, {tag}, can't be loaded: {problem}")


def _fall_back(root: Path, by_tag: dict[str, Checkpoint], trouble: str) -> Checkpoint:
    """The newest complete checkpoint. `trouble` says why it isn't the latest."""
    for checkpoint in reversed(by_tag.values()):
        if checkpoint.problem() is None:
            log.warning("In %s %s. Falling back to the newest complete one, %s.", root, trouble, checkpoint.tag)
            return checkpoint
    problems = "".join(f"\n  {checkpoint.tag}: {checkpoint.problem()}" for checkpoint in by_tag.values())
    raise ResumeError(f"In {root} {trouble}, and no other is complete. To start over, use another folder.{problems}")


def latest_tag(root: Path) -> str | None:
    """The tag in the folder's `latest` file, which a user may have edited. None if that is missing or empty."""
    try:
        text = (root / LATEST).read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return None
    return text.strip() or None


def _looks_like_checkpoint(path: Path) -> bool:
    """Whether this is a folder with our files or DeepSpeed's."""
    return path.is_dir() and ((path / OURS).is_dir() or any(path.glob("*model_states.pt")))


def _awaits_replacement(path: Path) -> bool:
    """Whether this was moved aside for a checkpoint that hasn't taken its place."""
    return path.name.startswith(REPLACED) and not _place_before_replacement(path).exists()


def _place_before_replacement(path: Path) -> Path:
    return path.with_name(path.name.removeprefix(REPLACED))


# Making room for one


def check_tag(tag: str) -> None:
    """Raise `DataError` unless `tag` is a plain folder name that can't be taken for one of the special ones."""
    if not tag or tag != tag.strip() or tag.startswith(".") or "/" in tag or tag == LATEST:
        raise DataError(f"tag={tag!r} can't name a checkpoint. Use a plain folder name other than 'latest'.")


def staged_path(root: Path, tag: str) -> Path:
    """The folder that the ranks write a checkpoint to, before it is committed."""
    return root / STAGING / tag


def prepare(root: Path, tag: str) -> None:
    """Clear away what an interrupted save left, and make the folder that the ranks write to.

    Raises:
        DataError: If something other than a checkpoint or an empty folder has the name `tag`.
    """
    target = root / tag
    if target.exists() and not _looks_like_checkpoint(target) and not _is_empty_folder(target):
        raise DataError(f"{target} exists and isn't a checkpoint, so saving would destroy it. Use another tag.")
    root.mkdir(parents=True, exist_ok=True)
    for path in root.glob(f"{REPLACED}*"):
        if _awaits_replacement(path):
            path.rename(_place_before_replacement(path))
        else:
            remove(path)
    discard_staging(root)
    (staged_path(root, tag) / OURS).mkdir(parents=True)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def discard_staging(root: Path) -> None:
    """Delete the staging folder, as far as that can be done. What is left is tried again at the next save."""
    shutil.rmtree(root / STAGING, ignore_errors=True)


def remove(checkpoint: Path) -> None:
    """Delete a checkpoint. It is moved out of sight first, so that a half-deleted one is never seen."""
    trash = checkpoint.parent / STAGING / ".deleting"
    trash.mkdir(parents=True, exist_ok=True)
    moved = checkpoint.rename(trash / checkpoint.name)
    shutil.rmtree(moved, ignore_errors=True)
