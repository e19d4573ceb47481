"""Lending the global python, numpy and torch generators to the data, and giving them back as they were."""

import functools
import random
from typing import Any

import numpy as np
import torch

from .. import upstream

seed_torch = torch.default_generator.manual_seed
_bit_generator = np.random.get_bit_generator  # type: ignore[attr-defined]


def seed_all(seed: int) -> None:
    random.seed(seed)
    # Torch reads the low 32 bits, and would make the same stream from them as numpy.
    np.random.seed(seed >> 32)
    seed_torch(seed)


def _next_draws() -> tuple[float, float]:
    return random.random(), np.random.random()


@functools.lru_cache(maxsize=4)
def _first_draws(seed: int, _: type) -> tuple[float, float]:
    seed_all(seed)
    return _next_draws()


def drawn_from(seed: int) -> bool:
    """Whether python's or numpy's generator has been used since `seed_all(seed)`."""
    return _next_draws() != _first_draws(seed, type(_bit_generator()))


class _NumpyState:
    """Asking numpy for its state takes 43 µs, so the answer is kept while the generator's memory is unchanged."""

    def __init__(self) -> None:
        self._memory = b""
        self._state: Any = None

    def get(self) -> Any:
        generator = _bit_generator()
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        memory = upstream.mersenne_bytes(generator)
        # A spare normal deviate lies outside that memory, and can be used up without changing it.
        if memory != self._memory or self._state[3]:
            name, words, *rest = np.random.get_state()
            self._memory, self._state = memory, (name, np.asarray(words).tolist(), *rest)
        return self._state


_numpy_state = _NumpyState()


class Borrowed:
    """Whatever is seeded or drawn inside this context leaves no trace outside it."""

    __slots__ = ("_numpy", "_python", "_torch")

    def __enter__(self) -> None:
        self._python = random.getstate()
        self._numpy = _numpy_state.get()
        self._torch = torch.default_generator.get_state()

    def __exit__(self, *_: object) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)
