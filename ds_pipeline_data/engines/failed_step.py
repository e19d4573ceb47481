"""Clearing what `train_batch` leaves in the engine when it raises.

DeepSpeed tidies up only at the end of a step. Its `load_checkpoint` doesn't, so the next step would add its gradients
to the failed one's. The step's total loss needs no clearing, because `train_batch` begins by resetting it; nor does
`micro_steps`, which a pipeline engine never advances.

This is all local to one rank. It can't free a rank that is still waiting inside `train_batch` for one that has failed.
"""

from typing import Any

from . import upstream


def discard_failed_step(deepspeed_engine: Any) -> None:
    """Make the engine ready to begin a step, if the last one raised. The weights may still be half updated."""
    if not upstream.step_is_unfinished(deepspeed_engine):
        return
    upstream.reset_running_timers(deepspeed_engine)
    upstream.reset_schedule(deepspeed_engine)
    _drop_gradients(deepspeed_engine)
    _drop_activations(deepspeed_engine)


def _drop_gradients(engine: Any) -> None:
    engine.zero_grad()
    if engine.optimizer is not None:
        # The wrappers for ZeRO and bf16 accumulate gradients in buffers of their own.
        engine.optimizer.zero_grad()
        upstream.reset_zero_reduction(engine.optimizer)


def _drop_activations(engine: Any) -> None:
    """They hold their graphs, and so the memory for lack of which the step may have failed."""
    for buffers in engine.pipe_buffers.values():
        buffers[:] = [None] * len(buffers)
    engine.loss = engine.agg_loss.new_zeros(())
    # The sum of the step's losses that is kept for the monitor.
    engine.losses = None
    engine.reset_activation_shape()
