"""What a file's name says about its format."""

from pathlib import PurePosixPath

from .decoding import DECOMPRESSORS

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
    """The format that its suffix stands for, under any suffix of compression."""
    path = PurePosixPath(name)
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())
