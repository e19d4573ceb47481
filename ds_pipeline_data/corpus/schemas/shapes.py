"""Telling from a corpus's first records which of the common shapes its records have."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ...errors import DataError
from ..notices import say_once
from ..readers.csv_files import MissingHeaderError
from ..readers.inputs import Input, find_inputs
from ..readers.record import Columns, Record
from ..spec import LOSS_MASKS, SHAPES, CorpusSpec
from .record_contents import columns_read

# Every start recognises the shape again, so a corpus that has none mustn't be read to its end for that.
_INPUTS_SEARCHED = 10
_RECORDS_SEARCHED = 100


class _Sample(NamedTuple):
    """What one record shows of its corpus."""

    shape: str
    # The column that says which tokens are trained on, if it has one.
    labels: str | None


def recognised(spec: CorpusSpec, inputs: list[Input] | None = None) -> CorpusSpec:
    """The spec with its columns named: by the user, by its `shape`, or else by the first record that fits one.

    A column called `text` comes before any other shape. If no shape fits, the spec is returned as it is, and reading
    it says which columns there are.
    """
    if spec.names_columns:
        return spec
    inputs = inputs or find_inputs(spec)
    if inputs[0].is_tokenized:
        return spec
    sample = _first_sample(inputs)
    shape = spec.shape
    if shape is None and sample is not None:
        shape = sample.shape
    if shape is None:
        return spec
    named = replace(spec, shape=shape, **SHAPES[shape].settings)
    if shape == "input_ids" and sample is not None and sample.labels is not None:
        named = replace(named, labels=sample.labels)
    if spec.shape is None and shape != "text":
        say_once(logging.INFO, f"The records of {spec.path} are taken as {SHAPES[shape].in_words}.")
    return named


def unused_columns(spec: CorpusSpec, part: Input) -> list[str]:
    """Those of an input's first record that the spec makes no use of."""
    record = _first_with(part, spec.columns)
    if record is None:
        return []
    is_text_pair = spec.completion is not None and not any(
        isinstance(record.fields.get(name), list) for name in spec.columns
    )
    used = columns_read(spec, as_conversation=not is_text_pair)
    return [name for name in record.fields if not _is_among(name, used, part)]


def _first_sample(inputs: list[Input]) -> _Sample | None:
    """Of the first record that fits a shape. An empty file or a bad record at the start mustn't hide the rest."""
    for part in inputs[:_INPUTS_SEARCHED]:
        for record in _first_records(part):
            for name, shape in SHAPES.items():
                if set(shape.columns) <= set(record.fields):
                    present = [
                        found for found in ("labels", *LOSS_MASKS) if _is_among(found, list(record.fields), part)
                    ]
                    return _Sample(name, present[0] if present else None)
    return None


def _first_records(part: Input) -> Iterator[Record]:
    """Up to where it can't be read, which reading it in earnest will explain."""
    # A CSV file's header is found by the columns that it must have, so each shape's are tried.
    for name, shape in SHAPES.items():
        try:
            yield from islice(part.read(Columns(shape.columns)), _RECORDS_SEARCHED)
            return
        except MissingHeaderError:
            continue
        except DataError:
            if part.format == "csv" and name != "text":
                # Read as plain text, it would be blamed for its header, and not for this.
                raise
            return


def _is_among(column: str, names: Sequence[str], part: Input) -> bool:
    """Only a CSV file's columns match in any case."""
    if part.format == "csv":
        return column.casefold() in map(str.casefold, names)
    return column in names


def _first_with(part: Input, columns: list[str]) -> Record | None:
    """None if the input can't be read with these columns, which reading it in earnest will explain."""
    try:
        return next((record for record in part.read(Columns(tuple(columns))) if record.error is None), None)
    except DataError:
        return None
