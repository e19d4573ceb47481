"""Timing contenders in turn, and reporting ratios."""

import importlib.util
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ds_pipeline_data as dpd

Times = dict[str, list[float]]


def has(package: str) -> bool:
    if importlib.util.find_spec(package) is None:
        print(f"({package} isn't installed, and is left out)")
    return importlib.util.find_spec(package) is not None


def interleaved(
    contenders: dict[str, Callable[[], Any]], rounds: int, before: Callable[[], Any] = int, warm_up: int = 2
) -> Times:
    """Time every contender once a round, in an order that rotates. `warm_up` earlier rounds don't count."""
    times: Times = {name: [] for name in contenders}
    order = deque(contenders)
    for _ in range(rounds + warm_up):
        order.rotate()
        for name in order:
            before()
            began = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - began)
    return {name: taken[warm_up:] for name, taken in times.items()}


def taking(batches: Iterator[Any], count: int) -> Callable[[], Any]:
    return lambda: deque(itertools.islice(batches, count), maxlen=0)


def ours(source: Any, size: int, per_step: int, **options: Any) -> Iterator[Any]:
    """Return micro-batches with all that a reader does for them: order, seeds, selection, and each step's checks."""
    rehearsal = dpd.Rehearsal(source, micro_batch_size=size, micro_batches=per_step, **options)
    return itertools.chain.from_iterable(batches for _, batches in rehearsal.steps())


def report(label: str, above: Sequence[float], below: Sequence[float], note: str = "") -> None:
    ratios = [one / other for one, other in zip(above, below, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    print(f"{label:58} {middle:7.3f}  [{low:.3f}, {high:.3f}]  {note}", flush=True)


def reset_peak_memory() -> int:
    """Reset the process's peak memory, and return the bytes that are resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def peak_memory() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
