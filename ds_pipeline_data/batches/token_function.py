"""A function of each token's logits, computed a chunk of tokens at a time, so that the full logits never exist.

Unlike a sum of cross-entropies, its results may enter a loss in any way, so their gradients are known only in the
backward pass. That computes each chunk's logits again, unless the head is frozen and a token's result is one number.
Then the result's derivative by the token's hidden state is kept from the forward pass, and only has to be scaled.

Either way the function isn't part of the loss's graph. So two kinds would get a wrong gradient, and are refused: one
that captures a tensor which depends on the model, and one that gives other results when it runs again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..global_generators import GeneratorStates, restoring_generators

# A second run's results may differ by this much, since some of an accelerator's kernels add in any order.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-4


class PerToken(NamedTuple):
    """What to compute for each token.

    Attributes:
        function: Takes float32 logits of the shape (tokens, vocabulary), and those tokens' entries of `fields`.
        fields: Tensors with an entry for each token.
        is_trusted: Whether the function is known to depend on its arguments alone, and to leave them as they are. That
            saves a copy of each chunk's logits, and a wait for the accelerator.
    """

    function: Callable[..., torch.Tensor]
    fields: Sequence[torch.Tensor]
    is_trusted: bool = False


class _Run(NamedTuple):
    """One run of the function on one chunk: the leaves of its graph, and its results."""

    outputs: torch.Tensor
    fields: list[torch.Tensor]
    results: torch.Tensor

    def gradients(self, leaves: Sequence[torch.Tensor], of_results: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(self.results, leaves, of_results, materialize_grads=True)


class TokenFunction:
    """One use of a function on one micro-batch.

    Args:
        per_token: The function, and fields whose first dimension is that of the tokens.
        chunks: The indices of each chunk's tokens.
        head: The head's input of the shape (tokens, width), its weight and its bias, all detached.
        after_head: As in `Chunking`.
        keeps_slopes: Whether only the head's input needs a gradient, and that may be taken in the forward pass.
    """

    def __init__(
        self,
        per_token: PerToken,
        chunks: list[torch.Tensor],
        head: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
        after_head: Callable[[torch.Tensor], torch.Tensor] | None,
        keeps_slopes: bool,
    ) -> None:
        self._function, fields, self._is_trusted = per_token
        # Without their graph, which leads back here and would never be freed.
        self._fields = [field.detach().requires_grad_(field.requires_grad) for field in fields]
        self._chunks = chunks
        self._hidden, self._weight, self._bias = head
        self._after_head = after_head
        self._slopes = torch.zeros_like(self._hidden) if keeps_slopes else None
        # A function that draws random numbers must draw the same when it runs again, or the gradient is another's.
        self._generators = GeneratorStates()
        self._is_checked = False
        self._first_results: list[torch.Tensor] = []
        self._has_other_inputs = False
        # Set by the backward pass, if the loss depends on the results.
        self._of_results: torch.Tensor | None = None

    def results(self, link: torch.Tensor, fields: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return each token's result, or 0 outside the chunks. In the graph they depend on `link` and `fields`."""
        is_for_gradient = torch.is_grad_enabled() and link.requires_grad
        self._is_checked = is_for_gradient and not self._is_trusted
        if not is_for_gradient:
            self._slopes = None
        return _Results.apply(link, self, *fields)

    def compute(self) -> torch.Tensor:
        """Return the results, with no graph."""
        parts = []
        for places in self._chunks:
            run = self._run(places, with_graph=self._is_checked or self._slopes is not None)
            if self._is_checked and _has_other_leaves(run):
                self._has_other_inputs = True
            if run.results.ndim > 1 or not run.results.requires_grad:
                self._slopes = None
            if self._slopes is not None:
                self._slopes[places] = run.gradients([run.outputs], torch.ones_like(run.results))[0] @ self._weight
            parts.append(run.results.detach())
            # Otherwise this would still be held beside the next chunk's.
            del run
        if self._is_checked:
            self._first_results = parts
        results = parts[0].new_zeros(len(self._hidden), *parts[0].shape[1:])
        results[torch.cat(self._chunks)] = torch.cat(parts)
        return results

    def receive(self, of_results: torch.Tensor) -> None:
        """Keep the gradient of the results, from which those of the fields and the head are computed."""
        if self._has_other_inputs:
            raise ValueError(
                "the function of per_token uses a tensor that depends on the model and isn't among its arguments, so "
                "that tensor would get no gradient. Pass it as a field, expanded to the labels' shape; or detach it."
            )
        self._of_results = of_results

    def field_gradients(self) -> list[torch.Tensor | None]:
        """Return the gradient of each field that needs one."""
        gradients = {index: torch.zeros_like(field) for index, field in enumerate(self._fields) if field.requires_grad}
        if gradients:
            for places, found in self._differentiate(lambda run: [run.fields[index] for index in gradients]):
                for gradient, part in zip(gradients.values(), found, strict=True):
                    gradient[places] = part
        return [gradients.get(index) for index in range(len(self._fields))]

    def hidden_gradient(self) -> torch.Tensor | None:
        """Return the gradient of the head's input, if the forward pass has prepared it."""
        if self._slopes is None or self._of_results is None:
            return None
        return (self._slopes * self._of_results[:, None]).to(self._slopes.dtype)

    def output_gradients(self) -> Iterator[tuple[torch.Tensor, Sequence[torch.Tensor]]]:
        """Yield each chunk's indices and, as a sequence of one, its gradient for the head's output.

        Nothing is yielded if `hidden_gradient` has the gradient already.
        """
        if self._slopes is None:
            yield from self._differentiate(lambda run: [run.outputs])

    def _differentiate(
        self, leaves_of: Callable[[_Run], Sequence[torch.Tensor]]
    ) -> Iterator[tuple[torch.Tensor, Sequence[torch.Tensor]]]:
        """Run the function again, and yield each chunk's indices and the gradients of some of its run's leaves."""
        if self._of_results is None:
            return
        with restoring_generators():
            self._generators.restore()
            for number, places in enumerate(self._chunks):
                run = self._run(places, with_graph=True)
                if self._is_checked:
                    _require_same(run.results.detach(), self._first_results[number])
                if run.results.requires_grad:
                    yield places, run.gradients(leaves_of(run), self._of_results[places])
                del run

    def _run(self, places: torch.Tensor, with_graph: bool) -> _Run:
        outputs = functional.linear(self._hidden[places], self._weight, self._bias).requires_grad_(with_graph)
        fields = [field.detach()[places].requires_grad_(with_graph and field.requires_grad) for field in self._fields]
        with torch.set_grad_enabled(with_graph):
            # A copy, since a model may scale its logits in place.
            logits = self._after_head(outputs.clone()) if self._after_head is not None and len(places) else outputs
            # So may the function, which autograd allows for no leaf.
            logits = logits.to(torch.float32, copy=not self._is_trusted)
            given = fields if self._is_trusted else [field.clone() for field in fields]
            return _Run(outputs, fields, self._function(logits, *given))


def _has_other_leaves(run: _Run) -> bool:
    """Return True if a gradient of the results would reach anything but the run's own leaves."""
    own = {id(leaf) for leaf in (run.outputs, *run.fields)}
    waiting: list[Any] = [run.results.grad_fn]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in own:
            return True
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return False


def _require_same(results: torch.Tensor, first: torch.Tensor) -> None:
    # Entry by entry, since in a norm a mask's -inf or -1e9 would hide all others.
    if results.shape != first.shape or not torch.allclose(
        results.float(), first.float(), _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True
    ):
        raise ValueError(
            "the function of per_token gave other results when it ran again for the backward pass, so its gradient "
            "would be wrong. It reads something that has changed since, such as a loop's variable. Bind that with "
            "functools.partial, or pass it as a field."
        )


class _Results(torch.autograd.Function):
    """Hands the results' gradient to their `TokenFunction`, which the link's own backward pass then asks."""

    @staticmethod
    def forward(ctx: Any, _link: torch.Tensor, function: TokenFunction, *_fields: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        return function.compute()

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.function.receive(of_outputs[0])
        return of_outputs[0].new_zeros((), dtype=torch.float32), None, *ctx.function.field_gradients()
