"""The two files that describe a folder of the cache, and checking the folder against them.

`report.json` has what the folder's builder returned, and the sizes of its files. `checksums.json` has the checksum of
the report, each other file's block checksums and modification time, and a checksum of all that. A folder without it is
checked by its sizes alone.
"""

import dataclasses
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage.checksums import checksum
from ...storage.local import sync
from .block_sums import BlockSums
from .block_verifier import DAMAGE_MARK, BlockVerifier, CacheDamageError

REPORT = "report.json"
CHECKSUMS = "checksums.json"
# Files up to this size are verified whole at each opening.
_SMALL_FILE_BYTES = 2**18


@dataclass(frozen=True)
class Checksums:
    """The content of `checksums.json`.

    Attributes:
        report: The checksum of `report.json`.
        files: What each other file must hold, by its name.
        mtimes: Each of those files' modification time, in nanoseconds, when it was last known to be valid.
    """

    report: str
    files: dict[str, BlockSums]
    mtimes: dict[str, int]


@dataclass(frozen=True)
class FolderState:
    """A folder in which no damage was found.

    Attributes:
        result: What its builder returned.
        checksums: None if it has none.
        suspects: Each file that was written to or marked since it was last known to be valid, and its present time.
    """

    result: Any
    checksums: Checksums | None
    suspects: dict[str, int]


def write_report(folder: Path, result: object) -> str:
    """Write the report of a folder whose other files are complete. Returns its checksum."""
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    report = json.dumps({"result": result, "sizes": sizes}).encode()
    (folder / REPORT).write_bytes(report)
    return checksum(report)


def write_checksums(folder: Path, checksums: Checksums) -> None:
    """Write or replace `checksums.json` in one step. Another host may be doing the same."""
    content = dataclasses.asdict(checksums)
    staging = folder / f".{CHECKSUMS}.{uuid.uuid4().hex}.partial"
    try:
        staging.write_text(json.dumps({"checksum": _checksum_of_json(content), "content": content}))
        sync(staging)
        staging.replace(folder / CHECKSUMS)
    finally:
        staging.unlink(missing_ok=True)


def read_checksums(folder: Path) -> Checksums | None:
    """A folder's checksums, or None if it has none. Raises `CacheDamageError` if they are damaged themselves."""
    path = folder / CHECKSUMS
    try:
        stored = json.loads(path.read_bytes())
        content = stored["content"]
        is_valid = stored["checksum"] == _checksum_of_json(content)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CacheDamageError(f"{path} can't be read ({error})") from None
    if not is_valid:
        raise CacheDamageError(f"{path} fails its checksum")
    files = {name: BlockSums(**sums) for name, sums in content["files"].items()}
    return Checksums(content["report"], files, content["mtimes"])


def _checksum_of_json(content: object) -> str:
    return checksum(json.dumps(content).encode())


def inspect_folder(folder: Path) -> FolderState:
    """Check all that is cheap to check: the records, every size, and the small files. Raises `CacheDamageError`."""
    checksums = read_checksums(folder)
    try:
        report_bytes = (folder / REPORT).read_bytes()
        report = json.loads(report_bytes)
        result = report["result"]
        sizes = dict(report["sizes"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CacheDamageError(f"{folder / REPORT} can't be read ({error})") from None
    if checksums is not None and checksum(report_bytes) != checksums.report:
        raise CacheDamageError(f"{folder / REPORT} fails its checksum")
    mtimes = {name: _mtime_if_size_is_right(folder / name, size) for name, size in sizes.items()}
    if checksums is None:
        return FolderState(result, None, {})

    is_marked = (folder / DAMAGE_MARK).exists()
    suspects = {}
    for name, sums in checksums.files.items():
        if sums.size <= _SMALL_FILE_BYTES:
            verify_file(folder / name, sums)
        if is_marked or mtimes[name] != checksums.mtimes[name]:
            suspects[name] = mtimes[name]
    return FolderState(result, checksums, suspects)


def _mtime_if_size_is_right(path: Path, size: object) -> int:
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise CacheDamageError(f"{path} can't be found ({error})") from None
    if status.st_size != size:
        raise CacheDamageError(f"{path} has {status.st_size} bytes, not {size}")
    return status.st_mtime_ns


def verify_file(path: Path, sums: BlockSums) -> None:
    """Read a file through. Raises `CacheDamageError` unless it holds what it must."""
    BlockVerifier(path, sums, marks_damage=False).verify_whole()
