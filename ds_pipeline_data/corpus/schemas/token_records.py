"""Take the tokens, and the mask of those that are trained on, out of a record that is tokenized already."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ..spec import LOSS_MASKS
from .contents import Tokens
from .unread_columns import how_to_ignore
from .values import from_cell, is_missing

# transformers' label for a token that isn't trained on.
_NO_LABEL = -100


def tokens_in(fields: dict[str, Any], column: str, labels: str | None, vocabulary: int) -> Tokens:
    """Return a record's tokens without their padding. Raise `DataError` if they aren't one valid document.

    Args:
        fields: The record's columns.
        column: The one that has the tokens.
        labels: The one that says which are trained on, or None if all are.
        vocabulary: The tokenizer's size.
    """
    tokens = _whole_numbers(fields, column)
    targets = _targets(fields, tokens, column, labels)
    # What `attention_mask` masks is padding, which rows get anew.
    is_real = _mask(fields, "attention_mask", len(tokens)) if _has(fields, "attention_mask") else slice(None)
    if _has(fields, "position_ids"):
        positions = _whole_numbers(fields, "position_ids", len(tokens))[is_real]
        if (np.diff(positions) != 1).any():
            raise DataError(
                "column 'position_ids' doesn't count up by 1 throughout, so the record is several documents, and they "
                f"would attend to each other. Give each a record. {how_to_ignore('position_ids')}"
            )
    tokens = tokens[is_real]
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise DataError(
            f"{column!r} has tokens from {tokens.min()} to {tokens.max()}, and the tokenizer has {vocabulary}. Use the "
            "tokenizer that made them."
        )
    return Tokens(tokens, None if targets is None else targets[is_real])


def _targets(
    fields: dict[str, Any], tokens: NDArray[np.int64], column: str, labels: str | None
) -> NDArray[np.bool_] | None:
    """Return for each token whether it is trained on, or None if all are."""
    if labels is None:
        for name in ("labels", *LOSS_MASKS):
            if _has(fields, name):
                raise DataError(
                    f"this record has {name}, which would be ignored. Set `labels: {name}` beside {column!r}."
                )
        return None
    if labels != "labels" and _has(fields, "labels"):
        raise DataError(
            "this record has labels, which would be ignored. Set `labels: labels`; masks still count. "
            + how_to_ignore("labels")
        )
    if labels in (*LOSS_MASKS, "loss_mask"):
        targets = _mask(fields, labels, len(tokens))
    else:
        values = _whole_numbers(fields, labels, len(tokens))
        targets = values != _NO_LABEL
        if (values != tokens)[targets].any():
            raise DataError(
                f"{labels!r} must be {column!r} with {_NO_LABEL} at what isn't trained on, but it has other tokens. If "
                "it is shifted, shift it back: the loss does that."
            )
    for mask in LOSS_MASKS:
        if _has(fields, mask):
            targets &= _mask(fields, mask, len(tokens))
    return targets


def _has(fields: dict[str, Any], column: str) -> bool:
    return not is_missing(fields.get(column))


def _mask(fields: dict[str, Any], column: str, length: int) -> NDArray[np.bool_]:
    flags = from_cell(fields[column])
    if not isinstance(flags, list) or not all(flag in (0, 1) for flag in flags):
        raise DataError(
            f"column {column!r} is {flags!r:.60}, and a mask has only 0 and 1. Other numbers stand for weights, or for "
            "several documents in one record, and neither is supported. Give each document a record of its own."
        )
    _require_length(flags, column, length)
    return np.array(flags, np.bool_)


def _whole_numbers(fields: dict[str, Any], column: str, length: int | None = None) -> NDArray[np.int64]:
    value = from_cell(fields[column])
    if not isinstance(value, list) or not all(type(number) is int and abs(number) < 2**63 for number in value):
        raise DataError(f"column {column!r} is {value!r:.60}. Make it a list of whole numbers, or remove the record.")
    if length is not None:
        _require_length(value, column, length)
    return np.array(value, np.int64)


def _require_length(numbers: list[Any], column: str, length: int) -> None:
    if len(numbers) != length:
        raise DataError(f"column {column!r} has {len(numbers)} numbers for {length} tokens. Give it one for each.")
