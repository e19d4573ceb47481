"""An objective as a pipeline's `loss_fn`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, NoReturn

import torch

from ...models.reference_pass import ReferencePass, WithReference
from ...models.split.routing import RoutedLogits
from ...models.split.skeleton import Skeleton
from ...ratios import Ratio
from ...structure import kind_of
from ..run.metrics import RESERVED_NAMES
from .outputs import Outputs
from .protocol import Batch, Metrics, Objective, fields_of


class TermCounter:
    """An objective's `loss_terms`, for the labels as `wrap` has selected them."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def __call__(self, labels: Any) -> Any:
        return self._objective.loss_terms(batch_of(self._objective, labels if isinstance(labels, tuple) else (labels,)))


class _Batch(dict[str, torch.Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"the batch has {list(self)}, and no {name!r}. A record's own column must be among `columns`.")


def batch_of(objective: Objective, labels: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    """Return a micro-batch's labels by their names. A pair's id and the loss scale, which follow them, are left out."""
    return _Batch(zip(fields_of(objective), labels, strict=False))


class StageLoss:
    """Calls an objective on the last stage, scales its loss, and tallies its metrics.

    Args:
        objective: The run's.
        skeleton: The model.
        pad_token: For a score head, the token that is passed over at an example's end.

    Attributes:
        reference_pass: What gives the reference's outputs, if that is the model without its adapters.
        stored_reference: Otherwise, a function from pairs' ids to the reference's log-probabilities.
        current_step: Gives `Outputs.step`.
    """

    def __init__(self, objective: Objective, skeleton: Skeleton, pad_token: int | None) -> None:
        self.reference_pass: ReferencePass | None = None
        self.stored_reference: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.current_step: Callable[[], int] = lambda: 1
        self._objective = objective
        self._skeleton = skeleton
        self._pad_token = pad_token
        self._observe: Callable[[Any, Any], None] | None = None

    def __call__(self, result: Any, labels: tuple[torch.Tensor, ...]) -> torch.Tensor:
        if self._observe is not None:
            self._observe(result, labels)
            return labels[0].new_zeros((), dtype=torch.float32)
        batch = batch_of(self._objective, labels)
        scale = labels[-1]
        reference = None
        if isinstance(result, WithReference):
            reference = Outputs(result.reference, batch).log_probs().sum(-1)
            result = result.outputs
        elif self.stored_reference is not None:
            reference = self.stored_reference(labels[-2])
        logits = result.logits if isinstance(result, RoutedLogits) else result
        outputs = Outputs(logits, batch, reference, self._pad_token, self.current_step())
        total, metrics = take_loss(self._objective, outputs, batch)
        if torch.is_grad_enabled() and total.grad_fn is None:
            require_zero(self._objective, total)
            total = _zero_with_backward_pass(logits)
        tally = self._skeleton.tally
        for name, (metric_total, count) in metrics.items():
            tally.add_metric(name, metric_total, count)
        if not isinstance(result, RoutedLogits):
            return total * scale
        weight = self._objective.loss_terms(batch) * scale
        sequences = batch["labels"].flatten(0, -2)
        return total * scale + self._skeleton.routing.weighted_loss(tally, result.totals, sequences, weight)

    @contextmanager
    def observing(self, observe: Callable[[Any, Any], None]) -> Iterator[None]:
        """A context in which `observe` gets the last layer's result and the labels, in the objective's place."""
        self._observe = observe
        if self.reference_pass is not None:
            self.reference_pass.is_on = False
        try:
            yield
        finally:
            self._observe = None
            if self.reference_pass is not None:
                self.reference_pass.is_on = True

    def take_metrics(self) -> dict[str, Ratio]:
        """Return this rank's sums and counts since the last step or the last call, and begin again."""
        return self._skeleton.tally.take().metrics()


def take_loss(objective: Objective, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, Metrics]:
    """Return an objective's loss and metrics. Raises `TypeError` if it gives them in any other form."""
    returned: Any = objective.loss(outputs, batch)
    name = type(objective).__name__
    total, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if not isinstance(total, torch.Tensor) or total.ndim:
        raise TypeError(f"{name}.loss gave {kind_of(total)} as the loss. Return the sum of its terms, as one number.")
    if not isinstance(metrics, Mapping) or not all(map(_is_sum_and_count, metrics.values())):
        raise TypeError(f"{name}.loss gave the metrics {metrics!r:.200}. Return them as {{name: (sum, count)}}.")
    for metric in metrics:
        if not isinstance(metric, str) or metric in RESERVED_NAMES:
            raise TypeError(
                f"{name}.loss gave a metric called {metric!r}, which the run's metrics can't take. Rename it."
            )
    return total, dict(metrics)


def require_zero(objective: Objective, constant: torch.Tensor) -> None:
    """Raise `ValueError` unless a loss that doesn't depend on the model is 0, as for a micro-batch without terms."""
    if constant != 0:
        raise ValueError(
            f"{type(objective).__name__}.loss gave {constant.item():.4g}, which doesn't depend on the model. Compute "
            "it from `outputs`, and don't detach it."
        )


def _zero_with_backward_pass(logits: Any) -> torch.Tensor:
    if isinstance(logits, torch.Tensor):
        # An empty sum is 0 even if a logit isn't finite.
        return logits[:0].sum().float()
    # The link itself would pass on the gradient of a cross-entropy that the objective took and then left out.
    return 0 * logits.link


def _is_sum_and_count(value: Any) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and all(not part.ndim if isinstance(part, torch.Tensor) else isinstance(part, Real) for part in value)
    )


def take_pairs_as_sequences(module: Any) -> None:
    """Have a pipeline's first stage take inputs of the shape (pairs, 2, length), as twice as many rows."""

    def as_sequences(_module: Any, arguments: tuple[Any, ...]) -> tuple[Any]:
        (inputs,) = arguments
        if isinstance(inputs, tuple):
            return (tuple(tensor.flatten(0, -2) for tensor in inputs),)
        return (inputs.flatten(0, -2),)

    if module.stage_id == 0:
        module.register_forward_pre_hook(as_sequences)
