"""How often the rows of a batch sampler's global steps are loaded, on four replicas of the real engine."""

import itertools
from typing import Any

import deepspeed
import local_ranks
import torch
from torch import nn
from torch.utils.data import DataLoader

import ds_pipeline_data as dpd

REPLICAS, MICRO_BATCHES, ROWS = 4, 2, 4
STEP_ROWS = REPLICAS * MICRO_BATCHES * ROWS


class Counting(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.loads = 0

    def __getitem__(self, index: int) -> Any:
        self.loads += 1
        return torch.full((2,), index / 1e4), torch.zeros(1)


def _loads(steps: int) -> tuple[int, int]:
    """Return the rows that this rank loads in a whole run: through the library, and from the plain loader."""
    sampler = [list(range(start, start + STEP_ROWS)) for start in range(0, 2 * steps * STEP_ROWS, STEP_ROWS)]
    module = deepspeed.PipelineModule([nn.Linear(2, 1)], 1, loss_fn=nn.MSELoss())
    config = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": MICRO_BATCHES}
    engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), 0.01), config=config)
    wrapped, plain = Counting(), Counting()
    with dpd.wrap(DataLoader(wrapped, batch_sampler=sampler), engine, item="global_step", sharded=False) as data:
        for _ in data.steps(max_steps=steps):
            engine.train_batch(data_iter=data)
    for _ in itertools.islice(DataLoader(plain, batch_sampler=sampler), steps):
        pass
    return wrapped.loads, plain.loads


def loads(quick: bool) -> None:
    steps = 5 if quick else 300
    wrapped, plain = (
        sum(counts) / (steps * STEP_ROWS) for counts in zip(*local_ranks.run(REPLICAS, _loads, steps), strict=True)
    )
    label = f"loads of a global step's row, on {REPLICAS} replicas"
    print(
        f"{label:60} {wrapped:.3f}  over {steps} steps; {plain:.3f} if each replica cuts the plain loader's", flush=True
    )
