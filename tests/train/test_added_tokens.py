"""A base model that learns new tokens, a template and where to stop, against transformers in one plain process."""

import json
from types import SimpleNamespace

import manual
import pytest
import torch
import yaml
from commands import ask
from harness import launch
from safetensors.torch import load_file
from toy_corpora import write_lines
from toy_models import config_of, saved_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.export.generation import write_generation_settings
from ds_pipeline_data.models.weights.filling import pretrained_weights
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.job.job import Job
from ds_pipeline_data.train.run.folder import RunFolder

# Tied; and untied, with a bias in its head.
FAMILIES = ["llama", "phi"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a{% endif %}"
)
EXCHANGES = [("1", "yes!"), ("2", "no")]
STEPS = 24
LEARNING_RATE = 0.01
# transformers refuses to save this, for the temperature without `do_sample`.
BASE_GENERATION = {"eos_token_id": 256, "temperature": 0.6, "max_new_tokens": 9, "_from_model_config": True}


def write_inputs(folder, family):
    saved_model(family, folder / "base")
    load_tokenizer("bytes").save_pretrained(folder / "base")
    (folder / "base/generation_config.json").write_text(json.dumps(BASE_GENERATION))
    (folder / "chat.jinja").write_text(TEMPLATE)
    chats = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in EXCHANGES
    ]
    data = {
        "sources": {"chats": {"path": str(write_lines(folder / "chats.jsonl", chats)), "packing": "none"}},
        "chat_template": str(folder / "chat.jinja"),
        "added_tokens": ["yes"],
        "added_special_tokens": ["<turn>", "<eot>"],
        # For the other, only the template shows where to stop.
        "end_token": "<eot>" if family == "phi" else None,
        "sequence_length": 16,
        "cache_dir": str(folder / "cache"),
    }
    config = {
        "output_dir": str(folder / "run"),
        "model": {"name": str(folder / "base"), "stages": 2},
        "data": data,
        # Each step has all rows, so that their order doesn't matter.
        "train": {"steps": STEPS, "global_batch_size": len(EXCHANGES), "lr": LEARNING_RATE},
        "deepspeed": {"gradient_clipping": 0},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def train_and_move(folder):
    from ds_pipeline_data.train.main import main

    # One begins on 2 stages and goes on with 2 replicas, and the other the other way round.
    for family, layouts in zip(FAMILIES, [(2, 1), (1, 2)], strict=True):
        for stages, steps in zip(layouts, (3, STEPS), strict=True):
            assert main([str(folder / family / "run.yaml"), f"model.stages={stages}", f"train.steps={steps}"]) == 0
    (example,) = manual.examples("models.md", "Added tokens")
    exec(example, scope := {"base": str(folder / "llama/base")})
    weight = scope["module"].tied_modules["embedding"].held[0].weight
    stored = load_file(folder / "llama/base/model.safetensors")["model.embed_tokens.weight"]
    torch.testing.assert_close(weight.data, torch.cat([stored, stored.mean(0, keepdim=True)]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("added")
    for family in FAMILIES:
        write_inputs(folder / family, family)
    job = launch(2, train_and_move, folder)
    assert job.log.count("chats is taken as conversations ('messages'): 18 tokens in 2 rows") == 4
    return folder


def train_plainly(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["yes"])
    tokenizer.add_tokens(["<turn>", "<eot>"], special_tokens=True)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer))
    # Its new rows are the mean and a trace of noise, which Adam would blow up where a gradient is near zero.
    for weight in (model.get_input_embeddings().weight.data, model.lm_head.weight.data):
        torch.testing.assert_close(weight[257:], weight[:257].mean(0).expand(3, -1), atol=2e-5, rtol=0)
        weight[257:] = weight[:257].mean(0)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0)
    losses = []
    for _ in range(STEPS):
        total = count = 0
        for question, answer in EXCHANGES:
            prompt = tokenizer(f"<turn>u{question}<eot><turn>a").input_ids
            reply = tokenizer(f"{answer}<eot>").input_ids
            labels = torch.tensor([[-100] * len(prompt) + reply])
            total += model(torch.tensor([prompt + reply]), labels=labels).loss * len(reply)
            count += len(reply)
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
        losses.append(total.item() / count)
    return SimpleNamespace(model=model, tokenizer=tokenizer, losses=losses)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_run_equals_transformers_and_its_export_stops_where_it_was_taught(folder, family, capsys):
    folder = folder / family
    expected = train_plainly(folder / "base")
    assert [line["loss"] for line in RunFolder(folder / "run").metrics()] == pytest.approx(expected.losses, abs=1e-4)

    # The export has the template that was trained with, and needs no data.
    (folder / "chat.jinja").rename(folder / "moved.jinja")
    (folder / "chats.jsonl").rename(folder / "moved.jsonl")
    ask(capsys, "export", folder / "run", folder / "out")
    model = AutoModelForCausalLM.from_pretrained(folder / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder / "out")
    assert (tokenizer.get_vocab(), tokenizer.chat_template) == (expected.tokenizer.get_vocab(), TEMPLATE)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family == "llama")
    torch.testing.assert_close(model.lm_head.state_dict(), expected.model.lm_head.state_dict(), atol=5e-3, rtol=0)
    assert tokenizer.eos_token_id == (259 if family == "phi" else 256)
    generation = json.loads((folder / "out/generation_config.json").read_text())
    assert generation == {"eos_token_id": [256, 259], "temperature": 0.6, "max_new_tokens": 9}
    for question, answer in EXCHANGES:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**prompt)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(reply) == f"{answer}<eot>"


def test_a_resume_with_other_tokens_is_refused(folder, capsys):
    swapped = "data.added_special_tokens=[<eot>, <turn>]"
    error = ask(capsys, "check", folder / "llama/run.yaml", swapped, code=1)["error"]
    assert "was trained with ['<turn>', '<eot>']. Put those back" in error


@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma3_text", "opt"])
def test_new_rows_start_as_transformers_starts_them(family, tmp_path):
    whole = saved_model(family, tmp_path)
    split = split_model(model_config(str(tmp_path), {"vocab_size": 264}))
    with pytest.raises(dpd.DataError, match="pass resize_embeddings=True"):
        pretrained_weights(split.skeleton, str(tmp_path), torch.float32)
    fill = pretrained_weights(split.skeleton, str(tmp_path), torch.float32, resize_embeddings=True)
    whole.resize_token_embeddings(264)
    tokens = torch.arange(250, 264)[None]
    torch.testing.assert_close(split.logits(fill, tokens), whole(tokens).logits, atol=2e-3, rtol=0)


def test_spare_rows_are_used_before_the_model_grows_and_a_wrong_tokenizer_is_still_refused(tmp_path):
    path = write_inputs(tmp_path, "llama")

    def vocabulary(stored_rows, *overrides):
        config_of("llama", vocab_size=stored_rows).save_pretrained(tmp_path / "base")
        return Job(load_config(path, overrides)).model_config.vocab_size

    assert [vocabulary(rows) for rows in (257, 259, 260, 320)] == [260, 260, 260, 320]
    assert vocabulary(257, "model.config.vocab_size=320") == 320
    with pytest.raises(dpd.DataError, match=r"vocab_size is 258.*needs 260"):
        vocabulary(257, "model.config.vocab_size=258")
    with pytest.raises(dpd.DataError, match=r"has 260 tokens, and the model only 200.*vocab_size=260"):
        vocabulary(200)
    assert vocabulary(200, "model.config.vocab_size=260") == 260


@pytest.mark.parametrize(
    ("base", "taught", "expected"),
    [
        ({"eos_token_id": 0, "top_k": 5}, [0, 2], {"eos_token_id": [0, 2], "top_k": 5}),
        ({"eos_token_id": [7, 2]}, [2], {"eos_token_id": [7, 2]}),
        ({"top_k": 5}, [2], {"eos_token_id": [1, 2], "top_k": 5}),
        (None, [1], {"eos_token_id": 1}),
    ],
)
def test_an_export_stops_where_its_base_did_and_where_it_was_taught(tmp_path, base, taught, expected):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1, "_from_model_config": true}')
    write_generation_settings(tmp_path, base, taught)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == expected
