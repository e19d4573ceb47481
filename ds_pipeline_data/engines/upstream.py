"""Every use of a private name of DeepSpeed's engine, its module or its optimizer wrappers.

When one of them moves, `test_engine_private_names.py`, `test_failed_step.py` or `test_matrix.py` in tests/engines/
fails.
"""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from ..credentials import settings_without_credentials, without_credentials

# The schedule and the layers

# The engine's method that carries out a schedule, for training and for evaluation.
RUN_SCHEDULE = "_exec_schedule"


def sit_out_evaluation() -> None:
    """Stand in for one `eval_batch` call, whose only meeting with other replicas is a barrier."""
    from deepspeed import comm

    comm.barrier()


def is_dual_pipe(engine: Any) -> bool:
    """Whether the engine runs DualPipeV, in which each rank has two ranges of layers."""
    return hasattr(engine.module, "phase_bounds")


def _is_stock_method(engine: Any, name: str) -> bool:
    # A decorator copies `__module__`, but not the globals.
    return getattr(getattr(type(engine), name), "__globals__", {}).get("__name__", "").startswith("deepspeed.")


def runs_schedules_as_stock(engine: Any) -> bool:
    """Whether the engine's class carries out a schedule with DeepSpeed's loop over its instructions."""
    return _is_stock_method(engine, RUN_SCHEDULE)


def has_stock_training(engine: Any) -> bool:
    """Whether a step is DeepSpeed's `TrainSchedule`, with its own backward pass and transfers of gradients."""
    methods = [name for name in (RUN_SCHEDULE, "train_batch", "_train_schedule") if hasattr(type(engine), name)]
    is_stock = all(_is_stock_method(engine, name) for name in methods)
    return is_stock and has_stock_instructions(engine, "BackwardPass", "RecvGrad")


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


def has_stock_instructions(engine: Any, *names: str) -> bool:
    """Whether the engine has these instructions, and carries them out with DeepSpeed's functions."""
    return has_instructions(engine, *names) and all(is_stock_instruction(engine, name) for name in names)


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


def surround_instruction(engine: Any, name: str, context: Callable[..., AbstractContextManager[None]]) -> None:
    """Have this one engine carry out an instruction inside `context(engine, **arguments)`."""
    carry_out = instruction_function(engine, name)

    def carry_out_inside(running_engine: Any, **arguments: Any) -> None:
        with context(running_engine, **arguments):
            carry_out(running_engine, **arguments)

    replace_instruction(engine, name, carry_out_inside)


def surround_model_step(engine: Any, context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Have this one engine clip its gradients and step its optimizer inside `context(engine)`."""
    # Weakly, so that the engine isn't kept alive by its own attribute.
    reference = weakref.ref(engine)
    take_step = type(engine)._take_model_step

    def take_step_inside(*arguments: Any, **options: Any) -> None:
        with context(reference()):
            take_step(reference(), *arguments, **options)

    engine._take_model_step = take_step_inside


# Transfers between stages. `phase` is an instruction's argument under DualPipeV, and else None.


def takes_inputs(engine: Any, phase: int | None) -> bool:
    """Whether an instruction is one of the model's first stage."""
    return bool(engine.is_first_stage()) and phase != 1


def computes_loss(engine: Any, phase: int | None) -> bool:
    """Whether an instruction is one of the model's last stage."""
    return bool(engine.is_last_stage()) and phase != 0


def will_announce_shapes(engine: Any, phase: int | None) -> bool:
    """Whether the next `SendActivation` tells the next stage the shapes and dtypes of what it sends."""
    if phase is not None:
        return bool(engine._first_send[phase])
    return bool(engine.dynamic_shape or engine.first_output_send)


def allocate_transfer_buffers_by_dtype(engine: Any) -> None:
    """Have this one engine replace a buffer for receiving into when it is needed for another dtype."""
    reference = weakref.ref(engine)
    allocate = type(engine)._allocate_or_extend_buffers

    def allocate_in_dtype(index: int, shape: list[int], dtype: torch.dtype) -> Any:
        running_engine: Any = reference()
        held = running_engine._grad_layer_buf
        if index < len(held) and held[index].dtype != dtype:
            # DeepSpeed replaces one that is too small.
            held[index] = held[index].new_empty(0, dtype=dtype)
        return allocate(running_engine, index, shape, dtype)

    engine._allocate_or_extend_buffers = allocate_in_dtype


# Timers


def has_timers(engine: Any) -> bool:
    """Whether the engine times its passes, for `wall_clock_breakdown` or the FLOPs profiler."""
    return bool(engine.engine_timers.active_timers())


@contextmanager
def hook_timers_off(engine: Any) -> Iterator[None]:
    """A context in which the hooks on a stage's outputs start no timer."""
    timers = engine.engine_timers
    engine.engine_timers = type(timers)(enable_micro_timers=False, enable_global_timers=False)
    try:
        yield
    finally:
        engine.engine_timers = timers


def set_steps_per_print(engine: Any, steps: int) -> None:
    """As if the config had this `steps_per_print`."""
    engine._config.steps_per_print = steps


# Layers and activation checkpointing


def layer_instances(module: Any) -> dict[int, torch.nn.Module]:
    """The layers of all stages that were given as modules, and not as specs, by their index in the whole model."""
    return {index: layer for index, layer in enumerate(module._layer_specs) if isinstance(layer, torch.nn.Module)}


def modules_run_by(run_layers: Callable[..., Any]) -> list[torch.nn.Module] | None:
    """The modules in a block that `PipelineModule.forward` gives its checkpoint function. None for another caller's."""
    if getattr(run_layers, "__qualname__", "") != "PipelineModule.forward.<locals>.exec_range_func.<locals>.exec_func":
        return None
    cells = zip(run_layers.__code__.co_freevars, run_layers.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    modules = []
    for layer in held["self"].forward_funcs[held["start"] : held["end"]]:
        # A tied layer that has a `forward_fn` is a partial of that function and the module.
        candidates = layer.args if isinstance(layer, functools.partial) else [layer]
        modules += [candidate for candidate in candidates if isinstance(candidate, torch.nn.Module)]
    return modules


def keep_checkpointing_mode(engine: Any) -> None:
    """Call this before wrapping the module's checkpoint function, by which the engine tells that it isn't reentrant."""
    from deepspeed.runtime.activation_checkpointing.checkpointing import non_reentrant_checkpoint

    if engine.module.activation_checkpoint_func is non_reentrant_checkpoint:
        engine._reentrant_activation_checkpointing = lambda: False


def parsed_config(engine: Any) -> Any:
    """The engine's `DeepSpeedConfig`."""
    return engine._config


# Gradients


@contextmanager
def as_backward_pass(engine: Any) -> Iterator[None]:
    """A context in which gradients that reach the parameters are added to the step's, as a backward pass's are."""
    # It adds each `grad` to a sum of its own after a pass, and so needs them cleared before one.
    if engine.using_bf16_optimizer:
        engine.optimizer.clear_lp_grads()
    # ZeRO's hooks would otherwise take this for the user's own call of `backward`, and end the accumulation.
    engine._running_engine_backward = True
    try:
        yield
    finally:
        engine._running_engine_backward = False
    if engine.using_bf16_optimizer:
        engine.optimizer.update_hp_grads(clear_lp_grads=False)


@contextmanager
def received_gradients_copied(engine: Any) -> Iterator[None]:
    """A context in which a backward pass starts from copies, since the next transfer overwrites what was received."""
    buffers = engine.grad_layer
    if isinstance(buffers, torch.Tensor):
        engine.grad_layer = buffers.clone()
    elif buffers is not None:
        engine.grad_layer = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        engine.grad_layer = buffers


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


def ensure_gradient(engine: Any, parameter: Any) -> None:
    """Give a parameter that has got no gradient in this step one of zeros, where `accumulated_gradient` looks."""
    optimizer = engine.optimizer
    if engine.using_bf16_optimizer:
        for number, group in enumerate(optimizer.bf16_groups):
            for place in [place for place, held in enumerate(group) if held is parameter]:
                # It lies in a flat buffer, which each step leaves zeroed.
                parameter._hp_grad = optimizer.fp32_groups_gradients[number][place]
                optimizer.fp32_groups_has_gradients[number][place] = True
    elif accumulated_gradient(engine, parameter) is None and accumulates_apart(optimizer):
        parameter.grad_accum = torch.zeros_like(parameter, dtype=optimizer.gradient_accumulation_dtype)
    elif accumulated_gradient(engine, parameter) is None:
        parameter.grad = torch.zeros_like(parameter)


def norms_per_step(optimizer: Any) -> int:
    """How many norms it sums over the stages, if it takes one for each parameter group. Otherwise 0."""
    if hasattr(optimizer, "bit16_groups") and getattr(optimizer, "compute_grad_norm", True):
        return len(optimizer.bit16_groups)
    if is_fp16_wrapper(optimizer) and hasattr(optimizer, "fp32_groups"):
        return sum(1 for group in optimizer.fp16_groups if group)
    return 0


def mark_as_copy(tensor: Any, is_copy: bool = True) -> None:
    """Leave a tensor out of DeepSpeed's norms, since an earlier stage counts its equal; or take that back."""
    tensor.ds_pipe_replicated = is_copy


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
    """Route every write of `engine.save_checkpoint` through a `saving.ErrorHoldingWriter`, without credentials."""
    original_writer = engine.checkpoint_engine
    original_config = engine.config
    copy_scripts = engine._copy_recovery_script
    engine.checkpoint_engine = writer
    # The engine copies this into its files. One that was built directly may have text here, in place of a dict.
    engine.config = settings_without_credentials(engine._config._param_dict, without_credentials)
    # The one write that doesn't go through the checkpoint engine.
    engine._copy_recovery_script = lambda _: writer.take_scripts(copy_scripts)
    try:
        yield
    finally:
        engine.checkpoint_engine = original_writer
        engine.config = original_config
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


class SlotStretch(NamedTuple):
    """Where this rank's master weights of a parameter lie in one of the tensors that the torch optimizer steps."""

    slot: torch.Tensor
    start: int
    size: int


def master_stretches(optimizer: Any) -> dict[torch.nn.Parameter, SlotStretch | None] | None:
    """For each parameter of a wrapper, its masters, or None if other replicas have them all. None without a wrapper."""
    found: dict[torch.nn.Parameter, SlotStretch | None] = {}
    if is_fp16_wrapper(optimizer) and hasattr(optimizer, "fp32_groups"):
        for group, slots in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            found |= {held: SlotStretch(slot, 0, slot.numel()) for held, slot in zip(group, slots, strict=True)}
        return found
    if is_fp16_wrapper(optimizer):
        for group, slot in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            starts = itertools.accumulate((held.numel() for held in group), initial=0)
            found |= {held: SlotStretch(slot, start, held.numel()) for held, start in zip(group, starts, strict=False)}
        return found
    groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", None)
    if groups is None:
        return None
    for group, torch_group in zip(groups, optimizer.optimizer.param_groups, strict=True):
        for parameter in group:
            stretch = master_stretch(parameter)
            slot = torch_group["params"][0]
            found[parameter] = None if stretch is None else SlotStretch(slot, stretch.start_in_masters, stretch.size)
    return found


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
