"""The states of the global random generators, for putting them back or repeating their draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class GeneratorStates:
    """The present states of Python's, numpy's and torch's generators, and of the one on this process's accelerator.

    The host keeps the accelerator's state, so taking it doesn't wait for the device.
    """

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = torch.default_generator.get_state()
        self._accelerator = accelerator_in_use()
        self._on_accelerator = None if self._accelerator is None else self._accelerator.get_rng_state()

    def restore(self) -> None:
        """Put the generators back, so that they repeat what they have drawn since."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)
        if self._accelerator is not None:
            self._accelerator.set_rng_state(self._on_accelerator)


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Return a context that restores the global generators on exit, so that draws inside it leave no trace."""
    states = GeneratorStates()
    try:
        yield
    finally:
        states.restore()


def accelerator_in_use() -> Any:
    """Return torch's module for the accelerator, such as `torch.cuda`; None if this process hasn't started one.

    A forked worker never has. DeepSpeed's accelerator isn't asked, since data is also read where there is no engine.
    """
    module = torch.get_device_module()
    if module is torch.cpu or not hasattr(module, "is_initialized") or not module.is_initialized():
        return None
    return module
