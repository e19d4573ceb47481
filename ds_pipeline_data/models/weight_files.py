"""A pretrained model's safetensors files, in a folder or on the hub, from which each is downloaded only if needed."""

import errno
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..errors import DataError

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class _UnreachableError(DataError):
    """A file isn't in this host's cache, and the hub can't be asked whether there is one."""


class WeightFiles:
    """The files of a folder or a hub name. Making one fetches the index of the shards, or else the only file.

    Attributes:
        name: The folder or the hub name.
        file_of: For each stored tensor's name, the name of its file.
        revision: The hub's commit that all files come from, even if there is a newer one by then. None for a folder.

    Raises:
        DataError: If there are no such weights or they can't be fetched, with the cause.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.revision: str | None = None
        self._is_folder = Path(name).is_dir()
        first = self._single_file_or_index()
        if not self._is_folder:
            # The cache keeps each commit's files in a folder of its name.
            self.revision = first.parent.name
        if first.name == _SINGLE_FILE:
            self.file_of = dict.fromkeys(stored_shapes(first), _SINGLE_FILE)
        else:
            self.file_of = _read_index(first)

    def path(self, file_name: str) -> Path:
        """One of the files in `file_of`, downloaded if need be."""
        path = self._fetch(file_name)
        if path is None:
            raise DataError(
                f"{self.name} has no complete set of safetensors weights: its index lists {file_name}, which isn't "
                "there. Copy or save the model again."
            )
        return path

    def _single_file_or_index(self) -> Path:
        unreachable = None
        for file_name in (_SINGLE_FILE, _INDEX):
            try:
                path = self._fetch(file_name)
            except _UnreachableError as error:
                # The cache may still hold the other.
                unreachable = error
                continue
            if path is not None:
                return path
        raise unreachable or DataError(
            f"{self.name} has no complete set of safetensors weights, which is what lets each rank read only its own "
            "layers. Load it with transformers once, and save_pretrained it to a folder."
        )

    def _fetch(self, file_name: str) -> Path | None:
        """None if the model has no such file."""
        return fetch_file(self.name, file_name, self.revision)


def fetch_file(name: str, file_name: str, revision: str | None = None) -> Path | None:
    """One file of a folder or a hub name; None if there is none. Any other failure is a `DataError` with its cause."""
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
    """The cause and the remedy for what huggingface_hub has raised."""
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
        why = f"the hub doesn't give it ({_in_one_line(cause)})"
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
        f"{file_name} of {name} could not be downloaded into {cache} ({_in_one_line(error)}). Check that folder and "
        "the network, and start again: files that are complete are kept."
    )


def _in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _read_index(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_text())["weight_map"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} can't be read ({_in_one_line(error)}). Download or save it again.") from None


def stored_shapes(path: Path) -> dict[str, list[int]]:
    """The shape of each tensor in a safetensors file. Only its header is read."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}
    except SafetensorError as error:
        raise DataError(f"{path} can't be read ({error}). If it was cut short, download it again.") from None
