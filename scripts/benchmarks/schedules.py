"""`zero_bubble` against DeepSpeed's schedule and torch's own: on layers that sleep, and on a small Llama."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import local_ranks
import torch
import torch.distributed as dist
from torch import nn

import ds_pipeline_data as dpd

from .engine import build, stepping
from .measure import Times, interleaved, report
from .small_runs import job_for, llama, running

TORCH_SCHEDULES = ("1F1B", "Interleaved1F1B", "ZBVZeroBubble")

# Each of a layer's three passes takes this long, and each rank has two layers.
PASS_SECONDS = 0.05
SLEEPING_STAGES, SLEEPING_MICRO_BATCHES, WIDTH = 4, 8, 8

# Its head is so small that every schedule can divide it evenly.
LLAMA = {"width": 512, "layers": 4, "length": 128}
LLAMA_ROWS = 8


def torch_pipeline(
    name: str, chunks: list[nn.Module], micro_batches: int, loss_fn: Callable[..., torch.Tensor]
) -> Callable[[torch.Tensor, torch.Tensor], float]:
    """Return a function that takes one step under torch's schedule, and gives the loss on the rank that has it.

    Args:
        name: One of `TORCH_SCHEDULES`.
        chunks: The whole model, as two modules for each rank.
        micro_batches: Those of a step.
        loss_fn: The mean loss of a micro-batch.
    """
    from torch.distributed import pipelining

    rank, world = dist.get_rank(), dist.get_world_size()
    if name == "1F1B":
        own = {rank: nn.Sequential(*chunks[2 * rank : 2 * rank + 2])}
    else:
        second = rank + world if name == "Interleaved1F1B" else 2 * world - 1 - rank
        own = {rank: chunks[rank], second: chunks[second]}
    count = world * len(own)
    stages = [pipelining.PipelineStage(module, index, count, torch.device("cpu")) for index, module in own.items()]
    schedule = getattr(pipelining, f"Schedule{name}")(stages[0] if name == "1F1B" else stages, micro_batches, loss_fn)
    weights = [weight for module in own.values() for weight in module.parameters()]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> float:
        losses: list[torch.Tensor] = []
        arguments = [inputs] if 0 in own else []
        schedule.step(*arguments, target=labels if count - 1 in own else None, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses) / micro_batches

    return step


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        time.sleep(PASS_SECONDS)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        time.sleep(PASS_SECONDS)
        return gradient


class Sleeper(nn.Module):
    """A linear layer whose forward pass, input's gradient and weight's gradient each take `PASS_SECONDS`."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)
        self.linear.weight.register_hook(lambda _: time.sleep(PASS_SECONDS))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        # On the side of the input, which a weight's pass doesn't come through. The first layer's needs no gradient.
        return self.linear(_Sleep.apply(values if values.requires_grad else values.detach().requires_grad_()))


def _sleeping(rounds: int) -> Times:
    def layers() -> list[nn.Module]:
        return [Sleeper() for _ in range(2 * SLEEPING_STAGES)]

    values = torch.randn(SLEEPING_MICRO_BATCHES, WIDTH)
    contenders: dict[str, Callable[[], Any]] = {}
    with ExitStack() as stack:
        for schedule in ("zero_bubble", "1f1b"):
            engine = build(layers(), SLEEPING_STAGES, 1, nn.MSELoss(), gradient_accumulation_steps=len(values))
            rows = torch.utils.data.TensorDataset(values, values)
            data = stack.enter_context(dpd.wrap(rows, engine, pipeline_schedule=schedule))
            contenders[schedule] = stepping(engine, data)
        for name in TORCH_SCHEDULES:
            step = torch_pipeline(name, layers(), SLEEPING_MICRO_BATCHES, nn.MSELoss())
            contenders[f"torch's {name}"] = lambda step=step: step(values, values)
        # A step has ended when it has on every rank.
        ended = {name: lambda step=step: (step(), dist.barrier()) for name, step in contenders.items()}
        return interleaved(ended, rounds, dist.barrier, warm_up=1)


class _LlamaChunk(nn.Module):
    """Some decoder layers of transformers' Llama, with the embedding or the head if they are next to it."""

    def __init__(self, model: Any, first: int, stop: int) -> None:
        super().__init__()
        self.embedding = model.model.embed_tokens if first == 0 else nn.Identity()
        self.rotary = model.model.rotary_emb
        self.layers = model.model.layers[first:stop]
        self.head = nn.Sequential(model.model.norm, model.lm_head) if stop == len(model.model.layers) else nn.Identity()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(inputs)
        rotation = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=rotation)
        return self.head(hidden)


def _next_token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _small_llama(micro_batches: int, rounds: int) -> tuple[Times, dict[str, list[float]]]:
    from transformers import AutoModelForCausalLM

    from ds_pipeline_data.models.weights.filling import FreshWeights

    # torch's steps don't clip, and their rate is constant.
    overrides = [*llama(**LLAMA), "train.warmup_steps=0", "deepspeed.gradient_clipping=0"]
    overrides += [f"train.global_batch_size={LLAMA_ROWS}", f"train.micro_batch_size={LLAMA_ROWS // micro_batches}"]
    overrides += ["data.shuffle=false", "model.partition=layers"]
    job = job_for(overrides)
    whole = AutoModelForCausalLM.from_config(job.model_config)
    fresh = FreshWeights(job.model.skeleton, job.config.seed, torch.float32)
    whole.load_state_dict({name: fresh.tensor(name) for name in whole.state_dict()})
    rows = job.source()

    def torch_contender(name: str) -> Callable[[], None]:
        model = copy.deepcopy(whole)
        bounds = range(0, LLAMA["layers"] + 1, LLAMA["layers"] // 4)
        chunks: list[nn.Module] = [_LlamaChunk(model, *pair) for pair in itertools.pairwise(bounds)]
        step = torch_pipeline(name, chunks, micro_batches, _next_token_loss)
        batches = iter(torch.utils.data.DataLoader(rows, LLAMA_ROWS))
        losses[name] = []
        return lambda: losses[name].append(step((batch := next(batches))["input_ids"], batch["labels"]))

    losses: dict[str, list[float]] = {}
    contenders = {name: torch_contender(name) for name in TORCH_SCHEDULES}
    with ExitStack() as stack:
        for schedule in ("zero_bubble", "1f1b"):
            run = stack.enter_context(running(job_for([*overrides, f"train.pipeline_schedule={schedule}"])))
            contenders[schedule], losses[schedule] = run.step, run.losses
        ended = {name: lambda step=step: (step(), dist.barrier()) for name, step in contenders.items()}
        return interleaved(ended, rounds, dist.barrier), losses


def idle_time(quick: bool) -> None:
    times = local_ranks.run(SLEEPING_STAGES, _sleeping, 2 if quick else 5)[0]
    ideal = SLEEPING_MICRO_BATCHES * 2 * 3 * PASS_SECONDS
    for name, seconds in times.items():
        report(f"sleeping layers, ideal / step time: {name}", [ideal] * len(seconds), seconds)


def small_llama(micro_batches: int, quick: bool) -> None:
    by_rank = local_ranks.run(2, _small_llama, micro_batches, 2 if quick else 20)
    times = by_rank[0][0]
    # Under torch's schedules only one rank has the loss.
    losses = {name: list(map(max, *(own[name] for _, own in by_rank))) for name in times}
    quickest = min(TORCH_SCHEDULES, key=lambda name: statistics.median(times[name]))
    for name in times:
        apart = max(abs(one / other - 1) for one, other in zip(losses[name], losses["1f1b"], strict=True))
        note = f"{statistics.median(times[name]):.3f} s; losses within {apart:.0e} of 1f1b's"
        report(f"Llama, {micro_batches} micro-batches: {name} / {quickest}", times[name], times[quickest], note)


def llama_steps(quick: bool) -> None:
    for micro_batches in (4, 8):
        small_llama(micro_batches, quick)
