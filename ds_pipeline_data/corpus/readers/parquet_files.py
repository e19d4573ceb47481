"""Parquet files, in which each row of the table is a record."""

from collections.abc import Iterator

from ...errors import DataError
from .record import Columns, DataFile, Record
from .tables import RECORDS_PER_BATCH, table_records, wanted_names

_BUFFER_BYTES = 2**20


def read_parquet(path: DataFile, columns: Columns) -> Iterator[Record]:
    """Yield the file's records, with only `columns` if it has them all."""
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer and no reading ahead, memory doesn't grow with the size of a row group.
        with (
            path.open("rb") as stored,
            pyarrow.parquet.ParquetFile(stored, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            wanted = wanted_names(file.schema_arrow.names, columns)
            # Arrow's threads would call back into Python to read, which can abort a process that is exiting.
            batches = file.iter_batches(RECORDS_PER_BATCH, columns=wanted, use_threads=False)
            yield from table_records(batches, str(path), columns)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{path} can't be read as Parquet: {error} If it was cut short, copy it again.") from None
