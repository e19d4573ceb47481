"""The order of a stage's work in a training step, and how long a pipeline takes for it.

`1f1b` is DeepSpeed's own schedule. `zero_bubble` is ZB-H1, from "Zero Bubble Pipeline Parallelism" (Qi et al., 2024):
the same passes and transfers in the same order, but with the weights' gradients in passes of their own, which come
where a stage would otherwise wait. Instructions go by the names of DeepSpeed's classes here.
"""

import functools
from collections.abc import Mapping, Sequence

FORWARD = "ForwardPass"
BACKWARD = "BackwardPass"
# Computes the gradients that the oldest backward pass has put off. DeepSpeed has no such instruction.
WEIGHT_PASS = "WeightPass"
PASSES = (FORWARD, BACKWARD, WEIGHT_PASS)

# For each send, the direction of the receiving stage, and the instruction that it must have come to.
_RECEIVERS = {"SendActivation": (1, "RecvActivation"), "SendGrad": (-1, "RecvGrad")}
_AFTER_THE_PASSES = ("ReduceTiedGrads", "ReduceGrads", "OptimizerStep")


def with_weight_passes(instructions: Sequence[str], stage: int) -> list[str]:
    """Return a stage's instructions under `1f1b`, with a weight pass for each backward pass.

    Stage `n` lets `n` of them wait. As the first stage has the most micro-batches in flight and the last the fewest,
    every stage then holds something of the same number.

    Example:
        >>> with_weight_passes(["ForwardPass", "BackwardPass", "SendGrad", "OptimizerStep"], stage=1)
        ['ForwardPass', 'BackwardPass', 'SendGrad', 'WeightPass', 'OptimizerStep']
    """
    placed = []
    waiting = 0
    forwards_left = instructions.count(FORWARD)
    for instruction in instructions:
        if instruction in _AFTER_THE_PASSES:
            placed += [WEIGHT_PASS] * waiting
            waiting = 0
        placed.append(instruction)
        forwards_left -= instruction == FORWARD
        waiting += instruction == BACKWARD
        # A send blocks until the stage before has finished its forward pass. Once it has none left, it is waiting.
        gap_follows = BACKWARD if forwards_left or stage == 0 else "SendGrad"
        if instruction == gap_follows and waiting > stage:
            placed.append(WEIGHT_PASS)
            waiting -= 1
    return placed


@functools.cache
def stage_instructions(schedule: str, stage: int, stages: int, micro_batches: int) -> tuple[str, ...]:
    """Return what one stage does in a step under `1f1b` or `zero_bubble`."""
    from deepspeed.runtime.pipe.schedule import TrainSchedule

    names = [instruction.name for group in TrainSchedule(micro_batches, stages, stage) for instruction in group]
    return tuple(with_weight_passes(names, stage) if schedule == "zero_bubble" else names)


def step_duration(schedule: str, micro_batches: int, durations: Sequence[Mapping[str, float]]) -> float:
    """Return the time until a pipeline's last pass has ended, if a transfer takes none once both stages are ready.

    Args:
        schedule: "1f1b" or "zero_bubble".
        micro_batches: Those of one step.
        durations: For each stage, how long each of `PASSES` takes.

    Example:
        >>> step_duration("1f1b", 8, [{FORWARD: 1, BACKWARD: 2}] * 4)
        33.0
    """
    stages = len(durations)
    # Reversed, so that a stage's next instruction is the last of its list.
    left = [list(stage_instructions(schedule, stage, stages, micro_batches))[::-1] for stage in range(stages)]
    clocks = [0.0] * stages
    while any(left):
        for stage, own in enumerate(left):
            while own and not own[-1].startswith("Recv"):
                if own[-1] in _RECEIVERS:
                    direction, receiving = _RECEIVERS[own[-1]]
                    peer = stage + direction
                    if left[peer][-1] != receiving:
                        break
                    left[peer].pop()
                    clocks[stage] = clocks[peer] = max(clocks[stage], clocks[peer])
                clocks[stage] += durations[stage].get(own.pop(), 0.0)
    return max(clocks)
