"""What the engine holds for a stage's trained weights: gradients, master weights and the optimizer's state.

DeepSpeed puts one of four wrappers around the optimizer, by its settings. The formulas here follow their code, and
tests/models/test_planning.py holds them to the allocator of the real engine.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...engines.buckets import BUCKET_ELEMENTS
from .allocations import Allocations

_FLOAT32 = 4
_FLOAT64 = 8
# Large enough for an 8-bit optimizer to quantize its state.
_TRIAL_SHAPE = (256, 256)


@dataclass(frozen=True)
class OptimizerMemory:
    """An optimizer's bytes for each element of the float32 tensors that it steps.

    Attributes:
        state: What it keeps.
        temporary: What a step makes for all tensors at once, as torch's `foreach` implementations do.
        temporary_for_one: What a step makes for one tensor at a time.
    """

    state: float
    temporary: float = 0.0
    temporary_for_one: float = 0.0

    @staticmethod
    def of(build: Callable[[list[torch.Tensor]], torch.optim.Optimizer], is_flat: bool) -> "OptimizerMemory":
        """Measure an optimizer by stepping it on small tensors: vectors if `is_flat`, and else matrices."""

        def stepped(count: int) -> tuple[float, float]:
            weights = [torch.ones(_TRIAL_SHAPE, device="cpu") for _ in range(count)]
            weights = [(weight.flatten() if is_flat else weight).requires_grad_() for weight in weights]
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            with Allocations() as allocations:
                optimizer = build(weights)
                optimizer.step()
                allocations.take_peak()
                optimizer.step()
                return allocations.live / weights[0].numel(), allocations.take_peak() / weights[0].numel()

        (state_of_two, peak_of_two), (state_of_four, peak_of_four) = stepped(2), stepped(4)
        of_two, of_four = peak_of_two - state_of_two, peak_of_four - state_of_four
        at_once = max(0.0, (of_four - of_two) / 2)
        # Rounded, so that a step counter doesn't grow with the model.
        return OptimizerMemory(
            round((state_of_four - state_of_two) / 2, 2), round(at_once, 2), round(of_two - 2 * at_once, 2)
        )


@dataclass(frozen=True)
class EngineSetup:
    """The settings of DeepSpeed's that decide a rank's memory.

    Attributes:
        dtype: Of the weights.
        accumulation_dtype: Of the sums of gradients.
        autocast: The dtype of `torch_autocast`, if that is on.
        zero_stage: 0 or 1.
        offloads: Whether ZeRO keeps and steps the optimizer on the host.
        updates_immediately: `bf16.immediate_grad_update`.
        bucket_elements: ZeRO's `reduce_bucket_size`, or None for `default_bucket`.
    """

    dtype: torch.dtype
    accumulation_dtype: torch.dtype
    autocast: torch.dtype | None = None
    zero_stage: int = 0
    offloads: bool = False
    updates_immediately: bool = True
    bucket_elements: int | None = None

    @property
    def has_bf16_wrapper(self) -> bool:
        """Whether DeepSpeed uses its `BF16_Optimizer`."""
        if self.dtype != torch.bfloat16:
            return False
        return not self.zero_stage or (self.accumulation_dtype == torch.float32 and not self.offloads)

    @property
    def is_flat(self) -> bool:
        """Whether the optimizer steps one vector for each group, of which each replica has a part."""
        return self.has_bf16_wrapper or self.zero_stage > 0


def default_bucket(trained_elements: int) -> int:
    """Return the `reduce_bucket_size` for a stage. DeepSpeed's own is 500 million elements, of which it makes two."""
    return max(1, min(trained_elements, BUCKET_ELEMENTS))


@dataclass(frozen=True)
class StateMemory:
    """One rank's bytes for its trained weights, beyond the weights themselves.

    Attributes:
        optimizer: Master weights and the optimizer's state.
        lasting_gradients: Gradients that are held between steps too.
        gradient_bytes: For each element, what the first backward pass of a step adds, until the step's end.
        conversion_bytes: For each element of one gradient, what adding it to a sum of another dtype takes for a moment.
        buckets: What else is held from the first backward pass on.
        after_the_passes: The most beyond the first two while gradients are averaged and the optimizer steps.
        offloaded: On the host.
        saved: What a checkpoint has of this rank's optimizer.
    """

    optimizer: float
    lasting_gradients: float
    gradient_bytes: int
    conversion_bytes: int
    buckets: float
    after_the_passes: float
    offloaded: float
    saved: float


def state_memory(setup: EngineSetup, optimizer: OptimizerMemory, sizes: list[int], replicas: int) -> StateMemory:
    """Return the memory for a stage whose trained tensors have these numbers of elements."""
    total = sum(sizes)
    largest = max(sizes, default=0)
    weight_bytes = setup.dtype.itemsize
    sum_bytes = setup.accumulation_dtype.itemsize
    conversion = sum_bytes if sum_bytes != weight_bytes else 0
    averaged_at_once = min(total, BUCKET_ELEMENTS) if replicas > 1 else 0

    if not setup.is_flat:
        # Every replica has all of the state. In fp16 that includes masters, and a step makes gradients for them.
        copy_bytes = _FLOAT32 if weight_bytes < _FLOAT32 else 0
        state = total * (copy_bytes + optimizer.state)
        step = total * (copy_bytes + optimizer.temporary) + largest * optimizer.temporary_for_one
        after = total * weight_bytes + max(step, averaged_at_once * weight_bytes)
        return StateMemory(state, 0, weight_bytes, 0, 0, after, offloaded=0, saved=state)

    part = total / replicas
    state = part * (_FLOAT32 + optimizer.state)
    step = part * (optimizer.temporary + optimizer.temporary_for_one)
    if setup.has_bf16_wrapper:
        gradient_bytes = 0 if setup.updates_immediately else weight_bytes
        # Sums in bf16 are copied to float32: one at a time for the norm, and then this replica's part for the step.
        widening = 0 if conversion else _FLOAT32
        averaging = averaged_at_once * (sum_bytes + (weight_bytes if conversion else 0))
        after = total * gradient_bytes + max(averaging, largest * widening, part * widening + step)
        return StateMemory(state, total * sum_bytes, gradient_bytes, conversion, 0, after, offloaded=0, saved=state)

    bucket = (setup.bucket_elements or default_bucket(total)) * weight_bytes
    # It makes a second bucket when it begins to average.
    averaging = total * sum_bytes + 2 * bucket
    if setup.offloads:
        on_host = state + part * (_FLOAT32 + weight_bytes)
        after = averaging + largest * _FLOAT64
        return StateMemory(0, 0, sum_bytes, conversion, bucket, after, offloaded=on_host, saved=state)
    # This replica's part of the averaged gradients is kept, flattened again, and then widened for the step.
    own = part * sum_bytes
    widened = part * _FLOAT32 if sum_bytes < _FLOAT32 else 0
    stepping = max(own + largest * _FLOAT64, 2 * own + widened, part * _FLOAT32 + step)
    # That part is made when the first bucket has been filled, and the gradients that went into it have been freed.
    after = max(averaging, averaging - min(bucket, total * sum_bytes) + own, stepping)
    return StateMemory(state, 0, sum_bytes, conversion, bucket, after, offloaded=0, saved=state)
