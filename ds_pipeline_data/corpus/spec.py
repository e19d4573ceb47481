"""What a corpus is, and how it is to be read."""

import string
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from ..errors import DataError

FORMATS = ("text", "jsonl", "json", "csv", "parquet", "arrow", "tokens", "hub")
# The columns in which TRL and transformers mark the tokens that are trained on.
LOSS_MASKS = ("completion_mask", "assistant_masks")
ON_LONG_IS_FOR = "`packing` best_fit and none; a concatenated document goes on in the next row"
PAIR_COLUMNS = ("chosen", "rejected")
# Where a preference pair's prompt is looked for, if the spec doesn't name its column.
PROMPT_COLUMNS = ("prompt", "conversations", "messages", "instruction", "question")
_PROMPT_OF_SHAPE = {"sharegpt": "conversations", "messages": "messages", "alpaca": "instruction"}
_QUOTINGS = ("csv", "none")
_DOCUMENTS = ("file", "paragraph", "line")
_PACKINGS = ("concatenate", "best_fit", "none")


class Shape(NamedTuple):
    """A common set of columns."""

    in_words: str
    columns: tuple[str, ...]
    # The spec's fields that name them.
    settings: dict[str, Any]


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


def shapes_among(columns: Collection[str]) -> list[str]:
    """Return the name of each shape all of whose columns are among `columns`."""
    return [name for name, shape in SHAPES.items() if all(column in columns for column in shape.columns)]


@dataclass
class CorpusSpec:
    """Where a corpus is, which of its columns to train on, and how they become rows.

    Its fields are also the keys of a source in the YAML file. Making one checks nothing: `check` does, and
    `open_corpus` and `TextStream` call it. A setting that applies to none of the corpus's files or records is refused.

    Attributes:
        path: Where the data is: a file, a glob, a folder, a URL, a dataset's name on the Hugging Face Hub,
            "builtin:python-docs", or a list of them.
        format: The files' format: "text", "jsonl", "json", "csv", "parquet", "arrow", "tokens" or "hub". By default
            each file's suffix decides.
        encoding: The encoding of text, JSON and CSV files, such as "cp1252" or "utf-16". By default it is UTF-8.
        subset: The configuration to load of a hub dataset.
        split: The split to read of a hub dataset, of a saved `DatasetDict`, or of a folder whose files are named for
            splits, as train.jsonl and test.jsonl are.
        text: The column that holds plain text, all of which is trained on.
        prompt: The column that the model is given but isn't trained on. It needs `completion`, or pairs.
        completion: The column that follows the prompt and is trained on. It needs `prompt` or `template`.
        separator: Text to put between a prompt and a completion that are strings.
        messages: The column that holds conversations, as lists of `{role, content}`. Only the assistant's turns are
            trained on.
        documents: What counts as one document in a plain text file: the "file", a "paragraph" or a "line".
        parse_special_tokens: Whether text like `<|endoftext|>` in the data becomes that token (true) or stays text
            (false). If it isn't set, such text in the first records is refused, and later it stays text.
        packing: How examples become rows. "concatenate" joins documents and cuts them into rows, "best_fit" packs whole
            examples into rows, and "none" gives each its own row. By default plain text is concatenated, and examples
            with answers are packed by best fit; in a YAML run, only if the model can take that.
        validation: The share of the data to hold out for validation, from 0 to below 1.
        streaming: Whether to tokenize while training, and not beforehand. It is for a corpus too large to prepare.
        shape: The common set of columns to read: "text", "input_ids", "messages", "sharegpt", "alpaca" or
            "prompt_completion". It is needed only if no column is named and the records fit more than one.
        template: Text with column names in braces, such as "Q: {question}", that each record fills in. It makes the
            whole text, or with `completion` the prompt.
        tools: The column that holds the tools which a conversation may call.
        input_ids: The column that holds tokens, for records that are tokenized already.
        labels: The column that says which of the `input_ids` are trained on. It has the same tokens with -100 at the
            others; or it is "completion_mask", "assistant_masks" or "loss_mask", and has 1 at those and 0 elsewhere.
        on_bad: What to do with a record that can't be made an example: "raise" an error, or "skip" and count it.
        on_long: What to do with an example that is longer than a row: "raise" an error, which is the default, "cut" off
            its end, or "skip" it. It doesn't apply to documents that are concatenated.
        revision: The branch, tag or commit to load of a hub dataset.
        data_files: The files to read of a hub dataset: a pattern, or a list of them.
        dtype: The type of the tokens in a `.bin` file that has no `.idx`, such as "uint16".
        quoting: What double quotes mean in a CSV or TSV file: "csv" if they enclose cells, or "none" if they are text.
            By default they enclose cells, but a TSV row that could be read both ways is refused.
        ignore_columns: A column, or a list of columns, to treat as absent. Without it, a record is refused if it has a
            column that other trainers act on and this one doesn't, such as `images`, `rejected` or a false `label`.
            A name like `messages.train_detail` stands for that key of each message in the column `messages`.
        pad_token_id: The token that pads the rows of a two-dimensional `.npy` file, or "none" if they aren't padded.
            Padding is left out. If it isn't set, a row that begins or ends with the same token twice is refused.
        chosen: For preference pairs, the column that holds the better answer. Their prompt is in `prompt`, `messages`
            or `template`; or else in a column of a usual name, or at the beginning of both answers. In a YAML run
            whose objective takes pairs, it is "chosen" by default.
        rejected: The column that holds the worse answer. In such a run it is "rejected" by default.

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
    quoting: str | None = None
    # A string or a list of them.
    ignore_columns: Any = None
    pad_token_id: int | str | None = None
    chosen: str | None = None
    rejected: str | None = None

    @property
    def is_paired(self) -> bool:
        """Whether each record is a preference pair, and so makes two examples that share a row."""
        return self.chosen is not None or self.rejected is not None

    @property
    def pair_prompt(self) -> str | None:
        """For preference pairs, the column of their prompts, if the spec names it."""
        return self.prompt or self.messages or _PROMPT_OF_SHAPE.get(self.shape or "")

    @property
    def token_values(self) -> Mapping[str, Any]:
        """The columns of numbers that go into the rows, with their types. Only a `SpecWithValues` has any."""
        return {}

    @property
    def paths(self) -> list[str]:
        """`path` as a list, however it was given."""
        if isinstance(self.path, str):
            return [self.path]
        return list(self.path)

    @property
    def ignored_columns(self) -> tuple[str, ...]:
        """`ignore_columns` as a tuple, however it was given."""
        if isinstance(self.ignore_columns, str):
            return (self.ignore_columns,)
        return tuple(self.ignore_columns or ())

    @property
    def names_columns(self) -> bool:
        """Whether the spec says which columns to read, so that nothing has to be recognised."""
        named = (self.prompt, self.completion, self.messages, self.template, self.input_ids, self.chosen)
        return self.text != "text" or self.shape in ("text", "alpaca") or any(name is not None for name in named)

    @property
    def columns(self) -> list[str]:
        """The columns that every record must have."""
        return [*self._content_columns, *self.token_values]

    @property
    def _content_columns(self) -> list[str]:
        if self.is_paired:
            in_template = [column for _, column in template_parts(self.template or "")]
            names = [self.chosen, self.rejected, self.pair_prompt, *in_template]
            return [name for name in dict.fromkeys(names) if name is not None]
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
            return ["labels", "attention_mask", "position_ids", *LOSS_MASKS]
        if not self.has_answers:
            return []
        of_conversations = [self.tools, "system", "chat_template_kwargs"]
        if self.is_paired:
            return [*PROMPT_COLUMNS, "input", "history", *of_conversations]
        return ["input", "history", *of_conversations] if self.shape == "alpaca" else of_conversations

    @property
    def has_answers(self) -> bool:
        """Whether only part of each example is trained on."""
        named = (self.messages, self.completion, self.labels, self.chosen)
        return self.shape == "alpaca" or any(name is not None for name in named)

    @property
    def how_packed(self) -> str:
        """`packing`, or its default for this kind of data."""
        if self.packing:
            return self.packing
        if self.is_paired:
            return "none"
        return "best_fit" if self.has_answers or self.token_values else "concatenate"

    @property
    def long_rule(self) -> str:
        """`on_long`, or its default. A pair that is too long is a bad record."""
        return self.on_long or (self.on_bad if self.is_paired else "raise")

    def check(self, at: str = "") -> None:
        """Refuse settings that are wrong in themselves or together, or that apply to nothing. No file is opened.

        Args:
            at: What to put before a field's name in the message, such as "data.sources.web.".

        Raises:
            DataError: For the first wrong setting.
        """
        self.check_path(at)
        if self.format is not None:
            _require_choice(f"{at}format", self.format, FORMATS)
        _require_choice(f"{at}documents", self.documents, _DOCUMENTS)
        if self.quoting is not None:
            _require_choice(f"{at}quoting", self.quoting, _QUOTINGS)
        if self.packing is not None:
            _require_choice(f"{at}packing", self.packing, _PACKINGS)
        _require_choice(f"{at}on_bad", self.on_bad, ("raise", "skip"))
        if self.on_long is not None:
            _require_choice(f"{at}on_long", self.on_long, ("cut", "skip", "raise"))
        self._check_columns(at)
        if self.token_values and self.packing == "concatenate":
            raise DataError(
                f"{at}packing is concatenate, which has no place for the columns {list(self.token_values)}. Use "
                "best_fit or none."
            )
        if self.has_answers and self.packing == "concatenate":
            raise DataError(
                f"{at}packing is concatenate, which would cut answers from their prompts. Use best_fit or none."
            )
        if not 0 <= self.validation < 1:
            raise DataError(f"{at}validation is {self.validation}. Give the share to hold out: 0 or more, and below 1.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise DataError(
                f"{at}encoding is {self.encoding!r}, which is no text encoding that Python knows. Try cp1252 or utf-16."
            ) from None
        self._check_ignored_columns(at)
        # Otherwise the records decide the shape, and `recognised` checks again.
        if self.names_columns:
            self._check_idle_settings(at)

    def check_path(self, at: str = "") -> None:
        """Do the part of `check` that makes sure of `paths`, which holds whatever the records are."""
        is_given = isinstance(self.path, str | list) and bool(self.path)
        if not is_given or not all(isinstance(path, str) for path in self.paths):
            raise DataError(f"{at}path is {self.path!r}. Give a file, a glob, a list of them, or a dataset's hub name.")

    def _check_columns(self, at: str) -> None:
        has_prompt = self.prompt is not None or (self.template is not None and self.completion is not None)
        if self.is_paired:
            self._check_pairs(at)
        elif has_prompt != (self.completion is not None) or (self.prompt and self.messages):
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

    def _check_pairs(self, at: str) -> None:
        if None in (self.chosen, self.rejected) or self.chosen == self.rejected:
            raise DataError(
                f"{at}chosen is {self.chosen!r}, and {at}rejected is {self.rejected!r}. Name two different columns."
            )
        conflicts = {
            "completion": (self.completion is not None, "Name the answers' columns as chosen and rejected"),
            "input_ids": (self.input_ids is not None, "Give their text, which is tokenized here"),
            "shape": (self.shape not in (None, *_PROMPT_OF_SHAPE), "Leave it out"),
            "packing": (self.how_packed != "none", "Each has a row of its own: leave it out, and set data.regroup"),
            "on_long": (self.on_long == "cut", "Without their ends the answers can't be compared: use skip"),
        }
        for name, (is_set, remedy) in conflicts.items():
            if is_set:
                raise DataError(f"{at}{name} is {getattr(self, name)!r}, but the records are pairs. {remedy}.")

    def _check_ignored_columns(self, at: str) -> None:
        is_list = isinstance(self.ignore_columns, str | list | tuple | None)
        if not is_list or not all(isinstance(column, str) for column in self.ignored_columns):
            raise DataError(f"{at}ignore_columns is {self.ignore_columns!r:.60}. Give a list of column names.")
        for column in self.ignored_columns:
            if self.names_columns and column in self.columns:
                raise DataError(f"{at}ignore_columns has {column!r}, which is a column to train on. Take it out.")

    def _check_idle_settings(self, at: str) -> None:
        """Refuse a setting that records with these columns have no use for."""
        has_completion = self.completion is not None or self.shape == "alpaca" or self.is_paired
        uses = {
            "text": (self.text in self.columns, "plain text, but other columns are named"),
            "separator": (has_completion, "a prompt and a completion"),
            "tools": (has_completion or self.messages is not None, "conversations"),
            # False asks for nothing that tokens don't have.
            "parse_special_tokens": (self.input_ids is None or not self.parse_special_tokens, "text, not for tokens"),
            "on_long": (self.how_packed != "concatenate", ON_LONG_IS_FOR),
        }
        for name, (is_used, purpose) in uses.items():
            if not is_used and getattr(self, name) != getattr(CorpusSpec, name):
                raise idle_setting_error(self, name, purpose, at)


@dataclass
class SpecWithValues(CorpusSpec):
    """A corpus whose rows also have numbers for each token, which an objective asks for.

    Attributes:
        values: By column, numpy's type of one token's value, such as "float32" or `("int64", 8)`.
    """

    values: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    def token_values(self) -> Mapping[str, Any]:
        return self.values


def idle_setting_error(spec: CorpusSpec, name: str, purpose: str, at: str = "") -> DataError:
    """Return the error for a setting that applies to nothing in the corpus. `purpose` says what it would apply to."""
    return DataError(
        f"`{at}{name}` is {getattr(spec, name)!r}, which doesn't apply to {spec.path}. It is for {purpose}. "
        "Leave it out."
    )


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Split a template into texts, each with the column that follows it. Raise `DataError` if it is malformed."""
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
