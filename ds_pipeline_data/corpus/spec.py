"""What a corpus is, and how it is to be read."""

import codecs
from dataclasses import dataclass
from typing import Any

from ..errors import DataError

FORMATS = ("text", "jsonl", "json", "csv", "parquet", "tokens", "hub")
_DOCUMENTS = ("file", "paragraph", "line")
_PACKINGS = ("concatenate", "best_fit", "none")


# The fields' names, order and values go into the token cache's key, so a change here orphans every user's cache.
@dataclass
class CorpusSpec:
    """Where a corpus is, which of its columns to train on, and how they become rows.

    Its fields are also the keys of a source in the YAML file. Making one checks nothing: `check` does, and
    `open_corpus` and `TextStream` call it.

    Attributes:
        path: A file, a glob, a list of them, a dataset's hub name, or "builtin:python-docs".
        format: "text", "jsonl", "json", "csv", "parquet", "tokens" or "hub". By default each file's name decides.
        encoding: That of text files without a byte-order mark. UTF-8 by default.
        subset: A hub dataset's configuration.
        split: A hub dataset's split.
        text: The column of plain text, all of which is trained on.
        prompt: A column that the model is given but not trained on. It goes with `completion`.
        completion: The column that follows the prompt, and is trained on.
        separator: Text to put between the prompt and the completion.
        messages: A column of `{role, content}` lists. Only the assistant's turns are trained on.
        documents: What a document is in a text file: the "file", a "paragraph" or a "line".
        parse_special_tokens: Whether text like `<|endoftext|>` in the data becomes that token, or stays text.
        packing: "concatenate" joins documents and cuts them into rows, "best_fit" packs whole examples into rows, and
            "none" gives each its own. By default plain text is concatenated, and the rest is packed by best fit.
        validation: The share to hold out, from 0 to below 1.
        streaming: Whether to tokenize while training, as `TextStream` does, and not beforehand.

    Example:
        >>> spec = CorpusSpec("pairs/*.jsonl", prompt="question", completion="answer", validation=0.05)
        >>> spec.columns, spec.how_packed
        (['question', 'answer'], 'best_fit')
    """

    # A string or a list of them, which OmegaConf has no annotation for.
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
        """`path` as a list, however it was given."""
        if isinstance(self.path, str):
            return [self.path]
        return list(self.path)

    @property
    def columns(self) -> list[str]:
        """The columns that are read from each record: the messages, the prompt and the completion, or the text."""
        if self.messages is not None:
            return [self.messages]
        if self.prompt is not None and self.completion is not None:
            return [self.prompt, self.completion]
        return [self.text]

    @property
    def has_answers(self) -> bool:
        """Whether only part of each example is trained on."""
        return self.messages is not None or self.prompt is not None

    @property
    def how_packed(self) -> str:
        """`packing`, or its default for this kind of data."""
        if self.packing:
            return self.packing
        return "best_fit" if self.has_answers else "concatenate"

    def check(self, at: str = "") -> None:
        """Refuse settings that are wrong in themselves or together. No file is opened.

        Args:
            at: What to put before a field's name in the message, such as "data.sources.web.".

        Raises:
            DataError: For the first wrong setting.
        """
        is_given = isinstance(self.path, str | list) and bool(self.path)
        if not is_given or not all(isinstance(path, str) for path in self.paths):
            raise DataError(f"{at}path is {self.path!r}. Give a file, a glob, a list of them, or a dataset's hub name.")
        if self.format is not None:
            _require_choice(f"{at}format", self.format, FORMATS)
        _require_choice(f"{at}documents", self.documents, _DOCUMENTS)
        if self.packing is not None:
            _require_choice(f"{at}packing", self.packing, _PACKINGS)
        is_half_a_pair = (self.prompt is None) != (self.completion is None)
        if is_half_a_pair or (self.prompt and self.messages):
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


def _require_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DataError(f"{key} is {value!r}. Use one of {', '.join(choices)}.")
