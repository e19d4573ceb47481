"""A folder of checkpoints: which are complete, which to load, and adding and removing one in a single rename."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import DataError, ResumeError
from ..log import log
from .files import read_json, sync, write_json, write_text

FORMAT = 1
OURS = "ds_pipeline_data"
MANIFEST = f"{OURS}/manifest.json"
STATE = f"{OURS}/state.json"
INDEX = f"{OURS}/index.json"
STAGING = ".saving"
_LATEST = "latest"
_REPLACED = ".replaced-"


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint on disk. Reading about it needs no engine."""

    tag: str
    path: Path
    # Empty if it has none that can be read.
    manifest: dict[str, Any]

    @staticmethod
    def at(path: Path) -> "Checkpoint":
        try:
            manifest = read_json(path / MANIFEST)
        except ResumeError:
            manifest = {}
        return Checkpoint(path.name.removeprefix(_REPLACED), path, manifest if isinstance(manifest, dict) else {})

    @property
    def step(self) -> int | None:
        return self.manifest.get("step")

    @property
    def layout(self) -> dict[str, int]:
        """Its `stages`, `replicas` and `tensor_ranks`."""
        return dict(self.manifest.get("layout", {}))

    @property
    def is_ours(self) -> bool:
        return (self.path / OURS).is_dir()

    @property
    def is_newer(self) -> bool:
        return bool(self.manifest.get("format", FORMAT) > FORMAT)

    def problem(self) -> str | None:
        """Why it can't be loaded, or None if it is complete."""
        if not self.is_ours:
            return "it has no data state: it wasn't saved by data.save_checkpoint"
        if self.is_newer:
            return f"it has format {self.manifest['format']}, and this release reads up to {FORMAT}: upgrade"
        if "files" not in self.manifest:
            return "it is incomplete: its manifest is missing or unreadable"
        return missing_file(self.path, self.manifest["files"])

    def data_state(self) -> dict[str, Any]:
        """The state that all readers share: all of it, unless the source is sharded."""
        return dict(read_json(self.path / STATE))


def missing_file(path: Path, sizes: dict[str, int]) -> str | None:
    for name, size in sizes.items():
        try:
            if (found := (path / name).stat().st_size) != size:
                return f"it is incomplete: {name} has {found:,} bytes, not {size:,}"
        except FileNotFoundError:
            return f"it is incomplete: {name} is missing"
    return None


def _looks_like_checkpoint(path: Path) -> bool:
    return (path / OURS).is_dir() or any(path.glob("*model_states.pt"))


def list_checkpoints(dir: str | os.PathLike[str]) -> list[Checkpoint]:
    """The checkpoints in a folder, complete or not, in the order in which they were saved."""
    root = Path(dir)
    paths = [path for path in root.iterdir() if path.is_dir() and _looks_like_checkpoint(path)] if root.is_dir() else []
    # A copy that was moved aside counts until its successor has taken its place.
    found = [Checkpoint.at(path) for path in paths if not path.name.startswith(".") or _is_orphan(path)]
    return sorted(found, key=lambda checkpoint: (checkpoint.manifest.get("sequence", 0), checkpoint.tag))


def _is_orphan(path: Path) -> bool:
    return path.name.startswith(_REPLACED) and not path.with_name(path.name.removeprefix(_REPLACED)).exists()


def find_checkpoint(dir: str | os.PathLike[str], tag: str | None = None) -> Checkpoint | None:
    """The checkpoint that `load_checkpoint` would load. None if the folder has none at all and no tag is given."""
    root = Path(dir)
    found = {checkpoint.tag: checkpoint for checkpoint in list_checkpoints(root)}
    if tag is not None:
        if tag not in found:
            raise ResumeError(f"{root} has no checkpoint {tag!r}. Its checkpoints are {list(found)}.")
        if problem := found[tag].problem():
            raise ResumeError(f"{found[tag].path} can't be loaded: {problem}. Its folder also has {list(found)}.")
        return found[tag]
    if root.is_file() or _looks_like_checkpoint(root):
        raise ResumeError(f"{root} isn't a folder of checkpoints. Pass {str(root.parent)!r}, with tag={root.name!r}.")
    latest = _latest_tag(root)
    if latest is None and not found:
        return None
    named = found.get(latest or "")
    problem = named.problem() if named else "it is missing"
    if named and not problem:
        return named
    if named and (named.is_newer or not named.is_ours):
        raise ResumeError(
            f"{named.path} can't be loaded: {problem}. To go on from a checkpoint of DeepSpeed's alone, use "
            "engine.load_checkpoint, and then data.load_state_dict or data.restart."
        )
    trouble = (
        f"the latest checkpoint, {latest}, can't be loaded: {problem}" if latest else "no checkpoint is marked latest"
    )
    if fallback := next((other for other in reversed(found.values()) if not other.problem()), None):
        log.warning("In %s %s. Falling back to the newest complete one, %s.", root, trouble, fallback.tag)
        return fallback
    others = "".join(f"\n  {other.tag}: {other.problem()}" for other in found.values())
    raise ResumeError(f"In {root} {trouble}, and no other is complete. To start over, use another folder.{others}")


def _latest_tag(root: Path) -> str | None:
    try:
        return (root / _LATEST).read_text(encoding="utf-8-sig", errors="replace").strip() or None
    except FileNotFoundError:
        return None


def check_tag(tag: str) -> None:
    if not tag or tag != tag.strip() or tag.startswith(".") or "/" in tag or tag == _LATEST:
        raise DataError(f"tag={tag!r} can't name a checkpoint. Use a plain folder name other than 'latest'.")


def prepare(root: Path, tag: str) -> None:
    """Clear away what an interrupted save left, and make the folder that the ranks write to."""
    target = root / tag
    if target.exists() and not (target.is_dir() and (_looks_like_checkpoint(target) or not any(target.iterdir()))):
        raise DataError(f"{target} exists and isn't a checkpoint, so saving would destroy it. Use another tag.")
    root.mkdir(parents=True, exist_ok=True)
    for path in root.glob(f"{_REPLACED}*"):
        if _is_orphan(path):
            path.rename(path.with_name(path.name.removeprefix(_REPLACED)))
        else:
            _remove(path)
    discard_staging(root)
    (root / STAGING / tag / OURS).mkdir(parents=True)


def discard_staging(root: Path) -> None:
    shutil.rmtree(root / STAGING, ignore_errors=True)


def _remove(checkpoint: Path) -> None:
    """Out of sight first, so that a half-deleted checkpoint is never seen."""
    bin_ = checkpoint.parent / STAGING / ".deleting"
    bin_.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(checkpoint.rename(bin_ / checkpoint.name), ignore_errors=True)


def publish(root: Path, tag: str, manifest: dict[str, Any], *, move_latest: bool, keep: int | None) -> None:
    """Make the staged checkpoint count. Only then does `latest` move, and only then is anything deleted."""
    staged, target, replaced = root / STAGING / tag, root / tag, root / f"{_REPLACED}{tag}"
    earlier = list_checkpoints(root)
    sequence = 1 + max((checkpoint.manifest.get("sequence", 0) for checkpoint in earlier), default=0)
    write_json(staged / MANIFEST, {"format": FORMAT, "sequence": sequence, **manifest})
    write_text(root / STAGING / _LATEST, tag)
    sync(staged / OURS)
    sync(staged)
    if target.exists():
        target.rename(replaced)
    staged.rename(target)
    sync(root)
    if move_latest:
        (root / STAGING / _LATEST).replace(root / _LATEST)
        sync(root)
    for script in (root / STAGING).glob("*.py"):  # DeepSpeed's recovery scripts
        script.replace(root / script.name)
    if replaced.exists():
        _remove(replaced)
    if keep is not None:
        ours = [c for c in list_checkpoints(root) if c.manifest.get("named_by_us") and not c.problem()]
        for checkpoint in ours[:-keep]:
            if checkpoint.tag != _latest_tag(root):
                _remove(checkpoint.path)
    discard_staging(root)
