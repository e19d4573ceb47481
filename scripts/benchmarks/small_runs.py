"""Engines that the YAML run would build, for a small Llama on ranks that are already started."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import ds_pipeline_data as dpd
from ds_pipeline_data.distributed.job import connected
from ds_pipeline_data.train.config.checks import accumulation_steps
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.engine import build_engine, engine_settings
from ds_pipeline_data.train.job.job import Job

QUICKSTART = str(Path(__file__).parents[2] / "configs/quickstart.yaml")
BF16 = "deepspeed.bf16.enabled=true"
ZERO = "deepspeed.zero_optimization.stage=1"
FP32_SUMS = "deepspeed.data_types.grad_accum_dtype=fp32"


def llama(width: int, layers: int, length: int, vocabulary: int = 257) -> list[str]:
    """Return overrides of the quickstart config, for a model with a head of its own and steps of 4 single rows."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return [
        *(f"model.config.{key}={value}" for key, value in sizes.items()),
        f"model.config.vocab_size={vocabulary}",
        "model.config.tie_word_embeddings=false",
        f"data.sequence_length={length}",
        f"data.cache_dir={tempfile.gettempdir()}/ds_pipeline_data-benchmark-{os.getuid()}",
        "train.micro_batch_size=1",
        "train.global_batch_size=4",
        "train.lr=1e-4",
    ]


def job_for(overrides: list[str]) -> Job:
    """Return the job, with its model split and its data prepared."""
    job = Job(load_config(QUICKSTART, overrides))
    _ = job.model, job.corpora
    return job


class Run(NamedTuple):
    """An engine, its data, and the losses of the steps that `step` has taken."""

    engine: Any
    data: dpd.PipelineData
    steps: Iterator[dpd.Step]
    losses: list[float]

    def step(self) -> None:
        next(self.steps)
        self.losses.append(self.engine.train_batch(data_iter=self.data).item())


@contextmanager
def running(job: Job) -> Iterator[Run]:
    """Build the job's engine and wrap its data. Call it on every rank."""
    with connected():
        engine = build_engine(job, engine_settings(job, accumulation_steps(job.config, dist.get_world_size())))
    with dpd.wrap(job.source(), engine, **job.training_options()) as data:
        yield Run(engine, data, data.steps(), [])


class AllocatorPeak(NamedTuple):
    """The most bytes that torch's CPU allocator held for a run in its second step; its parameters; and its losses."""

    size: int
    parameters: int
    losses: list[float]


@contextmanager
def releases_in_sight() -> Iterator[None]:
    """A context in which `all_reduce` returns only when gloo's thread has let go of the tensor.

    On a busy machine that thread may be the last to hold it. The profiler sees no release on another thread, so the
    tensor would count for the rest of the run.
    """
    all_reduce = dist.all_reduce

    def waiting(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        holders = tensor._use_count()
        pending = all_reduce(tensor, *arguments, **options)
        while pending is None and tensor._use_count() > holders:
            time.sleep(1e-4)
        return pending

    with mock.patch.object(dist, "all_reduce", waiting):
        yield


def allocator_peak(job: Job, steps_before: int = 1) -> AllocatorPeak:
    """Train under torch's profiler, which reports each allocation and release of the allocator itself."""
    with releases_in_sight(), torch.profiler.profile(profile_memory=True) as profile, running(job) as run:
        for _ in range(steps_before):
            run.step()
        with torch.profiler.record_function("measured"):
            run.step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    (measured,) = [event for event in events if event.name() == "measured"]
    held = peak = 0
    for event in events:
        if event.name() == "[memory]" and event.start_ns() <= measured.end_ns():
            held += event.nbytes()
            if event.start_ns() >= measured.start_ns():
                peak = max(peak, held)
    return AllocatorPeak(peak, sum(weight.numel() for weight in run.engine.module.parameters()), run.losses)
