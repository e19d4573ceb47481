"""An example: the tokens of one entry, and which of them are trained on."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Example(NamedTuple):
    """A run of tokens within which the model attends."""

    tokens: NDArray[np.integer]
    # For each token, whether it is trained on. None where all are.
    targets: NDArray[np.bool_] | None = None
    # For each token, its element of `TokenValues`, if the corpus has any.
    values: NDArray[np.void] | None = None
    # If this is the chosen half of a preference pair: the other half.
    rejected: Example | None = None

    def truncated(self, length: int) -> Example:
        """Return the example's first `length` tokens as an example. A pair is never cut."""
        targets = None if self.targets is None else self.targets[:length]
        values = None if self.values is None else self.values[:length]
        return Example(self.tokens[:length], targets, values, self.rejected)

    @property
    def halves(self) -> list[Example]:
        """A pair's two examples, or else this one alone."""
        return [self] if self.rejected is None else [self._replace(rejected=None), self.rejected]

    @property
    def length(self) -> int:
        """The number of positions that it needs in a row."""
        return max(len(half.tokens) for half in self.halves)

    @property
    def trained_tokens(self) -> int:
        """The number of tokens that are predicted. The first token never is."""
        own = max(0, len(self.tokens) - 1) if self.targets is None else int(self.targets[1:].sum())
        return own if self.rejected is None else own + self.rejected.trained_tokens
