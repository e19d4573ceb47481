"""All that one rank changes in a folder of checkpoints. A kill at any instant leaves the old checkpoint or the new.

No folder is ever renamed, since object storage can't. A checkpoint is written in place, after a file that marks it
as unfinished, and counts once its manifest has arrived. Removing one takes the same steps backwards. One that
replaces another of its tag is written beside it, and is copied to its place after it has come to count.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..log import log
from ..storage.locations import identity
from ..storage.store import StorageError, Store
from .files import compact_json
from .folder import (
    Checkpoint,
    abandoned_ids,
    checkpoints_in,
    latest_tag,
    looks_like_checkpoint,
    read_if_there,
    tag_of,
)
from .lineage import Lineage, SeenCheckpoint, has_our_name
from .manifest import Manifest
from .names import ABANDONED, INCOMING, LATEST, MANIFEST, OURS, REPLACED, STAGING, UNFINISHED

_EXECUTABLE = 0o111
# The names of the mark and the manifest on a file system, until they are whole.
_PARTIAL_FILES = [f"{OURS}/.unfinished.json.partial", f"{OURS}/.manifest.json.partial"]


class Place(NamedTuple):
    """Where a new checkpoint is written."""

    tag: str
    # The tag, unless another checkpoint has that folder.
    folder_name: str
    sequence: int


def check_tag(tag: str) -> None:
    """Raise `DataError` unless `tag` is a plain folder name that can't be taken for one of the special ones."""
    if not tag or tag != tag.strip() or tag.startswith(".") or "/" in tag or tag == LATEST:
        raise DataError(f"tag={tag!r} can't name a checkpoint. Use a plain folder name other than 'latest'.")


def prepare(root: Store, tag: str, named_by_us: bool, lineage: Lineage) -> Place:
    """Finish what an interrupted save left, and mark the folder that the ranks are to write to.

    Raises:
        DataError: If something other than a checkpoint has the name `tag`, or `latest` is a folder.
    """
    seen = lineage.seen_in(identity(root))
    latest = latest_tag(root)
    # The user or another job may have changed a checkpoint since it was seen. These are the ones that matter now.
    for name in [name for name in seen if name in (latest, tag) or name.startswith(f"{tag}-")]:
        del seen[name]
    _clear_up(root, seen)
    if latest == LATEST and root.link_target(LATEST) is None:
        raise DataError(f"{root.location}/{LATEST} is a folder, where a file must name the latest tag. Rename it.")
    by_tag = {checkpoint.tag: checkpoint for checkpoint in checkpoints_in(root, seen)}
    sequences = [found.sequence for found in seen.values()] + [found.sequence for found in by_tag.values()]
    if named_by_us:
        tag = _name_of_our_own(root, tag, by_tag, lineage)
    if tag not in by_tag and _exists(root, tag):
        raise DataError(
            f"{root.location}/{tag} exists and isn't a checkpoint, so saving would destroy it. Use another tag."
        )
    folder_name = f"{INCOMING}{tag}" if tag in by_tag else tag
    _mark_unfinished(root, folder_name, None)
    for name, checkpoint in by_tag.items():
        if checkpoint.manifest and name != tag:
            seen[name] = SeenCheckpoint(checkpoint.id, checkpoint.sequence)
    return Place(tag, folder_name, 1 + max(sequences, default=0))


def _name_of_our_own(root: Store, wanted: str, by_tag: dict[str, Checkpoint], lineage: Lineage) -> str:
    """Return `wanted`, with a number after it if something other than the run's own checkpoint has that name."""
    tag = wanted
    number = 1
    while _is_taken(root, tag, by_tag.get(tag), lineage):
        number += 1
        tag = f"{wanted}-{number}"
    if tag != wanted:
        log.warning("%s/%s isn't this run's to replace, so this checkpoint is named %s.", root.location, wanted, tag)
    return tag


def _is_taken(root: Store, tag: str, checkpoint: Checkpoint | None, lineage: Lineage) -> bool:
    if checkpoint is None:
        # The user's files stay when a checkpoint is deleted.
        return _exists(root, tag)
    if not checkpoint.manifest:
        # One of ours with a damaged manifest is of no use to anybody.
        return not checkpoint.is_ours
    return not (has_our_name(checkpoint) and lineage.owns(checkpoint, identity(root)))


def _exists(root: Store, name: str) -> bool:
    return root.stamp(name) is not None or bool(root.child(name).sizes())


def commit(root: Store, place: Place, manifest: Manifest, lineage: Lineage, *, move_latest: bool) -> None:
    """Make a checkpoint count, once all ranks have written their files. Only then does `latest` move."""
    folder = root.child(place.folder_name)
    folder.sync(OURS)
    folder.sync()
    root.sync()
    folder.replace(MANIFEST, manifest.to_bytes())
    if manifest.finite:
        lineage.extend(manifest.id)
    if move_latest:
        _note_abandoned(root, lineage)
        root.replace(LATEST, place.tag.encode())


def tidy(root: Store, lineage: Lineage, keep: int | None, scripts: dict[str, bytes]) -> None:
    """After a commit, put the checkpoint in its place, add DeepSpeed's scripts, and delete all but `keep`."""
    seen = lineage.seen_in(identity(root))
    _clear_up(root, seen)
    _add_scripts(root, scripts)
    if keep is None:
        return
    checkpoints = checkpoints_in(root)
    linked = [root.link_target(checkpoint.tag) for checkpoint in checkpoints]
    in_use = {latest_tag(root)} | {target.name for target in linked if target is not None}
    for checkpoint in lineage.surplus(checkpoints, identity(root), keep):
        # One that is a link has been moved elsewhere by the user.
        if checkpoint.tag not in in_use and root.link_target(checkpoint.tag) is None:
            seen.pop(checkpoint.tag, None)
            _remove(root, checkpoint.tag)
            # A copy has the same id, and stays an ancestor.
            if sum(other.id == checkpoint.id for other in checkpoints) == 1:
                lineage.forget([checkpoint.id])
    abandoned = abandoned_ids(root)
    if abandoned:
        _store_abandoned(root, abandoned & _ids_in(root, lineage))


def _clear_up(root: Store, seen: dict[str, SeenCheckpoint]) -> None:
    """Finish or undo whatever was begun in a folder. Call it only while no rank is writing there.

    The checkpoints in `seen` are known to be finished. Those that are gone, or are being replaced, are taken out of it.
    """
    folders = root.folders()
    replaced = {tag_of(name) for name in folders if name != tag_of(name)}
    for name in seen.keys() - (set(folders) - replaced):
        del seen[name]
    for name in folders:
        if name == STAGING and isinstance(root.location, Path):
            shutil.rmtree(Path(root.location, name), ignore_errors=True)
        elif name not in seen and root.link_target(name) is None:
            _clear_unfinished(root, name)
    for name in root.folders():
        if name.startswith(REPLACED) and looks_like_checkpoint(root.child(tag_of(name))):
            _remove(root, name)
        elif name.startswith((INCOMING, REPLACED)):
            _move_into_place(root, name)


def _clear_unfinished(root: Store, name: str) -> None:
    folder = root.child(name)
    mark = read_if_there(folder, UNFINISHED)
    if mark is None:
        # A kill can come between making our folder and the mark's arrival in it, or between deleting the two.
        # It can leave the folder bare too, and then only the name shows that it is ours.
        is_ours = folder.folders() == [OURS] or (name.startswith(INCOMING) and not folder.folders())
        if is_ours and set(folder.sizes(depth=2)) <= set(_PARTIAL_FILES):
            _delete_files(root, name, [])
        return
    if Checkpoint.at(folder.location).manifest:
        folder.delete([UNFINISHED])
        return
    try:
        marked = json.loads(mark)
    except ValueError:
        log.warning("%s is unfinished, and its mark is damaged. Delete it by hand.", folder.location)
        return
    # Under another name it is the user's copy.
    if marked["folder"] == name:
        files = list(folder.sizes()) if marked["files"] is None else marked["files"]
        _delete_files(root, name, files)


def _mark_unfinished(root: Store, name: str, files: list[str] | None) -> None:
    """Mark a folder as unfinished, with the `files` to delete if it stays so, or None for all of them."""
    root.child(name).replace(UNFINISHED, compact_json({"folder": name, "files": files}))


def _delete_files(root: Store, name: str, files: list[str]) -> None:
    """Delete a checkpoint's files: the manifest first, so that it stops counting, and the mark last."""
    others = [file for file in files if file not in (MANIFEST, UNFINISHED) and ".." not in Path(file).parts]
    for group in ([MANIFEST], others + _PARTIAL_FILES, [UNFINISHED]):
        root.delete([f"{name}/{file}" for file in group])


def _remove(root: Store, name: str) -> None:
    """Delete a checkpoint. Files that the user has put into its folder stay."""
    if root.link_target(name) is not None:
        root.delete([name])
        return
    folder = root.child(name)
    manifest = Checkpoint.at(folder.location).manifest
    files = list(manifest.get("files", ())) or [file for file in folder.sizes() if _could_be_saved(file)]
    if files:
        _mark_unfinished(root, name, files)
        _delete_files(root, name, files)


def _could_be_saved(file: str) -> bool:
    """Return True if a file in a checkpoint's folder has one of the library's names, or of DeepSpeed's."""
    return file.startswith(f"{OURS}/") or file.endswith("_states.pt")


def _move_into_place(root: Store, name: str) -> None:
    """Copy a checkpoint to the folder of its tag. It counts where it is until the copy does."""
    manifest = read_if_there(root.child(name), MANIFEST)
    checkpoint = Checkpoint.at(root.child(name).location)
    if manifest is not None and checkpoint.incompleteness() is None:
        tag = checkpoint.tag
        files = list(checkpoint.manifest["files"])
        _remove(root, tag)
        _mark_unfinished(root, tag, files)
        for file in files:
            root.copy(f"{name}/{file}", f"{tag}/{file}")
        root.sync(f"{tag}/{OURS}")
        root.sync(tag)
        root.sync()
        root.child(tag).replace(MANIFEST, manifest)
        root.child(tag).delete([UNFINISHED])
    _remove(root, name)


def _note_abandoned(root: Store, lineage: Lineage) -> None:
    """Store which checkpoints the new one doesn't descend from, for when its own manifest is damaged."""
    _store_abandoned(root, _ids_in(root, lineage) - set(lineage.ancestors))


def _ids_in(root: Store, lineage: Lineage) -> set[str]:
    seen = lineage.seen_in(identity(root))
    new_ids = {checkpoint.id for checkpoint in checkpoints_in(root, seen) if checkpoint.manifest}
    return new_ids | {checkpoint.id for checkpoint in seen.values()}


def _store_abandoned(root: Store, ids: set[str]) -> None:
    if ids:
        root.replace(ABANDONED, compact_json(sorted(ids)))
    else:
        root.delete([ABANDONED])


def _add_scripts(root: Store, scripts: dict[str, bytes]) -> None:
    """Write DeepSpeed's recovery scripts beside the checkpoints, where DeepSpeed keeps them."""
    for name, text in scripts.items():
        if read_if_there(root, name) == text:
            continue
        root.replace(name, text)
        if isinstance(root.location, Path):
            # Some mounts have no modes.
            with contextlib.suppress(OSError):
                os.chmod(root.location / name, (root.location / name).stat().st_mode | _EXECUTABLE)


def discard(root: Store) -> None:
    """Delete what a failed save has written. What can't be deleted now is deleted before the next save."""
    with contextlib.suppress(StorageError):
        _clear_up(root, {})
