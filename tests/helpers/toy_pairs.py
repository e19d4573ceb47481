"""Preference pairs, and small models to train on them."""

from harness import ROOT
from toy_corpora import write_lines
from toy_models import saved_model

from ds_pipeline_data.corpus import load_tokenizer

DPO = ROOT / "configs/dpo.yaml"
REWARD = ROOT / "configs/reward.yaml"
WHOLE = "model.lora=null"
LORA = "model.lora={r: 4, lora_alpha: 8}"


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
