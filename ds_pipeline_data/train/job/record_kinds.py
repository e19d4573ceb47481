"""What a corpus's records are taken as, for the log, the commands and the choice of stop tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ...corpus import CorpusSpec
from ...corpus.omissions import Omissions
from ...corpus.readers.inputs import Input, find_inputs
from ...corpus.schemas.contents import Conversation, Preference
from ...corpus.tokenize.encoder import RecordEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class RecordKind(NamedTuple):
    """The shape of a corpus's records."""

    # One of the choices of a spec's `shape`; or "template", "pairs" or "token_files".
    shape: str
    # With the columns that are read.
    in_words: str
    # Whether they go through the chat template.
    is_conversation: bool = False


def record_kind(spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast) -> RecordKind:
    """Return what a corpus's records are taken as. Its columns must be named. This may read the first record."""
    first = find_inputs(spec)[0]
    if first.is_tokenized:
        return RecordKind("token_files", "token files")
    columns = ", ".join(map(repr, spec.columns))
    if spec.is_paired:
        is_conversation = _begins_with_conversation(first, spec, tokenizer)
        how = ", through the chat template" if is_conversation else ""
        return RecordKind("pairs", f"preference pairs ({columns}){how}", is_conversation)
    if spec.input_ids is not None:
        return RecordKind("input_ids", f"tokens ({columns})")
    if spec.shape == "sharegpt":
        return RecordKind("sharegpt", f"ShareGPT's conversations ({columns})", is_conversation=True)
    if spec.messages is not None:
        return RecordKind("messages", f"conversations ({columns})", is_conversation=True)
    if not spec.has_answers and spec.template is not None:
        return RecordKind("template", f"plain text from a template ({columns})")
    if not spec.has_answers:
        return RecordKind("text", "plain text" if first.format == "text" else f"plain text ({columns})")
    is_conversation = _begins_with_conversation(first, spec, tokenizer)
    how = ", through the chat template" if is_conversation else ""
    if spec.shape == "alpaca":
        return RecordKind("alpaca", f"Alpaca's instruction, input and output{how}", is_conversation)
    if spec.template is not None:
        return RecordKind("template", f"a prompt from a template, and a completion ({columns}){how}", is_conversation)
    return RecordKind("prompt_completion", f"a prompt and a completion ({columns}){how}", is_conversation)


def _begins_with_conversation(part: Input, spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast) -> bool:
    """Return True if the first record's prompt and completion are lists of messages, and not strings."""
    omissions = Omissions(skips_bad=spec.on_bad == "skip")
    entry = next(RecordEncoder(spec, tokenizer).entries(part.records(spec), omissions), None)
    content = None if entry is None else entry.content
    return isinstance(content.chosen if isinstance(content, Preference) else content, Conversation)
