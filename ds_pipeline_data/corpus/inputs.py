"""From a spec's paths to the files, or the hub dataset, that they stand for."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DataError
from . import text_files
from .spec import FORMATS, CorpusSpec
from .text_files import Record

PYTHON_DOCS = "builtin:python-docs"
_SUFFIXES = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".bin", ".idx"], "tokens"),
    ".json": "json",
    ".parquet": "parquet",
}
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


@dataclass(frozen=True)
class Input:
    """Something that can be read from its start."""

    format: str
    # The files whose content decides its own.
    files: tuple[Path, ...]
    read: Callable[[], Iterator[Record]]


def find_inputs(spec: CorpusSpec) -> list[Input]:
    """In the order given, and each glob's matches by name."""
    found: list[Input] = []
    for given in spec.paths:
        if given == PYTHON_DOCS:
            found.append(_python_docs(spec.text))
        elif spec.format == "hub":
            found += _hub(given, spec)
        elif files := _files(given):
            found += [_file(path, spec) for path in files]
        elif spec.format is None and _is_hub_name(given):
            found += _hub(given, spec)
        else:
            raise DataError(f"no file matches {given!r}, looked for from {Path.cwd()}. Check the path.")
    # Both halves of a pair of token files may have matched.
    found = list({(one.files or id(one)): one for one in found}.values())
    if len({one.format == "tokens" for one in found}) > 1:
        raise DataError(f"{spec.path} names both token files and text. Make each kind a source of its own.")
    return found


def _is_hub_name(given: str) -> bool:
    path = Path(given)
    return bool(_HUB_NAME.fullmatch(given)) and _format_by_name(path) is None and not path.parent.exists()


def _files(given: str) -> list[Path]:
    path = Path(given).expanduser()
    if path.is_dir():
        raise DataError(
            f"{given} is a folder. Name its files, as in {given}/*.jsonl; or set `format: hub` for a dataset's."
        )
    for literal in (path, Path(f"{path}.idx"), Path(f"{path}.bin")):
        if literal.is_file():
            return [literal]
    return [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if Path(match).is_file()]


def _format_by_name(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in text_files.OPENERS else path
    return _SUFFIXES.get(name.suffix.lower())


def _file(path: Path, spec: CorpusSpec) -> Input:
    kind = spec.format or _format_by_name(path)
    if kind is None:
        raise DataError(
            f"the format of {path} can't be told from its name. Set `format` to one of {', '.join(FORMATS)}."
        )
    if kind == "tokens":
        return Input(kind, (path.with_suffix(".idx"),), lambda: iter(()))
    readers: dict[str, Callable[[], Iterator[Record]]] = {
        "text": partial(text_files.read_text, path, spec.encoding, spec.documents, spec.text),
        "jsonl": partial(text_files.read_json_lines, path, spec.encoding),
        "json": partial(text_files.read_json, path, spec.encoding),
        "csv": partial(text_files.read_csv, path, spec.encoding, spec.columns),
        "parquet": partial(_read_parquet, path, spec.columns),
    }
    return Input(kind, (path,), readers[kind])


def _read_parquet(path: Path, columns: list[str]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            # With a column missing, all are read, so that the error can list them.
            wanted = columns if set(columns) <= set(file.schema_arrow.names) else None
            rows = (row for batch in file.iter_batches(256, columns=wanted) for row in batch.to_pylist())
            yield from (Record(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{path} can't be read as Parquet: {error} If it was cut short, copy it again.") from None


def _python_docs(column: str) -> Input:
    from pydoc_data import topics

    def read() -> Iterator[Record]:
        return (Record({column: text}, f"Python's help on {name}") for name, text in sorted(topics.topics.items()))

    return Input("text", (Path(topics.__file__),), read)


def _hub(name: str, spec: CorpusSpec) -> list[Input]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, spec.subset, split=spec.split, streaming=spec.streaming)
    except Exception as error:
        raise DataError(
            f"{name!r} is no file here, and can't be loaded as a dataset ({type(error).__name__}: {error}). "
            "Check the path, or the name, `subset` and `split`."
        ) from None

    def read(part: Any, label: str) -> Iterator[Record]:
        return (Record(row, f"{label}, row {number}") for number, row in enumerate(part, 1))

    if not spec.streaming:
        files = tuple(Path(entry["filename"]) for entry in dataset.cache_files)
        return [Input("hub", files, partial(read, dataset, name))]
    count = dataset.num_shards
    return [Input("hub", (), partial(read, dataset.shard(count, n), f"{name}, file {n + 1}")) for n in range(count)]
