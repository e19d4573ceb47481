"""What a step's data costs with many parts or changes of weight in a mixture, and with much in a stream's state."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import ds_pipeline_data as dpd

from .measure import interleaved, ours, report, taking
from .workloads import Cheap

SIZE = 4
PER_STEP = 16
# A round is long enough to hold what is done only now and then, such as a snapshot.
MIXTURE_STEPS = 300
STREAM_STEPS = 3000


class Shuffling(torch.utils.data.IterableDataset):
    """An endless stream whose state holds its whole buffer of samples."""

    def __init__(self, buffer_size: int) -> None:
        self.position = buffer_size
        self.buffer = [self._sample(row) for row in range(buffer_size)]

    @staticmethod
    def _sample(row: int) -> list[int]:
        return list(range(row, row + 128))

    def __iter__(self) -> Iterator[Any]:
        while True:
            place = self.position * 7919 % len(self.buffer)
            tokens = torch.tensor(self.buffer[place])
            self.buffer[place] = self._sample(self.position)
            self.position += 1
            yield tokens, tokens

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "buffer": self.buffer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
        self.buffer = state["buffer"]


def _mixture(parts: int, weights: Iterator[float]) -> Any:
    dataset = Cheap(1000)
    names = [f"part {number}" for number in range(parts)]
    return dpd.mix(dict.fromkeys(names, dataset), dict(zip(names, weights, strict=False)))


def _compare(label: str, large: Any, small: Any, steps: int, rounds: int) -> None:
    sources = {"large": large, "small": small}
    contenders = {name: taking(ours(source, SIZE, PER_STEP), steps * PER_STEP) for name, source in sources.items()}
    times = interleaved(contenders, rounds, warm_up=1)
    note = f"{statistics.median(times['large']) / steps * 1e3:.1f} ms a step"
    report(label, times["large"], times["small"], note)


def changing_weights(quick: bool) -> None:
    """All three weights change at each of the 1,000 steps that are timed, and the run's start is timed too."""
    parts = dict.fromkeys("abc", Cheap(1000))
    steps = 20 if quick else 1000
    ramps = {name: {step: 1000 + slope * step for step in range(1, steps + 2)} for slope, name in enumerate(parts, 1)}
    mixtures = {"changing": dpd.mix(parts, ramps), "fixed": dpd.mix(parts, {"a": 1, "b": 2, "c": 3})}

    def whole_run(mixture: Any) -> None:
        taking(ours(mixture, SIZE, PER_STEP), steps * PER_STEP)()

    times = interleaved({name: partial(whole_run, one) for name, one in mixtures.items()}, 1 if quick else 5, warm_up=0)
    note = f"{statistics.median(times['changing']) / steps * 1e3:.1f} ms a step"
    report("a step: weights that change at every step / fixed weights", times["changing"], times["fixed"], note)


def mixtures_and_streams(quick: bool) -> None:
    rounds = 2 if quick else 5
    weights = {"equal": lambda: itertools.repeat(1.0), "Zipf's": lambda: (1 / rank for rank in itertools.count(1))}
    for name, make in weights.items():
        label = f"a step, {name} weights: 1,000 parts / 10 parts"
        _compare(label, _mixture(1000, make()), _mixture(10, make()), 2 if quick else MIXTURE_STEPS, rounds)
    changing_weights(quick)
    label = "a step: 10,000 samples in the state / 1 sample"
    _compare(label, Shuffling(10_000), Shuffling(1), 2 if quick else STREAM_STEPS, rounds)
