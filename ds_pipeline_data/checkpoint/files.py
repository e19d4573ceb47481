"""Reading a checkpoint's files, each only once it has matched the manifest."""

import errno
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ..errors import ResumeError
from ..storage.checksums import read_checksum
from ..storage.store import StorageError, Store

# These come of the program that loads, and an older checkpoint would meet them too.
_NOT_DAMAGE = (ImportError, AttributeError, MemoryError)


class DamageError(ResumeError):
    """A file isn't what was saved. The text is a clause, such as "it is damaged: ...", for `Checkpoint.problem`."""


class CheckpointFiles:
    """The files of the checkpoint in `store`. Those in object storage are downloaded, and deleted again by `close`.

    Its methods raise `DamageError` for a file that is missing or differs from the manifest, and `StorageError` if
    the storage doesn't answer.

    Attributes:
        verified: The names of the files that have been found valid so far.
    """

    def __init__(self, store: Store, manifest: Mapping[str, Any]) -> None:
        self.verified: set[str] = set()
        self._store = store
        self._sizes: dict[str, int] = manifest["files"]
        self._checksums: dict[str, str] = manifest.get("checksums", {})
        self._downloads: tempfile.TemporaryDirectory[str] | None = None
        self._downloaded: set[str] = set()

    @property
    def names(self) -> list[str]:
        """The names of all files but the manifest."""
        return sorted(self._sizes)

    def verify(self, name: str) -> None:
        """Read a file through, unless that has been done, or the manifest has no checksum for it."""
        if name not in self._sizes:
            raise DamageError(f"it is damaged: its manifest doesn't list {name}")
        if name not in self.verified and self._checksums:
            self._read(name, None)
        self.verified.add(name)

    def verify_all(self, names: list[str]) -> None:
        """Verify each of these files."""
        for name in names:
            self.verify(name)

    def path(self, name: str) -> Path:
        """Return the path of a verified copy of a file on this machine."""
        if isinstance(self._store.location, Path):
            self.verify(name)
            return self._store.location / name
        path = self._download_folder() / name
        if name not in self._downloaded:
            if name not in self._sizes or ".." in Path(name).parts or Path(name).is_absolute():
                raise DamageError(f"it is damaged: its manifest doesn't list {name}")
            self._read(name, path)
            self._downloaded.add(name)
            self.verified.add(name)
        return path

    def folder(self) -> Path:
        """Return a local folder with the whole checkpoint. Files that are on disk already aren't verified."""
        if isinstance(self._store.location, Path):
            return self._store.location
        for name in self.names:
            self.path(name)
        return self._download_folder()

    def read_json(self, name: str) -> Any:
        """Return the parsed content of one of the JSON files."""
        path = self.path(name)
        try:
            return json.loads(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise DamageError(f"it is incomplete: {name} is missing") from None
        except ValueError as error:
            raise unreadable(path, error) from None

    def close(self) -> None:
        """Delete the downloads. Tensors that are mapped from them stay valid."""
        if self._downloads is not None:
            self._downloads.cleanup()
        self._downloads = None
        self._downloaded = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _download_folder(self) -> Path:
        if self._downloads is None:
            self._downloads = tempfile.TemporaryDirectory(prefix="ds_pipeline_data-")
        return Path(self._downloads.name, "checkpoint")

    def _read(self, name: str, copy_to: Path | None) -> None:
        try:
            found = read_checksum(self._store, name, copy_to)
        except FileNotFoundError:
            raise DamageError(f"it is incomplete: {name} is missing") from None
        except StorageError as error:
            is_on_disk = isinstance(self._store.location, Path)
            if is_on_disk and isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.EIO:
                raise DamageError(f"it is damaged: the disk can't read {name}") from None
            raise
        if found.size != self._sizes[name]:
            raise DamageError(f"it is incomplete: {name} has {found.size:,} bytes, not {self._sizes[name]:,}")
        if self._checksums and found.checksum != self._checksums[name]:
            raise DamageError(f"it is damaged: {name} doesn't have the checksum that it was saved with")


def compact_json(value: Any) -> bytes:
    """Return `value` as JSON without spaces, as all of a checkpoint's JSON files have it."""
    return json.dumps(value, separators=(",", ":")).encode()


def unreadable(path: Path, cause: Exception) -> ResumeError:
    """Return the error for a file that can't be parsed, which is how damage shows where there are no checksums."""
    if isinstance(cause, _NOT_DAMAGE):
        return ResumeError(f"{path} can't be read ({cause!r}). Load it with the code and the memory that saved it.")
    return DamageError(f"it is damaged: {path.name} can't be read ({cause})")
