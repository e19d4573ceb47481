"""Columns that other trainers give a meaning, so that a record which has one can't be trained on without it.

They come from the formats of TRL, axolotl, LLaMA-Factory, ms-swift, OpenAI and Megatron. A column that the spec reads,
or lists in `ignore_columns`, is no concern here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..spec import CorpusSpec
from .values import from_cell


class Meaning(NamedTuple):
    """What some columns mean to other trainers."""

    columns: tuple[str, ...]
    # The end of a sentence that begins with the column and its value, and a remedy if there is one.
    explanation: str
    # Whether a value that isn't empty would change what is trained on.
    matters: Callable[[Any], bool] = lambda _: True


def _is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0")


def _is_not_one(value: Any) -> bool:
    return str(value).strip().lower() not in ("true", "1", "1.0")


def _has_more_than(count: int, value: Any) -> bool:
    numbers = from_cell(value)
    return not isinstance(numbers, list) or len(numbers) > count


_MEDIA = Meaning(
    ("image", "images", "video", "videos", "audio", "audios", "pixel_values", "pixel_values_videos", "input_features"),
    "but only text is trained on, so the model wouldn't see it.",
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
    "which is part of a preference pair, and those aren't supported. To train on the better answers alone, name their "
    "column as `completion` or `messages`.",
)
_VERDICTS = Meaning(("label", "kto_tag"), "which marks an answer that the model is not to give.", _is_false)
_CONTEXT = Meaning(
    ("system", "system_prompt", "history"),
    "which the answer may depend on, but it would be left out. Put it into the messages, or into the prompt with "
    "`template`.",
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
    found = [_MEDIA, _WEIGHTS, _MASKS]
    # Whoever names one half of a preference pair has chosen to do without the other.
    if set(spec.columns).isdisjoint(_PREFERENCES.columns):
        found.append(_PREFERENCES)
    # Beside plain text, `label` is a document's class.
    if spec.has_answers:
        found.append(_VERDICTS)
    if spec.input_ids is not None:
        found += [_OTHER_TARGETS, _DOCUMENT_LENGTHS, _DOCUMENT_EDGES]
    elif spec.has_answers:
        found += [_CONTEXT, _CHAT_OPTIONS._replace(columns=(spec.tools, *_CHAT_OPTIONS.columns))]
    if "instruction" in spec.columns:
        found.append(_ALPACA_INPUT)
    settled = {*spec.columns, *spec.ignored_columns}
    return {column: meaning for meaning in found for column in meaning.columns if column not in settled}


def objection(column: str, value: Any, meaning: Meaning) -> str | None:
    """Return why a record can't be trained on without this column, with the remedy, or None if it can."""
    is_empty = isinstance(value, str | list | dict) and (not value or value in ("[]", "{}"))
    if is_empty or not meaning.matters(value):
        return None
    return f"column {column!r} is {value!r:.60}, {meaning.explanation} {how_to_ignore(column)}"


def how_to_ignore(column: str) -> str:
    """Return the sentence that says how to leave a column out on purpose."""
    return f"To train as if the column weren't there, set `ignore_columns: [{column}]`."
