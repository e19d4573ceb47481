"""The user's `client_state` for a rank whose layers were saved by several stages, each with a state of its own."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from ...engines.fingerprints import value_digest
from ...errors import ResumeError


def join_client_states(by_stage: Mapping[int, Any], path: str = "client_state") -> Any:
    """Return the stages' values as one. Mappings are joined by key, at any depth, and other values must be equal.

    Args:
        by_stage: Each saved stage's value, by the stage's number.
        path: Where the values are in the client state, for the message.

    Raises:
        ResumeError: If two stages have different values under one key.
    """
    (first_stage, first), *others = by_stage.items()
    if others and all(isinstance(value, Mapping) for value in by_stage.values()):
        # A copy keeps the class, and such attributes as a state dict's `_metadata`.
        joined = copy.copy(first) if isinstance(first, MutableMapping) else dict(first)
        for key in dict.fromkeys(key for mapping in by_stage.values() for key in mapping):
            holding = {stage: mapping[key] for stage, mapping in by_stage.items() if key in mapping}
            joined[key] = join_client_states(holding, f"{path}[{key!r}]")
        return joined
    for stage, value in others:
        if not _are_equal(first, value):
            raise ResumeError(
                f"this rank has layers of the saved stages {first_stage} and {stage}, whose values of {path} differ, "
                "and only mappings can be joined. Resume on the layout that saved it, and save what belongs to a stage "
                "in a dict by parameter name; or pass load_client_state=False to go on without the client state."
            )
    return first


def _are_equal(one: Any, other: Any) -> bool:
    """Return True if two values are equal by their bytes, as NaN and tensors are, or else as Python compares them."""
    if value_digest(one) == value_digest(other):
        return True
    if type(one) is not type(other) or isinstance(one, torch.Tensor):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    try:
        # Equal sets, say, may be pickled in another order.
        return (one == other) is True
    except (RuntimeError, ValueError):
        # It holds an array, whose comparison has no truth value.
        return False
