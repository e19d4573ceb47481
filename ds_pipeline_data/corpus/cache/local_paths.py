"""Refusing a URL where files are to be written that will be memory-mapped."""

import os
from pathlib import Path

from ...errors import DataError
from ...storage.locations import as_url


def local_path(location: str | os.PathLike[str], setting: str) -> Path:
    """Return the path that a location names, be it a path or a `file://` URL.

    Args:
        location: What the user gave.
        setting: What to call it in the message.

    Raises:
        DataError: If it is any other URL.
    """
    url = as_url(location)
    if url is None:
        return Path(location)
    scheme, _, rest = url.partition("://")
    if scheme == "file":
        return Path(rest)
    raise DataError(
        f"{setting} is {url}, but token files are memory-mapped, which a URL can't be. "
        "Give a path on a local disk or a mounted file system."
    )
