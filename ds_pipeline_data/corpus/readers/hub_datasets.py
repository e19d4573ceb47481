"""Datasets on the hub, and folders laid out like them, through the `datasets` library."""

import hashlib
from collections.abc import Iterator
from typing import Any

from ...errors import DataError
from ..spec import CorpusSpec
from .record import Columns, Record
from .tables import RECORDS_PER_BATCH, table_records


def data_files(spec: CorpusSpec) -> list[str]:
    """Return the spec's `data_files` as a list, however it was given."""
    patterns = [spec.data_files] if isinstance(spec.data_files, str) else spec.data_files
    if patterns is None:
        return []
    if not isinstance(patterns, list) or not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise DataError("`data_files` must be a pattern, such as en/train-*.json.gz, or a list of them.")
    return patterns


def load_hub_dataset(name: str, spec: CorpusSpec) -> Any:
    """Load a `Dataset` whose rows are in its `cache_files`; or if the spec is streamed, an `IterableDataset`."""
    import datasets

    patterns = data_files(spec)
    try:
        return datasets.load_dataset(
            name,
            spec.subset,
            split=spec.split,
            streaming=spec.streaming,
            revision=spec.revision,
            # By itself, `datasets` would call them "train" whichever split is asked for.
            data_files={spec.split.partition("[")[0]: patterns} if patterns else None,
            # A copy in memory forgets its files, which the cache's key is made from.
            keep_in_memory=False,
        )
    except Exception as error:
        raise DataError(
            f"{name!r} is no file here, and can't be loaded as a dataset ({type(error).__name__}: {error}). "
            "Check the path, or the name, `subset`, `split`, `revision` and `data_files`."
        ) from None


def read_hub_dataset(dataset: Any, label: str, columns: Columns) -> Iterator[Record]:
    """Yield the records of a dataset, or of one shard of a streamed one. `label` names it in messages."""
    try:
        yield from table_records(dataset.with_format("arrow").iter(RECORDS_PER_BATCH), label, columns)
    except Exception as error:
        raise DataError(
            f"{label} can't be read ({type(error).__name__}: {error}). Check the connection and the dataset's files."
        ) from None


def rows_digest(dataset: Any, label: str) -> tuple[str]:
    """Return a hash of all rows, for a dataset that has no files here to stand for them."""
    digest = hashlib.sha256()
    for record in read_hub_dataset(dataset, label, Columns(with_others=True)):
        digest.update(ascii((record.fields, record.error)).encode())
    return (digest.hexdigest(),)
