"""Making an engine train like one plain process, in the configurations in which DeepSpeed alone silently doesn't.

docs/configurations.md lists the faults, and tests/engines/test_matrix.py holds each configuration to plain torch.
"""

import weakref
from typing import Any

import torch

from ..log import log
from ..ranks.layout import Layout
from . import upstream
from .fp16 import mend_fp16
from .frozen_inputs import recompute_after_frozen_layers
from .optimizer_attributes import note_first_values
from .ties import keep_copies_equal, unequal_copies

_mended: weakref.WeakSet[Any] = weakref.WeakSet()


def mend(deepspeed_engine: Any, layout: Layout) -> None:
    """Only the first call for an engine does anything. Every rank calls this."""
    if deepspeed_engine in _mended or deepspeed_engine.optimizer is None:
        return
    _mended.add(deepspeed_engine)
    note_first_values(deepspeed_engine.basic_optimizer)
    if layout.replica == 0:
        _warn_of_unequal_copies(deepspeed_engine.module, layout)
    if upstream.has_instructions(deepspeed_engine, "ForwardPass", "BackwardPass", "ReduceTiedGrads", "OptimizerStep"):
        keep_copies_equal(deepspeed_engine)
        mend_fp16(deepspeed_engine)
    if layout.replicas > 1:
        _average_over_replicas(deepspeed_engine)
    _clip_by_whole_norm(deepspeed_engine, layout)
    if layout.is_first:
        _spare_embedding(deepspeed_engine.module)
        recompute_after_frozen_layers(deepspeed_engine.module)
    if layout.speaks and deepspeed_engine.zero_cpu_offload() and not deepspeed_engine.zero_optimization():
        log.warning("offload_optimizer does nothing without ZeRO. Set zero_optimization.stage to 1, or leave it out.")


def _warn_of_unequal_copies(module: Any, layout: Layout) -> None:
    for name in unequal_copies(module):
        log.warning(
            "The copies of the tied weight %s aren't equal: stage %d's differs from the first stage's, which will "
            "replace it at the end of the next step. If they are meant to differ, don't use a TiedLayerSpec.",
            name,
            layout.stage,
        )


def _average_over_replicas(engine: Any) -> None:
    """DeepSpeed 0.19.3 can lose the average in two ways. Each replica then trains its share on its own rows."""
    optimizer = engine.optimizer
    if upstream.drops_loose_gradients(optimizer, engine.device):
        upstream.make_gradients_contiguous(optimizer)
    if upstream.accumulates_apart(optimizer) and upstream.reduces_a_copy(optimizer):
        upstream.reduce_accumulators(optimizer)


def _clip_by_whole_norm(engine: Any, layout: Layout) -> None:
    """DeepSpeed takes later stages for tensor ranks, whose parameters count in the norm only if they have this mark."""
    # Where there are real tensor ranks, the mark is the model's to set, and its code may read it too.
    if layout.tensor_ranks > 1 or layout.stages == 1:
        return
    for parameter in engine.module.parameters():
        if not hasattr(parameter, "model_parallel"):
            parameter.model_parallel = not upstream.is_marked_as_copy(parameter)


def _spare_embedding(module: Any) -> None:
    """Reentrant checkpointing gives no gradient to layers whose inputs need none, and token ids never do."""
    if any(isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) for part in upstream.first_recomputed(module)):
        upstream.keep_first_activations(module)
