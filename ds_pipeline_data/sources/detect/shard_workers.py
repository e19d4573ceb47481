"""The workers of a shard that is a stream. Its order mustn't depend on its share of them, which the layout decides."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .classes import derives_from
from .wrappers import walk


def workers_for_shard(loader: DataLoader[Any], share: int) -> int:
    """The most that it may have. With more than one, any stream has another order."""
    return 1 if has_other_order_in_a_worker(loader) else min(share, 1)


def has_other_order_in_a_worker(loader: DataLoader[Any]) -> bool:
    """Whether one worker may give another order than none."""
    if not isinstance(loader.dataset, IterableDataset):
        # Torch starts a sampler twice if there are workers, so a random one then gives another order.
        return True
    # In a worker, a Hugging Face stream shuffles under another seed.
    return any(derives_from(part, "datasets", "IterableDataset") for part in walk(loader.dataset))
