"""Arrow files, in which each row is a record: streams, as `datasets` writes them, and files with a footer (Feather)."""

import io
from collections.abc import Iterator
from typing import IO, Any

from ...errors import DataError
from .record import Columns, DataFile, Record
from .tables import table_records

_FILE_MAGIC = b"ARROW1"
# Before Arrow 0.15 a stream ended with only the last four of these.
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def read_arrow(path: DataFile, columns: Columns) -> Iterator[Record]:
    """Yield the file's records, with only `columns` if it has them all."""
    import pyarrow

    try:
        with path.open("rb") as stored:
            yield from table_records(_checked(_batches(stored)), str(path), columns)
    # A damaged length makes the reader ask for any amount of memory.
    except (pyarrow.ArrowException, OSError, ValueError, MemoryError, OverflowError) as error:
        raise DataError(f"{path} can't be read as Arrow ({error}). If it was cut short, copy it again.") from None


def _batches(stored: IO[bytes]) -> Iterator[Any]:
    import pyarrow.ipc

    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    has_footer = stored.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stored.seek(0)
    if has_footer:
        file = pyarrow.ipc.open_file(stored, options=options)
        yield from map(file.get_batch, range(file.num_record_batches))
        return
    stream = pyarrow.ipc.open_stream(stored, options=options)
    end_of_batches = stored.tell()
    for batch in stream:
        end_of_batches = stored.tell()
        yield batch
    # The reader takes a stream that was cut between two batches for a complete one.
    if stored.seek(0, io.SEEK_END) - end_of_batches not in (len(_STREAM_END), 4):
        raise OSError("its last batch isn't followed by the mark of the end alone")


def _checked(batches: Iterator[Any]) -> Iterator[Any]:
    """Yield each batch after validating it. Arrow trusts a file's offsets, and a damaged one would crash it."""
    for batch in batches:
        batch.validate(full=True)
        yield batch
