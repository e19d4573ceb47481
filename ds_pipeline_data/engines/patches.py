"""Making an engine train like one plain process, in the configurations in which DeepSpeed alone doesn't.

docs/reference/configurations.md lists the faults. tests/engines/test_matrix.py and test_model_histories.py hold the
patched engine to plain torch.
"""

import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..distributed.collectives import Communicator
from ..distributed.topology import Topology
from ..errors import DataError
from ..log import log
from . import upstream
from .buckets import limit_buckets
from .buffers import broadcast_buffers, named_buffers
from .clipping import patch_clipping
from .fp16 import patch_fp16
from .freezing import patch_freezing, unfreezing_problem
from .optimizer_attributes import note_first_values
from .recomputation import patch_checkpointing
from .ties import keep_copies_equal, ties_of, unequal_copies
from .transfers import patch_backward, patch_sending

# DeepSpeed's documented default.
_STEPS_PER_PRINT = 10

_patched: weakref.WeakSet[Any] = weakref.WeakSet()
_patched_forward: weakref.WeakSet[Any] = weakref.WeakSet()


def patch_forward(deepspeed_engine: Any) -> None:
    """Apply the patches that an evaluation needs too. Only the first call for an engine does anything."""
    if deepspeed_engine in _patched_forward:
        return
    _patched_forward.add(deepspeed_engine)
    patch_sending(deepspeed_engine)
    upstream.keep_checkpointing_mode(deepspeed_engine)
    patch_checkpointing(deepspeed_engine.module)


def apply_patches(deepspeed_engine: Any, comm: Communicator) -> None:
    """Apply all patches, and log those that bear on this job. Every rank calls this, and only the first call counts."""
    if deepspeed_engine in _patched or deepspeed_engine.optimizer is None:
        return
    _patched.add(deepspeed_engine)
    topology = comm.topology
    note_first_values(deepspeed_engine.basic_optimizer)
    if topology.replica == 0:
        _warn_of_unequal_copies(deepspeed_engine.module, topology)
    applied = comm.agree(_apply_patches(deepspeed_engine, topology), operator.or_)
    if topology.is_main_rank and applied:
        log.info("Patched the engine to train as plain torch does: %s.", "; ".join(sorted(applied)))
    if topology.is_main_rank and deepspeed_engine.zero_cpu_offload() and not deepspeed_engine.zero_optimization():
        log.warning("offload_optimizer does nothing without ZeRO. Set zero_optimization.stage to 1, or leave it out.")


def _apply_patches(engine: Any, topology: Topology) -> set[str]:
    """Returns the names of the patches that bear on this rank's training."""
    patch_forward(engine)
    patch_backward(engine)
    limit_buckets(engine)
    bears_on = {
        "activations of any dtype between stages": topology.stages > 1,
        "activation checkpointing": bool(engine.module.activation_checkpoint_interval),
        "gradient clipping by the whole model's norm": patch_clipping(engine, topology),
        "frozen parameters stay as they are": patch_freezing(engine),
    }
    if upstream.has_instructions(engine, "ForwardPass", "BackwardPass", "ReduceTiedGrads", "OptimizerStep"):
        keep_copies_equal(engine)
        patch_fp16(engine)
        upstream.surround_instruction(engine, "OptimizerStep", _refusing_unfrozen)
        bears_on["tied weights stay equal"] = bool(ties_of(engine.module))
        bears_on["fp16 loss scaling"] = engine.fp16_enabled()
        bears_on["timers"] = _patch_timers(engine)
    if topology.replicas > 1:
        bears_on["gradients averaged over the replicas"] = _average_over_replicas(engine)
        if not engine.global_steps:
            # DeepSpeed broadcasts only the parameters, so a buffer that is drawn at random would differ by replica.
            broadcast_buffers(engine)
            bears_on["replicas start from the same buffers"] = bool(named_buffers(engine.module))
    return {name for name, applies in bears_on.items() if applies}


def _warn_of_unequal_copies(module: Any, topology: Topology) -> None:
    for name in unequal_copies(module):
        log.warning(
            "The copies of the tied weight %s aren't equal: stage %d's differs from the first stage's, which will "
            "replace it at the end of the next step. If they are meant to differ, don't use a TiedLayerSpec.",
            name,
            topology.stage,
        )


def _average_over_replicas(engine: Any) -> bool:
    """DeepSpeed 0.19.3 can lose the average in two ways, and each replica then trains its share on its own rows.

    Returns whether it would have.
    """
    optimizer = engine.optimizer
    drops_gradients = upstream.drops_loose_gradients(optimizer, engine.device)
    if drops_gradients:
        upstream.make_gradients_contiguous(optimizer)
    reduces_a_copy = upstream.accumulates_apart(optimizer) and upstream.reduces_a_copy(optimizer)
    if reduces_a_copy:
        upstream.reduce_accumulators(optimizer)
    return drops_gradients or reduces_a_copy


@contextmanager
def _refusing_unfrozen(engine: Any, **_arguments: Any) -> Iterator[None]:
    """For a bare loop. Under `steps()`, all ranks have raised this before the step."""
    problem = unfreezing_problem(engine)
    if problem is not None:
        raise DataError(problem)
    yield


def _patch_timers(engine: Any) -> bool:
    """Before the last stage, the hooks on the outputs start timers that are running, or that nothing will stop.

    Returns whether the engine times anything.
    """
    if not upstream.has_timers(engine):
        return False
    if engine.wall_clock_breakdown() and engine.steps_per_print() is None:
        # The engine divides by it.
        upstream.set_steps_per_print(engine, _STEPS_PER_PRINT)

    def timed_once(running_engine: Any, phase: int | None = None, **_arguments: Any) -> Any:
        is_last = upstream.computes_loss(running_engine, phase)
        return nullcontext() if is_last else upstream.hook_timers_off(running_engine)

    upstream.surround_instruction(engine, "BackwardPass", timed_once)
    return True
