"""Parquet files, in which each row of the table is a record."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from ...errors import DataError
from .record import Columns, Record

_BUFFER_BYTES = 2**20
_RECORDS_PER_BATCH = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    """The file's records, with only `columns` if it has them all."""
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer and no reading ahead, memory doesn't grow with the size of a row group.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            # With a column missing, all are read, so that the error can list them.
            names = file.schema_arrow.names
            wanted = None
            if columns.optional is not None and set(columns.required) <= set(names):
                wanted = [name for name in names if name in columns.required + columns.optional]
            batches = file.iter_batches(_RECORDS_PER_BATCH, columns=wanted)
            table = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, fields in enumerate(table, 1):
                yield Record(fields, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{path} can't be read as Parquet: {error} If it was cut short, copy it again.") from None
