"""Each file in configs/ trains on a shrunken model with no download, and so does the run's own AdamW when offloaded."""

import contextlib
import importlib.util
import io
import json
import math

import numpy as np
import pytest
import torch.distributed as dist
import yaml
from commands import QUICKSTART, ask
from harness import ROOT, launch
from toy_corpora import write_lines
from transformers import AutoConfig, AutoModelForCausalLM
from yaml_runs import by_name, run_here

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import TokenFileWriter, load_tokenizer
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder

# The other has no text, and test_vision_language.py trains it.
CONFIGS = sorted(path for path in (ROOT / "configs").glob("*.yaml") if path.stem != "vision_language")
STEPS = 4
SIZES = {"hidden_size": 16, "num_attention_heads": 2}
# Stand-ins for pretrained models, by a word in their names. A config that names another needs one here.
FAMILIES = {
    "SmolLM2": {"model_type": "llama", "intermediate_size": 16, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2"},
    "Llama-3": {"model_type": "llama", "intermediate_size": 16, "tie_word_embeddings": True},
    "Qwen3-8B": {"model_type": "qwen3", "intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8},
    "Qwen3-30B": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "tie_word_embeddings": True,
    },
}
OFFLOAD = "deepspeed.zero_optimization={stage: 1, offload_optimizer: {device: cpu}}"


def pretrained_stand_in(name, layers, folder):
    (family,) = [settings for word, settings in FAMILIES.items() if word in name]
    tokens = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    config = AutoConfig.for_model(**family, **SIZES, **tokens, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return folder


def data_stand_in(source, as_tokens, as_pairs, folder):
    """A file with the fields that a source names. It has enough documents for the smallest held-out share."""
    count = max(60, math.ceil(2 / source.get("validation", 1)))
    texts = [f"{number} and one are {number + 1}." for number in range(count)]
    if as_tokens:
        with TokenFileWriter(folder / "tokens", 257) as writer:
            for text in texts:
                writer.add(np.array([*text.encode(), 256]))
        return folder / "tokens.idx"
    records = [{"text": text * 2} for text in texts]
    if "prompt" in source:
        records = [{source["prompt"]: "Add.", source["completion"]: text} for text in texts]
    if as_pairs:
        records = [{"prompt": f"{number}+1?", "chosen": text, "rejected": "No."} for number, text in enumerate(texts)]
    if "messages" in source:
        question = {"role": "user", "content": "Add."}
        records = [{source["messages"]: [question, {"role": "assistant", "content": text}]} for text in texts]
    write_lines(folder / "data.jsonl", records)
    return folder / "data.jsonl"


def shrunken(path, folder):
    """A config's arguments. Sizes change; its stages, precision, ZeRO stage, packing and schedule's kind don't."""
    settings = yaml.safe_load(path.read_text())
    model = settings["model"]
    folder.mkdir()
    overrides = {
        "output_dir": folder / "run",
        "data.cache_dir": folder / "cache",
        "data.sequence_length": 48,
        "train.steps": STEPS,
        "train.global_batch_size": 2 * settings["train"]["micro_batch_size"],
        "train.warmup_steps": 1,
        "train.lr": 0.01,
    }
    if any("validation" in source for source in settings["data"]["sources"].values()):
        overrides["eval.max_samples"] = 2
    if "lora" in model:
        # Through a frozen head of small random weights, adapters can move the loss only a little.
        overrides["model.lora.modules_to_save"] = "[embed_tokens]"
        overrides["model.lora.ensure_weight_tying"] = "true"
    if "name" in model:
        overrides["model.name"] = pretrained_stand_in(model["name"], model["stages"], folder / "model")
    else:
        sizes = {**SIZES, "num_hidden_layers": model["stages"], "intermediate_size": 16, "num_key_value_heads": 1}
        overrides |= {f"model.config.{key}": value for key, value in sizes.items()}
        overrides["data.tokenizer"] = "bytes"
    for name, source in settings["data"]["sources"].items():
        if source["path"] == "???":
            # The config's header shows what it is meant for.
            as_tokens = "*.idx" in path.read_text()
            overrides[f"data.sources.{name}.path"] = data_stand_in(source, as_tokens, "objective" in settings, folder)
    if "tensorboard" in settings.get("deepspeed", {}) and importlib.util.find_spec("tensorboard") is None:
        overrides["deepspeed.tensorboard.enabled"] = "false"
    return [str(path), *(f"{key}={value}" for key, value in overrides.items())]


def train_each(commands):
    outcomes = {}
    for name, arguments in commands.items():
        with contextlib.redirect_stderr(io.StringIO()) as log:
            outcomes[name] = main(arguments), log.getvalue()
        dist.barrier()
    return outcomes


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("shipped")


@pytest.fixture(scope="module")
def outcomes(root):
    """Each config runs on as many ranks as it has stages."""
    commands_by_stages = {}
    for path in CONFIGS:
        stages = yaml.safe_load(path.read_text())["model"]["stages"]
        commands_by_stages.setdefault(stages, {})[path.stem] = shrunken(path, root / path.stem)
    found = {}
    for stages, commands in commands_by_stages.items():
        found |= by_name(launch(stages, train_each, commands, timeout=300))
    return found


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_trains(path, outcomes, root):
    for code, log in outcomes[path.stem]:
        assert code == 0, log
        assert "WARNING" not in log
    folder = RunFolder(str(root / path.stem / "run"))
    losses = [line["loss"] for line in folder.metrics()]
    assert len(losses) == STEPS
    # A new model chooses evenly: between a pair's answers, or among the tokens.
    choices = 2 if "objective" in yaml.safe_load(path.read_text()) else 257
    assert losses[0] == pytest.approx(math.log(choices), abs=0.2)
    assert losses[-1] < losses[0] - 0.1
    assert dpd.find_checkpoint(folder.checkpoints).step == STEPS
    held_out = [
        name for name, source in yaml.safe_load(path.read_text())["data"]["sources"].items() if "validation" in source
    ]
    results = list(folder.metrics())[-1].get("eval", {})
    assert [name for name, result in results.items() if result["loss"] < losses[0]] == held_out


def offloaded_runs(root, cache):
    def run(folder, steps, *overrides):
        return run_here(root / folder, cache, f"train.steps={steps}", *overrides)

    run("parts", 2, OFFLOAD)
    return {"plain": run("plain", 4), "whole": run("whole", 4, OFFLOAD), "resumed": run("parts", 4, OFFLOAD)}


def test_the_runs_own_adamw_is_offloaded_and_trains_and_resumes_as_without(tmp_path, cache):
    outcomes = launch(2, offloaded_runs, tmp_path, cache).results[0]
    assert [outcome.code for outcome in outcomes.values()] == [0, 0, 0]
    plain, whole, resumed = ([line["loss"] for line in outcome.metrics] for outcome in outcomes.values())
    assert len(whole) == 4
    assert whole == pytest.approx(plain, abs=1e-5)
    assert resumed == whole


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (["deepspeed={bf16: {enabled: true}, data_types: {grad_accum_dtype: fp32}}"], "zero_optimization.stage=1"),
        (["deepspeed.data_types.grad_accum_dtype=f32"], "Use fp32, bf16 or fp16"),
        ([OFFLOAD, "deepspeed.zero_force_ds_cpu_optimizer=true"], "rules out the run's own AdamW. Leave it out"),
    ],
)
def test_what_deepspeed_would_refuse_is_refused_before_a_launch_with_the_remedy(overrides, remedy, cache, capsys):
    assert remedy in json.dumps(ask(capsys, "check", QUICKSTART, cache, *overrides, code=1))
