"""Measuring each training step over all ranks: its gradient norm, each part's loss, its times and its memory."""

import math
import operator
import statistics
from dataclasses import dataclass, field
from typing import Any

from ..engines.protocol import Engine
from ..engines.schedules import PASSES
from ..ratios import Ratio, add_ratios
from .step.planner import StepPlanner
from .trace import trace_events


@dataclass(frozen=True)
class PartLoss:
    """The loss of one part of a mixture in one step.

    Attributes:
        loss: The mean over its loss terms; without `loss_terms=`, over its micro-batches.
        loss_terms: The part's number of loss terms over all replicas, with `loss_terms=`.
    """

    loss: float
    loss_terms: float | None


@dataclass(frozen=True)
class Measurement:
    """The metrics of one step, as `Meter.read` returns them. They are the same on every rank.

    Attributes:
        grad_norm: The whole model's gradient norm, before clipping, with tied weights once. Infinite if the gradients
            overflowed. None if ZeRO has been told not to compute it.
        parts: For a mixture, the loss of each part that the step trained on, by name.
        peak_memory: The most bytes that any one rank has held so far: on its accelerator, or resident on a CPU.
        auxiliary_loss: The part of the step's loss that is the routers' auxiliary loss, if the model has one.
        expert_balance: For a mixture of experts: a layer's mean number of tokens for an expert over its busiest
            expert's, averaged over the layers. It is 1 if all experts got as many, and `top_k / experts` at worst.
        busy_shares: For each stage, the share of the time that it spent in forward and backward passes, averaged over
            its ranks. The time ends with the step's last pass, before gradients are averaged and the optimizer steps.
            It is empty if a subclass of the engine runs its schedule in a way of its own.
        flops: The floating-point operations that the model needs for the step over all replicas, without those of
            recomputation. None unless the module has `count_flops(inputs)`, as one from `pipeline_module` does.
        metrics: Those of a YAML run's objective, by name, each over the whole step.
    """

    grad_norm: float | None
    parts: dict[str, PartLoss]
    peak_memory: int
    auxiliary_loss: float | None = None
    expert_balance: float | None = None
    busy_shares: tuple[float, ...] = ()
    flops: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def idle_share(self) -> float | None:
        """The share of that time in which the average stage was waiting: for data, or for another stage."""
        return 1 - statistics.fmean(self.busy_shares) if self.busy_shares else None


@dataclass
class _Readings:
    """The raw measurements of one or more ranks."""

    squared_norm: float | None
    peak_memory: int
    # The losses of one replica's micro-batches, on their way from its last stage to its reader.
    losses: list[float]
    # The sum over the micro-batches, and by router the tokens that each of its experts got.
    auxiliary_loss: float | None
    expert_loads: dict[str, list[int]]
    # By stage, its ranks' seconds in passes; and the seconds until the last pass of any rank had ended.
    busy_seconds: dict[int, float]
    passes_end: float
    flops: float | None
    ratios: dict[str, Ratio]
    # By part: the sum of its micro-batches' losses, and of their weights.
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)


class Meter:
    """Measures training steps; `data.meter()` returns one.

    It changes no result, and waits for the accelerator only when it is read.

    Example:
        >>> meter = data.meter()
        >>> for step in data.steps(max_steps=1000):
        ...     loss = engine.train_batch(data_iter=data)
        ...     print(meter.read().grad_norm)
    """

    def __init__(self, engine: Engine, planner: StepPlanner | None, is_mixture: bool) -> None:
        self._engine = engine
        self._gauges = engine.gauges()
        self._planner = planner
        self._is_mixture = is_mixture

    def read(self) -> Measurement:
        """Measure the step that has just been trained on. Call it on every rank, before any evaluation."""
        comm = self._engine.communicator()
        gauges = self._gauges
        losses = gauges.micro_batch_losses() if self._is_mixture else []
        tally = gauges.tally()
        passes = [interval for interval in gauges.timeline.intervals() if interval.instruction in PASSES]
        readings = _Readings(
            gauges.squared_gradient_norm(),
            gauges.peak_memory(),
            losses,
            tally.auxiliary_loss(),
            tally.loads(),
            busy_seconds={comm.topology.stage: sum(interval.end - interval.start for interval in passes)},
            passes_end=passes[-1].end if passes else 0.0,
            flops=gauges.flops(),
            ratios=tally.metrics(),
        )
        with comm.call("Meter.read()"):
            readings = comm.collect(readings, _merged)
            measurement = None
            if self._planner is not None:
                readings.sums = _sums_by_part(self._planner, readings.losses)
                readings.losses = []
                measurement = self._measurement(comm.among_readers(readings, _merged), self._planner)
            measurement = comm.spread(measurement)
        assert measurement is not None
        return measurement

    def trace_events(self) -> list[dict[str, Any]]:
        """Return what every rank did in the last step, and when. Call it on every rank; all but rank 0 get nothing.

        Written as the JSON `{"traceEvents": [...]}`, the events of one or more steps open in Perfetto.
        """
        comm = self._engine.communicator()
        own = trace_events(self._gauges.timeline, comm.topology, self._engine.global_steps)
        with comm.call("Meter.trace_events()"):
            events = comm.gather(own, operator.add)
        return events if comm.topology.is_main_rank else []

    def _measurement(self, readings: _Readings, planner: StepPlanner) -> Measurement:
        counts_terms = bool(planner.planned_terms)
        # Each loss has been multiplied by the step's micro-batches over its terms.
        unscale = 1.0
        micro_batches = self._engine.micro_batches * self._engine.topology.replicas
        if counts_terms:
            unscale = sum(weight for _, weight in readings.sums.values()) / micro_batches
        parts = {
            name: PartLoss(total * unscale / weight, weight if counts_terms else None)
            for name, (total, weight) in sorted(readings.sums.items())
            if weight
        }
        norm = None if readings.squared_norm is None else math.sqrt(readings.squared_norm)
        auxiliary = None if readings.auxiliary_loss is None else readings.auxiliary_loss / micro_batches
        balance = _balance(readings.expert_loads)
        busy_shares = self._busy_shares(readings)
        metrics = {name: ratio.value for name, ratio in readings.ratios.items()}
        return Measurement(norm, parts, readings.peak_memory, auxiliary, balance, busy_shares, readings.flops, metrics)

    def _busy_shares(self, readings: _Readings) -> tuple[float, ...]:
        topology = self._engine.topology
        available = readings.passes_end * topology.replicas * topology.tensor_ranks
        return tuple(busy / available for _, busy in sorted(readings.busy_seconds.items())) if available else ()


def _balance(expert_loads: dict[str, list[int]]) -> float | None:
    balances = [statistics.fmean(loads) / max(loads) for loads in expert_loads.values() if any(loads)]
    return statistics.fmean(balances) if balances else None


def _sums_by_part(planner: StepPlanner, losses: list[float]) -> dict[str, tuple[float, float]]:
    """Return each part's summed loss and weight.

    The result is empty unless the engine has given one loss for each micro-batch.
    """
    sums: dict[str, tuple[float, float]] = {}
    if len(losses) != len(planner.planned_parts):
        return sums
    weights = planner.planned_terms or [1.0] * len(losses)
    for part, loss, weight in zip(planner.planned_parts, losses, weights, strict=True):
        _add(sums, part, loss, weight)
    return sums


def _add(sums: dict[str, tuple[float, float]], part: str, loss: float, weight: float) -> None:
    total, total_weight = sums.get(part, (0.0, 0.0))
    sums[part] = (total + loss, total_weight + weight)


def _merged(one: _Readings, other: _Readings) -> _Readings:
    squared_norm = None
    if one.squared_norm is not None and other.squared_norm is not None:
        squared_norm = one.squared_norm + other.squared_norm
    sums = dict(one.sums)
    for part, (loss, weight) in other.sums.items():
        _add(sums, part, loss, weight)
    busy_seconds = dict(one.busy_seconds)
    for stage, seconds in other.busy_seconds.items():
        busy_seconds[stage] = busy_seconds.get(stage, 0.0) + seconds
    expert_loads = one.expert_loads | other.expert_loads
    for router in one.expert_loads.keys() & other.expert_loads.keys():
        expert_loads[router] = list(map(operator.add, one.expert_loads[router], other.expert_loads[router]))
    return _Readings(
        squared_norm,
        max(one.peak_memory, other.peak_memory),
        one.losses or other.losses,
        _sum_of_known(one.auxiliary_loss, other.auxiliary_loss),
        expert_loads,
        busy_seconds,
        max(one.passes_end, other.passes_end),
        _sum_of_known(one.flops, other.flops),
        add_ratios(one.ratios, other.ratios),
        sums,
    )


def _sum_of_known(*values: float | None) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
