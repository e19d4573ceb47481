"""From a spec's paths to the files, or the hub dataset, that they stand for."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DataError
from .formats.csv_files import read_csv
from .formats.decoding import DECOMPRESSORS
from .formats.json_files import read_json, read_json_lines
from .formats.parquet_files import read_parquet
from .formats.plain_text import read_text
from .formats.record import Columns, Record
from .spec import FORMATS, CorpusSpec
from .token_files import TokenFile

PYTHON_DOCS = "builtin:python-docs"
_FORMAT_BY_SUFFIX = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".bin": "tokens",
    ".idx": "tokens",
}
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


@dataclass(frozen=True)
class Input:
    """One part of a corpus that can be read from its start any number of times: a file, a hub dataset or its shard."""

    format: str
    # The local files whose content decides the records, for the cache's key. A streamed hub dataset has none.
    files: tuple[Path, ...]
    # Token files have no records: `TokenFile` reads them in place.
    read: Callable[[Columns], Iterator[Record]]
    # Whatever else decides the records, as plain JSON values, for the cache's key.
    identity: tuple[Any, ...] = ()

    @property
    def is_tokenized(self) -> bool:
        """Whether it is a file of tokens, which has no records."""
        return self.format == "tokens"

    def records(self, spec: CorpusSpec) -> Iterator[Record]:
        """With at least the columns that the spec reads."""
        return self.read(Columns(tuple(spec.columns), tuple(spec.optional_columns)))

    def open_tokens(self, row_version: int) -> TokenFile:
        """The tokens of such a file, divided into documents as that row version did."""
        return TokenFile(self.files[0])


def find_inputs(spec: CorpusSpec) -> list[Input]:
    """A corpus's inputs in the order of its paths, with each glob's matches sorted by name.

    There is at least one, no file comes twice, and either all are token files or none is.
    """
    found: list[Input] = []
    for given in spec.paths:
        found += _inputs_at(given, spec)
    inputs = _without_repeats(found)
    formats = {part.format for part in inputs}
    if "tokens" in formats and len(formats) > 1:
        raise DataError(f"{spec.path} names both token files and text. Make each kind a source of its own.")
    return inputs


def _inputs_at(given: str, spec: CorpusSpec) -> list[Input]:
    """What one path stands for. Local files win over a hub dataset of the same name."""
    if given == PYTHON_DOCS:
        return [_python_docs(spec.text)]
    if spec.format == "hub":
        return _hub_inputs(given, spec)
    files = _matching_files(given)
    if files:
        return [_file_input(path, spec) for path in files]
    if spec.format is None and _is_hub_name(given):
        return _hub_inputs(given, spec)
    raise DataError(f"no file matches {given!r}, looked for from {Path.cwd()}. Check the path.")


def _without_repeats(inputs: list[Input]) -> list[Input]:
    """Globs may overlap, and one may match both halves of a pair of token files."""
    by_identity = {part.files or id(part): part for part in inputs}
    return list(by_identity.values())


def _is_hub_name(given: str) -> bool:
    """Whether `given` looks like `owner/dataset`, and not like a mistyped path, which deserves its own error."""
    path = Path(given)
    return bool(_HUB_NAME.fullmatch(given)) and _format_by_name(path) is None and not path.parent.exists()


def _matching_files(given: str) -> list[Path]:
    """The files that a path, a prefix of token files or a glob names."""
    path = Path(given).expanduser()
    if path.is_dir():
        raise DataError(
            f"{given} is a folder. Name its files, as in {given}/*.jsonl; or set `format: hub` for a dataset's."
        )
    # Literal names come first, because one may hold characters that mean something in a glob.
    for literal in (path, Path(f"{path}.idx"), Path(f"{path}.bin")):
        if literal.is_file():
            return [literal]
    matches = sorted(glob.glob(str(path), recursive=True))
    return [Path(match) for match in matches if Path(match).is_file()]


def _format_by_name(path: Path) -> str | None:
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())


def _file_input(path: Path, spec: CorpusSpec) -> Input:
    """One local file, with the parser for the format that the spec or the file's name gives."""
    file_format = spec.format or _format_by_name(path)
    if file_format is None:
        raise DataError(
            f"the format of {path} can't be told from its name. Set `format` to one of {', '.join(FORMATS)}."
        )
    if file_format == "tokens":
        return Input(file_format, (path.with_suffix(".idx"),), lambda _: iter(()))
    parsers: dict[str, Callable[[Columns], Iterator[Record]]] = {
        "text": lambda _: read_text(path, spec.encoding, spec.documents, spec.text),
        "jsonl": lambda _: read_json_lines(path, spec.encoding),
        "json": lambda _: read_json(path, spec.encoding),
        "csv": lambda columns: read_csv(path, spec.encoding, columns.required),
        "parquet": partial(read_parquet, path),
    }
    return Input(file_format, (path,), parsers[file_format])


def _python_docs(column: str) -> Input:
    """Python's own help pages: real text that every installation has, so that a first run needs no download."""
    from pydoc_data import topics

    def read(_: Columns) -> Iterator[Record]:
        for name, text in sorted(topics.topics.items()):
            yield Record({column: text}, f"Python's help on {name}")

    return Input("text", (Path(topics.__file__),), read)


def _hub_inputs(name: str, spec: CorpusSpec) -> list[Input]:
    """A hub dataset as one input; or, when it is streamed, one for each of its shards, to be shuffled like files."""
    import datasets

    try:
        dataset = datasets.load_dataset(name, spec.subset, split=spec.split, streaming=spec.streaming)
    except Exception as error:
        raise DataError(
            f"{name!r} is no file here, and can't be loaded as a dataset ({type(error).__name__}: {error}). "
            "Check the path, or the name, `subset` and `split`."
        ) from None

    if not spec.streaming:
        files = tuple(Path(cached["filename"]) for cached in dataset.cache_files)
        return [Input("hub", files, partial(_read_hub, dataset, name))]
    inputs = []
    for index in range(dataset.num_shards):
        shard = dataset.shard(dataset.num_shards, index)
        inputs.append(Input("hub", (), partial(_read_hub, shard, f"{name}, file {index + 1}")))
    return inputs


def _read_hub(dataset: Iterable[dict[str, Any]], label: str, _: Columns) -> Iterator[Record]:
    return (Record(fields, f"{label}, row {number}") for number, fields in enumerate(dataset, 1))
