"""A language model's head and its cross-entropy, a chunk of tokens at a time, so that the full logits never exist.

Each chunk's gradients are taken as soon as its loss is, while its logits are at hand. The backward pass then only
multiplies them by the gradient of the loss, so nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..errors import DataError
from .token_function import PerToken, TokenFunction

# The label that cross-entropy ignores.
IGNORED = -100
# A chunk has this many logits: 64 MB in float32.
_CHUNK_LOGITS = 2**24
# Each chunk reads the whole weight and its gradient. So a wide head gets a token for every so many of its inputs.
_WIDTH_PER_TOKEN = 4
# The most elements of the weight's gradient that are computed at a time in half precision.
_PRODUCT_ELEMENTS = 2**22


@dataclass(frozen=True)
class Chunking:
    """How to get from a head's inputs to the loss.

    Attributes:
        after_head: What the model does to the head's output of the shape (tokens, vocabulary), such as capping it.
        skips_ignored: Whether to leave out the positions that aren't trained on. To find them, the host waits once
            for an accelerator.
    """

    after_head: Callable[[torch.Tensor], torch.Tensor] | None = None
    skips_ignored: bool = True


class HeadArguments(NamedTuple):
    """The arguments that `deferred_logits` was called with."""

    hidden: Any
    weight: Any
    bias: Any
    chunking: Any


class _HeadTensors(NamedTuple):
    """A head's input and parameters, or their gradients. None stands for one that doesn't exist or isn't needed."""

    hidden: Any
    weight: Any
    bias: Any


class _Head:
    """One micro-batch's head: what the loss is computed from, and what that leaves for the backward pass."""

    def __init__(self, tensors: _HeadTensors, arguments: HeadArguments) -> None:
        self.arguments = arguments
        self._tensors = _HeadTensors(*(None if tensor is None else tensor.detach() for tensor in tensors))
        self._chunking: Chunking = arguments.chunking or Chunking()
        self._needs_gradient = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors
        ]
        self._targets: torch.Tensor | None = None
        self._chunks: list[torch.Tensor] = []
        self._gradients: _HeadTensors | None = None
        self._functions: list[TokenFunction] = []

    def logits(self) -> torch.Tensor:
        hidden, weight, bias = self._tensors
        logits = functional.linear(hidden.flatten(0, -2), weight, bias)
        if self._chunking.after_head is not None:
            logits = self._chunking.after_head(logits)
        return logits.unflatten(0, hidden.shape[:-1])

    def loss(self, targets: torch.Tensor) -> torch.Tensor:
        """Return the sum of the cross-entropy, with no graph."""
        if self._targets is not None:
            raise DataError(
                "causal_lm_loss was given the same deferred logits twice, and they have one gradient to give. Call it "
                "once for a micro-batch, or build the model without chunked_loss=True."
            )
        self._check_shape(targets)
        self._targets = targets.flatten().long()
        self._chunks = list(self._find_chunks(self._targets))
        # In float16 small gradients vanish unless the loss scale is in them, which only the backward pass knows.
        if any(self._needs_gradient) and self._tensors.weight.dtype != torch.float16:
            self._gradients = self._zero_gradients()
        return self._run(self._gradients, factor=None)

    def token_function(self, per_token: PerToken, targets: torch.Tensor) -> TokenFunction:
        """Return a `TokenFunction` of the positions that have a target, whose gradients `gradients` will include."""
        self._check_shape(targets)
        hidden, weight, bias = self._tensors
        # Even without a target it runs once, which shows the shape of its results.
        chunks = list(self._find_chunks(targets.flatten())) or [targets.new_zeros(0, dtype=torch.long)]
        keeps_slopes = self._needs_gradient == [True, False, False] and weight.dtype != torch.float16
        head = (hidden.flatten(0, -2), weight, bias)
        self._functions.append(TokenFunction(per_token, chunks, head, self._chunking.after_head, keeps_slopes))
        return self._functions[-1]

    def _check_shape(self, targets: torch.Tensor) -> None:
        if targets.shape != self._tensors.hidden.shape[:-1]:
            raise DataError(
                f"the labels have the shape {list(targets.shape)}, and the tokens "
                f"{list(self._tensors.hidden.shape[:-1])}. Give one label for each token, with -100 for none."
            )

    def gradients(self, of_loss: torch.Tensor) -> _HeadTensors:
        """Return the gradients of the head's tensors, given the gradient of the loss."""
        gradients = self._gradients
        # Autograd may keep a tensor that nobody else holds, and otherwise copies it.
        self._gradients = None
        if gradients is None:
            gradients = self._zero_gradients()
            if self._targets is not None:
                self._run(gradients, factor=of_loss)
        else:
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(of_loss)
        while self._functions:
            self._add_gradients_of(self._functions.pop(), gradients)
        pairs = zip(gradients, self._tensors, strict=True)
        return _HeadTensors(*(None if gradient is None else gradient.to(tensor.dtype) for gradient, tensor in pairs))

    def _add_gradients_of(self, function: TokenFunction, gradients: _HeadTensors) -> None:
        of_hidden = function.hidden_gradient()
        if of_hidden is not None:
            gradients.hidden.flatten(0, -2).add_(of_hidden)
        for places, (of_logits,) in function.output_gradients():
            self._add_gradients(gradients, of_logits, self._tensors.hidden.flatten(0, -2)[places], places)
            del of_logits

    def _zero_gradients(self) -> _HeadTensors:
        hidden, weight, _ = self._tensors
        # The parameters' gradients are sums over the chunks. In half precision, a large sum would lose each small term.
        is_sum = len(self._chunks) > 1 or bool(self._functions)
        summed = torch.promote_types(weight.dtype, torch.float32) if is_sum else weight.dtype
        entries = zip(self._tensors, (hidden.dtype, summed, summed), self._needs_gradient, strict=True)
        return _HeadTensors(
            *(
                tensor.new_zeros(tensor.shape, dtype=dtype) if is_needed else None
                for tensor, dtype, is_needed in entries
            )
        )

    def _run(self, gradients: _HeadTensors | None, factor: torch.Tensor | None) -> torch.Tensor:
        """Return the loss, and add its gradients times `factor` to `gradients`."""
        assert self._targets is not None
        hidden = self._tensors.hidden.flatten(0, -2)
        total = torch.zeros((), dtype=torch.float32, device=hidden.device)
        for places in self._chunks:
            inputs = hidden[places]
            loss, of_logits = self._chunk_loss(inputs, self._targets[places], gradients is not None, factor)
            total += loss
            if gradients is not None:
                self._add_gradients(gradients, of_logits, inputs, places)
            # Otherwise this gradient would still be held beside the next chunk's.
            del of_logits
        return total

    def _find_chunks(self, targets: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the indices of each chunk's tokens. The chunks are of about equal size."""
        if self._chunking.skips_ignored:
            (places,) = torch.nonzero(targets != IGNORED, as_tuple=True)
        else:
            places = torch.arange(len(targets), device=targets.device)
        vocabulary, width = self._tensors.weight.shape
        most = max(1, _CHUNK_LOGITS // vocabulary, width // _WIDTH_PER_TOKEN)
        if len(places):
            yield from places.tensor_split((len(places) + most - 1) // most)

    def _chunk_loss(
        self, inputs: torch.Tensor, targets: torch.Tensor, with_gradient: bool, factor: torch.Tensor | None
    ) -> tuple[torch.Tensor, Any]:
        """Return a chunk's loss, and if asked its gradient for the head's output."""
        after_head = self._chunking.after_head
        outputs = functional.linear(inputs, self._tensors.weight, self._tensors.bias)
        logits = outputs
        if after_head is not None:
            with torch.set_grad_enabled(with_gradient):
                # A copy, since a model may scale its logits in place.
                logits = after_head(outputs.requires_grad_(with_gradient).clone())
        log_probabilities = functional.log_softmax(logits.detach(), dim=1, dtype=torch.float32)
        loss = functional.nll_loss(log_probabilities, targets, reduction="sum")
        if not with_gradient:
            return loss, None

        # The gradient is the probabilities, less 1 at the target. Autograd would make two more tensors of this size.
        is_trained = (targets != IGNORED).float()[:, None]
        gradient = log_probabilities.exp_()
        gradient.scatter_add_(1, targets.clamp(min=0)[:, None], -is_trained)
        if factor is not None or not self._chunking.skips_ignored:
            gradient *= is_trained if factor is None else is_trained * factor
        gradient = gradient.to(logits.dtype)
        if after_head is not None:
            (gradient,) = torch.autograd.grad(logits, outputs, gradient)
        return loss, gradient

    def _add_gradients(
        self, gradients: _HeadTensors, of_logits: torch.Tensor, inputs: torch.Tensor, places: torch.Tensor
    ) -> None:
        if gradients.hidden is not None:
            gradients.hidden.flatten(0, -2)[places] += of_logits @ self._tensors.weight
        if gradients.weight is not None:
            _add_product(gradients.weight, of_logits.T, inputs)
        if gradients.bias is not None:
            gradients.bias.add_(of_logits.sum(0, dtype=gradients.bias.dtype))


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left @ right` to `total`. The product is taken in the factors' dtype, in which an accelerator is fast."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    # In blocks of rows, so that no second tensor of the weight's size is made.
    rows = max(1, _PRODUCT_ELEMENTS // total.shape[1])
    for total_block, left_block in zip(total.split(rows), left.split(rows), strict=True):
        total_block.add_(left_block @ right)


class _Link(torch.autograd.Function):
    """A zero that depends on a head's tensors, and takes its gradients from the head."""

    @staticmethod
    def forward(ctx: Any, head: _Head, hidden: torch.Tensor, *_parameters: torch.Tensor | None) -> torch.Tensor:
        ctx.head = head
        return torch.zeros((), dtype=torch.float32, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.head.gradients(of_outputs[0])


class DeferredLogits(NamedTuple):
    """What a model returns in place of its logits, for `causal_lm_loss` to compute them in chunks.

    It is a tuple because DeepSpeed looks in those for the model's outputs, and expects all gradients to pass through
    them. Here they pass through `link`.
    """

    link: torch.Tensor
    head: _Head

    def logits(self) -> torch.Tensor:
        """Return the full logits, without gradients."""
        return self.head.logits()

    def cross_entropy(self, targets: torch.Tensor) -> torch.Tensor:
        """Return the cross-entropy, summed over all positions whose target isn't -100."""
        return self.link + self.head.loss(targets)

    def per_token(
        self,
        function: Callable[..., torch.Tensor],
        targets: torch.Tensor,
        *fields: torch.Tensor,
        is_trusted: bool = False,
    ) -> torch.Tensor:
        """Return `function(logits, *fields)` at each position whose target isn't -100, and 0 at the others.

        The function gets some of the positions at a time, along one dimension, and must treat each by itself.
        `is_trusted` is as in `PerToken`.
        """
        flat = [field.flatten(0, targets.ndim - 1) for field in fields]
        results = self.head.token_function(PerToken(function, flat, is_trusted), targets).results(self.link, flat)
        has_target = (targets != IGNORED).reshape(-1, *[1] * (results.ndim - 1))
        return results.where(has_target, 0).unflatten(0, targets.shape)


def deferred_logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, chunking: Chunking | None = None
) -> DeferredLogits:
    """Return a stand-in for `linear(hidden, weight, bias)`, for a last layer whose loss is `causal_lm_loss`.

    The loss and the gradients are the same within rounding. But logits are made only where a token is trained on, and
    only for a few hundred tokens at a time. `evaluate` gives its `metrics` the full logits.

    Args:
        hidden: The head's input, of the shape (rows, length, width).
        weight: The head's weight, of the shape (vocabulary, width).
        bias: The head's bias, of the shape (vocabulary,), if it has one.
        chunking: Options, such as for a model that changes its logits after the head.

    Example:
        >>> head, hidden = torch.nn.Linear(8, 100), torch.randn(1, 3, 8)
        >>> labels = torch.tensor([[-100, 7, 42]]), torch.tensor(0.5)
        >>> chunked = causal_lm_loss(deferred_logits(hidden, head.weight, head.bias), labels)
        >>> torch.allclose(chunked, causal_lm_loss(head(hidden), labels))
        True
    """
    tensors = _HeadTensors(hidden, weight, bias)
    device_type = hidden.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        # The engine's autocast ends with the model's forward, before the loss is computed.
        dtype = torch.get_autocast_dtype(device_type)
        tensors = _HeadTensors(*(None if tensor is None else tensor.to(dtype) for tensor in tensors))
    head = _Head(tensors, HeadArguments(hidden, weight, bias, chunking))
    return DeferredLogits(_Link.apply(head, *tensors), head)
