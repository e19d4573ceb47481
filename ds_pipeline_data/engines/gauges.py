"""Reading a step's gradient norm, its losses, its times and the peak memory off an engine, changing nothing."""

import math
import resource
import sys
import weakref
from typing import Any

import torch

from ..distributed.topology import Topology
from . import upstream
from .clipping import counts_in_norm
from .schedule_runner import runner_of
from .tally import StepTally, tally_of
from .timeline import Timeline

# By engine, this rank's part of the last step's squared norm. It stays on the device until it is asked for.
_squared_norms: weakref.WeakKeyDictionary[Any, torch.Tensor | float | None] = weakref.WeakKeyDictionary()
# By engine, what this rank's model counted in the last step.
_tallies: weakref.WeakKeyDictionary[Any, StepTally] = weakref.WeakKeyDictionary()


class Gauges:
    """One rank's readings of the last step. Make it before that step.

    Attributes:
        timeline: When each instruction ran. It stays empty if a subclass of the engine runs schedules in its own way.
    """

    def __init__(self, deepspeed_engine: Any, topology: Topology) -> None:
        self._engine = deepspeed_engine
        self._topology = topology
        self._runner = runner_of(deepspeed_engine)
        self.timeline = self._runner.timeline = self._runner.timeline or Timeline()
        if deepspeed_engine not in _squared_norms:
            _squared_norms[deepspeed_engine] = None
            if upstream.has_instructions(deepspeed_engine, "OptimizerStep"):
                _follow_norm(deepspeed_engine, topology)
                # Earlier steps' counts are dropped.
                tally_of(deepspeed_engine.module).take()

    def squared_gradient_norm(self) -> float | None:
        """This rank's part: all ranks' add up to the square of the norm before clipping. None if it isn't known."""
        part = _squared_norms[self._engine]
        return None if part is None else float(part)

    def flops(self) -> float | None:
        """On one rank of each replica, the sum of its module's `count_flops` over the micro-batches. Else None."""
        return None if self._topology.tensor_rank else self._runner.flops

    def tally(self) -> StepTally:
        """What a model from `pipeline_module` has counted on this rank. It is empty for any other model."""
        return _tallies.get(self._engine) or StepTally()

    def micro_batch_losses(self) -> list[float]:
        """On one rank of each replica, what the loss function returned for each micro-batch. Empty on the others."""
        if not self._topology.is_last or self._topology.tensor_rank:
            return []
        losses = getattr(self._engine, "fwd_outputs", [])
        if not losses or not all(isinstance(loss, torch.Tensor) and loss.numel() == 1 for loss in losses):
            return []
        return torch.stack([loss.reshape(()) for loss in losses]).tolist()

    def peak_memory(self) -> int:
        """The most bytes that this process has held: in tensors on an accelerator, or resident on a CPU."""
        from deepspeed.accelerator import get_accelerator

        accelerator = get_accelerator()
        if accelerator.device_name() != "cpu":
            return int(accelerator.max_memory_allocated())
        # The CPU accelerator knows only the most that it has seen when it was asked.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak


def _follow_norm(engine: Any, topology: Topology) -> None:
    """DeepSpeed's wrappers for ZeRO and half precision take the whole model's norm. Without one, nothing keeps it."""
    take_step = upstream.instruction_function(engine, "OptimizerStep")

    def measure_and_step(running_engine: Any, **arguments: Any) -> None:
        _tallies[running_engine] = tally_of(running_engine.module).take()
        optimizer = running_engine.optimizer
        if optimizer is running_engine.basic_optimizer:
            _squared_norms[running_engine] = _own_squared_norm(running_engine, topology)
            take_step(running_engine, **arguments)
            return
        # Beforehand, because the step may change the loss scale.
        scale = upstream.scale_left_in_norm(optimizer)
        take_step(running_engine, **arguments)
        norm = running_engine.get_global_grad_norm()
        if getattr(optimizer, "overflow", False):
            norm = math.inf
        if not topology.is_main_rank:
            _squared_norms[running_engine] = 0.0
        else:
            _squared_norms[running_engine] = None if norm is None else (norm / scale) * (norm / scale)

    upstream.replace_instruction(engine, "OptimizerStep", measure_and_step)


@torch.no_grad()
def _own_squared_norm(engine: Any, topology: Topology) -> torch.Tensor | float:
    """Of the gradients that this rank is the first to hold. By now they are averaged over the replicas."""
    if topology.replica:
        return 0.0
    norms = []
    for parameter in engine.module.parameters():
        if parameter.grad is None or not counts_in_norm(parameter, topology):
            continue
        values = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
        norms.append(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))
    if not norms:
        return 0.0
    scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
    scale = 1.0 if scaler is None else scaler.get_scale()
    return (torch.stack(norms) / scale).square().sum()
