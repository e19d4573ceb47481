"""State that an optimizer keeps in attributes of its own, which its `state_dict` leaves out.

An attribute counts if it is made of numbers and tensors, alone or in lists, tuples and dicts. One that has no tensor
counts only once training has changed it, because the others are settings, or handles that mean nothing to another
process. Flags never count: they say that something is set up, which in a new process it isn't.
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_IN_STATE_DICT = ("state", "param_groups", "defaults")

# By optimizer, its attributes without tensors as they were before training.
_first_values: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def note_first_values(optimizer: Any) -> None:
    """Remember the attributes as they are before training. Only the first call for an optimizer does anything."""
    if optimizer not in _first_values:
        numbers = {name: value for name, value in _candidates(optimizer).items() if not _tensors_in(value)}
        _first_values[optimizer] = copy.deepcopy(numbers)


def state_attributes(optimizer: Any) -> dict[str, Any]:
    """The attributes that hold state, by name. They aren't copies."""
    first = _first_values.get(optimizer, {})
    found = {}
    for name, value in _candidates(optimizer).items():
        if _tensors_in(value) or name not in first or value != first[name]:
            found[name] = value
    return found


def load_attributes(optimizer: Any, saved: Mapping[str, Any], device: torch.device) -> None:
    """Set the attributes that were saved, and undo what training has done to the others.

    Tensors go where the attribute's present ones are, and else to `device`.
    """
    first = _first_values.get(optimizer, {})
    for name in state_attributes(optimizer).keys() & first.keys():
        setattr(optimizer, name, copy.deepcopy(first[name]))
    for name, value in saved.items():
        present = _tensors_in(getattr(optimizer, name, None))
        setattr(optimizer, name, _moved(value, present[0].device if present else device))


def _candidates(optimizer: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _IN_STATE_DICT and all(_is_data(leaf) for leaf in _leaves(value))
    }


def _is_data(leaf: Any) -> bool:
    # By exact type, which leaves out flags and the model's parameters.
    return leaf is None or type(leaf) in (int, float, torch.Tensor)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for held in value:
            yield from _leaves(held)
    elif type(value) is dict and all(isinstance(key, str | int) for key in value):
        yield from _leaves(list(value.values()))
    else:
        yield value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: _moved(held, device) for key, held in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_moved(held, device) for held in value)
    return value
