"""Whole YAML runs, launched as a user would: their speed against transformers' Trainer, and their start-up."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import local_ranks
import torch
from omegaconf import OmegaConf

from ds_pipeline_data import causal_lm_terms
from ds_pipeline_data.corpus import CorpusSpec, load_tokenizer, open_corpus

from .measure import interleaved, report

ROOT = Path(__file__).parents[2]
CORES = 2
MICRO_BATCHES = 8
# The first is left out, since it allocates the optimizer's state.
STEPS = 4
_FINETUNING = "finetune_answers.yaml"
_LAUNCHER = ["torch.distributed.run", "--standalone", f"--nproc-per-node={CORES}", "--module"]


def _python(*arguments: str) -> None:
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def train(config: str, output: Path, *overrides: str) -> None:
    settings = [f"output_dir={output}", f"data.cache_dir={output}-cache", *overrides]
    _python("-m", *_LAUNCHER, "ds_pipeline_data.train", f"configs/{config}", *settings)


def _rate_of(output: Path) -> float:
    """Return a run's trained tokens a second."""
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()][1:]
    return sum(step["tokens"] for step in steps) / sum(step["tokens"] / step["tokens_per_second"] for step in steps)


def _rate_of_trainer(gsm8k: Path, output: str, steps: int) -> float:
    """Return the rate of transformers' Trainer on the same packed rows, in one process with a thread for each core."""
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    torch.set_num_threads(CORES)
    config = OmegaConf.load(ROOT / "configs" / _FINETUNING)
    pairs = config.data.sources.pairs
    spec = CorpusSpec(
        str(gsm8k), prompt=pairs.prompt, completion=pairs.completion, separator=pairs.separator, on_long="cut"
    )
    tokenizer = load_tokenizer(config.model.name)
    rows = open_corpus(spec, tokenizer, config.data.sequence_length, cache_dir=f"{output}-cache").train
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
    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32, use_cache=False)
    Trainer(model, arguments, train_dataset=dataset, callbacks=[Clock()]).train()
    return sum(causal_lm_terms(row["labels"]) for row in dataset[MICRO_BATCHES:]) / (step_ends[-1] - step_ends[0])


def finetuning(quick: bool, gsm8k: Path) -> None:
    steps = 2 if quick else STEPS
    overrides = [
        f"data.sources.pairs.path={gsm8k.resolve()}",
        "data.sources.pairs.validation=0",
        "data.sources.pairs.on_long=cut",
        f"train.global_batch_size={MICRO_BATCHES}",
        f"train.steps={steps}",
        "eval.at_start=false",
    ]
    with tempfile.TemporaryDirectory() as folder:
        train(_FINETUNING, Path(folder, "ours"), *overrides)
        ours = _rate_of(Path(folder, "ours"))
        with ProcessPoolExecutor(1, local_ranks.context) as pool:
            theirs = pool.submit(_rate_of_trainer, gsm8k.resolve(), f"{folder}/trainer", steps).result()
    print(f"{'trained tokens a second: ours / Trainer':58} {ours / theirs:7.3f}  {ours:.1f} / {theirs:.1f}")


class _Resumer:
    """Each call resumes the quickstart run, and takes one more step."""

    def __init__(self, output: Path) -> None:
        self.seconds_to_step: list[float] = []
        self._output = output
        self._steps = 0

    def __call__(self) -> None:
        self._steps += 1
        began = time.time()
        settings = [f"train.steps={self._steps}", "data.sources.docs.validation=0"]
        train("quickstart.yaml", self._output, *settings)
        # The step's line is the last that the run has written there.
        self.seconds_to_step.append((self._output / "metrics.jsonl").stat().st_mtime - began)


def start_up(quick: bool) -> None:
    rounds = 2 if quick else 3
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run")
        resumer = _Resumer(output)
        # Like the run, it isn't charged for the interpreter's exit.
        libraries = "import os, deepspeed, transformers.models.llama.modeling_llama; os._exit(0)"
        importing = partial(_python, "-m", *_LAUNCHER[:-1], "--no-python", sys.executable, "-c", libraries)
        imports = interleaved({"ours": resumer, "imports": importing}, rounds, warm_up=1)["imports"]
        commands = {
            "status": partial(_python, "-m", "ds_pipeline_data", "status", str(output)),
            "torch": partial(_python, "-c", "import os, torch; os._exit(0)"),
        }
        times = interleaved(commands, 3 * rounds, warm_up=1)
    to_step = resumer.seconds_to_step[1:]
    note = f"ours {statistics.median(to_step):.1f} s"
    report("to a resumed step's end: ours / launch and imports alone", to_step, imports, note)
    note = f"status {statistics.median(times['status']):.2f} s"
    report("status / importing torch", times["status"], times["torch"], note)
