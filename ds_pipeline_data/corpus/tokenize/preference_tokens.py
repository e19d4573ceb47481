"""Joining the examples of a preference pair's two answers."""

import numpy as np

from ...errors import DataError
from .examples import Example


def paired(chosen: Example | DataError, rejected: Example | DataError, is_text: bool) -> Example | DataError:
    """Return the pair of two examples, or the error that stands in its place. `is_text` is False for conversations."""
    if isinstance(chosen, DataError):
        return chosen
    if isinstance(rejected, DataError):
        return rejected
    assert chosen.targets is not None
    assert rejected.targets is not None
    if np.array_equal(chosen.tokens, rejected.tokens):
        return DataError("both answers come to identical tokens, so neither is preferred. Fix or remove the record.")
    if chosen.tokens[0] != rejected.tokens[0]:
        return DataError("the answers differ in their first token, which nothing predicts. Give them a prompt.")
    if is_text:
        # An answer's first token may take in the prompt's end. Both must then be scored from that same place, or the
        # probability of that end would count against one of them.
        start = min(chosen.targets.argmax(), rejected.targets.argmax())
        chosen.targets[start:] = rejected.targets[start:] = True
    return chosen._replace(rejected=rejected)
