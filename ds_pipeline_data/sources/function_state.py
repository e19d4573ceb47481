"""The state of a `collate_fn` or `prepare` that has `state_dict` and `load_state_dict`."""

import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import DataError, explain
from ..state.json_values import decode, encode
from .own_state import has_state


def uncollated(samples: Any) -> Any:
    """Stands in for a `collate_fn` that has state, and so is called later."""
    return samples


def state_holder(function: Any) -> Any:
    """The object whose state a function carries: itself, or that of a bound method or a partial. Else None."""
    if isinstance(function, torch.nn.Module) and not _module_keeps_state(function):
        return None
    if has_state(function):
        return function
    if isinstance(function, functools.partial):
        return state_holder(function.func)
    if isinstance(function, types.MethodType):
        return state_holder(function.__self__)
    return None


def _module_keeps_state(module: torch.nn.Module) -> bool:
    """Every module has a `state_dict`. That of a frozen encoder is its weights, which are no position in the data."""
    for method in ("state_dict", "get_extra_state"):
        if getattr(type(module), method) is not getattr(torch.nn.Module, method):
            return True
    return next(module.parameters(), None) is None and bool(module.state_dict())


class FunctionState:
    """Lends the user's object a state for one call. Sources that share the object can so each have their own."""

    def __init__(self, holder: Any, name: str) -> None:
        self.holder = holder
        self.name = name
        # Where a new run begins.
        self.initial = self.take()

    def take(self) -> Any:
        """The object's present state, as JSON-safe values."""
        try:
            return encode(self.holder.state_dict())
        except Exception as error:
            raise DataError(
                f"the state of {self.name} can't be saved. Have its state_dict() return only numbers, strings, "
                f"arrays, tensors, and lists, tuples and dicts of them. {explain(error)}"
            ) from error

    @contextmanager
    def in_place(self, state: Any) -> Iterator[None]:
        """A context in which the object has `state`. Afterwards it has its own again."""
        own = self.take()
        self.holder.load_state_dict(decode(state))
        try:
            yield
        finally:
            self.holder.load_state_dict(decode(own))
