"""A stage's peak memory, from following its layers' allocations through the passes of a step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...engines.schedules import BACKWARD, FORWARD, WEIGHT_PASS
from .layer_memory import LayerMemory
from .state_memory import StateMemory


class StageLayer(NamedTuple):
    """One of a stage's layers: its memory for a micro-batch, and the sizes of the trained tensors that it uses."""

    memory: LayerMemory
    trained: list[int]


@dataclass(frozen=True)
class StageMemory:
    """The bytes of one rank of a stage. The fields' names are keys of the JSON output of `plan`.

    Attributes:
        weight_memory: The weights, trained or frozen.
        gradient_memory: The sums of their gradients.
        optimizer_memory: Master weights and the optimizer's state.
        activation_memory: The most that the micro-batches in flight take, with what a pass needs for a moment.
        peak_memory: The most at any time. It is above the sum of the others if the optimizer's step needs more than
            the activations do.
    """

    weight_memory: int
    gradient_memory: int
    optimizer_memory: int
    activation_memory: int
    peak_memory: int


def stage_memory(
    layers: Sequence[StageLayer],
    instructions: Sequence[str],
    state: StateMemory,
    *,
    weights: int,
    trained_elements: int,
    received: int,
    has_reference_pass: bool,
    shared: int,
    is_last: bool,
) -> StageMemory:
    """Return a stage's memory in a step after the first, when the optimizer has its state.

    Args:
        layers: The stage's layers in order.
        instructions: What it does in a step.
        state: What the engine holds for its trained weights.
        weights: The bytes of all its weights.
        trained_elements: The elements of the trained ones, with a tied weight once.
        received: The bytes that it receives for a micro-batch.
        has_reference_pass: Whether as much again passes between stages, for the model without its adapters.
        shared: The bytes of a micro-batch's masks and rotary tables.
        is_last: Whether it computes the loss.
    """
    memories = [layer.memory for layer in layers]
    # The engine holds a stage's output until its backward pass is over, and has one buffer to receive into.
    output = memories[-1].output
    if has_reference_pass:
        received, output = 2 * received, 2 * output
    buffers = received if is_last else max(received, output)
    kept_before = list(itertools.accumulate((memory.kept for memory in memories), initial=received + shared))
    micro_batch = kept_before[-1] + output
    deferred = sum(memory.deferred for memory in memories)
    new_gradients = trained_elements * state.gradient_bytes

    forward = max(kept + memory.forward_peak for kept, memory in zip(kept_before, memories, strict=False))
    first_backward = later_backward = 0.0
    # What the layers that the backward pass has been through have left behind.
    left_behind = made_gradients = 0
    for kept, (memory, trained) in reversed(list(zip(kept_before, layers, strict=False))):
        own = kept + output + left_behind + memory.backward_peak + max(trained, default=0) * state.conversion_bytes
        # The gradient that `backward_peak` counts for a moment is one of those that stay.
        staying = (sum(trained) - max(trained, default=0)) * state.gradient_bytes
        first_backward = max(first_backward, own + min(made_gradients + staying, new_gradients))
        later_backward = max(later_backward, own)
        left_behind += memory.deferred
        made_gradients += sum(trained) * state.gradient_bytes
    largest = max((size for layer in layers for size in layer.trained), default=0)
    weight_pass = largest * (state.gradient_bytes or 2) + largest * state.conversion_bytes if deferred else 0

    in_flight = waiting = 0
    has_gradients = False
    activations = 0.0
    peak = state.after_the_passes
    for instruction in instructions:
        held = in_flight * micro_batch + waiting * deferred
        if instruction == FORWARD:
            now: float = held + forward
            in_flight += 1
        elif instruction == BACKWARD:
            now = held - micro_batch + later_backward
            if not has_gradients:
                peak = max(peak, held - micro_batch + first_backward + state.buckets)
            in_flight -= 1
            waiting += 1
        elif instruction == WEIGHT_PASS:
            now = held + weight_pass
            waiting -= 1
        else:
            continue
        activations = max(activations, now)
        peak = max(peak, now + (new_gradients + state.buckets if has_gradients else 0))
        has_gradients = has_gradients or instruction == BACKWARD

    return StageMemory(
        weight_memory=weights,
        gradient_memory=round(state.lasting_gradients + new_gradients),
        optimizer_memory=round(state.optimizer),
        activation_memory=round(activations + buffers),
        peak_memory=round(weights + state.optimizer + state.lasting_gradients + buffers + peak),
    )
