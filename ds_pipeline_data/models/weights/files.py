"""A pretrained model's weight files, in a folder or on the hub, from which each is downloaded only if needed."""

import errno
import json
from functools import partial
from pathlib import Path

from ...errors import DataError, in_one_line
from .hub_headers import HubTensorFile
from .tensor_files import TensorFile, open_tensor_file

# A model has one of these: its only file, or the index of its shards. transformers prefers them in this order too.
_FIRST_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class _UnreachableError(DataError):
    """A file isn't in this host's cache, and the hub can't be asked whether there is one."""


class WeightFiles:
    """The weight files of a folder or a hub name. The index of the shards, or the only file, is fetched at once.

    Args:
        name: The folder or the hub name.
        headers_only: Whether the tensors' values won't be needed. A file that the cache lacks then stays on the hub,
            unless its header can't be read there.

    Attributes:
        name: The folder or the hub name.
        file_of: For each stored tensor's name, the name of its file.
        total_bytes: The size of all tensors, if an index of shards gives it.
        revision: The hub's commit that all files come from, even if there is a newer one by then. None for a folder.

    Raises:
        DataError: If there are no such weights or they can't be fetched, with the cause.
    """

    def __init__(self, name: str, *, headers_only: bool = False) -> None:
        self.name = name
        self.revision: str | None = None
        self.total_bytes: int | None = None
        self._is_folder = Path(name).is_dir()
        self._stays_on_hub = headers_only and not self._is_folder
        self._opened: dict[str, TensorFile] = {}
        self.file_of = self._list_tensors()

    def path(self, file_name: str) -> Path:
        """Return the local path of one of the files in `file_of`, downloading it if need be."""
        path = self._fetch(file_name)
        if path is None:
            raise DataError(
                f"{self.name} has no complete set of weights: its index lists {file_name}, which isn't there. Copy or "
                "save the model again."
            )
        return path

    def open(self, file_name: str) -> TensorFile:
        """Open one of the files in `file_of`, and read its header."""
        if file_name not in self._opened:
            self._opened[file_name] = self._open_on_hub(file_name) or self._open_whole(file_name)
        return self._opened[file_name]

    def _list_tensors(self) -> dict[str, str]:
        unreachable = None
        for file_name in _FIRST_FILES:
            try:
                file_of = self._listed_by(file_name)
            except _UnreachableError as error:
                # The cache may still hold another.
                unreachable = unreachable or error
                continue
            if file_of is not None:
                return file_of
        raise unreachable or DataError(
            f"{self.name} has no weights: none of {', '.join(_FIRST_FILES)}. Name a whole model, as save_pretrained "
            "writes it."
        )

    def _listed_by(self, file_name: str) -> dict[str, str] | None:
        """Return `file_of` as an index or the only file gives it, or None if the model has no such file."""
        if file_name.endswith(".json"):
            index = self._fetch(file_name)
            if index is None:
                return None
            file_of, self.total_bytes = _read_index(index)
            return file_of
        file = self._open_on_hub(file_name)
        if file is None:
            path = self._fetch(file_name)
            if path is None:
                return None
            file = open_tensor_file(path)
        self._opened[file_name] = file
        return dict.fromkeys(file.contents, file_name)

    def _open_whole(self, file_name: str) -> TensorFile:
        return open_tensor_file(self.path(file_name))

    def _open_on_hub(self, file_name: str) -> TensorFile | None:
        """Open a file without downloading it. Return None if it is to be fetched instead."""
        if not self._stays_on_hub:
            return None
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        try:
            facts = get_hf_file_metadata(hf_hub_url(self.name, file_name, revision=self.revision))
            is_cached = isinstance(try_to_load_from_cache(self.name, file_name, revision=facts.commit_hash), str)
            if is_cached or facts.size is None or facts.commit_hash is None:
                return None
            download = partial(self._open_whole, file_name)
            file = HubTensorFile(self.name, file_name, facts.commit_hash, facts.size, download)
        except Exception:
            # Fetching it either works, or fails with the cause that a launch would give.
            return None
        self.revision = facts.commit_hash
        return file

    def _fetch(self, file_name: str) -> Path | None:
        """Return a file's local path, or None if the model has no such file. The first file fixes `revision`."""
        path = fetch_file(self.name, file_name, self.revision)
        if path is not None and self.revision is None and not self._is_folder:
            # The cache keeps each commit's files in a folder of its name.
            self.revision = path.parent.name
        return path


def fetch_file(name: str, file_name: str, revision: str | None = None) -> Path | None:
    """Return the local path of a file of a folder or a hub name; None if there is none. Raises `DataError`."""
    if Path(name).is_dir():
        path = Path(name, file_name)
        return path if path.is_file() else None
    # Not through transformers, which turns every cause into the same `OSError`.
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file_name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _download_error(name, file_name, error) from None


def _download_error(name: str, file_name: str, error: Exception) -> DataError:
    """Return an error with the cause and the remedy for what huggingface_hub has raised."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return DataError(
            f"{name} is gated, and this host has no token that may read it. Ask for access on its hub page, and set "
            "HF_TOKEN on every host."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return DataError(
            f"{name} is no folder on this host, and the hub has no such repository, or keeps it private. Check the "
            "name; for a private one, set HF_TOKEN on every host."
        )
    if isinstance(error, errors.HFValidationError):
        return DataError(f"{name} is no folder on this host, and can't be a hub name. Every host needs the folder.")
    cache = constants.HF_HUB_CACHE
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = error.__cause__ or error
        why = f"the hub doesn't give it ({in_one_line(cause)})"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            why = "HF_HUB_OFFLINE is set"
        return _UnreachableError(
            f"{file_name} of {name} isn't in this host's cache, {cache}, and {why}. Let every host reach the hub, or "
            f"run `hf download {name}` with a cache that all hosts share."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DataError(
            f"the disk is full: {file_name} of {name} doesn't fit into {cache} ({error.strerror}). Free some space, or "
            "set HF_HUB_CACHE to another folder."
        )
    return DataError(
        f"{file_name} of {name} could not be downloaded into {cache} ({in_one_line(error)}). Check that folder and "
        "the network, and start again: files that are complete are kept."
    )


def _read_index(path: Path) -> tuple[dict[str, str], int | None]:
    """Return each tensor's file, and the size of all if it is given."""
    try:
        index = json.loads(path.read_text())
        total = (index.get("metadata") or {}).get("total_size")
        return dict(index["weight_map"]), None if total is None else int(total)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} can't be read ({in_one_line(error)}). Download or save it again.") from None
