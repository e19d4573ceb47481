"""Finding out, with no ranks and no model, what DeepSpeed would refuse as it builds the engine or takes a step.

The optimizer and the scheduler are tried on one small parameter. Those of DeepSpeed's optimizers that it would first
have to compile are judged by their signatures.
"""

import copy
import difflib
import importlib.util
import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...errors import DataError
from .deepspeed_keys import check_deepspeed_keys

# What DeepSpeed itself takes out of Adam's params.
_ADAM_SWITCHES = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")
# Those of AdamW's params that mean the same in the compiled optimizers.
_COMMON_PARAMS = ("lr", "betas", "eps", "weight_decay")
_MUON_PARAMS = (*_COMMON_PARAMS, *_ADAM_SWITCHES, "foreach", "momentum", "ns_method", "muon_lr", "adam_lr")
_TRIAL_STEPS = 2
# Each monitor works with any one of its packages.
_MONITOR_PACKAGES = {"wandb": ["wandb"], "comet": ["comet_ml"], "tensorboard": ["tensorboard", "tensorboardX"]}


def check_engine(settings: Mapping[str, Any]) -> Any:
    """Raise `DataError` for settings that no pipeline engine would train with. Returns them as a `DeepSpeedConfig`."""
    from deepspeed.runtime.config import DeepSpeedConfig

    check_deepspeed_keys(settings)
    try:
        # On a copy, because DeepSpeed may change what it is given.
        parsed = DeepSpeedConfig(copy.deepcopy(dict(settings)))
    except Exception as error:
        raise DataError(f"deepspeed: DeepSpeed refuses this section. {type(error).__name__}: {error}") from None
    _check_for_pipeline(parsed)
    _check_dtypes(parsed)
    _check_monitors(parsed)
    # torch warns of a scheduler that steps before its optimizer, and the like.
    with torch.device("cpu"), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        optimizer = _try_optimizer(parsed) if "optimizer" in settings else _stepped(torch.optim.AdamW, {})
        if "scheduler" in settings:
            _try_scheduler(parsed, optimizer)
    return parsed


def _check_for_pipeline(parsed: Any) -> None:
    if not getattr(parsed, "managed_gradient_accumulation", True):
        raise DataError("deepspeed.managed_gradient_accumulation is false, which a pipeline can't do. Leave it out.")
    if parsed.activation_checkpointing_config.cpu_checkpointing:
        raise DataError(
            "deepspeed.activation_checkpointing.cpu_checkpointing is true, but a pipeline engine never reads that "
            "section, so it would save no memory. Leave it out, and set model.activation_checkpointing=true."
        )
    if parsed.steps_per_print is not None and parsed.steps_per_print < 1:
        raise DataError(f"deepspeed.steps_per_print is {parsed.steps_per_print}. Give 1 or more, or leave it out.")


def _check_dtypes(parsed: Any) -> None:
    from deepspeed.runtime.config import DtypeEnum

    dtype = DtypeEnum.fp32
    if parsed.float16_config.enabled:
        dtype = DtypeEnum.fp16
    elif parsed.bfloat16_config.enabled:
        dtype = DtypeEnum.bf16
    named = {}
    for key in ("param_dtype", "buffer_dtype"):
        name = getattr(parsed, key, None)
        try:
            named[key] = dtype if name is None else DtypeEnum(name)
        except ValueError:
            raise DataError(f"deepspeed.data_types.{key} is {name!r}. Use fp32, bf16 or fp16.") from None
    if named["param_dtype"] != dtype:
        raise DataError(
            f"deepspeed.data_types.param_dtype is {parsed.param_dtype!r}, but the run is in {dtype.name}. Leave it "
            "out, and choose with deepspeed.bf16 or deepspeed.fp16."
        )


def _check_monitors(parsed: Any) -> None:
    for monitor, packages in _MONITOR_PACKAGES.items():
        # A plain folder, such as the `wandb/` that a run leaves, is found too. It has no origin.
        specs = [importlib.util.find_spec(package) for package in packages]
        is_installed = any(spec is not None and spec.origin is not None for spec in specs)
        if getattr(parsed.monitor_config, monitor).enabled and not is_installed:
            raise DataError(f"deepspeed.{monitor} is enabled, and needs a package. Run `pip install {packages[0]}`.")


# The optimizer


def _try_optimizer(parsed: Any) -> torch.optim.Optimizer:
    """Return the optimizer that the settings name, or a stand-in for it, after a step."""
    name = parsed.optimizer_name
    params = _params("optimizer", parsed.optimizer_params)
    if "max_grad_norm" in params:
        raise DataError("deepspeed.optimizer.params.max_grad_norm isn't supported. Set deepspeed.gradient_clipping.")
    if name in ("muadam", "muadamw", "musgd"):
        if importlib.util.find_spec("mup") is None:
            raise DataError(f"deepspeed.optimizer.type is {name!r}, which needs a package. Run `pip install mup`.")
        return _stepped(torch.optim.AdamW, {})
    if name == "muon":
        _check_names("optimizer", name, params, _MUON_PARAMS)
        return _stand_in(name, params)

    kind = _optimizer_class(parsed, params)
    accepted = _arguments(kind)
    if name in ("adam", "adamw"):
        _check_names("optimizer", kind.__name__, params, [*accepted, *_ADAM_SWITCHES])
        params = {key: value for key, value in params.items() if key not in _ADAM_SWITCHES}
    else:
        _check_names("optimizer", kind.__name__, params, accepted)
    if kind.__module__.startswith("deepspeed."):
        if params.get("amsgrad") and kind.__name__.startswith("Fused"):
            raise DataError(f"deepspeed.optimizer.params.amsgrad is true, which {kind.__name__} lacks. Leave it out.")
        optimizer = _stand_in(kind.__name__, params)
    else:
        optimizer = _tried(kind.__name__, kind, params)
    _check_zero_takes(parsed, kind)
    return optimizer


def _optimizer_class(parsed: Any, params: Mapping[str, Any]) -> Any:
    """Return the class that the engine would choose. Only making one of DeepSpeed's own compiles it."""
    from deepspeed.ops import adagrad, adam, lamb, lion
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    name = parsed.optimizer_name
    offload = parsed.zero_config.offload_optimizer
    on_host = offload is not None and offload.device != "none"
    if name in ("adam", "adamw"):
        if params.get("torch_adam"):
            return torch.optim.AdamW
        return adam.DeepSpeedCPUAdam if on_host else adam.FusedAdam
    if name == "adagrad":
        return adagrad.DeepSpeedCPUAdagrad if on_host else torch.optim.Adagrad
    if name == "lion":
        return lion.DeepSpeedCPULion if on_host else lion.FusedLion
    if name == "lamb":
        if parsed.float16_config.loss_scale != 0:
            raise DataError("deepspeed.optimizer.type is Lamb, which needs deepspeed.fp16.loss_scale=0. Set that.")
        return lamb.FusedLamb
    of_torch = _subclasses_in(torch.optim, torch.optim.Optimizer)
    if name not in of_torch:
        raise _unknown_type("optimizer", name, [*of_torch, *DEEPSPEED_OPTIMIZERS])
    return of_torch[name]


def _check_zero_takes(parsed: Any, kind: type) -> None:
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    if parsed.zero_enabled and kind not in ZERO_SUPPORTED_OPTIMIZERS and not parsed.zero_allow_untested_optimizer:
        raise DataError(
            f"deepspeed.optimizer is {kind.__name__}, which DeepSpeed hasn't tested with ZeRO. To use it all the same, "
            "set deepspeed.zero_allow_untested_optimizer=true."
        )


def _stand_in(name: str, params: Mapping[str, Any]) -> torch.optim.Optimizer:
    return _tried(name, torch.optim.AdamW, {key: params[key] for key in _COMMON_PARAMS if key in params})


def _tried(name: str, kind: Any, params: Mapping[str, Any]) -> torch.optim.Optimizer:
    try:
        return _stepped(kind, params)
    except Exception as error:
        raise _failed("optimizer", name, params, error) from None


def _stepped(kind: Any, params: Mapping[str, Any]) -> torch.optim.Optimizer:
    """Return an optimizer with the run's two groups, of matrices and of the rest, after one step."""
    parameters = [torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True)]
    # `capturable` only says how an accelerator runs the step, and this trial is on the CPU.
    portable = {key: value for key, value in params.items() if key != "capturable"}
    optimizer = kind([{"params": [parameter]} for parameter in parameters], **portable)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


# The scheduler


def _try_scheduler(parsed: Any, optimizer: torch.optim.Optimizer) -> None:
    from deepspeed.runtime import lr_schedules

    name = parsed.scheduler_name
    of_torch = _subclasses_in(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
    kinds = {**of_torch, **{own: getattr(lr_schedules, own) for own in lr_schedules.VALID_LR_SCHEDULES}}
    if not isinstance(name, str) or name not in kinds:
        raise _unknown_type("scheduler", name, kinds)
    is_wrapped = parsed.zero_enabled or parsed.float16_config.enabled or parsed.bfloat16_config.enabled
    if is_wrapped and name not in lr_schedules.VALID_LR_SCHEDULES:
        raise DataError(
            f"deepspeed.scheduler.type is torch's {name}, which doesn't take the optimizer that DeepSpeed makes for "
            f"ZeRO, bf16 or fp16. Use train.decay, or one of {', '.join(lr_schedules.VALID_LR_SCHEDULES)}."
        )
    params = _params("scheduler", parsed.scheduler_params)
    _check_names("scheduler", name, params, _arguments(kinds[name]))
    try:
        scheduler = kinds[name](optimizer, **params)
        for _ in range(_TRIAL_STEPS):
            scheduler.step()
            optimizer.step()
    except Exception as error:
        raise _failed("scheduler", name, params, error) from None


# For both


def _params(section: str, params: object) -> dict[str, Any]:
    if not isinstance(params, dict | None):
        raise DataError(f"deepspeed.{section}.params is {params!r}. Give keys and values.")
    for key, value in (params or {}).items():
        if value == "auto":
            raise DataError(
                f"deepspeed.{section}.params.{key} is 'auto', which only transformers' Trainer fills in. Give a value."
            )
    return dict(params or {})


def _subclasses_in(module: Any, base: type) -> dict[str, Any]:
    """Return the module's public classes that derive from `base`, by name."""
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, base) and kind is not base and name[0] != "_"}


def _arguments(kind: Any) -> list[str]:
    """Return the names of a constructor's arguments, but for the first, which the engine gives."""
    return list(inspect.signature(kind).parameters)[1:]


def _check_names(section: str, name: str, params: Mapping[str, Any], accepted: Collection[str]) -> None:
    for key in params:
        if key not in accepted:
            nearest = difflib.get_close_matches("lr" if key == "learning_rate" else str(key), accepted, 1, cutoff=0)
            raise DataError(
                f"deepspeed.{section}.params.{key} isn't an argument of {name}. The nearest is {nearest[0]}, of "
                f"{', '.join(accepted)}."
            )


def _unknown_type(section: str, name: object, known: Collection[str]) -> DataError:
    by_lower_case = {choice.lower(): choice for choice in reversed(list(known))}
    if name is None:
        return DataError(f"deepspeed.{section} has no type. Give one of {', '.join(sorted(by_lower_case.values()))}.")
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, 1, cutoff=0)[0]
    return DataError(
        f"deepspeed.{section}.type is {name!r}, which neither DeepSpeed nor torch has. The nearest is "
        f"{by_lower_case[nearest]}."
    )


def _failed(section: str, name: str, params: Mapping[str, Any], error: Exception) -> DataError:
    return DataError(
        f"deepspeed.{section}: {name} fails with the params {dict(params)} ({type(error).__name__}: {error}). Change "
        "them, or the type."
    )
