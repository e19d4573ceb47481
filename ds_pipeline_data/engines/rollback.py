"""Showing the recomputation of a checkpointed block the inputs, buffers and generators that its forward pass saw.

Tensors are copied before the forward pass. The copy of a large one is kept only if that pass has changed it, so that a
mask, a rotary cache or a quantized weight isn't held once for each micro-batch.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..serialization import is_dense
from ..state.generators import generator_state, set_generator_state
from ..upstream import version_of
from .generators import held_generators
from .torch_internals import buffer_table, is_persistent

# The copy of a tensor with up to this many elements is always kept.
SMALL_ELEMENTS = 2**16


class RollbackError(Exception):
    """What the forward pass saw can't be restored. The text is a clause about the block, with the remedy."""


def has_repeated_elements(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is an expanded view, which torch refuses to write to."""
    return is_dense(tensor) and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


class InputSnapshot:
    """A block's inputs as they were before its forward pass, which may change them in place.

    The forward pass gets the original tensors, and so does the recomputation unless they have changed. Layers may
    therefore cache what they have computed from an input by its storage.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        tensors = {place: value for place, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        first_places = {id(tensor): place for place, tensor in reversed(tensors.items())}
        # For each tensor's position among the inputs, the first position that has the same tensor.
        self._first_place = {place: first_places[id(tensor)] for place, tensor in tensors.items()}
        distinct = {place: tensors[place] for place in first_places.values()}
        # Weak, since the checkpoint function decides when an input is freed.
        self._originals = {place: weakref.ref(tensor) for place, tensor in distinct.items()}
        self._versions = {place: version_of(tensor) for place, tensor in distinct.items()}
        self._copies = {
            place: tensor.detach().clone() for place, tensor in distinct.items() if not has_repeated_elements(tensor)
        }
        self._changed: set[int] = set()

    def after_forward(self) -> None:
        """Drop the copies of the large inputs that the forward pass has left unchanged."""
        self._note_changes()
        self._copies = {
            place: copy
            for place, copy in self._copies.items()
            if place in self._changed or copy.numel() <= SMALL_ELEMENTS
        }
        changed = [self._originals[place]() for place in self._changed]
        storages = [tensor.untyped_storage() for tensor in changed if tensor is not None and is_dense(tensor)]
        if len(set(storages)) < len(storages):
            raise RollbackError(
                "it changes an input in place that shares its memory with another input. Use an out-of-place "
                "operation, such as `x = x + y` for `x += y`"
            )

    def restored(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the inputs for a recomputation, given those that the checkpoint function has kept."""
        self._note_changes()
        restored = {}
        for place in sorted(self._changed):
            if place not in self._copies:
                raise RollbackError(
                    f"its input {place} has been changed in place since the forward pass began, and is too large to "
                    "keep a copy of. In this layer and those after it, use an out-of-place operation, such as "
                    "`x = x + y` for `x += y`"
                )
            if inputs[place].requires_grad:
                # The clone passes the gradient on to the input, and unlike that leaf it may be changed in place.
                restored[place] = inputs[place].clone()
                restored[place].detach().copy_(self._copies[place])
            else:
                restored[place] = self._copies[place].clone()
        return [restored.get(self._first_place.get(place, place), value) for place, value in enumerate(inputs)]

    def _note_changes(self) -> None:
        for place, reference in self._originals.items():
            tensor = reference()
            if tensor is not None and version_of(tensor) != self._versions[place]:
                self._changed.add(place)


class _SavedBuffer:
    """The values that a buffer had before a forward pass.

    While a large buffer stays unchanged, the micro-batches in flight share one instance, which has no copy. The
    forward pass that then changes the buffer leaves its copy there for all of them.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.version = version_of(tensor)
        self.copy: torch.Tensor | None = None

    def drop_copy_if_large_and_unchanged(self, compares_values: bool) -> None:
        """`compares_values` also finds changes made through `.data`, but makes the host wait for the device."""
        tensor, copy = self.tensor, self.copy
        if copy is None or copy.numel() <= SMALL_ELEMENTS:
            return
        if version_of(tensor) != self.version or tensor.shape != copy.shape:
            return
        if not (compares_values and is_dense(tensor)) or torch.equal(tensor, copy):
            self.copy = None


# By the id of each buffer, its latest record, for as long as a micro-batch in flight needs that.
_latest: weakref.WeakValueDictionary[int, _SavedBuffer] = weakref.WeakValueDictionary()


def _save(tensor: torch.Tensor) -> _SavedBuffer:
    saved = _latest.get(id(tensor))
    if saved is None or saved.copy is not None or saved.version != version_of(tensor):
        saved = _latest[id(tensor)] = _SavedBuffer(tensor)
    # Not detached: a buffer that was computed from a parameter passes its gradient on.
    saved.copy = tensor.clone()
    return saved


class ModuleSnapshot:
    """What a forward pass may change in some modules: their buffers, persistent or not, and their own generators.

    The plain attributes of a module that contains buffers go with those, since they may describe them, as a cache's
    length or a queue's write position does.
    """

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        parts = list(dict.fromkeys(part for module in modules for part in module.modules()))
        self._attributes = {part: dict(vars(part)) for part in parts}
        self._tables = {part: dict(buffer_table(part)) for part in parts}
        tensors = {id(held): held for table in self._tables.values() for held in table.values() if held is not None}
        self._saved = {key: _save(tensor) for key, tensor in tensors.items()}
        self._generators = list(held_generators((str(number), part) for number, part in enumerate(parts)).values())
        self._states = [generator_state(generator) for generator in self._generators]

    def after_forward(self) -> None:
        """Drop what the recomputation won't need."""
        persistent = {
            id(held)
            for part, table in self._tables.items()
            for name, held in table.items()
            if is_persistent(part, name)
        }
        for key, saved in self._saved.items():
            saved.drop_copy_if_large_and_unchanged(compares_values=key in persistent)
        owners = {part for part, table in self._tables.items() if table or buffer_table(part)}
        for part in list(self._tables):
            if not owners or owners.isdisjoint(part.modules()):
                del self._tables[part], self._attributes[part]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """A context in which the modules are as they were, and after which they are as they are now."""
        self._check_buffers_without_copy()
        # By replacing the tensors, since autograd may have saved both the present ones and the recomputation's.
        copies = {key: saved.copy.clone() for key, saved in self._saved.items() if saved.copy is not None}
        swaps = [(vars(part), before) for part, before in self._attributes.items()]
        swaps += [(buffer_table(part), before) for part, before in self._tables.items()]
        present = [dict(live) for live, _ in swaps]
        present_states = [generator_state(generator) for generator in self._generators]
        for live, before in swaps:
            assign_entries(live, {name: copies.get(id(value), value) for name, value in before.items()})
        self._set_generators(self._states)
        try:
            yield
        finally:
            for (live, _), entries in zip(swaps, present, strict=True):
                assign_entries(live, entries)
            self._set_generators(present_states)

    def _check_buffers_without_copy(self) -> None:
        for table in self._tables.values():
            for name, held in table.items():
                saved = self._saved.get(id(held))
                if saved is not None and saved.copy is None and version_of(saved.tensor) != saved.version:
                    raise RollbackError(
                        f"its buffer {name} has been changed in place since the forward pass, outside the checkpointed "
                        "layers, and is too large to keep a copy of. Assign a new tensor to the buffer, or change it "
                        "between steps"
                    )

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            set_generator_state(generator, state)


def assign_entries(live: dict[str, Any], entries: dict[str, Any]) -> None:
    """Make the dict `live` equal to `entries`, in place. It is never empty meanwhile, since it may be a `__dict__`."""
    for name in live.keys() - entries.keys():
        del live[name]
    live.update(entries)
