"""How well `plan` predicts the allocator's peak, what it costs, and what recomputing and compiling do."""

import gc
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import local_ranks
import psutil
import torch.distributed as dist

from ds_pipeline_data.train.engine import engine_settings
from ds_pipeline_data.train.job.job import Job
from ds_pipeline_data.train.job.workload import workload_of
from ds_pipeline_data.train.planning import MARGIN, RunPlanner

from .measure import Times, interleaved, report
from .real_sizes import stand_in
from .small_runs import BF16, FP32_SUMS, QUICKSTART, ZERO, allocator_peak, job_for, llama, running

LORA = "model.lora={r: 8}"
RECOMPUTED = "model.activation_checkpointing=true"


def planner_for(job: Job) -> RunPlanner:
    return RunPlanner(job, job.model, engine_settings(job, micro_batches=1), workload_of(job))


def predicted_and_real(cases: dict[str, list[str]]) -> dict[str, tuple[int, int]]:
    """On every rank: for each list of overrides, its peak as predicted and as the allocator had it."""
    peaks = {}
    for name, overrides in cases.items():
        job = job_for(overrides)
        replicas = dist.get_world_size() // job.config.model.stages
        planner = planner_for(job)
        predicted = planner.memory(planner.layout(replicas), dist.get_rank() // replicas)
        peaks[name] = predicted.peak_memory, allocator_peak(job).size
        # Or this engine's memory would be released while the next is being measured.
        gc.collect()
    return peaks


def prediction(quick: bool) -> None:
    small = [*llama(256, 4, 512, vocabulary=2000), "model.partition=layers"]
    cases = {
        f"{tuning}, {precision}, {recomputation}": [*small, *first, *second, *third]
        for tuning, first in (("full", []), ("LoRA", [LORA]))
        for precision, second in (("fp32", []), ("bf16", [BF16]))
        for recomputation, third in (("nothing recomputed", []), ("recomputed", [RECOMPUTED]))
    }
    by_stage = local_ranks.run(2, predicted_and_real, dict(list(cases.items())[: 1 if quick else None]))
    for name in by_stage[0]:
        ratios = " ".join(f"{stage[name][0] / stage[name][1]:7.3f}" for stage in by_stage)
        print(f"{f'predicted / real peak by stage: {name}':70} {ratios}", flush=True)


def _bytes_for_parameter(overrides: list[str]) -> tuple[float, list[float]]:
    peak = allocator_peak(job_for([*llama(512, 4, 16), "model.stages=2", BF16, *overrides]))
    return peak.size / peak.parameters, peak.losses


def state_of_bf16(quick: bool) -> None:
    """Rows are so short that activations hardly count."""
    # What DeepSpeed does by itself, with the implementation of AdamW that torch chooses on a GPU.
    plain = ["train.optimizer_arguments={foreach: true}", "deepspeed.bf16.immediate_grad_update=false"]
    cases = {"without ZeRO": [], "ZeRO-1 with float32 sums": [ZERO, FP32_SUMS], "ZeRO-1": [ZERO]}
    for name, overrides in list(cases.items())[: 1 if quick else None]:
        big_buckets = ["deepspeed.zero_optimization.reduce_bucket_size=500000000"] if overrides else []
        ours, losses = local_ranks.run(2, _bytes_for_parameter, overrides)[0]
        theirs, their_losses = local_ranks.run(2, _bytes_for_parameter, [*overrides, *plain, *big_buckets])[0]
        label = f"peak bytes a parameter, bf16, {name}"
        print(f"{label:70} {ours:7.1f}  plain DeepSpeed {theirs:.1f}; {_apart(losses, their_losses)}", flush=True)


def _apart(losses: list[float], others: list[float]) -> str:
    return f"losses within {max(abs(one / other - 1) for one, other in zip(losses, others, strict=True)):.0e}"


def _planning_cost(recipe: str, gpus: int, memory: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = str(Path(QUICKSTART).with_stem(recipe))
        arguments = [config, stand_in(recipe, Path(folder)), "--gpus", str(gpus), "--gpu-memory", memory, "--json"]
        began = time.perf_counter()
        with Path(folder, "report").open("w") as output:
            process = psutil.Popen([sys.executable, "-m", "ds_pipeline_data", "plan", *arguments], stdout=output)
            peak = 0
            while process.poll() is None:
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peak = max([peak, *(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
                time.sleep(0.05)
    verdict = "fits" if process.returncode == 0 else "DOES NOT FIT"
    print(f"{f'plan of {recipe}.yaml':70} {time.perf_counter() - began:7.1f} s, {peak / 1e9:.2f} GB; it {verdict}")


def planning_cost(quick: bool) -> None:
    for recipe in [("full_8b", 8, "80GB"), ("qlora_70b", 4, "24GB"), ("experts_30b", 4, "48GB")][
        : 1 if quick else None
    ]:
        _planning_cost(*recipe)


def _timed_and_measured(
    variants: dict[str, list[str]], rounds: int
) -> tuple[Times, dict[str, list[float]], dict[str, int]]:
    """Return each variant's step times, its losses and its peak."""
    with ExitStack() as stack:
        runs = {name: stack.enter_context(running(job_for(overrides))) for name, overrides in variants.items()}
        times = interleaved({name: run.step for name, run in runs.items()}, rounds, dist.barrier)
    losses = {name: run.losses for name, run in runs.items()}
    del runs
    peaks = {}
    for name, overrides in variants.items():
        gc.collect()
        peaks[name] = allocator_peak(job_for(overrides)).size
    return times, losses, peaks


def _auto(rounds: int) -> tuple[int, tuple[Times, dict[str, list[float]], dict[str, int]]]:
    model = [*llama(384, 8, 256), "model.stages=1"]
    planner = planner_for(job_for(model))
    limit = round(planner.memory(planner.layout(1).recomputing(0, 4), 0).peak_memory * 1.001 / (1 - MARGIN))
    auto = ["model.activation_checkpointing=auto", f"model.gpu_memory={limit}B"]
    return limit, _timed_and_measured({"auto": [*model, *auto], "all": [*model, RECOMPUTED], "none": model}, rounds)


def recomputation(quick: bool) -> None:
    limit, (times, losses, peaks) = local_ranks.run(1, _auto, 2 if quick else 16)[0]
    for name, label in (("auto", "auto, which recomputes half"), ("none", "recomputing nothing")):
        note = f"peak {peaks[name] / 1e6:.0f} MB, limit {limit / 1e6:.0f} MB; {_apart(losses[name], losses['all'])}"
        report(f"step time: {label} / recomputing all", times[name], times["all"], note)


def compiling(quick: bool) -> None:
    model = [*(llama(32, 1, 32) if quick else llama(256, 4, 512)), "model.stages=1"]
    variants = {"plain": model, "compiled": [*model, "model.compile=true"]}
    began = time.perf_counter()
    times, losses, peaks = local_ranks.run(1, _timed_and_measured, variants, 2 if quick else 12)[0]
    note = (
        f"plain {statistics.median(times['plain']):.2f} s; peak {peaks['compiled'] / 1e6:.0f} MB against "
        f"{peaks['plain'] / 1e6:.0f}; {_apart(losses['compiled'], losses['plain'])}; "
        f"{time.perf_counter() - began:.0f} s in all"
    )
    report("step time: compiled / plain", times["compiled"], times["plain"], note)


def memory(quick: bool) -> None:
    prediction(quick)
    state_of_bf16(quick)
    planning_cost(quick)
