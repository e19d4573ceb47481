"""Adapters and freezing in the YAML run, and in `check` and `export`."""

import json
import shutil

import pytest
import torch
from commands import ask
from harness import ROOT, launch
from peft_oracle import base_model, logits, with_adapter
from safetensors.torch import load_file
from toy_corpora import write_lines
from toy_models import saved_model
from transformers import AutoTokenizer

from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder

LORA = str(ROOT / "configs/lora.yaml")
ADDED = "data.added_tokens=[<sum>]"
ZERO = "deepspeed.zero_optimization.stage=1"
RUNS = {
    "tokens": [ADDED, "model.lora.lora_dropout=0.1"],
    "recomputed": [ADDED, "model.lora.lora_dropout=0.1", "model.activation_checkpointing=true"],
    "half": [ADDED, "model.quantize=nf4", "deepspeed.bf16.enabled=true", ZERO, "model.config.rms_norm_eps=1e-4"],
    "adapter": ["model.lora=null", "model.adapter={root}/adapter_files", "train.steps=8"],
    "frozen": ["model.lora=null", "model.freeze=[embed_tokens, layers.0, layers.1]", ZERO],
}


def save_adapter(base, folder):
    """As peft saves one after a resize: with the embedding, which here isn't the base's."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        base_model(base), LoraConfig(lora_alpha=6, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    model.get_input_embeddings().weight.mul_(1.5)
    model.save_pretrained(folder, save_embedding_layers=True)


def train_each(commands):
    return [main(arguments) for arguments in commands]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("adapters")
    saved_model("llama", root / "base")
    load_tokenizer("bytes").save_pretrained(root / "base")
    save_adapter(root / "base", root / "adapter_files")
    write_lines(root / "pairs.jsonl", [{"question": f"{n}+1", "answer": f"<sum>{n + 1}"} for n in range(80)])
    common = [LORA, cache, f"model.name={root / 'base'}", f"data.sources.pairs.path={root / 'pairs.jsonl'}"]
    common += ["data.sequence_length=16", "train.steps=4", "train.lr=0.01", "train.global_batch_size=2"]
    commands = [[*common, f"output_dir={root / name}", *more] for name, more in RUNS.items()]
    job = launch(2, train_each, [[word.format(root=root) for word in command] for command in commands])
    assert job.results == [[0] * len(RUNS)] * 2, job.log
    losses = {name: [line["loss"] for line in RunFolder(str(root / name)).metrics()] for name in RUNS}
    return root, common, losses


def test_lora_with_dropout_trains_the_same_under_activation_checkpointing(runs):
    *_, losses = runs
    assert losses["recomputed"] == pytest.approx(losses["tokens"], abs=1e-6)
    assert all(found[-1] < found[0] - 0.1 for found in losses.values())


@pytest.mark.parametrize("name", ["tokens", "half"])
def test_added_tokens_are_learned_and_peft_loads_them(runs, capsys, tmp_path, name):
    from peft import AutoPeftModelForCausalLM

    root, *_ = runs
    facts = ask(capsys, "export", root / name, tmp_path / "adapter")
    assert facts.get("base_settings") == ({"rms_norm_eps": 1e-4} if name == "half" else None)
    ask(capsys, "export", root / name, tmp_path / "merged", "--merge", "--dtype", "float32")
    merged = base_model(tmp_path / "merged")
    old_rows = base_model(root / "base").lm_head.weight
    assert (merged.lm_head.weight[257] - old_rows.mean(0)).abs().max() > 0.01
    if name == "tokens":
        assert torch.equal(merged.lm_head.weight[:257], old_rows)
        tokens = AutoTokenizer.from_pretrained(tmp_path / "adapter")("3+1\n<sum>4", return_tensors="pt").input_ids
        assert 257 in tokens
        adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        torch.testing.assert_close(logits(adapted, tokens), logits(merged, tokens))


def test_the_export_of_a_partly_frozen_model_is_whole(runs, capsys, tmp_path):
    root, *_ = runs
    ask(capsys, "export", root / "frozen", tmp_path / "out", "--dtype", "float16")
    exported, base = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", root / "base"))
    changed = {name for name in base if not torch.equal(exported[name], base[name].half())}
    assert changed == {name for name in base if name.startswith(("model.layers.2.", "model.norm."))}


def test_check_refuses_what_a_launch_would(runs, capsys):
    _, common, _ = runs
    for overrides, words in [
        (["model.freeze=[decoder]"], "'decoder', which matches no parameter"),
        (["model.lora.init_lora_weights=eva"], "init_lora_weights is 'eva'"),
        ([ADDED, "model.lora.trainable_token_indices=[3]"], "would never be learned"),
        ([ADDED, "model.freeze=[embed_tokens]"], "would never learn the added tokens ['<sum>']"),
    ]:
        assert words in ask(capsys, "check", *common, *overrides, code=1)["error"]
    ask(capsys, "check", *common, ADDED, "model.lora.trainable_token_indices=[3, 257]")


def test_a_run_cant_start_from_adapters_under_another_scale(runs, capsys):
    root, common, _ = runs
    start = [*common, ADDED, f"checkpoint.start_from={root}/tokens"]
    for override, words in [
        ("model.lora.lora_alpha=64", "trained with lora_alpha=16, but model.lora gives 64"),
        ("model.lora.use_rslora=true", "trained with use_rslora=False"),
    ]:
        assert words in ask(capsys, "check", *start, override, code=1)["error"]
    ask(capsys, "check", *start, "model.lora.use_rslora=false")


@pytest.fixture
def rescaled_adapter(runs, tmp_path):
    """The folder that the run "adapter" began from, with another lora_alpha. It is put back afterwards."""
    folder = runs[0] / "adapter_files"
    shutil.copytree(folder, tmp_path / "original")
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps({**settings, "lora_alpha": 60}))
    yield folder
    shutil.copytree(tmp_path / "original", folder, dirs_exist_ok=True)


def test_a_resume_refuses_an_adapter_that_was_replaced_in_its_folder(runs, rescaled_adapter, capsys):
    root, common, _ = runs
    resume = [*common, f"output_dir={root}/adapter", "model.lora=null", f"model.adapter={rescaled_adapter}"]
    assert "trained with lora_alpha=6, but model.adapter" in ask(capsys, "check", *resume, code=1)["error"]


def test_an_export_doesnt_need_the_adapter_that_the_run_began_from(runs, capsys, tmp_path, request):
    root, *_ = runs
    ask(capsys, "export", root / "adapter", tmp_path / "before", "--merge")
    expected = logits(base_model(tmp_path / "before"))
    folder = request.getfixturevalue("rescaled_adapter")
    ask(capsys, "export", root / "adapter", tmp_path / "merged", "--merge")
    torch.testing.assert_close(logits(base_model(tmp_path / "merged")), expected)
    shutil.rmtree(folder)
    ask(capsys, "export", root / "adapter", tmp_path / "adapter")
    torch.testing.assert_close(logits(with_adapter(base_model(root / "base"), tmp_path / "adapter")), expected)
