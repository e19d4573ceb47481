"""`evaluate(outputs=)`: one entry for each row, collected on the last stages and joined in the source's order."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import DataError
from ...structure import kind_of

OutputsFunction = Callable[[Any, Any], Mapping[str, Any]]

# A row's key is its item's number times this, plus its place in the item.
ITEM_STRIDE = 2**32

_REMEDY = 'It must return {name: tensor with one entry for each row}, as in {"score": logits[:, 1]}.'


class RowKeys(NamedTuple):
    """What a micro-batch's entries are sorted by, to be in the source's order."""

    keys: Sequence[int]
    # The numbers of entries that it may have: its rows, or its samples if a collator has made another number of those.
    counts: tuple[int, ...]


class Entries(NamedTuple):
    """What the user's function has returned for one micro-batch, on the CPU."""

    keys: Sequence[int]
    tensors: dict[str, torch.Tensor]

    @property
    def form(self) -> dict[str, str]:
        """The dtype and shape of one entry, by name."""
        return {name: f"{tensor.dtype}{list(tensor.shape[1:])}" for name, tensor in self.tensors.items()}


def entries_of(returned: Any, rows: RowKeys) -> Entries:
    """Return a copy of what an outputs function has returned. Raises `DataError` unless it has an entry a row."""
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) for name in returned):
        raise DataError(f"it returned {reprlib.repr(returned)}. {_REMEDY}")
    tensors = {}
    for name, value in returned.items():
        if not isinstance(value, torch.Tensor | np.ndarray) or not value.ndim or len(value) not in rows.counts:
            raise DataError(f"it returned {kind_of(value)} for {name!r}, for {rows.counts[0]} rows. {_REMEDY}")
        tensors[name] = torch.as_tensor(value).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    counts = {name: len(tensor) for name, tensor in tensors.items()}
    if len(set(counts.values())) > 1:
        raise DataError(f"it returned different numbers of entries, {counts}. {_REMEDY}")
    return Entries(list(rows.keys[: max(counts.values(), default=0)]), tensors)


def require_same_form(one: Entries, other: Entries) -> None:
    """Raise `DataError` if two micro-batches' entries can't be joined."""
    if one.form != other.form:
        raise DataError(
            f"outputs= gave the entries {one.form} for some rows and {other.form} for others, which can't be joined. "
            "Return the same names for every micro-batch, and reduce or pad each row's entry to a fixed shape."
        )


def joined(entries: Sequence[Entries]) -> Entries:
    """Return several micro-batches' entries as one, in the source's order. There must be at least one."""
    for other in entries:
        require_same_form(entries[0], other)
    keys, order = torch.tensor([key for one in entries for key in one.keys], dtype=torch.int64, device="cpu").sort()
    tensors = {name: torch.cat([one.tensors[name] for one in entries])[order] for name in entries[0].tensors}
    return Entries(keys.tolist(), tensors)
