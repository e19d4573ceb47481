"""Support for torchdata's StatefulDataLoader. It is recognised by its module's name, so it is never imported."""

from typing import Any

from torch.utils.data import DataLoader

from ... import upstream


def is_stateful_loader(source: object) -> bool:
    """Return True if an object is a StatefulDataLoader that iterates as torchdata's own does."""
    return isinstance(source, DataLoader) and type(source).__iter__.__module__.startswith("torchdata.")


def resumes_without_rereading(loader: object, state: Any) -> bool:
    """Return True if workers that load this encoded state go straight on with their next batch.

    A worker is seeded by the number of batches that it has made. If it made some of them again, it would be seeded as
    if they were new.
    """
    if not is_stateful_loader(loader):
        return True
    progress = upstream.stateful_loader_progress(state)
    return progress is not None and not progress.batches_since_report and not progress.stream_lacks_state
