"""Importing the libraries that only adapters need."""

import importlib
from typing import Any

from ...errors import DataError

_EXTRA_OF = {"peft": "lora", "bitsandbytes": "qlora"}


def import_extra(library: str, needed_for: str) -> Any:
    """Import an optional library, or raise a `DataError` that says how to install it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise DataError(
            f"{needed_for} needs {library}, which can't be imported ({error}). Run `pip install {library}`, or "
            f"install the extra ds_pipeline_data[{_EXTRA_OF[library]}]."
        ) from None
