"""Handing an engine its training schedule one instruction at a time, to time each and to add weight passes.

The engine still carries out every instruction of its own, in its own order.
"""

import operator
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch

from ..distributed.collectives import Communicator
from ..errors import DataError
from ..log import log
from . import upstream
from .schedules import BACKWARD, FORWARD, WEIGHT_PASS, with_weight_passes
from .timeline import Timeline
from .weight_gradients import WeightGradients, deferrable_layers


def runner_of(engine: Any) -> "ScheduleRunner":
    """Return a DeepSpeed engine's runner, which the first call attaches. This needs no other rank."""
    if engine not in _runners:
        _runners[engine] = ScheduleRunner(engine)
    return _runners[engine]


def use_schedule(engine: Any, schedule: str, comm: Communicator) -> None:
    """Have an engine train by `1f1b` or `zero_bubble`. Every rank calls this, and it raises on all or on none."""
    if comm.agree({schedule: True}, operator.or_).keys() != {schedule}:
        raise DataError("the ranks were given different values of pipeline_schedule. Pass the same on every rank.")
    if schedule == "1f1b":
        if engine in _runners:
            _runners[engine].weight_gradients = None
        return
    problem = comm.agree(_why_no_weight_passes(engine), lambda one, other: one or other)
    if problem is not None:
        raise DataError(f"pipeline_schedule is 'zero_bubble', but {problem}, or leave pipeline_schedule out.")
    topology = comm.topology
    # The first stage sends no gradient, so nothing would come sooner if it put anything off.
    defers = topology.stage > 0
    has_work = comm.agree(defers and bool(deferrable_layers(engine.module)), operator.or_)
    if not has_work and topology.is_main_rank:
        log.warning(
            "pipeline_schedule is 'zero_bubble', which changes nothing here: no stage after the first has a trained "
            "linear layer outside compiled code."
        )
    runner_of(engine).weight_gradients = WeightGradients() if defers else None


def _why_no_weight_passes(engine: Any) -> str | None:
    if upstream.is_dual_pipe(engine):
        return "a DualPipeVModule has a schedule of its own. Use a PipelineModule"
    if not upstream.has_stock_training(engine):
        return f"{type(engine).__name__} has its own schedule or backward pass. Use DeepSpeed's PipelineEngine"
    if engine.zero_optimization() and engine.zero_overlap_comm():
        return "zero_optimization.overlap_comm would average gradients before they are complete. Turn that off"
    return None


class ScheduleRunner:
    """Stands in for the method by which one engine carries out a schedule. It keeps no model alive.

    Attributes:
        weight_gradients: What this stage has put off, if it has weight passes.
        timeline: The record of the last step, once someone has asked for one.
        flops: With a timeline, the last step's floating-point operations in this rank's pipeline. Only a first stage
            whose module has `count_flops` knows them.
    """

    def __init__(self, engine: Any) -> None:
        self.weight_gradients: WeightGradients | None = None
        self.timeline: Timeline | None = None
        self.flops: float | None = None
        self._engine = weakref.ref(engine)
        if upstream.runs_schedules_as_stock(engine):
            self._run: Callable[[Any], None] = getattr(engine, upstream.RUN_SCHEDULE)
            setattr(engine, upstream.RUN_SCHEDULE, self)

    def __call__(self, schedule: Any) -> None:
        engine: Any = self._engine()
        if not torch.is_grad_enabled() or (self.timeline is None and self.weight_gradients is None):
            self._run(schedule)
            return
        with ExitStack() as stack:
            if self.weight_gradients is not None:
                stack.enter_context(self.weight_gradients.deferring(engine.module))
            groups = stack.enter_context(closing(self._one_by_one(engine, schedule)))
            self._run(_Schedule(groups, schedule.num_pipe_buffers))

    def _one_by_one(self, engine: Any, schedule: Any) -> Generator[list[Any], None, None]:
        """Yield each of the engine's instructions as a group of its own. It has carried one out when it asks again."""
        instructions = [instruction for group in schedule for instruction in group]
        names = [instruction.name for instruction in instructions]
        gradients = self.weight_gradients
        if gradients is not None:
            names = with_weight_passes(names, engine.stage_id)
        remaining = iter(instructions)
        if self.timeline is not None:
            self.timeline.begin_step()
            self.flops = None
        for name in names:
            if gradients is not None and name == WEIGHT_PASS:
                with upstream.as_backward_pass(engine):
                    gradients.compute_oldest()
            else:
                instruction = next(remaining)
                if name == FORWARD:
                    self._count_flops(engine, instruction)
                keeps_factors = gradients is not None and name == BACKWARD
                if gradients is not None and keeps_factors:
                    gradients.begin_backward()
                with upstream.received_gradients_copied(engine) if keeps_factors else nullcontext():
                    yield [instruction]
            if self.timeline is not None:
                self.timeline.end_instruction(name)

    def _count_flops(self, engine: Any, forward: Any) -> None:
        count = getattr(engine.module, "count_flops", None)
        if self.timeline is not None and count is not None:
            if upstream.takes_inputs(engine, forward.kwargs.get("phase")):
                self.flops = (self.flops or 0.0) + count(engine.pipe_buffers["inputs"][forward.buffer_id])


class _Schedule:
    """As much of DeepSpeed's `PipeSchedule` as its engine uses."""

    def __init__(self, groups: Iterator[list[Any]], num_pipe_buffers: Callable[[], int]) -> None:
        self._groups = groups
        self.num_pipe_buffers = num_pipe_buffers

    def __iter__(self) -> Iterator[list[Any]]:
        return self._groups


# By DeepSpeed engine.
_runners: weakref.WeakKeyDictionary[Any, ScheduleRunner] = weakref.WeakKeyDictionary()
