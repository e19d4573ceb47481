"""Patches for what passes between stages, so that any tuple of tensors trains as it does in one process.

- DeepSpeed receives activations and gradients into one list of buffers, which it reuses whatever their dtype.
- It sends a tensor's memory as it lies. Gloo refuses a view that isn't contiguous, and NCCL may send it scrambled.
- It exchanges shapes once, and then trusts them. Other shapes abort the process, hang it, or are misread.
- It runs a backward pass for each float output, which its own activation checkpointing survives only once. And it
  fails for an output that needs no gradient or gets none, such as a mask, or the output of frozen layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import DataError
from ..serialization import dtype_name
from . import upstream


def patch_sending(engine: Any) -> None:
    """Make an engine send activations faithfully, or raise. Call it once for an engine."""
    upstream.allocate_transfer_buffers_by_dtype(engine)
    if upstream.has_stock_instructions(engine, "SendActivation"):
        upstream.surround_instruction(engine, "SendActivation", _CheckedSend())


def patch_backward(engine: Any) -> None:
    """Make each stage run one backward pass for all its outputs, and have a gradient for each float input."""
    # With `pipe_partitioned`, DeepSpeed allows only one output that has a gradient, and takes it apart.
    if upstream.has_stock_instructions(engine, "BackwardPass") and not engine.is_pipe_partitioned:
        upstream.surround_instruction(engine, "BackwardPass", _single_backward)


def _as_tuple(activations: Any) -> tuple[Any, ...]:
    return activations if isinstance(activations, tuple) else (activations,)


def _mapped(activations: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply `function` to a tensor, or to each tensor in a tuple."""
    if isinstance(activations, tuple):
        return tuple(_mapped(value, function) for value in activations)
    return function(activations) if isinstance(activations, torch.Tensor) else activations


def _floats(activations: Any) -> list[torch.Tensor]:
    return [value for value in _as_tuple(activations) if isinstance(value, torch.Tensor) and value.is_floating_point()]


class _CheckedSend:
    """Surrounds `SendActivation`. It remembers the shapes that the next stage was told."""

    def __init__(self) -> None:
        # By DualPipeV's phase, which is None in any other pipeline.
        self._announced: dict[int | None, list[tuple[torch.dtype, torch.Size]]] = {}

    @contextmanager
    def __call__(self, engine: Any, buffer_id: int, phase: int | None = None) -> Iterator[None]:
        outputs = engine.pipe_buffers["outputs"]
        outputs[buffer_id] = _mapped(outputs[buffer_id], torch.Tensor.contiguous)
        tensors = [value for value in _as_tuple(outputs[buffer_id]) if isinstance(value, torch.Tensor)]
        shapes = [(tensor.dtype, tensor.shape) for tensor in tensors]
        if upstream.will_announce_shapes(engine, phase):
            self._announced[phase] = shapes
        elif self._announced.get(phase, shapes) != shapes:
            raise DataError(
                f"stage {engine.stage_id}'s outputs are {_in_words(shapes)}, but the next stage expects "
                f"{_in_words(self._announced[phase])}, as in an earlier micro-batch. If their shapes depend on more "
                "than those of the inputs, build the PipelineModule with dynamic_shape=True."
            )
        yield


def _in_words(shapes: list[tuple[torch.dtype, torch.Size]]) -> str:
    return ", ".join(f"{dtype_name(dtype)}{list(shape)}" for dtype, shape in shapes)


@contextmanager
def _single_backward(engine: Any, buffer_id: int, phase: int | None = None) -> Iterator[None]:
    """Surrounds `BackwardPass`."""
    buffers = engine.pipe_buffers
    if not upstream.computes_loss(engine, phase):
        buffers["outputs"][buffer_id] = _with_stand_ins(buffers["outputs"][buffer_id])
    yield
    if phase is None and engine.is_last_stage() and isinstance(engine.loss, torch.Tensor):
        # DeepSpeed would hold these until their next turn: the logits, and each recomputed layer's input.
        buffers["outputs"][buffer_id] = None
        engine.loss = engine.loss.detach()
    if not upstream.takes_inputs(engine, phase):
        for received in _floats(buffers["inputs"][buffer_id]):
            if received.grad is None:
                received.grad = torch.zeros_like(received)


def _with_stand_ins(outputs: Any) -> Any:
    """Return a stage's outputs, with the float ones replaced so that DeepSpeed's loop over them makes one real pass.

    Each but the last becomes a leaf that only collects its gradient. The last hands them all to the real outputs.
    """
    floats = _floats(outputs)
    if not floats or (len(floats) == 1 and floats[0].requires_grad):
        return outputs
    stand_ins = [output.detach().requires_grad_() for output in floats]
    if any(output.requires_grad for output in floats):
        stand_ins[-1] = _JoinedBackward.apply(stand_ins[:-1], *floats)
    remaining = iter(stand_ins)
    return _mapped(outputs, lambda output: next(remaining) if output.is_floating_point() else output)


class _JoinedBackward(torch.autograd.Function):
    """Stands for the last of `outputs`. Its backward pass gives the others the gradients that `leaves` have by then."""

    @staticmethod
    def forward(ctx: Any, leaves: list[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.leaves = leaves
        return outputs[-1].detach()

    @staticmethod
    def backward(ctx: Any, *of_last: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(leaf.grad for leaf in ctx.leaves), *of_last
