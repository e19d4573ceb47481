"""Columns of numbers that go into a row beside its tokens, such as a teacher's logits or a record's weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ..chat.values import from_json
from ..spec import CorpusSpec
from .values import is_missing

# A structured array with an element for each token, and a field for each column.
TokenValues = NDArray[np.void]


def value_type(spec: CorpusSpec) -> np.dtype[np.void] | None:
    """Return the structured type of one token's values, or None if the corpus has none."""
    return np.dtype(list(spec.token_values.items())) if spec.token_values else None


def numbers_in(fields: Mapping[str, Any], of_token: np.dtype[np.void]) -> dict[str, NDArray[Any]]:
    """Return a record's values by column: one for each of its tokens, or one for all. Raises `DataError`."""
    return {column: _numbers(fields[column], column, of_token[column]) for column in of_token.names or ()}


def _numbers(value: Any, column: str, wanted: np.dtype[Any]) -> NDArray[Any]:
    try:
        given = np.array(from_json(value))
    except ValueError:
        raise _wrong_value_error(value, column, wanted) from None
    if is_missing(value) or given.dtype.kind not in "biuf" or wanted.shape not in (given.shape, given.shape[1:]):
        raise _wrong_value_error(value, column, wanted)
    with np.errstate(all="ignore"):
        numbers = given.astype(wanted.base)
    if not np.isfinite(numbers).all() or (wanted.base.kind == "i" and (numbers != given).any()):
        raise _wrong_value_error(value, column, wanted)
    return numbers


def _wrong_value_error(value: Any, column: str, wanted: np.dtype[Any]) -> DataError:
    kind = "whole number" if wanted.base.kind == "i" else "finite number"
    one = f"{list(wanted.shape)} {kind}s" if wanted.shape else f"a {kind}"
    return DataError(f"column {column!r} is {value!r:.60}. Give {one}, or a list with that for each token.")


def for_each_token(numbers: Mapping[str, NDArray[Any]], of_token: np.dtype[np.void], tokens: int) -> TokenValues:
    """Return what `numbers_in` gave, for an example of this many tokens. Raises `DataError` for another count."""
    values = np.zeros(tokens, of_token)
    for column, given in numbers.items():
        if given.ndim > of_token[column].ndim and len(given) != tokens:
            raise DataError(
                f"column {column!r} has {len(given)} values for {tokens} tokens. Give one for all, or one for each "
                "token, special ones included. A pair's answers share their values."
            )
        values[column] = given
    return values
