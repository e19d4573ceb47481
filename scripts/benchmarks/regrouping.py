"""A step's time on rows of uneven length: regrouped, against other ways to pad them."""

import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import local_ranks
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import ds_pipeline_data as dpd
from ds_pipeline_data.models import model_config, pipeline_module, split_model

from .engine import stepping
from .measure import Times, interleaved, report

SIZE = 4
PER_STEP = 8
STEP_ROWS = SIZE * PER_STEP
# All of GSM8K's test set, in whole steps.
STEPS = 41
LONGEST_PARAGRAPH = 512
LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}
PADDING = {"input_ids": 0, "labels": -100}


def _engine() -> Any:
    import deepspeed

    module = pipeline_module(split_model(model_config(None, LLAMA)), 2, dynamic_shape=True)
    config = {"train_micro_batch_size_per_gpu": SIZE, "gradient_accumulation_steps": PER_STEP}
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4)
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def _padded_one_by_one(rows: list[torch.Tensor]) -> Iterator[Any]:
    """Each micro-batch padded to its own longest row, with the loss a mean over the step's tokens."""
    for start in range(0, len(rows), STEP_ROWS):
        step = rows[start : start + STEP_ROWS]
        scale = torch.tensor(PER_STEP / sum(len(row) - 1 for row in step))
        for first in range(0, STEP_ROWS, SIZE):
            batch = step[first : first + SIZE]
            yield pad_sequence(batch, True, 0), (pad_sequence(batch, True, -100), scale)


def _race(texts: list[bytes]) -> tuple[Times, float]:
    """Return the contenders' step times, and the largest difference between our loss and the plain loader's."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    rows = [torch.tensor(list(text)) for text in texts]
    # As transformers' Trainer makes it: for the rows of a whole step.
    sampler = LengthGroupedSampler(STEP_ROWS, lengths=list(map(len, rows)), generator=torch.Generator().manual_seed(0))
    grouped = _padded_one_by_one([rows[index] for index in sampler])
    plain = _padded_one_by_one(rows)
    samples = torch.utils.data.StackDataset(input_ids=rows, labels=rows)
    options = {"inputs": "input_ids", "labels": "labels", "pad": PADDING, "loss_terms": dpd.causal_lm_terms}
    engines = {name: _engine() for name in ("plain", "grouped", "padded", "regrouped")}
    losses: dict[str, list[Any]] = {"plain": [], "regrouped": []}
    with (
        dpd.wrap(samples, engines["padded"], shuffle=False, **options) as padded,
        dpd.wrap(samples, engines["regrouped"], shuffle=False, regroup=True, **options) as regrouped,
    ):
        regrouped_step = stepping(engines["regrouped"], regrouped)
        contenders = {
            "plain": lambda: losses["plain"].append(engines["plain"].train_batch(plain)),
            "grouped": lambda: engines["grouped"].train_batch(grouped),
            "padded": stepping(engines["padded"], padded),
            "regrouped": lambda: losses["regrouped"].append(regrouped_step()[1]),
        }
        times = interleaved(contenders, len(rows) // STEP_ROWS, dist.barrier, warm_up=0)
    return times, (torch.stack(losses["plain"]) - torch.stack(losses["regrouped"])).abs().max().item()


def _compare(label: str, texts: list[bytes], quick: bool) -> None:
    texts = random.Random(0).sample(texts, STEP_ROWS * (2 if quick else STEPS))
    times, difference = local_ranks.run(2, _race, texts)[0]
    note = f"plain {statistics.median(times['plain']) * 1e3:.0f} ms; losses within {difference:.1e}"
    report(f"{label}: regrouped / padded by micro-batch", times["regrouped"], times["plain"], note)
    report(f"{label}: pad= alone / padded by micro-batch", times["padded"], times["plain"])
    # Its steps hold other rows, so only the totals compare.
    ratio = sum(times["regrouped"]) / sum(times["grouped"])
    print(f"{label + ': regrouped / length-grouped, in total':58} {ratio:7.3f}")


def step_times(quick: bool, gsm8k: Path, shakespeare: Path) -> None:
    records = map(json.loads, gsm8k.read_text().splitlines())
    _compare("GSM8K", [f"{record['question']}\n{record['answer']}".encode() for record in records], quick)
    paragraphs = [paragraph[:LONGEST_PARAGRAPH] for paragraph in shakespeare.read_bytes().split(b"\n\n")]
    _compare("Shakespeare", [paragraph for paragraph in paragraphs if len(paragraph) > 1], quick)
