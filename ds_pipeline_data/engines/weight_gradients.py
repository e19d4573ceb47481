"""Putting off the gradients of linear layers' weights, which no other stage is waiting for.

The backward pass of such a layer gives its input's gradient at once, and keeps the two factors of its weight's for a
later weight pass. All other gradients are computed as usual.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import DataError
from ..upstream import version_of
from .torch_internals import backward_fills_weights, has_hooks, is_compiled


def deferrable_layers(module: nn.Module) -> list[nn.Module]:
    """Return the linear layers with a trained weight, but for those that run inside compiled code."""
    if is_compiled(module):
        return []
    # GPT-2's linear layer. A model that has one has imported it.
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    if isinstance(module, (nn.Linear, transposed)):
        return [module] if any(map(_is_trained_matrix, module.parameters(recurse=False))) else []
    return list(dict.fromkeys(layer for child in module.children() for layer in deferrable_layers(child)))


def _is_trained_matrix(weight: Any) -> bool:
    return isinstance(weight, nn.Parameter) and weight.requires_grad and weight.ndim == 2 and not weight.is_complex()


class _Product(NamedTuple):
    """A weight whose gradient is `left.T @ right`, and the version counters that the factors had."""

    weight: nn.Parameter
    left: torch.Tensor
    right: torch.Tensor
    versions: tuple[int, int]


class WeightGradients:
    """The weight gradients that one stage has put off, by backward pass."""

    def __init__(self) -> None:
        self._waiting: deque[list[_Product]] = deque()
        # From a backward pass that a layer has run itself, while none of the engine's was waiting.
        self._early: list[_Product] = []

    @contextmanager
    def deferring(self, module: nn.Module) -> Iterator[None]:
        """A context in which the linear layers of `module` put off their weights' gradients. It leaves no hook."""
        mode = _Deferral(self._keep)

        def enter(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                mode.__enter__()

        def leave(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                mode.__exit__(None, None, None)

        with ExitStack() as stack:
            stack.callback(self._waiting.clear)
            stack.callback(self._early.clear)
            for layer in deferrable_layers(module):
                # First, so that `leave` has a mode to leave even if another hook raises.
                stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(layer.register_forward_hook(leave, always_call=True))
            yield

    def begin_backward(self) -> None:
        """Note that what is put off from now on belongs to another backward pass."""
        self._waiting.append(self._early.copy())
        self._early.clear()

    def compute_oldest(self) -> None:
        """Compute what the oldest backward pass has put off, and free its factors one by one."""
        products = self._waiting.popleft()
        while products:
            weight, left, right, versions = products.pop()
            if versions != (version_of(left), version_of(right)):
                raise DataError(
                    f"the input of a linear layer with a weight of the shape {list(weight.shape)}, or its output's "
                    'gradient, was changed in place after its backward pass. Use pipeline_schedule="1f1b".'
                )
            total = weight.grad
            if total is not None and total.dtype == left.dtype and not total.is_sparse and not has_hooks(weight):
                # This saves making a tensor of the weight's size, and a pass over both.
                total.addmm_(left.T, right)
            else:
                # DeepSpeed's optimizer wrappers take their gradients in hooks, which only autograd calls.
                torch.autograd.backward(weight, (left.T @ right).to(weight.dtype))

    def _keep(self, weight: nn.Parameter, left: torch.Tensor, right: torch.Tensor) -> None:
        products = self._waiting[-1] if self._waiting else self._early
        products.append(_Product(weight, left, right, (version_of(left), version_of(right))))


_Keep = Callable[[nn.Parameter, torch.Tensor, torch.Tensor], None]


class _Deferral(TorchFunctionMode):
    """Is on while a linear layer runs, and replaces its product. So a subclass may do what it likes around that."""

    def __init__(self, keep: _Keep) -> None:
        super().__init__()
        self._keep = keep

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        # `types` are subclasses of Tensor, which may multiply in their own way.
        if not keywords and not types and torch.is_grad_enabled():
            if function is nn.functional.linear and _can_defer(*arguments[:2]):
                inputs, weight = arguments[:2]
                bias = arguments[2] if len(arguments) > 2 else None
                flat = self._multiply(inputs.reshape(-1, inputs.shape[-1]), weight, bias, is_transposed=False)
                return flat.view(*inputs.shape[:-1], len(weight))
            if function is torch.addmm and _can_defer(*arguments[1:]) and arguments[0].ndim == 1:
                bias, inputs, weight = arguments
                return self._multiply(inputs, weight, bias, is_transposed=True)
        return function(*arguments, **(keywords or {}))

    def _multiply(self, inputs: torch.Tensor, weight: nn.Parameter, bias: Any, is_transposed: bool) -> torch.Tensor:
        def keep(of_outputs: torch.Tensor, used_inputs: torch.Tensor) -> None:
            self._keep(weight, *((used_inputs, of_outputs) if is_transposed else (of_outputs, used_inputs)))

        def attached() -> torch.Tensor:
            return weight.T if is_transposed else weight

        # Detached, so that no hook on the weight takes this backward pass for the one that brings its gradient.
        matrix = weight.detach().T if is_transposed else weight.detach()
        return _LinearWithoutWeightGradient.apply(inputs, matrix, bias, keep, attached)


def _can_defer(inputs: torch.Tensor, weight: Any) -> bool:
    # Without a gradient for its input, nothing would run the layer's backward pass.
    return _is_trained_matrix(weight) and inputs.requires_grad and inputs.layout == torch.strided


class _LinearWithoutWeightGradient(torch.autograd.Function):
    """`linear` for a matrix of inputs. Its backward pass hands the factors of the weight's gradient to `keep`.

    `attached` returns the matrix as autograd knows it.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, matrix: torch.Tensor, bias: Any, keep: Any, attached: Any
    ) -> torch.Tensor:
        outputs = nn.functional.linear(inputs, matrix, bias)
        # Under autocast the product has another dtype than its factors.
        ctx.save_for_backward(inputs.to(outputs.dtype), matrix)
        ctx.keep = keep
        ctx.attached = attached
        return outputs

    @staticmethod
    def backward(ctx: Any, *of_results: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (of_outputs,) = of_results
        inputs, matrix = ctx.saved_tensors
        if backward_fills_weights():
            ctx.keep(of_outputs.detach(), inputs.detach())
        if torch.is_grad_enabled():
            # With `create_graph`, as in a gradient penalty, the weight gets a gradient through the input's too.
            matrix = ctx.attached()
        of_bias = of_outputs.sum(0) if ctx.needs_input_grad[2] else None
        return of_outputs @ matrix.to(of_outputs.dtype), None, of_bias, None, None
