"""The first release of the package, from this repository's history, to measure against in the same run."""

import importlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path
from types import ModuleType

COMMIT = "29c6cda"
_NAME = "ds_pipeline_data_released"


def unpack(folder: str) -> bool:
    """Put it into `folder`, under another name. Returns False, and says so, if the history isn't at hand."""
    return _extract(folder, f"--prefix={_NAME}/", f"{COMMIT}:ds_pipeline_data")


def unpack_whole(folder: str) -> bool:
    """The same for the package under its own name, with its configs, to run in other processes."""
    return _extract(folder, COMMIT, "ds_pipeline_data", "configs")


def _extract(folder: str, *arguments: str) -> bool:
    command = ["git", "archive", *arguments]
    try:
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        print(f"(git doesn't find commit {COMMIT}, which is left out)")
        return False
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return True


def imported_from(folder: str) -> ModuleType:
    """The package that `unpack` has put into `folder`."""
    sys.path.append(folder)
    return importlib.import_module(_NAME)
