"""Support for DeepSpeed's RepeatingLoader, which hides where a pass ends, and never calls `set_epoch`."""

import inspect
from typing import Any

from ...errors import DataError
from .protocol import derives_from

# A length changes no batch. The two attributes are RepeatingLoader's own, and their values may be callable.
_HARMLESS = ("__len__", "loader", "data_iter")


def without_repeating(source: Any) -> Any:
    """Return the loader inside DeepSpeed's RepeatingLoader, or any other source unchanged.

    Raises `DataError` for a subclass or a namesake that has code of its own. Unwrapping it would skip that code,
    and reading it as an endless stream would end its epochs.
    """
    while _repeats_as_shipped(source):
        source = source.loader
    kind = type(source)
    if any(base.__name__ == "RepeatingLoader" for base in kind.__mro__) and hasattr(source, "loader"):
        raise DataError(
            f"the source is a {kind.__module__}.{kind.__qualname__}, which has code that DeepSpeed's RepeatingLoader "
            "lacks, and so may change the batches. Pass its .loader, which wrap repeats by itself. Do any work on a "
            "batch in prepare=, and put any set_epoch on the dataset or the sampler."
        )
    return source


def _repeats_as_shipped(source: Any) -> bool:
    """Return True for DeepSpeed's RepeatingLoader, and for a subclass whose only method of its own is `__len__`."""
    if not derives_from(source, "deepspeed", "RepeatingLoader"):
        return False
    # Found among the bases, since this package doesn't import DeepSpeed. A subclass may have the same name.
    shipped = next(base for base in reversed(type(source).__mro__) if base.__module__.startswith("deepspeed."))
    members = {name: inspect.getattr_static(source, name, None) for name in dir(source)}
    return all(
        member is inspect.getattr_static(shipped, name, None)
        for name, member in members.items()
        if name not in _HARMLESS and (callable(member) or hasattr(member, "__get__"))
    )
