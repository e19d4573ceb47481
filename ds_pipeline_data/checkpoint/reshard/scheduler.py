"""A scheduler's state for other parameter groups than it was saved with.

Schedulers keep lists with an entry for each group, such as `base_lrs`. A stage has only the groups that its own layers
are in, so on another layout each entry has to come from the stage that had that group.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GroupSchedule:
    """The origin of one live group's entries in a scheduler's state.

    Attributes:
        state: The scheduler state of the saved stage that had the group, or a value nested in that state.
        number: The group's place among that stage's groups.
        group_count: How many groups that stage had.
    """

    state: Any
    number: int
    group_count: int


# For each live group. None for one that continues no saved group.
GroupSchedules = list[GroupSchedule | None]


def regroup(saved: Any, live: Any, groups: GroupSchedules, name: str = "") -> Any:
    """Return a saved scheduler state, with each list that has an entry per group rebuilt for the live groups.

    Args:
        saved: The state of any one saved stage, from which all else is taken.
        live: The live scheduler's state, which gives the entries of groups that are new.
        groups: Where each live group's entries come from.
        name: In recursive calls, the key under which these values are nested.
    """
    if isinstance(saved, dict) and isinstance(live, dict):
        return {key: regroup(value, live.get(key), _descend(groups, key), key) for key, value in saved.items()}
    if not isinstance(saved, list) or not isinstance(live, list):
        return saved
    # Milestones are steps, though there may happen to be as many as there are groups.
    if "milestones" in str(name):
        return saved
    # The inner schedulers of torch's SequentialLR and ChainedScheduler.
    if name == "_schedulers":
        return [regroup(saved[place], inner, _descend(groups, place)) for place, inner in enumerate(live)]
    if not _has_entry_per_group(live, groups):
        return saved
    entries = list(live)
    for place, group in enumerate(groups):
        if group is not None:
            entries[place] = group.state[group.number]
    return entries


def _descend(groups: GroupSchedules, key: str | int) -> GroupSchedules:
    """Return the same groups, each with the value under `key` in its state."""
    return [
        None if group is None else GroupSchedule(group.state[key], group.number, group.group_count) for group in groups
    ]


def _has_entry_per_group(live: list[Any], groups: GroupSchedules) -> bool:
    """Return True if a list is as long as there are groups, both here and on each saved stage."""
    if len(live) != len(groups):
        return False
    return all(len(group.state) == group.group_count for group in groups if group is not None)
