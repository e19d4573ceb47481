"""The optimizer and scheduler that a run has unless its `deepspeed` section names others, and their settings."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ..errors import DataError, in_one_line
from ..models.peft.extras import import_extra
from ..models.planning.state_memory import OptimizerMemory
from .config.schema import NAMED_OPTIMIZERS, Config, Train
from .job.user_code import import_reference
from .schedule import Schedule

# The entries of a parameter group that are no settings of the user's: its members, a count, and where that is held.
_NOT_SETTINGS = ("params", "param_names", "step", "capturable")

# torch's arguments that choose how a step is computed.
_IMPLEMENTATIONS = ("fused", "foreach", "differentiable")

_MOST_FOR_BITSANDBYTES = 2**31


def parameter_groups(module: nn.Module) -> list[dict[str, Any]]:
    """Return the matrices, which get weight decay, and then the biases and norms, which don't.

    Neither group is empty.
    """
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in module.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = []
    if matrices:
        groups.append({"params": matrices})
    if others:
        groups.append({"params": others, "weight_decay": 0.0})
    return groups


def build_optimizer(groups: list[Any], config: Config, **defaults: Any) -> torch.optim.Optimizer:
    """Return the optimizer that `train.optimizer` names. It gets those of `defaults` that it takes and isn't given.

    Raises:
        DataError: If it can't be imported, or doesn't take its arguments.
    """
    train = config.train
    kind = _optimizer_class(config)
    accepted, takes_any = _parameters_of(kind)
    arguments: dict[str, Any] = {"lr": train.lr}
    for name, value in (("betas", tuple(train.betas)), ("weight_decay", train.weight_decay)):
        if name in accepted or takes_any:
            arguments[name] = value
        elif getattr(train, name) != getattr(Train(), name):
            raise DataError(
                f"train.{name} is {getattr(train, name)}, which {kind.__name__} doesn't have. Leave it out."
            )
    given = train.optimizer_arguments
    if not any(given.get(name) is not None for name in _IMPLEMENTATIONS):
        # torch's default on a GPU makes a temporary copy of the whole state, and on a CPU passes over it many times.
        if kind in (torch.optim.AdamW, torch.optim.Adam):
            arguments["fused"] = True
        else:
            arguments |= {name: value for name, value in defaults.items() if name in accepted}
    try:
        optimizer = kind(groups, **{**arguments, **copy.deepcopy(given)})
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"train.optimizer is {train.optimizer!r}, which can't be built with {arguments | given} ({error}). Change "
            "train.optimizer_arguments, or use another. Under ZeRO and in bf16 it must take flat vectors."
        ) from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise DataError(f"train.optimizer is {train.optimizer!r}, which isn't a torch.optim.Optimizer. Name one.")
    return optimizer


def _parameters_of(kind: Any) -> tuple[set[str], bool]:
    """Return the arguments that a class or function names, and whether it takes any others.

    A class is taken to hand its `**kwargs` to its base class.
    """
    names: set[str] = set()
    for maker in kind.__mro__ if isinstance(kind, type) else [kind]:
        if maker in (torch.optim.Optimizer, object):
            break
        parameters = inspect.signature(maker).parameters
        names |= parameters.keys()
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            return names, False
    return names, True


def most_elements(config: Config) -> int | None:
    """Return the most elements that the run's optimizer can step as one tensor, if it has a limit."""
    name = NAMED_OPTIMIZERS.get(config.train.optimizer, config.train.optimizer)
    return _MOST_FOR_BITSANDBYTES - 1 if name.startswith("bitsandbytes") else None


def _optimizer_class(config: Config) -> Any:
    name = config.train.optimizer
    if name == "adamw_8bit":
        import_extra("bitsandbytes", "train.optimizer=adamw_8bit")
    return import_reference("train.optimizer", NAMED_OPTIMIZERS.get(name, name), config.python_path)


def optimizer_memory(config: Config, is_flat: bool) -> OptimizerMemory:
    """Step the run's optimizer on small tensors, and return what it would take on a GPU.

    Args:
        config: The settings.
        is_flat: Whether DeepSpeed will give it one vector for each group, in place of the weights.

    Raises:
        DataError: If it fails.
    """
    if "optimizer" in config.deepspeed:
        return _memory_of_deepspeeds(config.deepspeed["optimizer"], is_flat)
    try:
        with torch.device("cpu"), torch.enable_grad():
            return OptimizerMemory.of(lambda weights: build_optimizer(weights, config, foreach=True), is_flat)
    except DataError:
        raise
    except Exception as error:
        how = "Under ZeRO and in bf16, DeepSpeed gives it flat vectors. " if is_flat else ""
        raise DataError(
            f"train.optimizer is {config.train.optimizer!r}, whose step fails ({in_one_line(error)}). {how}Change "
            "train.optimizer_arguments, or use another."
        ) from None


def _memory_of_deepspeeds(section: dict[str, Any], is_flat: bool) -> OptimizerMemory:
    """Return the memory of the optimizer that the `deepspeed` section names. Its own have at most Adam's state."""
    params = section.get("params") or {}
    kind = getattr(torch.optim, section["type"], None)
    if section["type"].lower() in ("adam", "adamw"):
        kind = torch.optim.AdamW if params.get("torch_adam") else None
    if kind is None:
        return OptimizerMemory(state=2 * torch.float32.itemsize)
    accepted = inspect.signature(kind).parameters
    defaults = {} if params.get("fused") else {"foreach": True}
    portable = {name: value for name, value in (defaults | params).items() if name in accepted and name != "capturable"}
    return OptimizerMemory.of(lambda weights: kind(weights, **portable), is_flat)


def check_sizes(engine: Any) -> None:
    """Raise `DataError` if bitsandbytes would step a tensor whose elements it can't count."""
    optimizer = engine.basic_optimizer
    largest = max(tensor.numel() for group in optimizer.param_groups for tensor in group["params"])
    if type(optimizer).__module__.startswith("bitsandbytes.") and largest >= _MOST_FOR_BITSANDBYTES:
        raise DataError(
            f"{type(optimizer).__name__} would step {largest:,} elements as one tensor, and bitsandbytes counts them "
            "in 32 bits. Use more stages or replicas, or train.optimizer=adamw."
        )


def build_scheduler(train: Train, total_steps: int | None, optimizer: torch.optim.Optimizer) -> LambdaLR:
    """Return the run's scheduler.

    Once the data's length and position are known, `put_in_force` gives it its schedule.
    """
    return LambdaLR(optimizer, _rate_function(Schedule(train, train.decay_steps or total_steps)))


def _rate_function(schedule: Schedule) -> Callable[[int], float]:
    # A plain function. Of any other callable, such as a partial, the scheduler would save the attributes in its state.
    return lambda done: schedule.train.lr_scale * schedule.factor(done)


def group_settings(engine: Any) -> list[dict[str, Any]]:
    """Return the rate, betas, weight decay and so on of each of this rank's parameter groups."""
    return [
        {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        for group in engine.basic_optimizer.param_groups
    ]


def put_in_force(engine: Any, settings: list[dict[str, Any]], schedule: Schedule | None) -> None:
    """Give the optimizer the file's settings in place of a checkpoint's, and bring the scheduler to the next step.

    Args:
        engine: One whose scheduler has been neither stepped nor loaded.
        settings: What `group_settings` gave before anything was loaded.
        schedule: None if the scheduler is one that the `deepspeed` section names.
    """
    groups = engine.basic_optimizer.param_groups
    for group, own_settings in zip(groups, settings, strict=True):
        group.update(own_settings)
        if group.get("fused"):
            _move_counters_to_device(engine.basic_optimizer, group)
    scheduler = engine.lr_scheduler
    if scheduler is None:
        return
    # The engine doesn't move the schedule on after a step that fp16 has skipped.
    done = engine.global_steps - engine.skipped_steps
    with warnings.catch_warnings():
        # torch takes a scheduler that steps before its optimizer has for a mistake.
        warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
        if schedule is None:
            _replay(scheduler, done, engine.train_batch_size())
        else:
            scheduler.lr_lambdas = [_rate_function(schedule)] * len(groups)
            scheduler.last_epoch = done - 1
            scheduler.step()


def _move_counters_to_device(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    """A fused step needs each count of steps beside its tensor. One that wasn't fused has saved it on the host."""
    for tensor in group["params"]:
        state = optimizer.state.get(tensor, {})
        if "step" in state:
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=tensor.device)


def _replay(scheduler: Any, steps: int, batch_size: int) -> None:
    """Step a scheduler as the engine would have, since some work out each rate from the one before."""
    for _ in range(steps):
        try:
            scheduler.step()
        except TypeError:
            scheduler.step(batch_size)
