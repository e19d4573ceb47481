"""Preference pairs, and small models to train on them."""

import torch
from harness import ROOT
from torch.nn import functional
from toy_corpora import write_lines
from toy_models import saved_model

from ds_pipeline_data.corpus import load_tokenizer

DPO = ROOT / "configs/dpo.yaml"
REWARD = ROOT / "configs/reward.yaml"
WHOLE = "model.lora=null"
LORA = "model.lora={r: 4, lora_alpha: 8}"
SHORT = "train={steps: 6, epochs: null, global_batch_size: 4, lr: 0.003, warmup_steps: 0, decay: none}"


def pairs(count, start=0):
    """Their prompts and both answers all differ in length."""
    return [
        {
            "prompt": f"{n} and {n % 7}" + "?" * (1 + n % 4),
            "chosen": f" That is {n + n % 7}." * (1 + n % 2),
            "rejected": " No" + " way" * (n % 5),
        }
        for n in range(start, start + count)
    ]


def as_conversations(records):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{key: [{"role": role, "content": record[key]}] for key, role in roles.items()} for record in records]


def save_base(folder, family="llama"):
    saved_model(family, folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return folder


def settings_in(root, cache):
    """Write a base, 40 pairs and 7 held-out ones. Return the overrides of a shipped config that train on them."""
    return [
        cache,
        f"model.name={save_base(root / 'base')}",
        f"data.sources.pairs.path={write_lines(root / 'pairs.jsonl', pairs(40))}",
        "data.sources.pairs.validation=0",
        f"eval.sets.held_out.path={write_lines(root / 'held_out.jsonl', pairs(7, start=100))}",
        "data.sequence_length=64",
        "checkpoint={best: null, best_mode: min}",
    ]


@torch.no_grad()
def answer_log_probs(model, tokenizer, records):
    """Of each pair's two answers, by transformers alone."""
    found = []
    for record in records:
        start = len(tokenizer(record["prompt"]).input_ids)
        for answer in ("chosen", "rejected"):
            ids = torch.tensor(tokenizer(record["prompt"] + record[answer] + tokenizer.eos_token).input_ids)
            logits = model.eval()(input_ids=ids[None]).logits[0]
            found.append(-functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum"))
    return torch.stack(found).view(-1, 2)
