"""CPU time and memory from nothing to the first batch, 90% of the way through a shuffled epoch."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import local_ranks
from torch.utils.data import DataLoader

import ds_pipeline_data as dpd

from .loaders import SIZE, grain_batches
from .measure import has, peak_memory, report, reset_peak_memory
from .workloads import Numbers


def _ours(rows: int) -> Callable[[], Any]:
    def fresh() -> dpd.Rehearsal:
        return dpd.Rehearsal(DataLoader(Numbers(rows), SIZE, shuffle=True), micro_batch_size=SIZE)

    state = fresh().state_dict()
    state["source"]["position"] = rows * 9 // 10

    def resume() -> Any:
        rehearsal = fresh()
        rehearsal.load_state_dict(state)
        return next(rehearsal.steps())

    return resume


def _grain(rows: int) -> Callable[[], Any]:
    state = {**grain_batches(Numbers(rows), 0, None).get_state(), "next_index": rows * 9 // 10 // SIZE}

    def resume() -> Any:
        batches = grain_batches(Numbers(rows), 0, None)
        batches.set_state(state)
        return next(batches)

    return resume


def _torchdata(rows: int) -> Callable[[], Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    def moved(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: moved(held, key) for key, held in value.items()}
        return value * (rows * 9 // 10 // SIZE) if "yielded" in name else value

    small = StatefulDataLoader(Numbers(100), SIZE, shuffle=True)
    next(iter(small))
    state = moved(small.state_dict())

    def resume() -> Any:
        loader = StatefulDataLoader(Numbers(rows), SIZE, shuffle=True)
        loader.load_state_dict(state)
        return next(iter(loader))

    return resume


def _accelerate(rows: int) -> Callable[[], Any]:
    from accelerate import skip_first_batches

    return lambda: next(iter(skip_first_batches(DataLoader(Numbers(rows), SIZE, shuffle=True), rows * 9 // 10 // SIZE)))


def _measure(prepare: Callable[[int], Callable[[], Any]], rows: int) -> tuple[float, int]:
    """Measure a contender in a fresh process, after a trial on a small dataset has brought its code into memory."""
    prepare(10_000)()
    resume = prepare(rows)
    before, began = reset_peak_memory(), time.process_time()
    resume()
    return time.process_time() - began, peak_memory() - before


def first_batch(quick: bool) -> None:
    rows, rounds = (10**4, 2) if quick else (10**8, 9)
    contenders = {"ours": (_ours, rows), "ours at 10^12 rows": (_ours, 10**12)}
    contenders |= {"Grain": (_grain, rows)} if has("grain") else {}
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, arguments in contenders.items():
            found[name] += local_ranks.run(1, _measure, *arguments)
    for name, package, prepare in [("torchdata", "torchdata", _torchdata), ("Accelerate", "accelerate", _accelerate)]:
        if has(package):
            found[name] = local_ranks.run(1, _measure, prepare, rows) * rounds  # Once: they take many seconds.
    against = "Grain" if "Grain" in found else "ours"
    for name, results in found.items():
        seconds, memory = zip(*results, strict=True)
        note = f"{statistics.median(seconds) * 1e3:,.1f} ms, {statistics.median(memory) / 1e6:,.1f} MB"
        report(f"resume, CPU time: {name} / {against}", seconds, [taken for taken, _ in found[against]], note)
