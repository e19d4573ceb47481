"""Columns that other trainers give a meaning, so that a record which has one can't be trained on without it.

They come from the formats of TRL, axolotl, LLaMA-Factory, ms-swift, OpenAI, NeMo and Megatron. A column that the spec
reads, or lists in `ignore_columns`, is no concern here.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..spec import CorpusSpec
from .values import from_cell

_NEGATIVE = re.compile(r"false|no|bad|wrong|incorrect|rejected|undesirable|0(\.0+)?|-\d+(\.\d+)?")


class Meaning(NamedTuple):
    """What some columns mean to other trainers."""

    columns: tuple[str, ...]
    # The end of a sentence that begins with the column and its value, and a remedy if there is one.
    explanation: str
    # Whether a value that isn't empty would change what is trained on.
    matters: Callable[[Any], bool] = lambda _: True


def is_empty(value: Any) -> bool:
    """Return True for an empty string, list or object, also as a CSV cell spells it."""
    return isinstance(value, str | list | dict) and (not value or value in ("[]", "{}"))


def is_negative(value: Any) -> bool:
    """Return True if a verdict, or any in a list of them, is false, at most 0, or a word such as "no"."""
    # As text, since a CSV cell holds nothing else.
    text = str(value).strip().lower()
    verdicts = re.findall(r"[\w.-]+", text) if text.startswith("[") else [text]
    return any(map(_NEGATIVE.fullmatch, verdicts))


def _masks_more_than_questions(value: Any) -> bool:
    return not {role.strip() for role in str(value).lower().split(",")} <= {"user", "human", "system"}


def _is_not_one(value: Any) -> bool:
    return str(value).strip().lower() not in ("true", "1", "1.0")


def _has_more_than(count: int, value: Any) -> bool:
    numbers = from_cell(value)
    return not isinstance(numbers, list) or len(numbers) > count


MEDIA = Meaning(
    ("image", "images", "video", "videos", "audio", "audios", "pixel_values", "pixel_values_videos", "input_features"),
    "but only text is trained on, so the model wouldn't see it.",
)
MEDIA_LINKS = MEDIA._replace(
    columns=tuple(
        f"{medium}_{link}" for medium in ("image", "video", "audio") for link in ("url", "urls", "path", "paths")
    )
)
_WEIGHTS = Meaning(
    ("weight", "sample_weight", "loss_weight", "loss_scale"),
    "but every record has a weight of 1. To weight some records, make them a source of their own.",
    _is_not_one,
)
_MASKS = Meaning(
    ("loss_mask",),
    "which says what is trained on, but Megatron shifts it by a token and others don't. If it has a 1 at each of the "
    "`input_ids` that is to be predicted, set `input_ids: input_ids` and `labels: loss_mask`.",
)
_PREFERENCES = Meaning(
    (
        *("chosen", "rejected", "chosen_ids", "rejected_ids", "chosen_response", "rejected_response"),
        *("rejected_messages", "preferred_output", "non_preferred_output"),
    ),
    "which is part of a preference pair. To train on pairs, set objective.type to dpo or reward, or to a class with "
    "pairs = True. To train on the better answers alone, name their column as `completion` or `messages`.",
)
_MARGINS = Meaning(
    ("margin",),
    "by which TRL's reward model is to prefer the chosen answer, but only an objective of your own can read it.",
    lambda value: str(value).strip() not in ("0", "0.0"),
)
_VERDICTS = Meaning(("label", "kto_tag"), "which marks an answer that the model is not to give.", is_negative)
_STEP_VERDICTS = Meaning(("labels",), "which marks some of the answer as what the model is not to give.", is_negative)
_MASKED_ROLES = Meaning(
    ("mask",),
    "which says what isn't trained on, as NeMo's does, but it isn't read. Give such answers a `weight` of 0, or such "
    "tokens -100 in `labels`.",
    _masks_more_than_questions,
)
_CONTEXT = Meaning(
    ("system", "system_prompt", "history", "documents"),
    "which the answer may depend on, but it would be left out. Put it into the messages, or into the prompt with "
    "`template`.",
)
_SYSTEM_OF_PAIR = Meaning(
    ("system",),
    "which the answers may depend on, but strings have no place for it. To make the pair a conversation, name its "
    "prompt's column as `messages`; or put it into the prompt with `template`.",
)
_CHAT_OPTIONS = Meaning(
    ("tools", "functions", "chat_template_kwargs"),
    "which is for a chat template, but it would be left out. The record must be a conversation, and `tools` must name "
    "the column of its tools.",
)
_ALPACA_INPUT = Meaning(
    ("input",), "which belongs to the instruction, but it would be left out. Use `shape: alpaca`, or a `template`."
)
_OTHER_TARGETS = Meaning(
    ("shift_labels", "assistant_tokens_mask", "response_mask"),
    "which says what is trained on, but it isn't read. Give `labels`: the tokens, unshifted, with -100 at the others.",
)
_PACKED = "which says that the record is several documents, and they would attend to each other. Give each a record."
_DOCUMENT_LENGTHS = Meaning(("seq_lengths",), _PACKED, partial(_has_more_than, 1))
_DOCUMENT_EDGES = Meaning(("cu_seqlens", "cu_seq_lens_q"), _PACKED, partial(_has_more_than, 2))


def meanings(spec: CorpusSpec) -> dict[str, Meaning]:
    """Return the meaning of each column that could change what this spec's records should be trained as."""
    found = [MEDIA, _WEIGHTS, _MASKS]
    if spec.is_paired:
        found.append(_MARGINS)
    # Whoever names one half of a preference pair has chosen to do without the other.
    elif set(spec.columns).isdisjoint(_PREFERENCES.columns):
        found.append(_PREFERENCES)
    # Beside plain text, `label` is a document's class, and `image_url` is among the metadata of a web page.
    if spec.has_answers:
        found += [_VERDICTS, _MASKED_ROLES, MEDIA_LINKS]
    if spec.input_ids is not None:
        found += [_OTHER_TARGETS, _DOCUMENT_LENGTHS, _DOCUMENT_EDGES]
    elif spec.has_answers:
        found += [_STEP_VERDICTS, _CONTEXT, _CHAT_OPTIONS._replace(columns=(spec.tools, *_CHAT_OPTIONS.columns))]
    if spec.is_paired:
        found.append(_SYSTEM_OF_PAIR)
    if "instruction" in spec.columns:
        found.append(_ALPACA_INPUT)
    settled = {*spec.columns, *spec.ignored_columns}
    return {column: meaning for meaning in found for column in meaning.columns if column not in settled}


def objection(column: str, value: Any, meaning: Meaning) -> str | None:
    """Return why a record can't be trained on without this column, with the remedy, or None if it can."""
    if is_empty(value) or not meaning.matters(value):
        return None
    return f"column {column!r} is {value!r:.60}, {meaning.explanation} {how_to_ignore(column)}"


def how_to_ignore(name: str, noun: str = "column") -> str:
    """Return the sentence that says how to leave out a column, or a key of its messages, on purpose."""
    return f"To train as if the {noun} weren't there, set `ignore_columns: [{name}]`."
