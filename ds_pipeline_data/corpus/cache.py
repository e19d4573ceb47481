"""Preparing a corpus once, into a cache keyed by its content, the tokenizer and the settings."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch.utils.data import ConcatDataset, Dataset
from tqdm.auto import tqdm

from ..checkpoint.files import sync
from ..errors import DataError
from ..log import log
from .best_fit import arranged
from .examples import Encoder, Entry, entries, windows
from .inputs import Input, find_inputs
from .rows import PackedRows, Row, TokenRows
from .spec import CorpusSpec
from .token_files import TokenFile, TokenFileWriter
from .tokenizer import fingerprint

# Raise this when the same input would give other rows. Saved positions point into them, so keep the old way too.
_VERSION = 1
_WINDOW_BYTES = 2**20
# Examples are packed this many at a time, so that memory doesn't grow with the corpus.
_PACKING_WINDOW = 50_000
_SPLITS = ("train", "validation")
_REPORT = "report.json"


@dataclass(frozen=True)
class Corpus:
    train: Dataset[Row]
    validation: Dataset[Row] | None
    # Of the training part: documents, tokens (those in rows), truncated (examples), rows, slots.
    counts: dict[str, int]

    @property
    def fill(self) -> float:
        """The share of the rows' slots that hold real tokens."""
        return self.counts["tokens"] / self.counts["slots"]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_pipeline_data"


def open_corpus(
    spec: CorpusSpec,
    tokenizer: Any,
    length: int,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    vocabulary: int | None = None,
) -> Corpus:
    """Rows of `length` tokens. Any number of processes may call this at once: one prepares, and the others wait."""
    spec.check()
    cache, inputs = Path(cache_dir or default_cache_dir()).expanduser(), find_inputs(spec)
    parts: dict[str, list[tuple[TokenFile, range]]]
    if inputs[0].format == "tokens":
        files = [TokenFile(one.files[0]) for one in inputs]
        # In place there is only the end to hold out.
        kept = [file.documents - int(np.ceil(file.documents * spec.validation)) for file in files]
        parts = {
            "train": [(file, range(count)) for file, count in zip(files, kept, strict=True)],
            "validation": [(file, range(count, file.documents)) for file, count in zip(files, kept, strict=True)],
        }
    else:
        folder = _tokenized(inputs, spec, tokenizer, cache)
        parts = {split: [(file := TokenFile(folder / split), range(file.documents))] for split in _SPLITS}
    (train, counts), (validation, _) = (_rows(parts[split], spec, length, cache, vocabulary) for split in _SPLITS)
    if train is None or (spec.validation and validation is None):
        held = f"with validation: {spec.validation}, no {'training' if train is None else 'validation'} part is left of"
        problem = held if train or validation else "there is no text in"
        raise DataError(f"{problem} {spec.path}. Check the files{', or change the share' * bool(spec.validation)}.")
    return Corpus(train, validation, counts)


def _made_once(cache: Path, kind: str, identity: Any, make: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder for `identity`, and the report that `make` returned when it filled it."""
    name = f"{kind}-{hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()[:32]}"
    folder, staging = cache / name, cache / f".{name}.partial"
    try:
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f".{name}.lock"):
                if not folder.is_dir():
                    _fill(staging, folder, make)
    except OSError as error:
        raise DataError(
            f"the cache {cache} can't be written ({error}). Free some space, or set data.cache_dir."
        ) from None
    try:
        report = json.loads((folder / _REPORT).read_text())
        if any((folder / file).stat().st_size != size for file, size in report["sizes"].items()):
            raise ValueError("a file is truncated")
    except (OSError, ValueError) as error:
        raise DataError(f"{folder} is damaged ({error}). Delete that folder, and it will be made again.") from None
    return folder, report["result"]


def _fill(staging: Path, folder: Path, make: Callable[[Path], Any]) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        result = make(staging)
        sizes = {path.name: path.stat().st_size for path in staging.iterdir()}
        (staging / _REPORT).write_text(json.dumps({"result": result, "sizes": sizes}))
        for path in (*staging.iterdir(), staging):
            sync(path)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _content_digest(path: Path, cache: Path) -> str:
    """Remembered for as long as the file is untouched, so that a large corpus isn't read at every start."""

    def read(_: Path) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise DataError(f"{path} can't be read: {error.strerror}. Check its permissions.") from None

    facts = path.stat()
    identity = [str(path.resolve()), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
    return str(_made_once(cache / "digests", "file", identity, read)[1])


def _all_entries(inputs: list[Input], spec: CorpusSpec) -> Iterator[Entry]:
    for one in inputs:
        entry = None
        for entry in entries(one.read(), spec):
            yield entry
        if entry is None:
            log.warning("%s has no text. If it should, make it again.", ", ".join(map(str, one.files)))


def _tokenized(inputs: list[Input], spec: CorpusSpec, tokenizer: Any, cache: Path) -> Path:
    def tokenize(folder: Path) -> None:
        encoder = Encoder(spec, tokenizer)
        with contextlib.ExitStack() as stack:
            writers = [
                stack.enter_context(TokenFileWriter(folder / split, len(tokenizer), with_targets=spec.has_answers))
                for split in _SPLITS
            ]
            bar = stack.enter_context(
                tqdm(desc=f"tokenizing {spec.paths[0][-40:]}", unit="B", unit_scale=True, leave=False)
            )
            for window in windows(_all_entries(inputs, spec), _WINDOW_BYTES):
                for entry, example in zip(window, encoder.encode(window), strict=True):
                    writers[entry.held_out].add(*example)
                bar.update(sum(entry.size for entry in window))
        log.info("Tokenized %s: %s tokens.", spec.path, f"{sum(writer.tokens for writer in writers):,}")

    settings = {name: value for name, value in dataclasses.asdict(spec).items() if name not in ("path", "packing")}
    content = [[one.format, *(_content_digest(file, cache) for file in one.files)] for one in inputs]
    return _made_once(cache, "tokens", [content, fingerprint(tokenizer), settings], tokenize)[0]


def _rows(
    parts: list[tuple[TokenFile, range]], spec: CorpusSpec, length: int, cache: Path, vocabulary: int | None
) -> tuple[Dataset[Row] | None, dict[str, int]]:
    datasets: list[Any] = []
    counts = Counter(documents=0, tokens=0, truncated=0, rows=0, slots=0)
    for file, documents in parts:
        if not documents or not len(file.tokens):
            continue
        if spec.how_packed == "concatenate":
            start, stop = (int(file.edges(at, at)[0]) for at in (documents.start, documents.stop))
            datasets.append(TokenRows(file.prefix, length, span=(start, stop), vocabulary=vocabulary))
            counts.update(tokens=stop - start)
        else:
            plan, found = _planned(file, documents, length, spec.how_packed, cache)
            datasets.append(
                PackedRows(file.prefix, plan, length if spec.how_packed == "best_fit" else None, vocabulary)
            )
            counts.update(found)
        counts.update(documents=len(documents), rows=len(datasets[-1]), slots=len(datasets[-1]) * length)
    if not counts["rows"]:
        return None, dict(counts)
    return (datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)), dict(counts)


def _planned(file: TokenFile, documents: range, length: int, packing: str, cache: Path) -> tuple[Path, dict[str, int]]:
    def plan(folder: Path) -> dict[str, int]:
        counts, placed = Counter(tokens=0, truncated=0), 0
        with (folder / "plan.rows").open("wb") as ends, (folder / "plan.spans").open("wb") as spans:
            for first in documents[::_PACKING_WINDOW]:
                edges = file.edges(first, min(first + _PACKING_WINDOW, documents.stop))
                sizes = np.diff(edges)
                starts, kept = edges[:-1][sizes > 0], np.minimum(sizes[sizes > 0], length)
                rows = arranged(kept.tolist(), length, packing)
                order = np.array([example for row in rows for example in row], np.int64)
                spans.write(np.column_stack([starts, starts + kept])[order].astype("<i8").tobytes())
                ends.write((placed + np.cumsum([len(row) for row in rows])).astype("<i8").tobytes())
                placed += len(order)
                counts.update(tokens=int(kept.sum()), truncated=int((sizes > length).sum()))
        return dict(counts)

    identity = [_content_digest(Path(f"{file.prefix}.idx"), cache), documents.start, documents.stop, length, packing]
    folder, counts = _made_once(cache, "rows", identity, plan)
    return folder / "plan", counts
