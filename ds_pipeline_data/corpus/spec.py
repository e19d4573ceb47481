"""What a corpus is, and how it is to be read."""

import codecs
from dataclasses import dataclass
from typing import Any

from ..errors import DataError

FORMATS = ("text", "jsonl", "json", "csv", "parquet", "tokens", "hub")


@dataclass
class CorpusSpec:
    """The keys of a source in the YAML file; docs/yaml.md describes each."""

    path: Any = None
    format: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str = "train"
    text: str = "text"
    prompt: str | None = None
    completion: str | None = None
    separator: str = ""
    messages: str | None = None
    documents: str = "file"
    parse_special_tokens: bool = False
    packing: str | None = None
    validation: float = 0.0
    streaming: bool = False

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else list(self.path)

    @property
    def columns(self) -> list[str]:
        if self.messages is not None:
            return [self.messages]
        return [self.text] if self.prompt is None or self.completion is None else [self.prompt, self.completion]

    @property
    def has_answers(self) -> bool:
        """Whether only part of each example is trained on."""
        return self.messages is not None or self.prompt is not None

    @property
    def how_packed(self) -> str:
        return self.packing or ("best_fit" if self.has_answers else "concatenate")

    def check(self, at: str = "") -> None:
        """`at` is the key path that messages begin with."""
        if not isinstance(self.path, str | list) or not self.path or not all(isinstance(p, str) for p in self.paths):
            raise DataError(f"{at}path is {self.path!r}. Give a file, a glob, a list of them, or a dataset's hub name.")
        choices = {
            "format": (None, *FORMATS),
            "documents": ("file", "paragraph", "line"),
            "packing": (None, "concatenate", "best_fit", "none"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise DataError(
                    f"{at}{name} is {getattr(self, name)!r}. Use one of {', '.join(filter(None, allowed))}."
                )
        if (self.prompt is None) != (self.completion is None) or (self.prompt and self.messages):
            raise DataError(f"{at}prompt and {at}completion go together, and not with messages. Name both or neither.")
        if self.has_answers and self.packing == "concatenate":
            raise DataError(
                f"{at}packing is concatenate, which would cut answers from their prompts. Use best_fit or none."
            )
        if not 0 <= self.validation < 1:
            raise DataError(f"{at}validation is {self.validation}. Give the share to hold out: 0 or more, and below 1.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"{at}encoding is {self.encoding!r}, which Python doesn't know. Try cp1252.") from None
