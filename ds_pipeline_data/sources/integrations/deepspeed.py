"""Support for DeepSpeed's RepeatingLoader, which hides where a pass ends, and never calls `set_epoch`."""

from typing import Any

from ...errors import DataError
from .protocol import derives_from


def without_repeating(source: Any) -> Any:
    """Return the loader inside DeepSpeed's RepeatingLoader, or any other source unchanged.

    Raises `DataError` for a subclass or a namesake that iterates by its own code. Unwrapping it would skip that code,
    and reading it as an endless stream would end its epochs.
    """
    while _repeats_as_shipped(source):
        source = source.loader
    kind = type(source)
    if any(base.__name__ == "RepeatingLoader" for base in kind.__mro__) and hasattr(source, "loader"):
        raise DataError(
            f"the source is a {kind.__module__}.{kind.__qualname__}, which doesn't iterate by the code of DeepSpeed's "
            "RepeatingLoader and so may change the batches. Pass its .loader, which wrap repeats by itself, and do any "
            "work on a batch in prepare=."
        )
    return source


def _repeats_as_shipped(source: Any) -> bool:
    """Return True for DeepSpeed's RepeatingLoader, and for a subclass that doesn't override its iteration."""
    if not derives_from(source, "deepspeed", "RepeatingLoader"):
        return False
    kind = type(source)
    return all(method.__module__.startswith("deepspeed.") for method in (kind.__iter__, kind.__next__))
