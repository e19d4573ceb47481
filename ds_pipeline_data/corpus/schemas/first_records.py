"""Check a spec against its corpus's first records and the tokenizer, before anything is tokenized."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

from ...errors import DataError
from ..notices import say_once
from ..readers.inputs import Input
from ..spec import CorpusSpec
from .contents import Content, Conversation, Pair, Preference, Text
from .preferences import content_reader
from .record_contents import ContentReader
from .values import is_printed_value

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Every start looks at the first records again, so a corpus mustn't be read to its end for that.
INPUTS_SEARCHED = 10
RECORDS_SEARCHED = 100
# Most conversations of a corpus may have no tools. The search ends at the first that has.
_RECORDS_SEARCHED_FOR_TOOLS = 100_000


def check_first_records(spec: CorpusSpec, inputs: list[Input], tokenizer: PreTrainedTokenizerFast) -> None:
    """Refuse a spec that leaves open how its first records are to be read, or has a setting that they can't use.

    Bad records are passed over here, and left to `on_bad`.

    Args:
        spec: The result of `recognised`.
        inputs: The result of `find_inputs`. Give all of them, not one shard's, so that every rank decides alike.
        tokenizer: The tokenizer that the corpus will be tokenized with.

    Raises:
        DataError: If the text spells a special token and `parse_special_tokens` isn't set; if a TSV file's quotes are
            ambiguous; if a CSV file's texts are printed lists or bytes; if pairs repeat their prompts; if `separator`
            or `tools` applies to none of the records; or if a file can't be read.
    """
    if inputs[0].is_tokenized:
        return
    reader = content_reader(spec, bool(tokenizer.chat_template), len(tokenizer))
    special_token = _any_special_token(tokenizer) if spec.parse_special_tokens is None else None
    kinds = set()
    contents = list(_first_contents(spec, inputs, reader))
    for location, content in contents:
        kinds.add(type(content))
        if special_token is not None:
            _refuse_special_tokens(content, special_token, location)
    if spec.template is None and kinds == {Text}:
        for part in inputs[:INPUTS_SEARCHED]:
            _refuse_printed_values(spec, part)
    if spec.is_paired:
        _check_forms_of_pairs(spec, [content for _, content in contents])
    if spec.separator and kinds == {Conversation}:
        raise DataError(
            f"`separator` is {spec.separator!r}, which doesn't apply to {spec.path}: its records are conversations, "
            "which the chat template lays out. Leave it out."
        )
    if spec.tools != CorpusSpec.tools:
        _require_tools(spec, inputs)


def _check_forms_of_pairs(spec: CorpusSpec, answers: list[Content]) -> None:
    """Warn of strings among conversations, and refuse texts that all repeat their prompt.

    One such text among others may be meant, as the answer to a greeting is.
    """
    texts = [answer for answer in answers if isinstance(answer, Pair) and answer.prompt]
    if texts and any(isinstance(answer, Conversation) for answer in answers):
        say_once(
            logging.WARNING,
            f"Of the pairs in {spec.path}, some are strings, which get no chat template, and others conversations. To "
            "make all conversations, name the prompt's column as `messages`.",
        )
    prompts = (text.prompt.removesuffix(spec.separator).strip() for text in texts)
    if texts and all(text.completion.lstrip().startswith(prompt) for text, prompt in zip(texts, prompts, strict=True)):
        raise DataError(
            f"in {spec.path}, the first answers all begin with their prompt, which would be trained on twice. Set "
            f"`ignore_columns: [{spec.pair_prompt or 'prompt'}]`, and their shared beginning is taken as the prompt."
        )


def _first_contents(spec: CorpusSpec, inputs: list[Input], reader: ContentReader) -> Iterator[tuple[str, Content]]:
    """Yield the location and the content of the first good records of the first input that has any."""
    for part in inputs[:INPUTS_SEARCHED]:
        has_content = False
        for record in islice(part.records(spec), RECORDS_SEARCHED):
            if record.ambiguity is not None:
                raise DataError(f"{record.location}: {record.ambiguity}")
            try:
                content = reader.content_of(record)
            except DataError:
                continue
            has_content = True
            for single in (content.chosen, content.rejected) if isinstance(content, Preference) else [content]:
                yield record.location, single
        if has_content:
            return


def _any_special_token(tokenizer: PreTrainedTokenizerFast) -> re.Pattern[str] | None:
    """Return a pattern that matches the text of any special token, or None if the tokenizer has none."""
    texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, texts))) if texts else None


def _refuse_special_tokens(content: Content, special_token: re.Pattern[str], location: str) -> None:
    # A conversation gets its markers from the chat template, so whatever its messages spell is text.
    if not isinstance(content, Text | Pair):
        return
    text = content.text if isinstance(content, Text) else content.prompt + content.completion
    spelt = special_token.search(text)
    if spelt is not None:
        raise DataError(
            f"{location}: the text spells {spelt[0]!r}, which is a special token of the tokenizer. Set "
            "`parse_special_tokens: true` to make it that token, as for text that a chat template has rendered, or "
            "`parse_special_tokens: false` to keep it as ordinary text."
        )


def _refuse_printed_values(spec: CorpusSpec, part: Input) -> None:
    """Raise if all the first texts of a CSV file are printed lists or bytes. One such among others may be meant."""
    if part.format != "csv":
        return
    cells = filter(None, (record.fields.get(spec.text) for record in islice(part.records(spec), RECORDS_SEARCHED)))
    first = next(cells, None)
    if first is not None and all(map(is_printed_value, chain([first], cells))):
        raise DataError(
            f"{part.name}: column {spec.text!r} has cells such as {first!r:.60}, which is how Python prints a list or "
            "bytes, as pandas does in a CSV file. Join or decode them before you save the table. To train on them as "
            f'they are, set `template: "{{{spec.text}}}"`, and leave out `text`.'
        )


def _require_tools(spec: CorpusSpec, inputs: list[Input]) -> None:
    records = islice(chain.from_iterable(part.records(spec) for part in inputs), _RECORDS_SEARCHED_FOR_TOOLS)
    if not any(spec.tools in record.fields for record in records):
        raise DataError(
            f"`tools` is {spec.tools!r}, but none of the first {_RECORDS_SEARCHED_FOR_TOOLS:,} records of {spec.path} "
            "has that column. Check the name, or leave it out."
        )
