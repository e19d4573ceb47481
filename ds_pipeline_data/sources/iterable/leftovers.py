"""Which loaders of streams can have the rows of their short batches joined, and where those are collated."""

from typing import Any

from torch.utils.data import DataLoader, default_collate

from ..functions.state import owner_with_state, state_holder, uncollated
from ..integrations.rank_split import library_of
from ..integrations.torch import keeps_leftovers


def is_saved_with_owner(collate: Any) -> bool:
    """Return True if what `collate` holds is saved, as with a method of a stream that has a `state_dict`.

    A library's dataset saves only its position.
    """
    owner = owner_with_state(collate)
    return owner is not None and library_of(owner) is None


def collates_in_workers(loader: DataLoader[Any]) -> bool:
    """Return True if a loader's `collate_fn` may run only in a worker, since it may use what has been set up there.

    Torch's default gives the same anywhere, and one with a state of its own always runs in the reader.
    """
    collate = loader.collate_fn
    return bool(loader.num_workers) and collate not in (default_collate, uncollated) and state_holder(collate) is None


def joins_leftovers(loader: DataLoader[Any]) -> bool:
    """Return True if a loader wants all its rows, and can collate batches that are joined from short ones.

    A worker reports its stream's state with each of its own batches, so what a joined one changed there would be lost.
    """
    return keeps_leftovers(loader) and not (collates_in_workers(loader) and is_saved_with_owner(loader.collate_fn))
