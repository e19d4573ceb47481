"""What a corpus is, and how it is to be read."""

import codecs
import string
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from ..errors import DataError

FORMATS = ("text", "jsonl", "json", "csv", "parquet", "arrow", "tokens", "hub")
# The columns in which TRL and transformers mark the tokens that are trained on.
LOSS_MASKS = ("completion_mask", "assistant_masks")
_DOCUMENTS = ("file", "paragraph", "line")
_PACKINGS = ("concatenate", "best_fit", "none")


class Shape(NamedTuple):
    """A common set of columns."""

    in_words: str
    columns: tuple[str, ...]
    # The spec's fields that name them.
    settings: dict[str, Any]


# In the order in which they are recognised.
SHAPES = {
    "text": Shape("plain text", ("text",), {}),
    "input_ids": Shape("tokens, in input_ids and any labels", ("input_ids",), {"input_ids": "input_ids"}),
    "messages": Shape("conversations, in messages", ("messages",), {"messages": "messages"}),
    "sharegpt": Shape("ShareGPT's conversations", ("conversations",), {"messages": "conversations"}),
    "alpaca": Shape("Alpaca's instruction, input and output", ("instruction", "output"), {}),
    "prompt_completion": Shape(
        "a prompt and a completion", ("prompt", "completion"), {"prompt": "prompt", "completion": "completion"}
    ),
}


@dataclass
class CorpusSpec:
    """Where a corpus is, which of its columns to train on, and how they become rows.

    Its fields are also the keys of a source in the YAML file. Making one checks nothing: `check` does, and
    `open_corpus` and `TextStream` call it.

    Attributes:
        path: A file, a glob, a folder, a URL, a dataset's hub name, "builtin:python-docs", or a list of them.
        format: "text", "jsonl", "json", "csv", "parquet", "arrow", "tokens" or "hub". By default a file's name decides.
        encoding: That of text files without a byte-order mark. UTF-8 by default.
        subset: A hub dataset's configuration.
        split: That of a hub dataset, or of a saved `DatasetDict`.
        text: The column of plain text, all of which is trained on.
        prompt: A column that the model is given but not trained on. It goes with `completion`.
        completion: The column that follows the prompt, and is trained on.
        separator: Text to put between the prompt and the completion.
        messages: A column of `{role, content}` lists. Only the assistant's turns are trained on.
        documents: What a document is in a text file: the "file", a "paragraph" or a "line".
        parse_special_tokens: Whether text like `<|endoftext|>` in the data becomes that token, or stays text.
            By default it stays text, but the choice is asked for if the first records spell such a token.
        packing: "concatenate" joins documents and cuts them into rows, "best_fit" packs whole examples into rows, and
            "none" gives each its own. By default plain text is concatenated, and the rest is packed by best fit.
        validation: The share to hold out, from 0 to below 1.
        streaming: Whether to tokenize while training, as `TextStream` does, and not beforehand.
        shape: Which common set of columns the records have, if none is named above: "text", "input_ids", "messages",
            "sharegpt", "alpaca" or "prompt_completion". By default the first record that fits any decides.
        template: Text with columns' names in braces. It is the whole text, or with `completion` the prompt.
        tools: The column of the tools that a conversation may call, where the records have it.
        input_ids: A column of tokens, which are taken as they are.
        labels: With `input_ids`: a column of the same tokens, with -100 at those that aren't trained on; or
            "completion_mask" or "assistant_masks", which have 0 there.
        on_bad: What to do about a record that can't be made an example: "raise" or "skip".
        on_long: What to do about an example that doesn't fit a row: "raise", the default, "cut" or "skip".
        revision: A hub dataset's branch, tag or commit.
        data_files: Which of a hub dataset's files to read: a pattern, or a list of them.
        dtype: The type of the tokens in a `.bin` file that has no `.idx`, such as "uint16".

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
    parse_special_tokens: bool | None = None
    packing: str | None = None
    validation: float = 0.0
    streaming: bool = False
    _: KW_ONLY
    shape: str | None = None
    template: str | None = None
    tools: str = "tools"
    input_ids: str | None = None
    labels: str | None = None
    on_bad: str = "raise"
    on_long: str | None = None
    revision: str | None = None
    data_files: Any = None
    dtype: str | None = None

    @property
    def paths(self) -> list[str]:
        """`path` as a list, however it was given."""
        if isinstance(self.path, str):
            return [self.path]
        return list(self.path)

    @property
    def names_columns(self) -> bool:
        """Whether it says which columns to read, so that nothing has to be recognised."""
        named = (self.prompt, self.completion, self.messages, self.template, self.input_ids)
        return self.text != "text" or self.shape in ("text", "alpaca") or any(name is not None for name in named)

    @property
    def columns(self) -> list[str]:
        """The columns that every record must have."""
        if self.input_ids is not None:
            return [self.input_ids] if self.labels is None else [self.input_ids, self.labels]
        if self.shape == "alpaca":
            return list(SHAPES["alpaca"].columns)
        if self.template is not None:
            names = [column for _, column in template_parts(self.template)] + [self.completion]
            return [name for name in dict.fromkeys(names) if name is not None]
        if self.messages is not None:
            return [self.messages]
        if self.prompt is not None and self.completion is not None:
            return [self.prompt, self.completion]
        return [self.text]

    @property
    def optional_columns(self) -> list[str]:
        """The columns that are used where a record has them."""
        if self.input_ids is not None:
            return ["labels", "attention_mask", *LOSS_MASKS]
        if not self.has_answers:
            return []
        of_conversations = [self.tools, "system", "chat_template_kwargs"]
        return ["input", "history", *of_conversations] if self.shape == "alpaca" else of_conversations

    @property
    def has_answers(self) -> bool:
        """Whether only part of each example is trained on."""
        return self.shape == "alpaca" or any(name is not None for name in (self.messages, self.completion, self.labels))

    @property
    def how_packed(self) -> str:
        """`packing`, or its default for this kind of data."""
        if self.packing:
            return self.packing
        return "best_fit" if self.has_answers else "concatenate"

    @property
    def long_rule(self) -> str:
        """`on_long`, or its default."""
        return self.on_long or "raise"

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
        _require_choice(f"{at}on_bad", self.on_bad, ("raise", "skip"))
        if self.on_long is not None:
            _require_choice(f"{at}on_long", self.on_long, ("cut", "skip", "raise"))
        self._check_columns(at)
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

    def _check_columns(self, at: str) -> None:
        has_prompt = self.prompt is not None or (self.template is not None and self.completion is not None)
        if has_prompt != (self.completion is not None) or (self.prompt and self.messages):
            raise DataError(f"{at}prompt and {at}completion go together, and not with messages. Name both or neither.")
        if self.labels is not None and self.input_ids is None:
            raise DataError(f"{at}labels goes with {at}input_ids. Name the column of tokens too.")
        named = [name for name in ("prompt", "messages", "template", "input_ids") if getattr(self, name) is not None]
        if len(named) > 1:
            raise DataError(f"{at}{named[0]} and {at}{named[1]} each say what a record is. Keep one of them.")
        if self.shape is not None:
            _require_choice(f"{at}shape", self.shape, tuple(SHAPES))
            if named and named[0] not in SHAPES[self.shape].settings:
                raise DataError(f"{at}shape is {self.shape}, which has no {at}{named[0]}. Keep one of them.")
        if self.template is not None and not any(column for _, column in template_parts(self.template)):
            raise DataError(f"{at}template is {self.template!r:.60}, which names no column. Write one as {{question}}.")


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """A template as stretches of text, each with the column that follows it. Raises `DataError` if it is malformed."""
    remedy = "Put only columns' names in braces, and write {{ and }} for braces that are text."
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise DataError(f"the template {template!r:.60} can't be read ({error}). {remedy}") from None
    if any(column == "" or layout or conversion for _, column, layout, conversion in parsed):
        raise DataError(f"the template {template!r:.60} has more or less than a name in braces. {remedy}")
    return [(text, column) for text, column, _, _ in parsed]


def _require_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DataError(f"{key} is {value!r}. Use one of {', '.join(choices)}.")
