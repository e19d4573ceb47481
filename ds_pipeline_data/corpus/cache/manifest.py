"""The manifest of a cache folder, and checking the folder against it."""

import dataclasses
import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import CacheDamageError
from ...storage.checksums import checksum
from ...storage.local import sync
from .block_sums import BlockSums
from .block_verifier import DAMAGE_MARK

MANIFEST = "manifest.json"
# Files up to this size are verified whole at each opening.
_SMALL_FILE_BYTES = 2**18


@dataclass(frozen=True)
class Manifest:
    """The content of a folder's `manifest.json`, which is stored with a checksum of its own.

    Attributes:
        result: What the folder's builder returned.
        files: The size and checksums of each other file, by its name.
        mtimes: Each of those files' modification time, in nanoseconds, when it was last known to be valid.
    """

    result: Any
    files: dict[str, BlockSums]
    mtimes: dict[str, int]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write or replace a folder's manifest in one step. Another host may be doing the same."""
    content = json.dumps(dataclasses.asdict(manifest))
    partial = folder / f".{MANIFEST}.{uuid.uuid4().hex}.partial"
    try:
        partial.write_text(f'{{"checksum": "{checksum(content.encode())}", "content": {content}}}')
        partial.replace(folder / MANIFEST)
    finally:
        partial.unlink(missing_ok=True)


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        stored = json.loads(path.read_bytes())
        content = stored["content"]
        is_valid = stored["checksum"] == checksum(json.dumps(content).encode())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CacheDamageError(f"{path} can't be read ({error})") from None
    if not is_valid:
        raise CacheDamageError(f"{path} fails its checksum")
    files = {name: BlockSums(**sums) for name, sums in content["files"].items()}
    return Manifest(content["result"], files, content["mtimes"])


def sync_large_files(folder: Path, manifest: Manifest) -> None:
    """Flush a new folder's large files to the disk, with its manifest.

    If a power cut loses a small file, the next opening notices and builds the folder again. In a large file the loss
    would be found only in the middle of a run, and building it again takes long.
    """
    large = [name for name, sums in manifest.files.items() if sums.size > _SMALL_FILE_BYTES]
    if large:
        for name in (*large, MANIFEST):
            sync(folder / name)


def inspect_folder(folder: Path) -> tuple[Manifest, dict[str, int]]:
    """Check all that is cheap to check in a folder: its manifest, every file's size, and the small files' content.

    Returns:
        The manifest; and the present modification time of each suspect file, by its name. A file is suspect if it has
        been written to, or its folder marked as damaged, since it was last known to be valid.

    Raises:
        CacheDamageError: If one of the checks fails.
    """
    manifest = _read_manifest(folder)
    is_marked = (folder / DAMAGE_MARK).exists()
    suspects = {}
    for name, sums in manifest.files.items():
        mtime = check_file(folder / name, sums, read=sums.size <= _SMALL_FILE_BYTES)
        if is_marked or mtime != manifest.mtimes[name]:
            suspects[name] = mtime
    return manifest, suspects


def check_file(path: Path, sums: BlockSums, *, read: bool) -> int:
    """Return a file's modification time. Raise `CacheDamageError` for a wrong size, or with `read` a wrong block."""
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size != sums.size:
                raise CacheDamageError(f"{path} has {status.st_size:,} bytes, not {sums.size:,}")
            for block in range(sums.blocks if read else 0):
                problem = sums.problem_in(file.fileno(), block)
                if problem is not None:
                    raise CacheDamageError(f"{path} {problem}")
    except OSError as error:
        raise CacheDamageError(f"{path} can't be opened ({error.strerror})") from None
    return status.st_mtime_ns
