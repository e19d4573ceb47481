"""Telling from a corpus's first record which of the common shapes its records have."""

import logging
from dataclasses import replace

from ..errors import DataError
from .formats.record import Columns, Record
from .inputs import Input, find_inputs
from .notices import say_once
from .spec import SHAPES, CorpusSpec


def recognised(spec: CorpusSpec, inputs: list[Input] | None = None) -> CorpusSpec:
    """The spec with its columns named: by the user, by its `shape`, or else by what its first record has.

    A column called `text` comes before any other shape. If no shape fits, the spec is returned as it is, and reading
    it says which columns there are.
    """
    if spec.names_columns or spec.row_version == 1:
        return spec
    first = (inputs or find_inputs(spec))[0]
    if first.is_tokenized:
        return spec
    record = _first_record(first)
    if record is None:
        return spec
    shape = spec.shape or next((name for name in SHAPES if _fits(name, record)), None)
    if shape is None:
        return spec
    named = replace(spec, shape=shape, **SHAPES[shape].settings)
    if shape == "input_ids" and "labels" in record.fields:
        named = replace(named, labels="labels")
    if spec.shape is None and shape != "text":
        say_once(logging.INFO, f"The records of {spec.path} are taken as {SHAPES[shape].in_words}.")
    return named


def unused_columns(spec: CorpusSpec, part: Input) -> list[str]:
    """Those of an input's first record that the spec makes no use of."""
    record = _first_with(part, spec.columns)
    used = (*spec.columns, *spec.optional_columns)
    return [] if record is None else [name for name in record.fields if name not in used]


def _fits(shape: str, record: Record) -> bool:
    return set(SHAPES[shape].columns) <= set(record.fields)


def _first_record(part: Input) -> Record | None:
    # A CSV file's header is found by the columns that it must have, so each shape's are tried.
    records = (_first_with(part, list(shape.columns)) for shape in SHAPES.values())
    return next((record for record in records if record is not None), None)


def _first_with(part: Input, columns: list[str]) -> Record | None:
    """None if the input can't be read with these columns, which reading it in earnest will explain."""
    try:
        return next((record for record in part.read(Columns(tuple(columns))) if record.error is None), None)
    except DataError:
        return None
