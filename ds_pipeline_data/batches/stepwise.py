"""`prepare(batch, *, step)`: a function of the user's that is told which step will train on the batch."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import DataError


@dataclass
class StepClock:
    """The number of the step that the batch now being made is for. Whoever reads sets it, and `prepare` gets it."""

    step: int = 1


def takes_step(prepare: Callable[..., Any] | None) -> bool:
    """Return True if a function has a parameter `step` for the library to fill.

    Raises:
        DataError: If that has a default, and so may just as well be a stride.
    """
    if prepare is None or (isinstance(prepare, functools.partial) and "step" in prepare.keywords):
        return False
    try:
        signature = inspect.signature(prepare.forward if isinstance(prepare, torch.nn.Module) else prepare)
    except ValueError:
        # Some built-in functions have none.
        return False
    step = signature.parameters.get("step")
    # The first parameter is the batch, whatever it is called.
    if step is None or next(iter(signature.parameters)) == "step":
        return False
    if step.default is not step.empty and step.default is not None:
        raise DataError(
            f"prepare has the parameter step={step.default!r}, which may or may not mean the training step. To be told "
            f"that, take the default off. To keep the value, pass functools.partial(prepare, step={step.default!r})."
        )
    return True
