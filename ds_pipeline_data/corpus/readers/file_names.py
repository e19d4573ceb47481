"""What a file's name says about its format."""

from pathlib import PurePosixPath

from .decoding import COMPRESSIONS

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
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".idx": "tokens",
    ".mask": "tokens",
    ".npy": "tokens",
}


def format_by_name(name: str) -> str | None:
    """Return the format that a file name's suffix stands for, ignoring a suffix of compression, or None."""
    path = PurePosixPath(name)
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())
