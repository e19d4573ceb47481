"""A scheduler's state for other parameter groups: a stage has only the groups that its own layers are in."""

from typing import Any, NamedTuple


class SavedGroup(NamedTuple):
    """A saved stage's scheduler state, one group's place in it, and how many groups that stage had."""

    state: Any
    index_: int
    of: int


def regrouped(own: Any, saved: list[SavedGroup | None], shared: Any, name: str = "") -> Any:
    """`shared`, with each list that has an entry per group rebuilt from the stage where that group was."""
    if isinstance(shared, dict) and isinstance(own, dict):
        return {
            key: regrouped(
                own.get(key), [group and group._replace(state=group.state[key]) for group in saved], value, key
            )
            for key, value in shared.items()
        }
    if not isinstance(shared, list) or not isinstance(own, list) or "milestones" in str(name):
        return shared
    if name == "_schedulers":  # torch's SequentialLR and ChainedScheduler
        return [
            regrouped(inner, [group and group._replace(state=group.state[place]) for group in saved], shared[place])
            for place, inner in enumerate(own)
        ]
    if len(own) == len(saved) and all(len(group.state) == group.of for group in saved if group):
        return [group.state[group.index_] if group else mine for group, mine in zip(saved, own, strict=True)]
    return shared
