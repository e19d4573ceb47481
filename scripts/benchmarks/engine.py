"""Step time and waiting on the real engine."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import local_ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ds_pipeline_data as dpd

from .measure import Times, interleaved, report
from .workloads import Cheap, Images, LargeLabels

SIZE, PER_STEP, WIDTH = 4, 4, 128
STEP_SECONDS = 0.08


class Work(nn.Module):
    """A layer that computes on `rows` copies of its input, to take a set time."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.net = rows, nn.Sequential(nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x[:, None].expand(-1, self.rows, -1)).mean(1)


def _loss(output: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(output, labels[:, :WIDTH])


def build(layers: list[Any], stages: int = 2, size: int = SIZE, loss_fn: Any = _loss, **config: Any) -> Any:
    import deepspeed

    module = deepspeed.pipe.PipelineModule(layers, stages, loss_fn=loss_fn, partition_method="uniform")
    config = {"train_micro_batch_size_per_gpu": size, "gradient_accumulation_steps": PER_STEP, **config}
    return deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(module.parameters()), config=config)[0]


def _pair_of_engines() -> tuple[Any, Any]:
    """Return two equal engines, whose steps take about `STEP_SECONDS` with data that costs nothing."""
    layers = [[Work(200), Work(200)] for _ in range(3)]
    trial, free = build(layers[0]), itertools.repeat((torch.zeros(SIZE, WIDTH),) * 2)
    for _ in range(4):
        seconds = statistics.median(interleaved({"": lambda: trial.train_batch(free)}, 5)[""])
        rows = torch.tensor(int(layers[0][0].rows * STEP_SECONDS / seconds))
        dist.broadcast(rows, 0)
        for layer in itertools.chain(*layers):
            layer.rows = int(rows)
    return build(layers[1]), build(layers[2])


def stepping(engine: Any, data: dpd.PipelineData) -> Callable[[], Any]:
    steps = data.steps()
    return lambda: (next(steps), engine.train_batch(data_iter=data))


def _step_times(kind: str, rounds: int) -> Times:
    from deepspeed.utils import RepeatingLoader

    dataset = LargeLabels() if kind == "large" else Cheap(1000, cpu_seconds=0.002 * (kind == "costly"))
    one, other = _pair_of_engines()
    repeating = RepeatingLoader(DataLoader(dataset, SIZE))
    with dpd.wrap(DataLoader(dataset, SIZE, shuffle=True), other) as data:
        return interleaved(
            {"plain": lambda: one.train_batch(repeating), "ours": stepping(other, data)}, rounds, dist.barrier
        )


def step_times(quick: bool) -> None:
    for kind, label in [("cheap", "cheap samples"), ("costly", "2 ms of CPU a sample"), ("large", "8 MB of labels")]:
        times = local_ranks.run(2, _step_times, kind, 2 if quick else 250)[0]
        report(
            f"step time, {label}: ours / plain",
            times["ours"],
            times["plain"],
            f"plain {statistics.median(times['plain']) * 1e3:.0f} ms",
        )


class _Timed:
    def __init__(self, batches: Any) -> None:
        self.batches, self.seconds = batches, 0.0

    def __next__(self) -> Any:
        began = time.perf_counter()
        batch = next(self.batches)
        self.seconds += time.perf_counter() - began
        return batch


def _waiting(rounds: int) -> Times:
    from deepspeed.utils import RepeatingLoader

    dataset, (one, other) = Cheap(), _pair_of_engines()
    repeating = _Timed(RepeatingLoader(DataLoader(dataset, SIZE, num_workers=2)))
    waits: Times = {"ours": [], "plain": []}
    with dpd.wrap(DataLoader(dataset, SIZE, shuffle=True, num_workers=2), other) as data:
        step = stepping(other, data)
        for _ in range(rounds + 1):
            before = data.seconds_waited, repeating.seconds
            # Enough steps for a message from a worker to fall in each round.
            interleaved(
                {"plain": lambda: one.train_batch(repeating), "ours": step}, 14 if rounds > 2 else 0, dist.barrier
            )
            waits["ours"].append(data.seconds_waited - before[0])
            waits["plain"].append(repeating.seconds - before[1])
    return {name: seconds[1:] for name, seconds in waits.items()}


def waiting(quick: bool) -> None:
    for stage, waits in enumerate(local_ranks.run(2, _waiting, 2 if quick else 12)):
        note = f"plain {statistics.median(waits['plain']) / 16 * 1e3:.2f} ms a step"
        report(f"wait for data, 2 workers, stage {stage}: ours / plain", waits["ours"], waits["plain"], note)


def _on_the_device(rounds: int) -> Times:
    from deepspeed.accelerator import get_accelerator

    def convolutions() -> Any:
        layers = [nn.Conv2d(3, 128, 3), *(nn.Conv2d(128, 128, 3) for _ in range(6))]
        return build(layers, 1, 16, lambda output, _: output.square().mean())

    one, other, wait = convolutions(), convolutions(), get_accelerator().synchronize
    resident = itertools.repeat((torch.rand(16, 3, 224, 224, device=one.device), torch.zeros(16, device=one.device)))
    with dpd.wrap(DataLoader(Images(), 16, shuffle=True, num_workers=4, pin_memory=True), other) as data:
        step = stepping(other, data)
        return interleaved(
            {"resident": lambda: (one.train_batch(resident), wait()), "ours": lambda: (step(), wait())}, rounds
        )


def on_the_device(quick: bool) -> None:
    if not torch.cuda.is_available():
        print("There is no GPU, so this is unmeasured.")
        return
    times = local_ranks.run(1, _on_the_device, 2 if quick else 100)[0]
    report("step time: ours / batches already on the device", times["ours"], times["resident"])
