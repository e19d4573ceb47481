"""Every use of a private name of DeepSpeed's engine, its module or its optimizer wrappers.

When one of them moves, `test_engine_private_names.py`, `test_failed_step.py` or `test_matrix.py` in tests/engines/
fails.
"""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

# The schedule and the layers


def sit_out_evaluation() -> None:
    """Stand in for one `eval_batch` call, whose only meeting with other replicas is a barrier."""
    from deepspeed import comm

    comm.barrier()


def is_dual_pipe(engine: Any) -> bool:
    """Whether the engine runs DualPipeV, in which each rank has two ranges of layers."""
    return hasattr(engine.module, "phase_bounds")


def local_layers(module: Any) -> dict[int, Any]:
    """This rank's entries of the list of layers that the module was built from, by their index in it."""
    bounds = getattr(module, "phase_bounds", [(module._local_start, module._local_stop)])
    layers = {}
    for start, stop in bounds:
        for index in range(start, stop):
            layers[index] = module._layer_specs[index]
    return layers


# The instructions of a schedule, by the names of their classes. Each engine looks up a function for each.


def _instruction(name: str) -> type:
    from deepspeed.runtime.pipe import schedule

    return getattr(schedule, name)


def has_instructions(engine: Any, *names: str) -> bool:
    """False for a subclass whose schedules are made of other instructions."""
    return all(_instruction(name) in engine._INSTRUCTION_MAP for name in names)


def is_stock_instruction(engine: Any, name: str) -> bool:
    """Whether the engine's class has DeepSpeed's function for it, and not one of a subclass."""
    function = type(engine)._INSTRUCTION_MAP[_instruction(name)]
    return str(getattr(function, "__module__", "")).startswith("deepspeed.")


def instruction_function(engine: Any, name: str) -> Callable[..., None]:
    """What this one engine now carries out an instruction with."""
    return engine._INSTRUCTION_MAP[_instruction(name)]


def replace_instruction(engine: Any, name: str, work: Callable[..., None]) -> None:
    """Have this one engine carry out an instruction by calling `work(engine, **arguments)`."""
    engine._INSTRUCTION_MAP = {**engine._INSTRUCTION_MAP, _instruction(name): work}


def follow_instruction(engine: Any, name: str, work: Callable[[Any], None]) -> None:
    """Have this one engine call `work(engine)` each time that it has carried out an instruction."""
    carry_out = engine._INSTRUCTION_MAP[_instruction(name)]

    def carry_out_and_work(running_engine: Any, **arguments: Any) -> None:
        carry_out(running_engine, **arguments)
        work(running_engine)

    replace_instruction(engine, name, carry_out_and_work)


@contextmanager
def following_forward_passes(engine: Any, work: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """For the length of the context, have a last stage call `work(outputs, labels, loss)` after each forward pass."""
    instructions = engine._INSTRUCTION_MAP
    forward = instructions[_instruction("ForwardPass")]

    def forward_and_work(running_engine: Any, buffer_id: int, **arguments: Any) -> None:
        forward(running_engine, buffer_id=buffer_id, **arguments)
        buffers = running_engine.pipe_buffers
        work(buffers["outputs"][buffer_id], buffers["labels"][buffer_id], running_engine.loss)

    replace_instruction(engine, "ForwardPass", forward_and_work)
    try:
        yield
    finally:
        engine._INSTRUCTION_MAP = instructions


# Activation checkpointing, which DeepSpeed turns on or off for each block of consecutive layers


def first_recomputed(module: Any) -> list[torch.nn.Module]:
    """All modules in the first stage's first block, if that is under reentrant checkpointing."""
    from deepspeed.runtime.activation_checkpointing.checkpointing import non_reentrant_checkpoint

    interval = module.activation_checkpoint_interval
    if not interval or module.activation_checkpoint_func is non_reentrant_checkpoint:
        return []
    layers, recomputed = _first_stage(module)
    if not any(recomputed[:1]):
        return []
    parts: list[torch.nn.Module] = []
    for layer in layers[:interval]:
        if isinstance(layer, torch.nn.Module):
            parts += layer.modules()
        elif isinstance(layer, functools.partial):
            # A tied layer that has a `forward_fn`.
            parts += [part for held in layer.args if isinstance(held, torch.nn.Module) for part in held.modules()]
    return parts


def keep_first_activations(module: Any) -> None:
    """Turn checkpointing off for the first stage's first block."""
    _, recomputed = _first_stage(module)
    recomputed[0] = False


def _first_stage(module: Any) -> tuple[list[Any], list[bool]]:
    """Its layers, and the module's own list of whether each of its blocks is recomputed."""
    if hasattr(module, "phase_bounds"):
        return module.phase_funcs[0], module.phase_checkpointable[0]
    return module.forward_funcs, module.is_checkpointable_results


# Gradients


def accumulates_apart(optimizer: Any) -> bool:
    """Whether it is ZeRO's wrapper, and moves each gradient out of `grad` into an accumulator of another dtype."""
    return bool(getattr(optimizer, "use_grad_accum_attribute", False))


def reduces_a_copy(optimizer: Any) -> bool:
    """Whether a wrapper that `accumulates_apart` would average a temporary copy of each gradient over the replicas."""
    probe = types.SimpleNamespace(grad_accum=torch.zeros(1, dtype=optimizer.gradient_accumulation_dtype, device="cpu"))
    return optimizer.get_gradient_for_reduction(probe) is not probe.grad_accum


def reduce_accumulators(optimizer: Any) -> None:
    """Have such a wrapper average the accumulators themselves, which its step reads."""
    optimizer.get_gradient_for_reduction = lambda parameter: parameter.grad_accum


def drops_loose_gradients(optimizer: Any, device: torch.device) -> bool:
    """Whether it is ZeRO's wrapper without `contiguous_gradients`, and would average none that lie on this device."""
    from deepspeed.runtime.zero.stage_1_and_2 import split_half_float_double

    if getattr(optimizer, "contiguous_gradients", True):
        return False
    return not split_half_float_double([torch.zeros(1, device=device)])


def make_gradients_contiguous(optimizer: Any) -> None:
    """Leave ZeRO's wrapper as if it had been built with `contiguous_gradients`."""
    optimizer.contiguous_gradients = True
    optimizer.grads_in_partition = None
    optimizer.grads_in_partition_offset = 0


def accumulated_gradient(engine: Any, parameter: Any) -> torch.Tensor | None:
    """Where a parameter's gradient lies after a step's last backward pass. None if it has got none."""
    if engine.using_bf16_optimizer:
        return getattr(parameter, "_hp_grad", None)
    if accumulates_apart(engine.optimizer):
        return getattr(parameter, "grad_accum", None)
    return parameter.grad


def norms_per_step(optimizer: Any) -> int:
    """How many norms it sums over the stages, if it takes one for each parameter group. Otherwise 0."""
    if hasattr(optimizer, "bit16_groups") and getattr(optimizer, "compute_grad_norm", True):
        return len(optimizer.bit16_groups)
    if is_fp16_wrapper(optimizer) and hasattr(optimizer, "fp32_groups"):
        return sum(1 for group in optimizer.fp16_groups if group)
    return 0


def mark_as_copy(tensor: Any) -> None:
    """Leave a tensor out of DeepSpeed's norms, since an earlier stage counts its equal."""
    tensor.ds_pipe_replicated = True


def is_marked_as_copy(tensor: Any) -> bool:
    """Whether DeepSpeed's norms leave it out, as they do the parameters of a tied module on its later stages."""
    return bool(getattr(tensor, "ds_pipe_replicated", False))


def is_fp16_wrapper(optimizer: Any) -> bool:
    """Whether it is one of the two wrappers for fp16 without ZeRO."""
    return hasattr(optimizer, "fp16_groups") and hasattr(optimizer, "loss_scale_config")


def fp16_loss_scale(optimizer: Any) -> float:
    """What such a wrapper will divide the gradients by."""
    return float(optimizer.loss_scale_config.cur_scale)


def scale_left_in_norm(optimizer: Any) -> float:
    """The loss scale, for the one wrapper that doesn't divide its gradient norm by it. For the others, 1."""
    is_unfused = is_fp16_wrapper(optimizer) and hasattr(optimizer, "fp32_groups")
    return fp16_loss_scale(optimizer) if is_unfused else 1.0


def fp16_has_stepped(optimizer: Any) -> bool:
    """Whether such a wrapper has been stepped by an engine, or been loaded from one that had."""
    return bool(optimizer.loss_scale_config.cur_iter)


def defer_scale_growth(optimizer: Any) -> Callable[[], None]:
    """Keep a step without overflow from changing an fp16 wrapper's loss scale until the result has been called."""
    update_scale = getattr(optimizer, "_update_scale", None)
    if update_scale is None:
        # The wrapper isn't one of DeepSpeed's.
        return lambda: None
    is_due = False

    def note(has_overflowed: bool = False) -> None:
        nonlocal is_due
        is_due = not has_overflowed
        if has_overflowed:
            update_scale(True)

    def update_if_due() -> None:
        nonlocal is_due
        if is_due:
            update_scale(False)
        is_due = False

    optimizer._update_scale = note
    return update_if_due


# Checkpoint files, by their names within a checkpoint's folder


def layer_file(module: Any, index: int) -> str:
    """The file with the weights of the layer that has this index in the whole model."""
    return str(module.ckpt_layer_path("", index - module._local_start))


def stage_file(engine: Any) -> str:
    """The file with this stage's counters, scheduler and client state, and its optimizer unless that is flat."""
    return str(engine._get_ckpt_name("", ""))


def partition_file(engine: Any) -> str:
    """The file with this rank's part of a flat optimizer."""
    return str(engine._get_zero_ckpt_name("", ""))


@contextmanager
def saving_through(engine: Any, writer: Any) -> Iterator[None]:
    """Route every write of `engine.save_checkpoint` through `writer`, a `saving.ErrorHoldingWriter`."""
    original_writer = engine.checkpoint_engine
    copy_scripts = engine._copy_recovery_script
    engine.checkpoint_engine = writer
    # The one write that doesn't go through the checkpoint engine.
    engine._copy_recovery_script = lambda _: writer.take_scripts(copy_scripts)
    try:
        yield
    finally:
        engine.checkpoint_engine = original_writer
        del engine._copy_recovery_script


# Flat optimizers: the wrappers for ZeRO and bf16


class MasterStretch(NamedTuple):
    """The stretch of a parameter that lies in this rank's part of its group's flat fp32 masters."""

    start_in_parameter: int
    start_in_masters: int
    size: int


def flat_groups(optimizer: Any) -> list[list[torch.nn.Parameter]] | None:
    """The parameters of each group. None unless the optimizer is flat, and saves each rank's part as it is."""
    groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", None)
    if groups is None or getattr(optimizer, "elastic_checkpoint", False):
        return None
    return [list(group) for group in groups]


def master_stretch(parameter: Any) -> MasterStretch | None:
    """For a parameter of a flat optimizer: what this rank has of it, or None if it lies wholly with others."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    return MasterStretch(
        start_in_parameter=mapping.lp_fragment_address.start,
        start_in_masters=mapping.hp_fragment_address.start,
        size=mapping.hp_fragment_address.numel,
    )


def relink_optimizer_state(optimizer: Any) -> None:
    """Point `safe_get_full_optimizer_state` at state that was just loaded."""
    optimizer._hp_optimizer_states_linked = False
    if optimizer.optimizer.state:
        optimizer._lazy_init_hp_params_optimizer_state()


# What a step leaves behind when it raises


def step_is_unfinished(engine: Any) -> bool:
    """Whether the last `train_batch` raised. It runs under this timer, with or without `wall_clock_breakdown`."""
    return bool(engine.timers("train_batch").started_)


def reset_running_timers(engine: Any) -> None:
    """Starting a timer that is still running fails an assertion."""
    for timer in engine.timers.get_timers().values():
        if timer.started_:
            timer.reset()


def reset_schedule(engine: Any) -> None:
    """Forget how far through its schedule the engine had come."""
    engine._force_grad_boundary = False
    if is_dual_pipe(engine):
        # Transfers that were queued but not begun. The next step would begin them.
        engine._p2p_ops = []


def reset_zero_reduction(optimizer: Any) -> None:
    """Drop the gradients that ZeRO is reducing or has reduced, which its `zero_grad` leaves. Others have none."""
    if not hasattr(optimizer, "ipg_buckets"):
        return
    # On their way through the all-reduce.
    for bucket in optimizer.ipg_buckets.values():
        bucket.clear()
    optimizer._release_ipg_buffers()
    optimizer.extra_large_param_to_reduce.clear()
    optimizer.params_already_reduced = [False] * len(optimizer.params_already_reduced)
    optimizer.micro_step_id = -1
    # Reduced, and waiting for the optimizer's step. The next step's would be added to them.
    optimizer.averaged_gradients.clear()
    optimizer.all_grad_tensors.clear()
    if optimizer.cpu_offload:
        optimizer.reset_cpu_buffers()
