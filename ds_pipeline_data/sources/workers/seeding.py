"""Lending random generators to the data, and giving them back as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ...order.seeds import generator_seed


def seed_all(seed: int) -> None:
    """Seed the global generators of python, numpy and torch's CPU with a number of 64 bits."""
    random.seed(seed)
    # Torch reads the low 32 bits, and would make the same stream from them as numpy.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Whatever is done to the global generators inside this context leaves no trace outside it."""
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    torch_state = torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.default_generator.set_state(torch_state)


class PassGenerators:
    """For one pass, a seeded torch generator for each of the user's objects that has one as its `generator`."""

    def __init__(self, parts: list[Any], pass_seed: int) -> None:
        self._holders = [part for part in parts if _holds_generator(part)]
        self._generators = [
            torch.Generator().manual_seed(generator_seed(pass_seed, index)) for index in range(len(self._holders))
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Ours stand in for the user's only inside this context, so that theirs are never advanced."""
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
