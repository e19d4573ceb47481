"""An example: the tokens of one entry, and which of them are trained on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Example(NamedTuple):
    """A run of tokens within which the model attends."""

    tokens: NDArray[np.integer]
    # For each token, whether it is trained on. None where all are.
    targets: NDArray[np.bool_] | None = None

    def truncated(self, length: int) -> "Example":
        """Return the example's first `length` tokens as an example."""
        if self.targets is None:
            return Example(self.tokens[:length])
        return Example(self.tokens[:length], self.targets[:length])

    @property
    def trained_tokens(self) -> int:
        """The number of tokens that are predicted. The first token never is."""
        if self.targets is None:
            return max(0, len(self.tokens) - 1)
        return int(self.targets[1:].sum())
