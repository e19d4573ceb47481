"""Parse the paths and URLs that users give, and open the matching `Store`."""

import os
import re
import uuid
from pathlib import Path

import fsspec

from ..errors import DataError
from .local import LocalStore
from .remote import RemoteStore
from .store import StorageError, Store

Location = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+:.-]+?):(//?)(.*)", re.DOTALL)
# The package that has a scheme's driver.
_DRIVER_PACKAGES = {"s3": "s3fs", "s3a": "s3fs"}


def as_url(location: Location) -> str | None:
    """Return `location` as a normalized URL, or None if it is a path. Raise `DataError` if it holds credentials."""
    match = _URL.fullmatch(os.fspath(location))
    if match is None:
        return None
    scheme, slashes, rest = match.groups()
    # pathlib collapses "s3://" to "s3:/", so one slash also marks a URL if the scheme is known.
    if slashes == "/" and not _is_known(scheme):
        return None
    user, _, _ = rest.rpartition("@")
    if ":" in user or "?" in rest:
        raise DataError(
            f"a {scheme}:// URL here holds a password or a query, which would end up in logs and saved settings. "
            "Leave it out, and give credentials in the usual places: the environment, or the driver's own files."
        )
    if scheme == "file" and slashes == "/":
        rest = f"/{rest}"
    return f"{scheme}://{rest.rstrip('/')}"


def _is_known(scheme: str) -> bool:
    # `available_protocols` leaves out file systems that the program has registered itself.
    return scheme in fsspec.registry or scheme in fsspec.available_protocols()


def open_store(location: Location) -> Store:
    """Return the `Store` for a path or an fsspec URL, without accessing the folder.

    Raises:
        DataError: The URL's scheme is unknown, its driver isn't installed, or it holds credentials.
    """
    url = as_url(location)
    if url is None:
        return LocalStore(Path(location))
    scheme, _, rest = url.partition("://")
    if scheme == "file":
        return LocalStore(Path(rest))
    if not _is_known(scheme):
        raise DataError(
            f"{url} has the scheme {scheme!r}, which fsspec doesn't know. Use a path, or a URL such as s3://."
        )
    try:
        # Other processes write there too, so listings must not be cached.
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        remedy = f"Run `pip install {_DRIVER_PACKAGES[scheme]}`" if scheme in _DRIVER_PACKAGES else "Install it"
        raise DataError(f"{url} needs a driver that isn't installed ({error}). {remedy}.") from None
    return RemoteStore(fs, path.rstrip("/"), url)


def open_file_store(location: Location) -> tuple[Store, str]:
    """Return the `Store` of the folder that holds the file at `location`, and the file's name."""
    url = as_url(location)
    if url is None:
        return LocalStore(Path(location).parent), Path(location).name
    folder, _, name = url.rpartition("/")
    return open_store(folder), name


def identity(store: Store) -> str:
    """Return the canonical path or URL of `store`, which is the same however the folder was named."""
    location = store.location
    return str(location.resolve()) if isinstance(location, Path) else location


def check_writable(store: Store) -> None:
    """Raise `StorageError` unless a file can be written to `store`, read back and deleted."""
    name = f".probe-{uuid.uuid4().hex}"
    store.replace(name, name.encode())
    try:
        is_kept = store.read(name) == name.encode()
    except FileNotFoundError:
        is_kept = False
    store.delete([name])
    if not is_kept:
        raise StorageError(f"{store.location} did not return a test file as it was written. Use another folder.")
