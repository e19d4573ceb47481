"""A small random head in a model's place, for taking an objective's gradients without the model."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import ds_pipeline_data as dpd

from ... import upstream
from ...global_generators import restoring_generators
from .outputs import Outputs
from .protocol import Batch, Objective
from .stage_loss import batch_of, require_zero, take_loss

_WIDTH = 4


class Call(NamedTuple):
    """What one call of an objective gave.

    Attributes:
        uses: For each use that it made of its `outputs`, the gradient for the hidden states of the whole micro-batch.
        gradient: Their sum.
        metrics: Each metric's sum and count.
        is_random: Whether it drew from a global generator.
    """

    loss: float
    uses: list[torch.Tensor]
    gradient: torch.Tensor
    metrics: dict[str, tuple[float, float]]
    is_random: bool


class Padding(NamedTuple):
    """How many more positions each row gets, and each field's value at them."""

    positions: int
    fills: Mapping[str, Any]


class StandIn:
    """Random hidden states and a random head, for one micro-batch. No method leaves a trace in the global generators.

    Args:
        objective: What to call.
        labels: The micro-batch's labels, as `wrap` has selected them.
        vocabulary: The number of logits for a token.
        pad_token: As for `StageLoss`.
    """

    def __init__(
        self, objective: Objective, labels: Sequence[torch.Tensor], vocabulary: int, pad_token: int | None
    ) -> None:
        self.batch = batch_of(objective, tuple(labels))
        self._objective = objective
        self._pad_token = pad_token
        self._device = labels[0].device
        generator = torch.Generator().manual_seed(0)
        self._hidden, self._weight = (
            torch.randn(*shape, _WIDTH, generator=generator, device="cpu").to(self._device)
            for shape in (labels[0].shape, [vocabulary])
        )
        # With a head that is trained, the functions of `per_token` run again in the backward pass.
        self._weight.requires_grad_()
        self._reference = None
        if objective.needs_reference:
            # Near the model's own, as in training. Far from them, a sigmoid would have no gradient to compare.
            with torch.no_grad():
                own = Outputs(self._result(self._hidden), self.batch).log_probs().sum(-1)
            self._reference = own + torch.randn(own.shape, generator=generator, device="cpu").to(self._device)

    def terms(self, rows: list[int]) -> tuple[float, bool]:
        """Return `loss_terms` for these rows of the micro-batch, and whether it drew from a global generator."""
        batch = self._batch_of(rows, None)
        with _without_other_ranks(), _read_only(batch):
            terms, is_random = self._watching_draws(lambda: self._objective.loss_terms(batch))
        return float(terms), is_random

    def call(self, rows: list[int], padding: Padding | None = None) -> Call:
        """Take the loss and its gradients for these rows of the micro-batch."""
        batch = self._batch_of(rows, padding)
        leaves: list[torch.Tensor] = []

        def new_result() -> Any:
            leaves.append(self._hidden.clone().requires_grad_())
            return self._result(functional.pad(leaves[-1][rows], (0, 0, 0, padding.positions if padding else 0)))

        reference = None if self._reference is None else self._reference[rows]
        outputs = _SeparateOutputs(new_result, batch, reference, self._pad_token)
        with _without_other_ranks(), _read_only(batch):
            (loss, metrics), is_random = self._watching_draws(lambda: take_loss(self._objective, outputs, batch))
            if loss.requires_grad:
                loss.backward()
        if all(leaf.grad is None for leaf in leaves):
            require_zero(self._objective, loss)
        zeros = torch.zeros_like(self._hidden)
        uses = [zeros if leaf.grad is None else leaf.grad for leaf in leaves]
        sums = {name: (_number(total), _number(count)) for name, (total, count) in metrics.items()}
        return Call(_number(loss), uses, sum(uses, zeros), sums, is_random)

    def _batch_of(self, rows: list[int], padding: Padding | None) -> Batch:
        fields = {name: field[rows] for name, field in self.batch.items()}
        shape = fields["labels"].shape
        for name, field in fields.items():
            if padding is not None and field.shape[: len(shape)] == shape:
                added = field.new_full(
                    (*shape[:-1], padding.positions, *field.shape[len(shape) :]), padding.fills[name]
                )
                fields[name] = torch.cat([field, added], dim=len(shape) - 1)
        return batch_of(self._objective, tuple(fields.values()))

    def _result(self, hidden: torch.Tensor) -> Any:
        sequences = hidden.flatten(0, -3)
        return dpd.deferred_logits(sequences, self._weight) if self._pad_token is None else sequences[..., :1]

    def _watching_draws(self, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Return what the function returns, and whether it drew from a global generator."""
        with restoring_generators():
            undisturbed = _next_draws(self._device)
        with restoring_generators():
            return function(), _next_draws(self._device) != undisturbed


class _SeparateOutputs(Outputs):
    """Outputs whose every use has hidden states of its own, so that a small term's gradient isn't lost in a large."""

    def __init__(self, new_result: Callable[[], Any], *arguments: Any) -> None:
        super().__init__(None, *arguments)
        self._new_result = new_result

    def _take_result(self) -> Any:
        return self._new_result()


class _RefusingCommunication(upstream.TorchDispatchMode):
    """Raises at any operation of `torch.distributed`, before that can wait for a rank which never joins it."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise dpd.DataError(
                f"it communicates with other ranks, in {operator}. Not every rank calls an objective, so that "
                "would hang or depend on the layout. Use this micro-batch alone: the run adds up the loss, its terms "
                "and the metrics over all ranks."
            )
        return operator(*arguments, **(keywords or {}))


@contextmanager
def _without_other_ranks() -> Iterator[None]:
    # torch.compile would fail under a dispatch mode, or give up on the user's function for the rest of the run.
    with torch.compiler.set_stance("force_eager"), _RefusingCommunication():
        yield


@contextmanager
def _read_only(batch: Batch) -> Iterator[None]:
    """Raise at its end if a field of the batch has been replaced, or written to."""
    before = [(name, field, upstream.version_of(field)) for name, field in batch.items()]
    yield
    for name, field, version in before:
        if batch.get(name) is not field or upstream.version_of(field) != version:
            raise dpd.DataError(
                f"it changes batch[{name!r}], which `outputs` and the count of terms read too. Change a clone of it."
            )


def _next_draws(device: torch.device) -> list[float]:
    on_devices = [torch.rand((), dtype=torch.float64, device=where).item() for where in ("cpu", device)]
    return [random.random(), np.random.random(), *on_devices]


def _number(value: torch.Tensor | float) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
