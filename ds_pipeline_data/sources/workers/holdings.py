"""A bounded search through what one of the user's objects holds. It runs none of their code."""

import collections
import functools
import heapq
import itertools
import logging
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_OBJECTS = 5000
# A container with more entries than this is taken for data, and only its first few are looked at.
_MOST_ENTRIES = 1024
_FIRST_ENTRIES = 16
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES = (list, tuple, collections.deque)
_NOT_LOOKED_INTO = (types.ModuleType, logging.Logger, torch.Tensor, np.ndarray, np.generic)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Holding(NamedTuple):
    """An object, and the way to it, such as `dataset.transforms[2].rng`. Seeds are derived from that way."""

    path: str
    value: Any


def holdings(root: Any, name: str) -> Iterator[Holding]:
    """`root` and the objects that it holds, each once, and without numbers and strings.

    It follows attributes, containers, closures, partials and bound methods, and in the user's own code also class
    attributes and the globals that a function names. What has few siblings comes first, so that a dataset's
    transforms are reached before its records use up the search.
    """
    arrival = itertools.count()
    queue = [(1, next(arrival), name, root)]
    seen = {id(root): root}
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        siblings, _, path, value = heapq.heappop(queue)
        yield Holding(path, value)
        for step, held, among in _held_by(value):
            if type(held) not in _SCALARS and id(held) not in seen:
                seen[id(held)] = held
                heapq.heappush(queue, (siblings * among, next(arrival), path + step, held))


def footprint(root: Any, *, by_identity: bool = True) -> int:
    """A number that changes when something that `root` holds does. It is of use only within one process.

    Without `by_identity`, it is no change if an object is replaced by its like, as when a state is loaded.
    """
    marks: list[Any] = []
    for _, value in holdings(root, ""):
        kind = type(value)
        if issubclass(kind, (*_SEQUENCES, dict, set)):
            marks.append(_length(value))
        elif issubclass(kind, torch.Tensor | np.ndarray):
            marks.append(_array_mark(value))
        for _, held, _ in _held_by(value):
            if type(held) in _SCALARS:
                marks.append(held)
            elif by_identity:
                marks.append(id(held))
    return hash(tuple(marks))


def _array_mark(array: Any) -> bytes | None:
    """Some of an array's elements, where they can be had without waiting for a device."""
    try:
        if isinstance(array, torch.Tensor):
            array = array.detach().numpy()
        return bytes(array.flat[:_MOST_ENTRIES].tobytes())
    except (TypeError, RuntimeError, ValueError):
        return None


def _length(container: Any) -> int:
    """By the built-in type's method, since a subclass's own may do anything."""
    kind = next(kind for kind in (*_SEQUENCES, dict, set) if issubclass(type(container), kind))
    return int(kind.__len__(container))


def _held_by(value: Any) -> Iterator[tuple[str, Any, int]]:
    """What an object holds directly: the step to each, the thing itself, and the size of the container it is in."""
    # By type, because `isinstance` asks a lazy proxy for its class, and so wakes it.
    kind = type(value)
    if issubclass(kind, _NOT_LOOKED_INTO):
        return
    if issubclass(kind, (*_SEQUENCES, dict)):
        yield from _entries(value)
    for name, held in _attributes(value):
        yield f".{name}", held, 1


def _entries(container: Any) -> Iterator[tuple[str, Any, int]]:
    length = _length(container)
    most = length if length <= _MOST_ENTRIES else _FIRST_ENTRIES
    if issubclass(type(container), dict):
        for index, (name, held) in enumerate(list(itertools.islice(dict.items(container), most))):
            yield f"[{name if type(name) in _SCALARS else index!r}]", held, length
        return
    kind: Any = next(kind for kind in _SEQUENCES if issubclass(type(container), kind))
    entries = list(itertools.islice(kind.__iter__(container), most))
    if len(entries) > _FIRST_ENTRIES and all(type(held) in _SCALARS for held in entries[:_FIRST_ENTRIES]):
        del entries[_FIRST_ENTRIES:]
    for index, held in enumerate(entries):
        yield f"[{index}]", held, length


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, type):
        yield from _class_attributes(value)
        return
    if kind is types.FunctionType:
        yield from _variables(value)
    elif kind is types.MethodType:
        yield from (("__self__", value.__self__), ("__func__", value.__func__))
    elif kind is types.BuiltinMethodType:
        yield "__self__", value.__self__
    elif issubclass(kind, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind in (staticmethod, classmethod):
        yield "__func__", value.__func__
    elif kind is property:
        yield "fget", value.fget
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        own = {}
    if issubclass(type(own), dict):
        yield from list(itertools.islice(dict.items(own), _MOST_ENTRIES))
    for name, slot in _slots(kind):
        try:
            yield name, slot.__get__(value)
        except AttributeError:
            continue
    if _is_users_module(kind.__module__):
        yield "__class__", kind


def _class_attributes(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if _is_users_module(base.__module__):
            yield from list(vars(base).items())


def _slots(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from ((name, slot) for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    yield "__defaults__", function.__defaults__
    yield "__kwdefaults__", function.__kwdefaults__
    if _is_users_module(function.__module__):
        for name in _names_in(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)


@functools.cache
def _is_users_module(name: str | None) -> bool:
    """Whether a module is neither installed nor ours. The globals of those are no business of the data's."""
    if name == "__main__":
        return True
    if not isinstance(name, str) or name.partition(".")[0] == __name__.partition(".")[0]:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(file, str) and not file.startswith(_LIBRARY_FOLDERS)
