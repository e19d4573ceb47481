"""How long training waits for a save or a load, on the real engine."""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import local_ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_checkpoint
from torch import nn

import ds_pipeline_data as dpd

from .engine import build
from .measure import Times, interleaved, report
from .workloads import Cheap

_LAYERS = 8
# An fp32 weight, and Adam's two moments of it.
_BYTES_PER_WEIGHT = 12


def _wrapped(side: int) -> tuple[Any, dpd.PipelineData]:
    # So that every job has the same data.
    torch.manual_seed(0)
    engine = build([nn.Linear(side, side) for _ in range(_LAYERS)], loss_fn=nn.functional.mse_loss)
    return engine, dpd.wrap(Cheap(64, side), engine)


def _trained_once(side: int) -> tuple[Any, dpd.PipelineData]:
    engine, data = _wrapped(side)
    engine.train_batch(data)
    return engine, data


def _saving(folder: str, side: int, rounds: int) -> Times:
    """Return the seconds that training waits for each contender's saves."""
    engine, data = _trained_once(side)
    tags = map(str, itertools.count())
    # Its thread needs a group of its own.
    group = dist.new_group(backend="gloo")
    in_flight: list[Future[Any]] = []

    def by_deepspeed() -> None:
        tag = next(tags)
        engine.save_checkpoint(f"{folder}/deepspeed", tag)
        for path in sorted(Path(folder, "deepspeed", tag).iterdir())[dist.get_rank() :: 2]:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        dist.barrier()

    def by_torch() -> None:
        stage = {"weights": dict(engine.module.named_parameters()), "moments": engine.optimizer.state_dict()["state"]}
        state = {f"stage{engine.stage_id}": stage}
        in_flight.append(torch_checkpoint.async_save(state, checkpoint_id=f"{folder}/torch/0", process_group=group))

    def finish_and_clear() -> None:
        data.wait_for_save()
        while in_flight:
            in_flight.pop().result()
        dist.barrier()
        if dist.get_rank() == 0:
            for checkpoint in Path(folder).glob("*/*/"):
                shutil.rmtree(checkpoint)
            os.sync()
        dist.barrier()

    contenders = {
        "deepspeed": by_deepspeed,
        "torch": by_torch,
        "plain": lambda: data.save_checkpoint(f"{folder}/ours"),
        "background": lambda: data.save_checkpoint(f"{folder}/ours", wait=False),
    }
    times = interleaved(contenders, rounds, finish_and_clear)
    finish_and_clear()
    data.close()
    return times


def _save_once(folder: str, side: int) -> None:
    _trained_once(side)[1].save_checkpoint(f"{folder}/ours")


def _load_once(folder: str, side: int, contender: str, from_disk: bool) -> float:
    """Time one load in a new job, as at a resume. A second load would find its memory already mapped."""
    engine, data = _wrapped(side)
    checkpoints = Path(folder, "ours")
    if from_disk:
        for path in checkpoints.rglob("*.pt"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()
    began = time.perf_counter()
    if contender == "deepspeed":
        engine.load_checkpoint(checkpoints)
        dist.barrier()
    else:
        data.load_checkpoint(checkpoints)
    return time.perf_counter() - began


def _loading(folder: str, side: int, rounds: int) -> tuple[Times, Times]:
    local_ranks.run(2, _save_once, folder, side)
    order = deque(["ours", "deepspeed"])
    from_disk: Times = {name: [] for name in order}
    from_memory: Times = {name: [] for name in order}
    for _ in range(rounds):
        order.rotate()
        for name in order:
            from_disk[name].append(local_ranks.run(2, _load_once, folder, side, name, True)[0])
            from_memory[name].append(local_ranks.run(2, _load_once, folder, side, name, False)[0])
    return from_disk, from_memory


def saving_and_loading(quick: bool) -> None:
    side = 64 if quick else 2048
    rounds = 2 if quick else 20
    size = f"{_LAYERS * side**2 * _BYTES_PER_WEIGHT / 1e6:.0f} MB"
    with tempfile.TemporaryDirectory() as folder:
        saves = local_ranks.run(2, _saving, folder, side, rounds)[0]
    with tempfile.TemporaryDirectory() as folder:
        from_disk, from_memory = _loading(folder, side, rounds)
    for label, times, name, other in [
        (f"saving {size}: ours / DeepSpeed's with fsync", saves, "plain", "deepspeed"),
        ("the wait for a background save / for a plain one", saves, "background", "plain"),
        ("the wait for a background save / for torch's async_save", saves, "background", "torch"),
        (f"loading {size} from the disk: ours / DeepSpeed's", from_disk, "ours", "deepspeed"),
        ("from the page cache: ours / DeepSpeed's", from_memory, "ours", "deepspeed"),
    ]:
        ours, theirs = times[name], times[other]
        report(label, ours, theirs, f"{statistics.median(ours):.3f} s / {statistics.median(theirs):.3f} s")
