"""A function of each token's logits, computed a chunk of tokens at a time, so that the full logits never exist.

Unlike a sum of cross-entropies, its results may enter a loss in any way, so their gradients are known only in the
backward pass. That computes each chunk's logits again, unless the head is frozen and a token's result is one number.
Then the result's derivative by the token's hidden state is kept from the forward pass, and only has to be scaled.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from ..global_generators import GeneratorStates, restoring_generators


class TokenFunction:
    """One use of a function on one micro-batch.

    Args:
        function: Takes float32 logits of the shape (tokens, vocabulary), and those tokens' entries of `fields`.
        fields: Tensors with an entry for each token.
        chunks: The indices of each chunk's tokens.
        head: The head's input of the shape (tokens, width), its weight and its bias, all detached.
        after_head: As in `Chunking`.
        keeps_slopes: Whether only the head's input needs a gradient, and that may be taken in the forward pass.
    """

    def __init__(
        self,
        function: Callable[..., torch.Tensor],
        fields: Sequence[torch.Tensor],
        chunks: list[torch.Tensor],
        head: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
        after_head: Callable[[torch.Tensor], torch.Tensor] | None,
        keeps_slopes: bool,
    ) -> None:
        self._function = function
        self._fields = fields
        self._chunks = chunks
        self._hidden, self._weight, self._bias = head
        self._after_head = after_head
        self._slopes = torch.zeros_like(self._hidden) if keeps_slopes else None
        # A function that draws random numbers must draw the same when it runs again, or the gradient is another's.
        self._generators = GeneratorStates()
        # Set by the backward pass, if the loss depends on the results.
        self._of_results: torch.Tensor | None = None

    def results(self, link: torch.Tensor) -> torch.Tensor:
        """Return each token's result, or 0 outside the chunks. In the graph they depend on `link` alone."""
        return _Results.apply(link, self)

    def compute(self) -> torch.Tensor:
        """Return the results, with no graph."""
        parts = []
        for places in self._chunks:
            outputs, part = self._run(places, with_graph=self._slopes is not None)
            if part.ndim > 1 or not part.requires_grad:
                self._slopes = None
            if self._slopes is not None:
                self._slopes[places] = torch.autograd.grad(part, outputs, torch.ones_like(part))[0] @ self._weight
            parts.append(part.detach())
            # Otherwise these would still be held beside the next chunk's.
            del outputs, part
        results = parts[0].new_zeros(len(self._hidden), *parts[0].shape[1:])
        results[torch.cat(self._chunks)] = torch.cat(parts)
        return results

    def receive(self, of_results: torch.Tensor) -> None:
        """Take the gradient of the results, for the two methods below."""
        self._of_results = of_results

    def hidden_gradient(self) -> torch.Tensor | None:
        """Return the gradient of the head's input, if the forward pass has prepared it."""
        if self._slopes is None or self._of_results is None:
            return None
        return (self._slopes * self._of_results[:, None]).to(self._slopes.dtype)

    def output_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """If it hasn't, yield each chunk's indices and its gradient for the head's output."""
        if self._slopes is not None or self._of_results is None:
            return
        with restoring_generators():
            self._generators.restore()
            for places in self._chunks:
                outputs, part = self._run(places, with_graph=True)
                if part.requires_grad:
                    yield places, torch.autograd.grad(part, outputs, self._of_results[places])[0]
                del outputs, part

    def _run(self, places: torch.Tensor, with_graph: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the head's output for a chunk, and the function's results."""
        outputs = functional.linear(self._hidden[places], self._weight, self._bias).requires_grad_(with_graph)
        with torch.set_grad_enabled(with_graph):
            # A copy, since a model may scale its logits in place.
            logits = self._after_head(outputs.clone()) if self._after_head is not None and len(places) else outputs
            return outputs, self._function(logits.float(), *(field[places] for field in self._fields))


class _Results(torch.autograd.Function):
    """Hands the results' gradient to their `TokenFunction`, which the link's own backward pass then asks."""

    @staticmethod
    def forward(ctx: Any, _link: torch.Tensor, function: TokenFunction) -> torch.Tensor:
        ctx.function = function
        return function.compute()

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.function.receive(of_outputs[0])
        return of_outputs[0].new_zeros((), dtype=torch.float32), None
