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
    """Return True if a loader wants all its rows, and can collate batches that are joined from short ones."""
    return why_leftovers_are_dropped(loader) is None


def why_leftovers_are_dropped(loader: DataLoader[Any]) -> str | None:
    """Return the reason why the rows of a loader's short batches are dropped, as a clause; None if they are joined."""
    if not keeps_leftovers(loader):
        return "the loader has drop_last=True" if loader.drop_last else "the loader has no batch_size"
    if collates_in_workers(loader) and is_saved_with_owner(loader.collate_fn):
        # A worker reports its stream's state with each of its own batches, but not with a joined one.
        return (
            "the collate_fn is a method of a stream that has a state_dict, which would miss what a joined batch "
            "changes in a worker. Make it a function, or an object of its own"
        )
    return None
