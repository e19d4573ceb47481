"""Recognise from a corpus's first records which of the common shapes its records have."""

import logging
from dataclasses import replace
from itertools import chain, islice

from ...errors import DataError
from ..notices import say_once
from ..readers.inputs import Input, find_inputs
from ..readers.record import Columns
from ..spec import LOSS_MASKS, PAIR_COLUMNS, PROMPT_COLUMNS, SHAPES, CorpusSpec, shapes_among
from .first_records import INPUTS_SEARCHED, RECORDS_SEARCHED
from .record_contents import columns_read
from .values import is_missing

# The columns that can say which of a record's `input_ids` are trained on. The first that a corpus has is its `labels`.
_LABELS = ("labels", *LOSS_MASKS)


def recognised(spec: CorpusSpec, inputs: list[Input] | None = None) -> CorpusSpec:
    """Return the spec with its columns named: by the user, by its `shape`, or else by the first records.

    If no shape fits, the spec is returned as it is, and reading it says which columns there are.

    Raises:
        DataError: If the records fit several shapes, or are preference pairs, whose columns must be named; or if a
            setting doesn't apply to the shape that they have.
    """
    if spec.is_paired:
        return _with_prompt_named(spec, inputs)
    if spec.names_columns:
        return spec
    inputs = inputs or find_inputs(spec)
    if inputs[0].is_tokenized:
        return spec
    shape = spec.shape
    labels = None
    if shape in (None, "input_ids"):
        shapes, labels = _first_shapes(spec, inputs)
        shape = shape or _only_shape(spec, shapes)
    if shape is None:
        return spec
    named = replace(spec, shape=shape, **SHAPES[shape].settings)
    if shape == "input_ids":
        named = replace(named, labels=labels)
    named.check()
    if spec.shape is None and shape != "text":
        say_once(logging.INFO, f"The records of {spec.path} are taken as {SHAPES[shape].in_words}.")
    return named


def _with_prompt_named(spec: CorpusSpec, inputs: list[Input] | None) -> CorpusSpec:
    """Name the column that has the prompt of the first pairs of strings, if they agree on one.

    A later record that lacks it is then bad. By itself it might pass for two whole texts, if its answers begin alike.
    """
    if spec.pair_prompt is not None or spec.template is not None:
        return spec
    records = chain.from_iterable(part.records(spec) for part in (inputs or find_inputs(spec))[:INPUTS_SEARCHED])
    of_strings = [
        record for record in islice(records, RECORDS_SEARCHED) if isinstance(record.fields.get(str(spec.chosen)), str)
    ]
    found = [name for name in PROMPT_COLUMNS if any(not is_missing(record.fields.get(name)) for record in of_strings)]
    return replace(spec, prompt=found[0]) if len(found) == 1 else spec


def unused_columns(spec: CorpusSpec, part: Input) -> list[str]:
    """Return the columns of an input's first record that the spec neither reads nor lists in `ignore_columns`."""
    columns = Columns(tuple(spec.columns), tuple(spec.optional_columns), spec.ignored_columns, with_others=True)
    try:
        record = next((record for record in part.records_with(columns) if record.error is None), None)
    except DataError:
        # Reading it in earnest will explain.
        return []
    if record is None:
        return []
    is_text_pair = spec.completion is not None and not any(
        isinstance(record.fields.get(name), list) for name in spec.columns
    )
    used = columns_read(spec, as_conversation=not is_text_pair)
    return [name for name in record.fields if name not in used]


def _first_shapes(spec: CorpusSpec, inputs: list[Input]) -> tuple[set[str], str | None]:
    """Return the shapes that the first records fit, and the column that serves them as `labels`, if they have one.

    The first input in which any record fits decides, so an empty file or a bad record doesn't hide the rest.
    """
    columns = Columns(optional=(*_LABELS, *PAIR_COLUMNS), ignored=spec.ignored_columns)
    has_records = has_pairs = False
    for part in inputs[:INPUTS_SEARCHED]:
        shapes: set[str] = set()
        labels = None
        for record in islice(part.records_with(columns), RECORDS_SEARCHED):
            has_records = True
            has_pairs |= all(column in record.fields for column in PAIR_COLUMNS)
            fitting = shapes_among(record.fields)
            if fitting and not shapes:
                labels = next((name for name in _LABELS if not is_missing(record.fields.get(name))), None)
            shapes.update(fitting)
        if shapes:
            return shapes, labels
        if has_pairs:
            raise DataError(
                f"the records of {spec.path} are preference pairs. To train on pairs, set objective.type to dpo or "
                "reward. To train on the better answers alone, name their column as `completion` or `messages`."
            )
    if not has_records and len(inputs) <= INPUTS_SEARCHED:
        raise DataError(f"there is no text in {spec.path}: it has no rows. Check the files.")
    return set(), None


def _only_shape(spec: CorpusSpec, shapes: set[str]) -> str | None:
    if len(shapes) > 1:
        choices = [f"`shape: {name}` ({', '.join(SHAPES[name].columns)})" for name in SHAPES if name in shapes]
        raise DataError(
            f"the columns of {spec.path} fit more than one shape. Say which to train on: {' or '.join(choices)}."
        )
    return next(iter(shapes), None)
