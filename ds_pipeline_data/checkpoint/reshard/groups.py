"""Which saved parameter group each live one continues.

Groups can't be matched by number: a stage has only the groups that its own layers are in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...engines.records import OptimizerLayout
from ...errors import Conflict, ResumeError
from ..index import SavedStage
from .shared_state import START_AFRESH, is_same
from .stages import SavedStages


@dataclass(frozen=True)
class SavedGroup:
    """A saved stage's parameter group, by its place among that stage's groups."""

    stage: SavedStage
    number: int


def continued_group(names: list[str], saved: SavedStages) -> SavedGroup | None:
    """Return the saved group that a live group continues: that of its first parameter which was in any."""
    for name in names:
        group = group_of(name, saved)
        if group is not None:
            return group
    return None


def scheduled_groups(live: OptimizerLayout, saved: SavedStages) -> list[SavedGroup | None]:
    """Return, for each of the optimizer's groups, the saved one whose rate it continues, or None if it is new.

    A group of placeholders trains nothing, but its rate is what `engine.get_lr()` reports on a frozen stage. Unless it
    was saved itself, it follows a group that trains.
    """
    if live.groups and saved.same_layers and saved.nearest.groups == live.groups:
        return [SavedGroup(saved.nearest, number) for number in range(len(live.groups))]
    continued = [continued_group(names, saved) for names in live.groups]
    trained = [group for group in continued if group is not None]
    trained += [SavedGroup(stage, n) for stage in saved.all for n, names in enumerate(stage.groups or []) if names]
    followed = trained[0] if trained else None
    if not live.groups:
        return [followed] * len(getattr(live.torch_optimizer, "param_groups", []))
    return [group if names else followed for names, group in zip(live.groups, continued, strict=True)]


def check_group(
    parameters: dict[str, torch.nn.Parameter],
    saved: SavedStages,
    settings_of: Callable[[SavedGroup], dict[str, Any]],
) -> None:
    """Check that a live group can take over its parameters' saved state and settings.

    Args:
        parameters: The group's parameters, by name.
        saved: The checkpoint's stages.
        settings_of: Reads a saved group's settings.

    Raises:
        ResumeError: If a parameter that is trained was in no saved group, or two were in groups that differ.
    """
    # Each saved group that it draws on, by the name of the first parameter that was in it.
    sources: dict[str, SavedGroup] = {}
    for name, parameter in parameters.items():
        group = group_of(name, saved)
        if group is None and parameter.requires_grad:
            raise ResumeError(
                f"{name} is trained now, but the saved optimizer has no state for it. {START_AFRESH}",
                Conflict.OPTIMIZER,
            )
        if group is not None and group not in sources.values():
            sources[name] = group
    if len(sources) < 2:
        return
    first_name, *other_names = sources
    first_settings = settings_of(sources[first_name])
    for name in other_names:
        settings = settings_of(sources[name])
        if not is_same(settings, first_settings):
            raise ResumeError(
                f"{first_name} and {name} are in one parameter group now, but were saved with different settings: "
                f"{first_settings} and {settings}. Group the parameters as they were, or pass "
                "load_optimizer_states=False to start the optimizer afresh.",
                Conflict.OPTIMIZER,
            )


def group_of(name: str, saved: SavedStages) -> SavedGroup | None:
    """Return the group in which a parameter was trained, or None if it was in none."""
    stage = saved.holding(name)
    for number, members in enumerate(stage.groups or []):
        if name in members:
            return SavedGroup(stage, number)
    return None
