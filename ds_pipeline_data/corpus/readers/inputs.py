"""From a spec's paths to the files, or the hub dataset, that they stand for."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...errors import DataError
from ...storage.remote_files import data_url
from ..schemas.unread_columns import meanings
from ..spec import FORMATS, ON_LONG_IS_FOR, CorpusSpec, idle_setting_error
from ..token_files.arrays import DTYPES, TokenArray
from ..token_files.megatron import TokenFile
from .arrow_files import read_arrow
from .csv_files import read_csv
from .decoding import COMPRESSIONS
from .file_names import format_by_name
from .file_search import Folder, search
from .folders import data_files_in
from .hub_datasets import data_files, load_hub_dataset, read_hub_dataset, rows_digest
from .json_files import read_json, read_json_lines
from .parquet_files import read_parquet
from .plain_text import read_text
from .record import Columns, DataFile, Record
from .splits import warn_of_held_out_files

PYTHON_DOCS = "builtin:python-docs"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_OF_RECORDS = (
    *("prompt", "completion", "separator", "messages", "tools", "template", "input_ids", "labels", "shape"),
    *("parse_special_tokens", "on_bad"),
)
_OF_COLUMNS = ("text", "ignore_columns")
# The settings that only some inputs have a use for, and which inputs those are.
_SETTINGS_FOR = {
    "format": "files and hub datasets",
    "encoding": "text, JSON and CSV files",
    "quoting": "CSV and TSV files",
    "documents": "plain text files",
    "subset": "hub datasets, and folders under `format: hub`",
    "split": "hub datasets, saved DatasetDicts, and folders whose files are named for splits",
    "revision": "datasets on the hub",
    "data_files": "hub datasets, and folders under `format: hub`",
    "dtype": "arrays of tokens that have no .idx file",
    **dict.fromkeys(_OF_COLUMNS, "records that have columns, which plain text and token files don't"),
    "pad_token_id": "two-dimensional .npy files",
    **dict.fromkeys(_OF_RECORDS, "records, which token files don't have"),
}


@dataclass(frozen=True)
class Input:
    """One part of a corpus that can be read from its start any number of times: a file, a hub dataset or its shard."""

    format: str
    # For messages.
    name: str
    # The local files whose content decides the records, for the cache's key. A URL or a streamed hub dataset has none.
    files: tuple[Path, ...]
    # Token files have no records: `TokenFile` reads them in place.
    read: Callable[[Columns], Iterator[Record]]
    # Those of `_SETTINGS_FOR` that it has a use for.
    settings: tuple[str, ...] = _OF_RECORDS
    # Works out `identity`, which may take reading all of it, and which a stream never needs.
    identify: Callable[[], tuple[Any, ...]] = tuple
    # For an array of tokens that has no index.
    array: TokenArray | None = None
    # Whether it was chosen among a folder's files, and whether their names put others in another split.
    is_of_folder: bool = False
    has_other_splits: bool = False

    @cached_property
    def identity(self) -> tuple[Any, ...]:
        """Whatever decides the records besides `files`, as plain JSON values, for the cache's key."""
        return self.identify()

    @property
    def is_tokenized(self) -> bool:
        """Whether the input is a file of tokens, which has no records."""
        return self.format == "tokens"

    def records(self, spec: CorpusSpec) -> Iterator[Record]:
        """Return the records, with the columns that the spec reads and those that it mustn't overlook."""
        optional = dict.fromkeys([*spec.optional_columns, *meanings(spec)])
        # Any of a pair's other columns may be its prompt.
        with_others = spec.is_paired and spec.pair_prompt is None and spec.template is None
        return self.records_with(Columns(tuple(spec.columns), tuple(optional), spec.ignored_columns, with_others))

    def records_with(self, columns: Columns) -> Iterator[Record]:
        """Return the records, with at least the wanted columns where they have them, and without the ignored ones."""
        records = self.read(columns)
        return map(partial(_without, columns.ignored), records) if columns.ignored else records

    def open_tokens(self) -> TokenFile:
        """Open the tokens of a file that `is_tokenized`."""
        if self.array is not None:
            return self.array
        return TokenFile(self.files[0])


def _without(columns: tuple[str, ...], record: Record) -> Record:
    return record._replace(fields={name: value for name, value in record.fields.items() if name not in columns})


def find_inputs(spec: CorpusSpec) -> list[Input]:
    """Return a corpus's inputs in the order of its paths, with the files of each glob and folder sorted by name.

    There is at least one, no file comes twice, and either all are token files or none is.
    """
    # Credentials are refused before any other message can quote them.
    for given in (*spec.paths, *data_files(spec)):
        data_url(given)
    if spec.dtype is not None and spec.dtype not in DTYPES:
        raise DataError(f"`dtype` is {spec.dtype!r}. Use one of {', '.join(DTYPES)}.")
    found: list[Input] = []
    for given in spec.paths:
        found += _inputs_at(given, spec)
    inputs = _without_repeats(found)
    formats = {part.format for part in inputs}
    if "tokens" in formats and len(formats) > 1:
        raise DataError(f"{spec.path} names both token files and text. Make each kind a source of its own.")
    if (spec.is_paired or spec.token_values) and not all("text" in part.settings for part in inputs):
        raise DataError(
            f"{spec.path} has plain text or token files, which have no columns such as {spec.columns[-1]!r}. Give "
            "records, as in JSON Lines or Parquet; or set another objective.type."
        )
    _check_idle_settings(spec, inputs)
    return inputs


def _check_idle_settings(spec: CorpusSpec, inputs: list[Input]) -> None:
    """Refuse a setting that no input has a use for."""
    used = {name for part in inputs for name in part.settings}
    if any(path != PYTHON_DOCS for path in spec.paths):
        used.add("format")
    # False asks for nothing that token files don't have.
    if not spec.parse_special_tokens:
        used.add("parse_special_tokens")
    for name, purpose in _SETTINGS_FOR.items():
        if name not in used and getattr(spec, name) != getattr(CorpusSpec, name):
            raise idle_setting_error(spec, name, purpose)
    if inputs[0].is_tokenized and spec.how_packed == "concatenate" and spec.on_long is not None:
        raise idle_setting_error(spec, "on_long", ON_LONG_IS_FOR)


def _inputs_at(given: str, spec: CorpusSpec) -> list[Input]:
    """Return the inputs that one path stands for. Local files win over a hub dataset of the same name."""
    if given == PYTHON_DOCS:
        return [_python_docs(spec.text)]
    if spec.format == "hub":
        return _hub_inputs(given, spec)
    inputs = []
    matches = search(given)
    for match in matches:
        inputs += _folder_inputs(match, spec) if isinstance(match, Folder) else [_file_input(match, spec)]
    if len(matches) > 1:
        warn_of_held_out_files(given, [part.name for part in inputs])
    if inputs:
        return inputs
    if spec.format is None and _is_hub_name(given):
        return _hub_inputs(given, spec)
    origin = "" if data_url(given) else f", looked for from {Path.cwd()}"
    raise DataError(f"no file matches {given!r}{origin}. Check the path.")


def _without_repeats(inputs: list[Input]) -> list[Input]:
    """Return each input once. Globs may overlap, and one may match both halves of a pair of token files."""
    by_identity = {part.files or (id(part) if part.format == "hub" else part.name): part for part in inputs}
    return list(by_identity.values())


def _is_hub_name(given: str) -> bool:
    """Return True if `given` looks like `owner/dataset`, and not like a mistyped path, which has its own error."""
    return bool(_HUB_NAME.fullmatch(given)) and format_by_name(given) is None and not Path(given).parent.exists()


def _folder_inputs(folder: Folder, spec: CorpusSpec) -> list[Input]:
    files, has_splits, has_other_splits = data_files_in(folder, spec.format, spec.split)
    inputs = [replace(_file_input(file, spec), is_of_folder=True, has_other_splits=has_other_splits) for file in files]
    if has_splits:
        return [replace(part, settings=(*part.settings, "split")) for part in inputs]
    return inputs


def _file_input(file: DataFile, spec: CorpusSpec) -> Input:
    """Return the input for one file, with the parser for the format that the spec or the file's name gives."""
    file_format = spec.format or format_by_name(file.name)
    if file_format is None:
        raise DataError(
            f"the format of {file} can't be told from its name. Set `format` to one of {', '.join(FORMATS)}."
        )
    if file_format == "tokens":
        return _token_input(file, spec)
    parsers: dict[str, tuple[Callable[[Columns], Iterator[Record]], tuple[str, ...]]] = {
        "text": (partial(_read_text, file, spec), ("encoding", "documents")),
        "jsonl": (partial(read_json_lines, file, spec.encoding), ("encoding", *_OF_COLUMNS)),
        "json": (partial(read_json, file, spec.encoding), ("encoding", *_OF_COLUMNS)),
        "csv": (partial(read_csv, file, spec.encoding, spec.quoting), ("encoding", "quoting", *_OF_COLUMNS)),
        "parquet": (partial(read_parquet, file), _OF_COLUMNS),
        "arrow": (partial(read_arrow, file), _OF_COLUMNS),
    }
    read, settings = parsers[file_format]
    if isinstance(file, Path):
        return Input(file_format, str(file), (file,), read, _OF_RECORDS + settings)
    return Input(file_format, str(file), (), read, _OF_RECORDS + settings, file.identity)


def _read_text(file: DataFile, spec: CorpusSpec, _: Columns) -> Iterator[Record]:
    return read_text(file, spec.encoding, spec.documents, spec.text)


def _token_input(file: DataFile, spec: CorpusSpec) -> Input:
    """Return the input for one of Megatron's pairs, given any of its files, or for an array of tokens."""
    if not isinstance(file, Path):
        raise DataError(
            f"{file} is a token file, and those are memory-mapped, which a URL can't be. Copy it to a local disk or a "
            "mounted file system."
        )
    index = file.with_suffix(".idx")
    suffix = file.suffix.lower()
    if suffix in (".idx", ".mask") or (suffix != ".npy" and index.is_file()):
        return Input("tokens", str(index), (index,), _no_records, settings=())
    if suffix in COMPRESSIONS:
        raise DataError(f"{file} is compressed, but token files are memory-mapped. Decompress it.")
    array = TokenArray(file, spec.dtype, spec.validation)
    if not array.has_documents and spec.how_packed != "concatenate":
        raise DataError(
            f"{file} doesn't say where its documents end, so they can't be packed as {spec.how_packed}. Use `packing: "
            "concatenate`, or write them with `TokenFileWriter`."
        )
    settings = ("dtype", "pad_token_id") if array.has_documents else ("dtype",)
    return Input("tokens", str(file), (file,), _no_records, settings=settings, array=array)


def _no_records(_: Columns) -> Iterator[Record]:
    return iter(())


def _python_docs(column: str) -> Input:
    """Return Python's help pages as an input: real text that needs no download, for a first run."""
    from pydoc_data import topics

    def read(_: Columns) -> Iterator[Record]:
        for name, text in sorted(topics.topics.items()):
            yield Record({column: text}, f"Python's help on {name}")

    return Input("text", PYTHON_DOCS, (Path(topics.__file__),), read)


def _hub_inputs(name: str, spec: CorpusSpec) -> list[Input]:
    """Return a hub dataset as one input, or if it is streamed as one for each shard, to be shuffled like files."""
    dataset = load_hub_dataset(name, spec)
    settings: tuple[str, ...] = (*_OF_RECORDS, *_OF_COLUMNS, "subset", "split", "data_files")
    if not Path(name).is_dir():
        settings += ("revision",)
    if not spec.streaming:
        files = tuple(Path(cached["filename"]) for cached in dataset.cache_files)
        return [Input("hub", name, files, partial(read_hub_dataset, dataset, name), settings)]
    inputs = []
    for index in range(dataset.num_shards):
        shard = dataset.shard(dataset.num_shards, index)
        label = f"{name}, file {index + 1}"
        read = partial(read_hub_dataset, shard, label)
        inputs.append(Input("hub", label, (), read, settings, partial(rows_digest, shard, label)))
    return inputs
