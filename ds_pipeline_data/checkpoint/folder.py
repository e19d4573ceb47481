"""A folder of checkpoints: which it has, and which of them to load. Nothing here writes."""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ResumeError
from ..log import log
from ..storage.locations import Location, open_store
from ..storage.store import Store
from .files import CheckpointFiles, DamageError
from .manifest import parse_manifest
from .names import ABANDONED, FORMAT, INCOMING, INDEX, LATEST, MANIFEST, OURS, REPLACED, STATE, UNFINISHED


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint, valid or not. Reading about it needs no engine.

    Attributes:
        tag: Its name in its folder, which `load_checkpoint` takes as `tag`.
        path: Where its files are: a path, or for object storage a URL.
        manifest: The content of its manifest.json. Empty if that is missing or damaged.

    Example:
        for checkpoint in list_checkpoints("run/checkpoints"):
            print(checkpoint.tag, checkpoint.step, checkpoint.verify() or "valid")
    """

    tag: str
    path: Path | str
    manifest: dict[str, Any]

    @staticmethod
    def at(path: Location) -> "Checkpoint":
        """Return the checkpoint whose own folder is `path`. If it is damaged, `problem` says so."""
        store = open_store(path)
        name = str(store.location).rpartition("/")[2]
        return Checkpoint(tag_of(name), store.location, parse_manifest(read_if_there(store, MANIFEST) or b""))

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
    def id(self) -> str:
        """The ID that tells it from every other checkpoint but its copies."""
        return self.manifest.get("id", f"{self.sequence}-{self.step}")

    @property
    def metadata(self) -> dict[str, Any]:
        """The `metadata` that was given to `save_checkpoint`."""
        return dict(self.manifest.get("metadata", {}))

    @property
    def model_settings(self) -> dict[str, Any]:
        """The settings on which the meaning of its weights depends, such as LoRA's scale. Empty if it records none."""
        return dict(self.manifest.get("model_settings", {}))

    @property
    def has_checksums(self) -> bool:
        """Whether it was saved with checksums. If not, only the sizes of its files can be checked."""
        return "checksums" in self.manifest

    @property
    def is_finite(self) -> bool:
        """False if its weights, buffers or optimizer state were found not to be finite as it was saved."""
        return bool(self.manifest.get("finite", True))

    @property
    def is_ours(self) -> bool:
        """Whether it was saved by `data.save_checkpoint`, and not by DeepSpeed alone."""
        return bool(self.manifest) or OURS in open_store(self.path).folders()

    @property
    def is_newer(self) -> bool:
        """Whether its format is newer than this release reads."""
        return bool(self.manifest.get("format", FORMAT) > FORMAT)

    def problem(self) -> str | None:
        """Return why it can't be loaded, or None. This checks only the files' sizes, the index and the data state."""
        return self._first_problem(lambda files: [INDEX, STATE])

    def verify(self) -> str | None:
        """Return why it can't be loaded, or None if it is valid. This reads all its files."""
        return self._first_problem(lambda files: files.names)

    def incompleteness(self) -> str | None:
        """Return why it can't be loaded, or None, as far as its manifest and its files' sizes show."""
        if not self.is_ours:
            return "it has no data state: it wasn't saved by data.save_checkpoint"
        if self.is_newer:
            return f"it has format {self.manifest['format']}, and this release reads up to {FORMAT}: upgrade"
        if not self.manifest:
            return "it is incomplete: its manifest is missing or damaged"
        return missing_file(open_store(self.path), self.manifest["files"])

    def files(self) -> CheckpointFiles:
        """Open its files, which the caller must close. It must have a manifest."""
        return CheckpointFiles(open_store(self.path), self.manifest)

    def data_state(self) -> dict[str, Any]:
        """Return the data state that all readers share: all of it, unless the source is sharded.

        Raises:
            ResumeError: If its file is damaged.
        """
        try:
            if not self.manifest:
                raise DamageError(str(self.incompleteness()))
            with self.files() as files:
                return dict(files.read_json(STATE))
        except DamageError as damage:
            raise ResumeError(f"{self.path} can't be read: {damage}. Load another checkpoint by its tag.") from None

    def _first_problem(self, to_read: Callable[[CheckpointFiles], list[str]]) -> str | None:
        problem = self.incompleteness()
        if problem is not None:
            return problem
        with self.files() as files:
            try:
                for name in to_read(files):
                    # Parsing is all that can be done for a file without a checksum.
                    if name.endswith(".json"):
                        files.read_json(name)
                    else:
                        files.verify(name)
            except DamageError as damage:
                return str(damage)
        return None


def tag_of(folder_name: str) -> str:
    """Return the tag that a checkpoint's folder stands for."""
    return folder_name.removeprefix(INCOMING).removeprefix(REPLACED)


def read_if_there(store: Store, name: str) -> bytes | None:
    """Return a small file's content, or None if there is no such file."""
    try:
        return store.read(name)
    except FileNotFoundError:
        return None


def missing_file(store: Store, sizes: dict[str, int]) -> str | None:
    """Describe the first of these files that is missing or has another size. Return None if there is none."""
    found = store.sizes()
    for name, size in sizes.items():
        if name not in found:
            return f"it is incomplete: {name} is missing"
        if found[name] != size:
            return f"it is incomplete: {name} has {found[name]:,} bytes, not {size:,}"
    return None


def looks_like_checkpoint(store: Store) -> bool:
    """Return True if a folder has the library's checkpoint files or DeepSpeed's."""
    return any(re.fullmatch(rf"{OURS}/[^.].*|[^/]*model_states\.pt", name) for name in store.sizes(depth=2))


# Finding checkpoints


def list_checkpoints(dir: Location) -> list[Checkpoint]:
    """Return the checkpoints in a folder, valid or not, in the order in which they were saved.

    One that is being written or removed, or was when its job was killed, isn't among them.

    Args:
        dir: The path or URL that was given to `save_checkpoint`. If it doesn't exist, it has none.

    Example:
        complete = [checkpoint for checkpoint in list_checkpoints("run/checkpoints") if not checkpoint.problem()]
    """
    return checkpoints_in(open_store(dir))


def checkpoints_in(root: Store, passed_over: Container[str] = ()) -> list[Checkpoint]:
    """Return what `list_checkpoints` does, without looking into the subfolders whose names are in `passed_over`."""
    folders = [name for name in root.folders() if name not in passed_over]
    # Where a tag has several folders, the first of these that counts is the checkpoint.
    names = [name for name in folders if name.startswith(INCOMING)]
    names += [name for name in folders if not name.startswith(".")]
    names += [name for name in folders if name.startswith(REPLACED)]
    if LATEST in names and latest_tag(root) != LATEST:
        # It is a link to one of the others.
        names.remove(LATEST)
    by_tag: dict[str, Checkpoint] = {}
    for name in names:
        store = root.child(name)
        checkpoint = Checkpoint.at(store.location)
        if checkpoint.manifest or _is_damaged_or_foreign(store, name):
            by_tag.setdefault(checkpoint.tag, checkpoint)
    return sorted(by_tag.values(), key=lambda checkpoint: (checkpoint.sequence, checkpoint.tag))


def _is_damaged_or_foreign(store: Store, name: str) -> bool:
    """Return True if a folder without a valid manifest is a checkpoint all the same, and not one in the making."""
    return not name.startswith(INCOMING) and store.stamp(UNFINISHED) is None and looks_like_checkpoint(store)


def find_checkpoint(dir: Location, tag: str | None = None, *, verify: bool = False) -> Checkpoint | None:
    """Return the checkpoint that `load_checkpoint` would try first.

    Args:
        dir: The path or URL that was given to `save_checkpoint`.
        tag: The checkpoint's name. By default the latest; if that has a problem, the newest without one, with a
            warning. Those that the latest descends from come first.
        verify: Whether to read all its files, as loading does, and not only take the quick look of `problem`.

    Returns:
        None if no tag is given, and the folder has no checkpoint at all or doesn't exist.

    Raises:
        ResumeError: If `tag` is missing or has a problem; if all checkpoints have one; if the latest is DeepSpeed's
            alone or of a newer format; or if `dir` is itself a checkpoint.

    Example:
        checkpoint = find_checkpoint("run/checkpoints")
        steps_done = 0 if checkpoint is None else checkpoint.step
    """
    return choose_checkpoint(open_store(dir), tag, Checkpoint.verify if verify else Checkpoint.problem)


def choose_checkpoint(
    root: Store, tag: str | None, problem_of: Callable[[Checkpoint], str | None]
) -> Checkpoint | None:
    """Choose a checkpoint as `find_checkpoint` does, with `problem_of` to say why one can't be loaded."""
    by_tag = {checkpoint.tag: checkpoint for checkpoint in list_checkpoints(root.location)}
    if tag is not None:
        if tag not in by_tag:
            raise ResumeError(f"{root.location} has no checkpoint {tag!r}. Its checkpoints are {list(by_tag)}.")
        problem = problem_of(by_tag[tag])
        if problem:
            raise ResumeError(f"{by_tag[tag].path} can't be loaded: {problem}. Its folder also has {list(by_tag)}.")
        return by_tag[tag]
    _require_folder_of_checkpoints(root)
    latest = latest_tag(root)
    if latest is None and not by_tag:
        return None
    if latest is None:
        return _fall_back(root, None, list(by_tag.values()), problem_of, "no checkpoint is marked latest")
    problem = "it is missing"
    checkpoint = by_tag.pop(latest, None)
    if checkpoint is not None:
        problem = problem_of(checkpoint)
        if problem is None:
            return checkpoint
        # These aren't damaged, so falling back would throw away training that can still be had.
        if checkpoint.is_newer or not checkpoint.is_ours:
            raise ResumeError(
                f"{checkpoint.path} can't be loaded: {problem}. To go on from a checkpoint of DeepSpeed's alone, use "
                "engine.load_checkpoint, and then data.adopt, data.load_state_dict or data.restart."
            )
    trouble = f"the latest checkpoint, {latest}, can't be loaded: {problem}"
    return _fall_back(root, checkpoint, list(by_tag.values()), problem_of, trouble)


def _require_folder_of_checkpoints(root: Store) -> None:
    is_file = isinstance(root.location, Path) and root.location.is_file()
    if is_file or looks_like_checkpoint(root):
        parent, _, name = str(root.location).rpartition("/")
        raise ResumeError(f"{root.location} isn't a folder of checkpoints. Pass {parent or '.'!r}, with tag={name!r}.")


def _fall_back(
    root: Store,
    latest: Checkpoint | None,
    others: list[Checkpoint],
    problem_of: Callable[[Checkpoint], str | None],
    trouble: str,
) -> Checkpoint:
    """Return the best of the checkpoints other than the latest. `trouble` says why it isn't the latest."""
    abandoned = _not_ancestors(root, latest, others)
    problems = []
    for checkpoint in sorted(others, key=lambda checkpoint: (checkpoint.id in abandoned, -checkpoint.sequence)):
        problem = problem_of(checkpoint) if checkpoint.is_finite else "its weights aren't finite, so only tag= loads it"
        if problem is None:
            aside = " The latest doesn't descend from it." if checkpoint.id in abandoned else ""
            log.warning(
                "In %s %s. Falling back to the newest complete one, %s.%s",
                root.location,
                trouble,
                checkpoint.tag,
                aside,
            )
            return checkpoint
        log.warning("In %s, %s can't be loaded: %s.", root.location, checkpoint.tag, problem)
        problems.append(f"\n  {checkpoint.tag}: {problem}")
    raise ResumeError(
        f"In {root.location} {trouble}, and no other is complete. To start over, use another folder.{''.join(problems)}"
    )


def _not_ancestors(root: Store, latest: Checkpoint | None, others: list[Checkpoint]) -> set[str]:
    """Return the ids of the checkpoints that the latest doesn't descend from, even if a user chose it."""
    if latest is None or not latest.manifest:
        return abandoned_ids(root)
    if "ancestors" in latest.manifest:
        return {other.id for other in others} - {latest.id, *latest.manifest["ancestors"]}
    return {other.id for other in others if other.sequence > latest.sequence}


def latest_tag(root: Store) -> str | None:
    """Return the tag that a folder's `latest` names, which a user may have edited, or made a link to a checkpoint."""
    if root.child(LATEST).sizes(depth=1):
        target = root.link_target(LATEST)
        is_beside = target is not None and target.parent == Path(root.location).resolve()
        return target.name if target is not None and is_beside else LATEST
    text = (read_if_there(root, LATEST) or b"").decode("utf-8-sig", errors="replace")
    return text.strip() or None


def abandoned_ids(root: Store) -> set[str]:
    """Return the ids of the checkpoints that the latest doesn't descend from. They only order the fallbacks."""
    try:
        return set(map(str, json.loads(read_if_there(root, ABANDONED) or b"[]")))
    except (ValueError, TypeError):
        log.warning(
            "%s/%s is damaged, so checkpoints are tried in the order of saving alone.", root.location, ABANDONED
        )
        return set()
