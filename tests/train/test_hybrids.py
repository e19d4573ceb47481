"""A source without a `packing` gets one that its model can take."""

import json

import pytest
import torch
from commands import ask
from harness import launch
from toy_corpora import write_lines
from toy_families import save_family
from yaml_runs import run_config

from ds_pipeline_data.corpus import load_tokenizer

PAIRS = [{"prompt": "7" * (1 + number % 9), "completion": "ab"[number % 2] * (1 + number % 5)} for number in range(24)]


def write_run(root, family):
    model = save_family(family, root / "base")
    load_tokenizer("bytes").save_pretrained(root / "base")
    write_lines(root / "pairs.jsonl", PAIRS)
    source = {"path": str(root / "pairs.jsonl"), "separator": ""}
    config = {
        "output_dir": str(root / "run"),
        "model": {"name": str(root / "base"), "stages": 2},
        "data": {
            "sequence_length": 32,
            "shuffle": False,
            "cache_dir": str(root / "cache"),
            "sources": {"pairs": source},
        },
        "train": {"steps": 3, "global_batch_size": 6, "micro_batch_size": 2, "lr": 1e-3},
    }
    (root / "run.yaml").write_text(json.dumps(config))
    return model


def padded_and_regrouped(root):
    return [run_config(root / "run.yaml", root / str(flag), f"data.regroup={flag}") for flag in (False, True)]


def test_a_hybrid_trains_on_one_example_a_row_and_regroups(tmp_path):
    model = write_run(tmp_path, "bamba")
    padded, regrouped = launch(2, padded_and_regrouped, tmp_path).results[0]
    assert (padded.code, regrouped.code) == (0, 0), padded.log + regrouped.log
    assert "Each row holds one example, since with this model packed documents would" in padded.log
    assert regrouped.losses == pytest.approx(padded.losses, abs=1e-5)
    assert regrouped.metrics[0]["padding_share"] < padded.metrics[0]["padding_share"]
    tokenizer = load_tokenizer("bytes")
    losses = []
    for pair in PAIRS[:6]:
        prompt = tokenizer(pair["prompt"])["input_ids"]
        answer = [*tokenizer(pair["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
    assert padded.losses[0] == pytest.approx(sum(losses) / len(losses), abs=1e-5)


def test_packing_that_is_asked_for_is_refused_for_a_hybrid(tmp_path, capsys):
    write_run(tmp_path, "falcon_h1")
    refusal = ask(capsys, "check", tmp_path / "run.yaml", "data.sources.pairs.packing=best_fit", code=1)
    assert "pass on a state. Use `packing: none`" in str(refusal)


def test_another_model_still_packs_and_so_has_nothing_to_regroup(tmp_path, capsys):
    write_run(tmp_path, "gemma3")
    assert "'packing': 'best_fit'" in str(ask(capsys, "check", tmp_path / "run.yaml"))
    assert "No rows differ in length" in str(ask(capsys, "check", tmp_path / "run.yaml", "data.regroup=true", code=2))
