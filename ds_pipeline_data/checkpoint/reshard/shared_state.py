"""State that belongs to a rank's optimizer as a whole, and to no one parameter.

It may lie in the parameter groups, beside them in the `state_dict`, or in attributes. A count of steps holds for any
parameters. A sum over the rank's parameters, such as Prodigy's estimate of the step size, can be neither split nor
joined, so it is refused wherever the rank is to step other parameters than it did.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...engines.protocol import Engine
from ...errors import Conflict, ResumeError
from ...state.json_values import decode
from .. import names
from ..files import CheckpointFiles
from .rates import SCHEDULER_KEYS
from .stages import SavedStages

START_AFRESH = "Resume on the layout that saved it, or pass load_optimizer_states=False to start the optimizer afresh."

# Entries of parameter groups that follow from the settings and the number of steps alone.
_FROM_SCHEDULE = frozenset(
    {
        *SCHEDULER_KEYS,
        *("weight_sum", "lr_max", "scheduled_lr"),  # schedule-free
        *("beta1", "beta2", "beta3"),  # optimi
    }
)


def is_same(one: Any, other: Any) -> bool:
    """Return True if two values are equal, even if they hold tensors."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    # By their text, which any object has, and by which NaN equals itself.
    return repr(one) == repr(other)


def check_no_statistics(optimizer: Any, saved_group: Mapping[str, Any], live_group: Mapping[str, Any]) -> None:
    """Raise `ResumeError` if a saved parameter group has real numbers that the optimizer computed in training."""
    settings = _constructor_arguments(type(optimizer)) | _FROM_SCHEDULE
    defaults = getattr(optimizer, "defaults", {})
    statistics = []
    for key, value in saved_group.items():
        is_users_own = key in live_group and key not in defaults
        if key in settings or is_users_own or not _is_real(value):
            continue
        if not is_same(value, live_group.get(key)):
            statistics.append(key)
    if statistics:
        raise _refusal(type(optimizer).__name__, statistics, "its parameter groups")


def common_state(
    optimizer_name: str, saved: Sequence[Mapping[str, Any]], live: Mapping[str, Any], place: str
) -> dict[str, Any]:
    """Combine several saved ranks' shared state, for a rank that steps other parameters than any of them.

    Args:
        optimizer_name: For the message.
        saved: Each saved rank's entries.
        live: This rank's present ones. An entry that training hasn't changed may be of any kind.
        place: Where the optimizer keeps them, for the message.

    Raises:
        ResumeError: If the ranks differ in an entry, or it is more than a count.
    """
    common = {key: value for entries in saved for key, value in entries.items()}
    unmovable = []
    for key, value in common.items():
        is_alike = all(key in entries and is_same(entries[key], value) for entries in saved)
        if not is_alike or not (_is_count_or_label(value) or is_same(value, live.get(key))):
            unmovable.append(key)
    if unmovable:
        raise _refusal(optimizer_name, unmovable, place)
    return common


def saved_attributes(engine: Engine, saved: SavedStages, files: CheckpointFiles, saved_replicas: int) -> dict[str, Any]:
    """Return the attributes for this rank's optimizer. Raises `ResumeError` if they can't move to this layout."""
    assert engine.optimizer is not None
    topology = engine.topology

    def read(stage: int, replica: int) -> dict[str, Any]:
        file = names.optimizer_attributes_file(stage=stage, tensor_rank=topology.tensor_rank, replica=replica)
        return dict(decode(files.read_json(file))) if file in files.names else {}

    live = engine.optimizer.layout()
    nearest = saved.nearest
    if saved.same_layers and (live is None or bool(nearest.flat) == live.flat):
        if saved_replicas == topology.replicas:
            return read(nearest.stage, topology.replica)
        if not nearest.flat:
            return read(nearest.stage, 0)
    # If a value depends on the replica's share at all, two replicas show it.
    replicas = range(min(2, saved_replicas))
    found = [read(stage.stage, replica) for stage in saved.all if stage.groups != [] for replica in replicas]
    return common_state(engine.optimizer.name, found, engine.optimizer.attributes(), "its attributes")


def _refusal(optimizer_name: str, keys: list[str], place: str) -> ResumeError:
    return ResumeError(
        f"{optimizer_name} keeps running statistics in {place}: {sorted(map(str, keys))}. They are taken over all "
        f"that one rank steps, so they can't be split or joined for another layout. {START_AFRESH}",
        Conflict.OPTIMIZER,
    )


def _constructor_arguments(kind: type) -> set[str]:
    arguments: set[str] = set()
    for base in kind.__mro__:
        if inspect.isfunction(vars(base).get("__init__")):
            arguments.update(inspect.signature(vars(base)["__init__"]).parameters)
    return arguments


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, torch.Tensor) and value.is_floating_point())


def _is_count_or_label(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return value is None or isinstance(value, int | str)
