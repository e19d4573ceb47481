"""DPO on GSM8K, launched as a user would, against TRL's DPOTrainer on the same cores."""

import json
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import local_ranks
import torch
from omegaconf import OmegaConf

from .measure import peak_memory, report
from .yaml_runs import CORES, ROOT, train

PAIRS_IN_STEP = 8
# The first is left out, since it allocates the optimizer's state.
STEPS = 3
_CONFIG = "dpo.yaml"


class _Result(NamedTuple):
    pairs_per_second: float
    peak_memory: int


def gsm8k_pairs(gsm8k: Path) -> list[dict[str, str]]:
    """Return each problem with its solution, and with that solution changed so that its last result is wrong."""
    chance = random.Random(0)
    pairs = []
    for problem in map(json.loads, gsm8k.read_text(encoding="utf-8").splitlines()):
        result = problem["answer"].rpartition("#### ")[2]
        wrong = str(int(result.replace(",", "")) + chance.choice([-3, -2, -1, 1, 2, 3]))
        rejected = re.sub(rf"(?<![\d.]){re.escape(result)}(?!\d)", wrong, problem["answer"])
        pairs.append({"prompt": problem["question"] + "\n", "chosen": problem["answer"], "rejected": rejected})
    return pairs


def _ours(pairs: Path, steps: int, *overrides: str) -> _Result:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run")
        data = [f"data.sources.pairs={{path: {pairs}, validation: 0}}", "data.shuffle=false", "eval=null"]
        schedule = f"train={{steps: {steps}, global_batch_size: {PAIRS_IN_STEP}, warmup_steps: 0, decay: none}}"
        train(_CONFIG, output, *data, schedule, *overrides)
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    rate = statistics.harmonic_mean(line["pairs_per_second"] for line in lines[1:])
    return _Result(rate, lines[-1]["peak_memory"])


def _theirs(pairs: list[dict[str, str]], steps: int) -> _Result:
    """Train in this process, with a thread for each core, and without the recomputation that TRL has by default."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    torch.set_num_threads(CORES)
    config = OmegaConf.load(ROOT / "configs" / _CONFIG)
    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as output:
        arguments = DPOConfig(
            output,
            # With more at once it pads more, and on a CPU is slower.
            per_device_train_batch_size=1,
            gradient_accumulation_steps=PAIRS_IN_STEP,
            max_steps=steps,
            learning_rate=config.train.lr,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            activation_checkpointing=False,
            bf16=False,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = DPOTrainer(
            AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32),
            args=arguments,
            train_dataset=Dataset.from_list(pairs),
            peft_config=LoraConfig(**config.model.lora, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    rate = (steps - 1) * PAIRS_IN_STEP / (step_ends[-1] - step_ends[0])
    return _Result(rate, peak_memory())


def dpo(quick: bool, gsm8k: Path) -> None:
    steps, rounds = (2, 2) if quick else (STEPS, 3)
    pairs = gsm8k_pairs(gsm8k)[: steps * PAIRS_IN_STEP]

    def in_new_process() -> _Result:
        with ProcessPoolExecutor(1, local_ranks.context) as pool:
            return pool.submit(_theirs, pairs, steps).result()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pairs.jsonl")
        path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        contenders = {
            "DPOTrainer": in_new_process,
            "ours, 2 stages": lambda: _ours(path, steps),
            "ours, 2 replicas": lambda: _ours(path, steps, "model.stages=1"),
        }
        by_round = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    baseline = [found["DPOTrainer"].pairs_per_second for found in by_round]
    for name in contenders:
        rates = [found[name].pairs_per_second for found in by_round]
        peak = max(found[name].peak_memory for found in by_round)
        note = f"{statistics.median(rates):.3f} pairs/s, a process's peak {peak / 1e9:.2f} GB"
        report(f"pairs a second: {name} / DPOTrainer", rates, baseline, note)
