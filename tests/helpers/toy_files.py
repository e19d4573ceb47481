"""The same records in every file format, and a web server on loopback."""

import bz2
import contextlib
import csv
import gzip
import hashlib
import http.server
import io
import json
import lzma
import threading
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import zstandard

from ds_pipeline_data.corpus import CorpusSpec
from ds_pipeline_data.corpus.readers.inputs import find_inputs

COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


def as_bytes(records, suffix):
    """A file's content, as the format's own library writes it."""
    stem, _, last = suffix.rpartition(".")
    if f".{last}" in COMPRESSORS:
        return COMPRESSORS[f".{last}"](as_bytes(records, stem))
    if suffix == ".jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    if suffix == ".json":
        return json.dumps(records, indent=1).encode()
    names = list(dict.fromkeys(name for record in records for name in record))
    if suffix in (".csv", ".tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, names, delimiter="," if suffix == ".csv" else "\t")
        writer.writeheader()
        for record in records:
            writer.writerow(
                {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in record.items()}
            )
        return text.getvalue().encode()
    table = pyarrow.table({name: [record.get(name) for record in records] for name in names})
    stored = io.BytesIO()
    if suffix == ".parquet":
        pyarrow.parquet.write_table(table, stored, row_group_size=max(2, len(records) // 10))
    else:
        new_writer = pyarrow.ipc.new_stream if suffix == ".arrow" else pyarrow.ipc.new_file
        with new_writer(stored, table.schema) as writer:
            writer.write_table(table, max_chunksize=max(2, len(records) // 10))
    return stored.getvalue()


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(as_bytes(records, "".join(path.suffixes)))
    return path


def records_of(path, **settings):
    spec = CorpusSpec(path if isinstance(path, list) else str(path), **settings)
    return [record for part in find_inputs(spec) for record in part.records(spec)]


def texts_of(path, **settings):
    return [record.fields["text"] for record in records_of(path, **settings)]


def as_lists(rows):
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


class PlainHandler(http.server.SimpleHTTPRequestHandler):
    """Python's own, which has neither ranges nor tags."""

    def log_message(self, *_):
        pass


class RangeHandler(PlainHandler):
    """With both. It answers with the statuses in the server's `failures` first, and counts the bytes that it sends."""

    def send_head(self):
        if self.server.failures:
            self.send_response(self.server.failures.pop(0))
            self.send_header("Location", f"{self.path.partition('?')[0]}?signature=hunter2hunter2")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().send_head()
        content = path.read_bytes()
        first, last = map(int, self.headers.get("Range", f"bytes=0-{len(content) - 1}")[6:].split("-", 1))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.send_header("ETag", hashlib.md5(content).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.server.sent += last + 1 - first
        return io.BytesIO(content[first : last + 1])


@contextlib.contextmanager
def web_server(folder, handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.failures = []
        server.sent = 0
        # Clients hang up on a file of which they wanted only a piece.
        server.handle_error = lambda *_: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
