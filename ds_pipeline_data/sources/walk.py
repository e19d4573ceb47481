"""Walking through the objects that the user has passed. None of their code is run.

`holdings` finds everything that an object holds, and its callers pick by type. `wrapper_chain` follows only torch's
convention for wrappers, for callers that go on to call what they find.
"""

import collections
import dis
import functools
import heapq
import itertools
import logging
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

# The attributes in which torch's wrappers, and those modelled on them, keep what they wrap.
_WRAPS_ONE = ("dataset", "loader", "sampler", "batch_sampler")
_WRAPS_MANY = ("datasets", "pipeline")

MOST_OBJECTS = 5000
# A container with more entries than this is taken for data, and only its first few are looked at.
MOST_ENTRIES = 1024
_FIRST_ENTRIES = 16
SCALARS = (type(None), bool, int, float, complex, str, bytes)
SEQUENCES = (list, tuple, collections.deque)
_NOT_LOOKED_INTO = (types.ModuleType, logging.Logger, torch.Tensor, np.ndarray, np.generic)
# Instances of these packages' classes are walked. Their code isn't, since it is large and keeps no generator or dataset
# in a global.
_KNOWN_PACKAGES = sys.stdlib_module_names | {
    *("ds_pipeline_data", "deepspeed", "torch", "torchdata", "torchvision", "numpy", "pandas", "pyarrow", "PIL"),
    *("transformers", "tokenizers", "datasets", "fsspec", "pydantic"),
    *("albumentations", "grain", "litdata", "streaming", "webdataset"),
}


def wrapper_chain(
    root: object, *, skip: object = None, stop_at: Callable[[Any], bool] | None = None, all_containers: bool = True
) -> list[Any]:
    """Return `root` and the loaders, samplers and datasets that are wrapped in it, each once, outermost first.

    The order is part of the format: it decides which seed each of their generators gets.

    Args:
        root: Any object.
        skip: An object to leave out, with all that only it wraps.
        stop_at: A predicate that is True for an object that is to be listed, but not looked into.
        all_containers: Whether to look into tuples and dicts of datasets, and not only into lists.
    """
    found = [root]
    seen = {id(root), id(skip), id(None)}
    for wrapper in found:
        if stop_at is not None and stop_at(wrapper):
            continue
        for wrapped in _wrapped_in(wrapper, all_containers):
            if id(wrapped) not in seen:
                seen.add(id(wrapped))
                found.append(wrapped)
    return found


def _wrapped_in(wrapper: object, all_containers: bool) -> Iterator[Any]:
    attributes = instance_dict(wrapper)
    for name in _WRAPS_ONE:
        yield attributes.get(name)
    for name in _WRAPS_MANY:
        several = attributes.get(name)
        if isinstance(several, list) or (all_containers and isinstance(several, tuple)):
            yield from several
        elif all_containers and isinstance(several, Mapping):
            yield from several.values()


class Holding(NamedTuple):
    """An object that `holdings` has reached.

    Attributes:
        path: The attribute path to the object, such as `dataset.transforms[2].rng`. Seeds are derived from this.
        value: The object.
        holder: The holding through which it was reached; None for the root.
        is_in_code: Whether the path leads through a class attribute, or a global that a function uses.
    """

    path: str
    value: Any
    holder: "Holding | None" = None
    is_in_code: bool = False


class Edge(NamedTuple):
    """One step from an object to something that it holds directly."""

    step: str
    value: Any
    # The number of entries in the container or the code that has it.
    siblings: int = 1
    is_in_code: bool = False


def holdings(
    root: Any, name: str, *, most: int = MOST_OBJECTS, stop_at: Callable[[Any], bool] | None = None
) -> Iterator[Holding]:
    """Yield `root` and the objects that it holds, each once and after its holder, without numbers and strings.

    The search follows attributes, containers, closures, partials, bound methods, generators' variables, class
    attributes and the globals that a function uses. Objects with few siblings come first, so that a dataset's
    transforms are reached before its records use up the search.

    Args:
        root: Any object.
        name: The beginning of every path.
        most: The maximum number of objects. Objects in code are counted separately, up to `MOST_OBJECTS`.
        stop_at: A predicate that is True for an object that is to be yielded, but not looked into.
    """
    arrival = itertools.count()
    queue = [(1, next(arrival), Holding(name, root))]
    seen = {id(root): root}
    remaining = {False: most, True: MOST_OBJECTS}
    while queue and any(remaining.values()):
        siblings, _, holding = heapq.heappop(queue)
        if not remaining[holding.is_in_code]:
            continue
        remaining[holding.is_in_code] -= 1
        yield holding
        if stop_at is not None and stop_at(holding.value):
            continue
        for edge in edges(holding.value):
            is_in_code = holding.is_in_code or edge.is_in_code
            if remaining[is_in_code] and type(edge.value) not in SCALARS and id(edge.value) not in seen:
                seen[id(edge.value)] = edge.value
                held = Holding(holding.path + edge.step, edge.value, holding, is_in_code)
                heapq.heappush(queue, (siblings * edge.siblings, next(arrival), held))


def edges(value: Any) -> Iterator[Edge]:
    """Yield what an object holds directly."""
    # By type, because `isinstance` asks a lazy proxy for its class, and so wakes it.
    kind = type(value)
    if issubclass(kind, _NOT_LOOKED_INTO):
        return
    if issubclass(kind, type):
        bases = [base for base in value.__mro__ if not _is_known(base.__module__)]
        yield from _code_edges([entry for base in bases for entry in list(vars(base).items())])
        return
    if issubclass(kind, (*SEQUENCES, dict)):
        yield from entries(value)
    for name, held in _attributes(value):
        yield Edge(f".{name}", held)
    if kind is types.FunctionType and not _is_known(value.__module__):
        names = [name for name in _globals_used(value.__code__) if name in value.__globals__]
        yield from _code_edges([(name, value.__globals__[name]) for name in names])
    elif not _is_known(kind.__module__):
        yield Edge(".__class__", kind, is_in_code=True)


def container_length(container: Any) -> int:
    """Return the length of a sequence, dict or set by the built-in method, since a subclass's may do anything."""
    kind = next(kind for kind in (*SEQUENCES, dict, set) if issubclass(type(container), kind))
    return int(kind.__len__(container))


def entries(container: Any) -> Iterator[Edge]:
    """Yield the entries of a sequence or a dict; only the first few if it looks like data."""
    length = container_length(container)
    most = length if length <= MOST_ENTRIES else _FIRST_ENTRIES
    if issubclass(type(container), dict):
        for index, (name, held) in enumerate(list(itertools.islice(dict.items(container), most))):
            yield Edge(f"[{name if type(name) in SCALARS else index!r}]", held, length)
        return
    kind: Any = next(kind for kind in SEQUENCES if issubclass(type(container), kind))
    found = list(itertools.islice(kind.__iter__(container), most))
    if len(found) > _FIRST_ENTRIES and all(type(held) in SCALARS for held in found[:_FIRST_ENTRIES]):
        del found[_FIRST_ENTRIES:]
    for index, held in enumerate(found):
        yield Edge(f"[{index}]", held, length)


def _code_edges(named: list[tuple[str, Any]]) -> Iterator[Edge]:
    return (Edge(f".{name}", held, len(named), is_in_code=True) for name, held in named)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _closure(value)
        yield from (("__defaults__", value.__defaults__), ("__kwdefaults__", value.__kwdefaults__))
    elif kind is types.GeneratorType and value.gi_frame is not None and not value.gi_running:
        yield from list(value.gi_frame.f_locals.items())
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
    yield from list(itertools.islice(dict.items(instance_dict(value)), MOST_ENTRIES))
    for name, slot in _slots(kind):
        try:
            yield name, slot.__get__(value)
        except AttributeError:
            continue


def instance_dict(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running any of its code."""
    # Not by getattr, which may forward to what is wrapped.
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return own if issubclass(type(own), dict) else {}


def _slots(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from ((name, slot) for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType)


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            # The variable has no value yet.
            continue


@functools.lru_cache(maxsize=MOST_OBJECTS)
def _globals_used(code: types.CodeType) -> tuple[str, ...]:
    # Not `co_names`, which has the names of attributes too.
    names = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            names += _globals_used(constant)
    return tuple(dict.fromkeys(names))


def _is_known(module: object) -> bool:
    return not isinstance(module, str) or module.partition(".")[0] in _KNOWN_PACKAGES
