"""The patterns of `model.freeze`."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from ..errors import DataError


def matching_names(patterns: Sequence[str], names: Sequence[str], alias: Callable[[str], str] = str) -> set[str]:
    """Return the names that match any pattern. Raise `DataError` for a pattern that matches none.

    A pattern has a shell's wildcards, and matches any run of a name's whole parts. So "layers.1" matches
    "model.layers.1.mlp.weight", and nothing of layer 10. A name also matches if its `alias` does.
    """
    if isinstance(patterns, str):
        raise DataError(f"model.freeze is {patterns!r}. Give a list of patterns, such as [{patterns!r}].")
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names for own in (name, alias(name)) if fnmatchcase(f".{own}.", f"*.{pattern}.*")}
        if not found:
            examples = dict.fromkeys([*names[:3], names[len(names) // 2], *names[-2:]] if names else [])
            raise DataError(
                f"model.freeze has {pattern!r}, which matches no parameter. Give whole parts of a name, with * or "
                f"[0-9] as in a shell, not a regular expression. The names are like {', '.join(examples)}."
            )
        matched |= found
    return matched
