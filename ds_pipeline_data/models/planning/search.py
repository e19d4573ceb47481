"""Finding the quickest layouts that fit a number of devices of one size."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ..partition import decoder_counts, stage_bounds
from .planner import Layout, Planner

# A layout that differs in more must be quicker by this share to be preferred, since the times are only estimates.
_LEAST_GAIN = 0.02
_BEYOND_ANY_DEVICE = 2**62


def best_layouts(
    planner: Planner, given: Layout, limit: float, schedules: Sequence[str], may_shard: bool
) -> list[Layout]:
    """Return the quickest layout that fits for each number of stages, the quickest first.

    Args:
        planner: The model's.
        given: The config's layout. All others have its number of ranks and its rows in a step.
        limit: The most bytes for a rank.
        schedules: Those to try, the preferred one first.
        may_shard: Whether to try ZeRO-1 where the config has none.
    """
    ranks = given.stages * given.replicas
    found = []
    for stages in range(1, min(ranks, planner.model.skeleton.layer_count) + 1):
        if ranks % stages:
            continue
        best = None
        for start in _starting_points(planner, given, stages, schedules, may_shard):
            layout = _fitted(planner, start, limit)
            if layout is not None:
                duration = planner.time(layout).duration
                if best is None or duration < best[0] * (1 - _LEAST_GAIN):
                    best = duration, layout
        if best is not None:
            found.append(best)
    return [layout for _, layout in sorted(found, key=lambda timed: timed[0])]


def _starting_points(
    planner: Planner, given: Layout, stages: int, schedules: Sequence[str], may_shard: bool
) -> Iterator[Layout]:
    """Yield layouts of stages with equal work and no recomputation, those first that change the least."""
    replicas = given.stages * given.replicas // stages
    rows = given.replicas * given.micro_batches * given.micro_batch_size
    work = [round(layer.forward + layer.backward) for layer in planner.passes]
    layers = decoder_counts(planner.model, stage_bounds(planner.model, stages, "compute", work))
    # A larger micro-batch suits a GPU better, which the times don't show. So it shrinks only to save memory or idling.
    sizes = dict.fromkeys([given.micro_batch_size, 1])
    zero_stages = [given.zero_stage, 1] if may_shard and planner.may_shard_optimizer(replicas) else [given.zero_stage]
    for size, zero_stage, schedule in itertools.product(sizes, zero_stages, schedules if stages > 1 else ["1f1b"]):
        if rows % (replicas * size) == 0:
            yield Layout(layers, (0,) * stages, replicas, size, rows // (replicas * size), schedule, zero_stage)


def _fitted(planner: Planner, layout: Layout, limit: float) -> Layout | None:
    """Return the layout with layers moved off stages that can't hold them, and with the least recomputation."""
    peaks = _least_peaks(planner, layout)
    while max(peaks) > limit:
        fullest = peaks.index(max(peaks))
        if layout.layers[fullest] == 1:
            return None
        layers = list(layout.layers)
        layers[fullest] -= 1
        layers[peaks.index(min(peaks))] += 1
        layout = dataclasses.replace(layout, layers=tuple(layers))
        before, peaks = peaks, _least_peaks(planner, layout)
        if sorted(peaks, reverse=True) >= sorted(before, reverse=True):
            return None
    counts = [planner.least_recomputed(layout, stage, limit) for stage in range(layout.stages)]
    return dataclasses.replace(layout, recomputed=tuple(count or 0 for count in counts))


def _least_peaks(planner: Planner, layout: Layout) -> list[int]:
    """Return each stage's peak with all of its layers recomputed, or with none if that takes less.

    A stage that its optimizer can't step counts as fuller than any device.
    """
    variants = [dataclasses.replace(layout, recomputed=counts) for counts in (layout.layers, (0,) * layout.stages)]
    peaks = []
    for stage in range(layout.stages):
        excess = planner.excess_elements(layout, stage)
        peaks.append(
            _BEYOND_ANY_DEVICE + excess if excess else min(planner.memory(one, stage).peak_memory for one in variants)
        )
    return peaks
