"""Whole YAML runs, launched as a user would, against the first release's: their speed, and their start-up."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import local_ranks
import torch

from . import released
from .measure import interleaved, report

ROOT = Path(__file__).parents[2]
CORES = 2
MICRO_BATCHES = 8
# The first is left out, since it allocates the optimizer's state.
STEPS = 4
_LAUNCHER = ["torch.distributed.run", "--standalone", f"--nproc-per-node={CORES}", "--module"]


@contextmanager
def _trees() -> Iterator[tuple[dict[str, Path], Path]]:
    """The folders that hold each version's package and configs, and one for their output."""
    with tempfile.TemporaryDirectory() as folder:
        trees = {"ours": ROOT}
        if released.unpack_whole(f"{folder}/tree"):
            trees["released"] = Path(folder, "tree")
        yield trees, Path(folder)


def _python(tree: Path, *arguments: str) -> None:
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    done = subprocess.run([sys.executable, *arguments], cwd=tree, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def _train(tree: Path, config: str, output: Path, *overrides: str) -> None:
    settings = [f"output_dir={output}", f"data.cache_dir={output}-cache", *overrides]
    _python(tree, "-m", *_LAUNCHER, "ds_pipeline_data.train", f"configs/{config}", *settings)


def _rate_of(output: Path) -> float:
    """Trained tokens a second."""
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()][1:]
    return sum(step["tokens"] for step in steps) / sum(step["tokens"] / step["tokens_per_second"] for step in steps)


def _rate_of_trainer(overrides: list[str], output: str, steps: int) -> float:
    """transformers' Trainer on the same packed rows, in one process with a thread for each core."""
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from ds_pipeline_data import causal_lm_terms
    from ds_pipeline_data.train.config.loading import load_config
    from ds_pipeline_data.train.job.job import Job

    torch.set_num_threads(CORES)
    job = Job(load_config(ROOT / "configs/finetune_answers.yaml", [*overrides, f"data.cache_dir={output}-cache"]))
    rows = job.source()
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: steps * MICRO_BATCHES]
    dataset = [{name: torch.as_tensor(field) for name, field in rows[int(row)].items()} for row in chosen]
    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=steps,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = AutoModelForCausalLM.from_pretrained(job.config.model.name, dtype=torch.float32, use_cache=False)
    Trainer(model, arguments, train_dataset=dataset, callbacks=[Clock()]).train()
    return sum(causal_lm_terms(row["labels"]) for row in dataset[MICRO_BATCHES:]) / (step_ends[-1] - step_ends[0])


def finetuning(quick: bool, gsm8k: Path) -> None:
    steps = 2 if quick else STEPS
    overrides = [
        f"data.sources.pairs.path={gsm8k.resolve()}",
        "data.sources.pairs.validation=0",
        f"train.global_batch_size={MICRO_BATCHES}",
        f"train.steps={steps}",
        "eval.at_start=false",
    ]
    rates = {}
    with _trees() as (trees, folder):
        for name, tree in trees.items():
            _train(tree, "finetune_answers.yaml", folder / name, *overrides)
            rates[name] = _rate_of(folder / name)
        with ProcessPoolExecutor(1, local_ranks.context) as pool:
            rates["Trainer"] = pool.submit(_rate_of_trainer, overrides, str(folder / "trainer"), steps).result()
    for name, rate in rates.items():
        print(f"{'trained tokens a second: ours / ' + name:58} {rates['ours'] / rate:7.3f}  {name} {rate:.1f}")


class _Resumer:
    """Each call resumes the quickstart run, and takes one more step."""

    def __init__(self, tree: Path, output: Path) -> None:
        self.seconds_to_step: list[float] = []
        self._tree = tree
        self._output = output
        self._steps = 0

    def __call__(self) -> None:
        self._steps += 1
        began = time.time()
        settings = [f"train.steps={self._steps}", "data.sources.docs.validation=0"]
        _train(self._tree, "quickstart.yaml", self._output, *settings)
        # The step's line is the last that the run has written there.
        self.seconds_to_step.append((self._output / "metrics.jsonl").stat().st_mtime - began)


def start_up(quick: bool) -> None:
    rounds = 2 if quick else 3
    with _trees() as (trees, folder):
        resumers = {name: _Resumer(tree, folder / name) for name, tree in trees.items()}
        # Like the run, it isn't charged for the interpreter's exit.
        libraries = "import os, deepspeed, transformers.models.llama.modeling_llama; os._exit(0)"
        importing = partial(_python, ROOT, "-m", *_LAUNCHER[:-1], "--no-python", sys.executable, "-c", libraries)
        imports = interleaved({**resumers, "imports": importing}, rounds, warm_up=1)["imports"]
        to_step = {name: resumer.seconds_to_step[1:] for name, resumer in resumers.items()}
        commands = {
            name: partial(_python, tree, "-m", "ds_pipeline_data", "status", str(folder / name))
            for name, tree in trees.items()
        }
        to_status = interleaved(commands, 3 * rounds, warm_up=1)
    note = f"ours {statistics.median(to_step['ours']):.1f} s"
    report("to a resumed step's end: ours / launch and imports alone", to_step["ours"], imports, note)
    if "released" in trees:
        report("to a resumed step's end: ours / released", to_step["ours"], to_step["released"])
        note = f"ours {statistics.median(to_status['ours']):.2f} s"
        report("status: ours / released", to_status["ours"], to_status["released"], note)
