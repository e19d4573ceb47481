"""The tensors of a micro-batch, in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..structure import kind_of, leaves


@dataclass
class BatchPart:
    """One tensor of a micro-batch. The fields' names are keys of the JSON output."""

    # What selected it from the loader's batch: a key, a position or a function's name; or None if nothing did.
    field: object
    # Its dtype and shape.
    value: str


def describe_micro_batch(micro_batch: tuple[object, object], options: Mapping[str, Any]) -> dict[str, BatchPart]:
    """Return the tensors of an `(inputs, labels)` pair by their place in it, given the options of `wrap`."""
    parts = {}
    for role, half in zip(("inputs", "labels"), micro_batch, strict=True):
        selectors = options.get(role)
        if not isinstance(selectors, list | tuple):
            selectors = [selectors]
        remaining_selectors = iter(selectors)
        for path, leaf in leaves(half, role):
            selector = next(remaining_selectors, None)
            if callable(selector):
                selector = getattr(selector, "__name__", type(selector).__name__)
            parts[path] = BatchPart(field=selector, value=kind_of(leaf))
    # `wrap` puts it after the labels.
    if options.get("loss_terms"):
        last_part = list(parts.values())[-1]
        last_part.field = "the loss scale"
    return parts
