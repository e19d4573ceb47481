"""Seeding random generators for the data, and restoring them afterwards."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from ...global_generators import accelerator_in_use, restoring_generators
from ...order.seeds import generator_seed


def seed_all(seed: int) -> None:
    """Seed the global generators of python, numpy and torch with a number of 64 bits."""
    random.seed(seed)
    # Torch reads the low 32 bits, and would make the same stream from them as numpy.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    # The accelerator's state is restored after each batch, so every batch would otherwise draw the same there, and so
    # would dropout.
    accelerator = accelerator_in_use()
    if accelerator is not None:
        accelerator.manual_seed(seed)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Return a context that restores the global generators on exit, so that draws inside it leave no trace.

    That includes the generator of this rank's device, from which dropout draws, and which `torch.manual_seed` seeds
    too. Inside, as in a worker, new tensors are on the CPU by default.
    """
    with restoring_generators(), cpu_by_default():
        yield


def cpu_by_default() -> AbstractContextManager[Any]:
    """Return a context that undoes `torch.set_default_device`, also for the workers that are forked inside it.

    With an accelerator as the default, torch's samplers and loaders refuse their own generators, and a forked worker
    dies at its first tensor.
    """
    # Naming a default, even the CPU, slows every call of torch.
    if torch.get_default_device().type == "cpu":
        return nullcontext()
    return torch.device("cpu")


class PassGenerators:
    """For one pass, a seeded torch generator for each of the user's objects that has one as its `generator`."""

    def __init__(self, parts: list[Any], pass_seed: int) -> None:
        self._holders = [part for part in parts if _holds_generator(part)]
        self._generators = [
            torch.Generator().manual_seed(generator_seed(pass_seed, index)) for index in range(len(self._holders))
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Return a context in which the seeded generators replace the user's, which are therefore never advanced."""
        theirs = [holder.generator for holder in self._holders]
        self._install(self._generators)
        try:
            yield
        finally:
            self._install(theirs)

    def _install(self, generators: list[torch.Generator]) -> None:
        for holder, generator in zip(self._holders, generators, strict=True):
            holder.generator = generator


def _holds_generator(part: Any) -> bool:
    return isinstance(getattr(part, "__dict__", {}).get("generator"), torch.Generator)
