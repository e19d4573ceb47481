"""`export` goes by all that a checkpoint holds, and by the settings that it was saved under."""

import dataclasses
import json
import math

import pytest
import torch
from commands import ask
from harness import launch
from manifests import as_released
from safetensors.torch import load_file
from toy_corpora import write_lines
from transformers import AutoConfig, AutoTokenizer
from yaml_runs import run_here

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.named_weights import export_named_weights

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
# What two launches of one run differ in.
LAUNCHES = {1: ("<a>", 100.0, 0.0), 2: ("<b>", 5000.0, 0.25)}


def launch_twice(root):
    for step, (end, theta, dropout) in LAUNCHES.items():
        (root / "chat.jinja").write_text(TEMPLATE.replace("END", end))
        outcome = run_here(
            root / "run",
            f"train.steps={step}",
            f"data.sources.docs={{path: {root / 'chats.jsonl'}, messages: messages}}",
            f"data.cache_dir={root / 'cache'}",
            "data.sequence_length=32",
            "data.added_special_tokens=[<a>, <b>]",
            f"data.chat_template={root / 'chat.jinja'}",
            f"data.end_token={end}",
            "model.stages=1",
            f"model.config.rope_parameters={{rope_type: default, rope_theta: {theta}}}",
            f"model.config.attention_dropout={dropout}",
            "checkpoint={keep: null, on_mismatch: restart}",
        )
        assert outcome.code == 0, outcome.log
    (root / "chat.jinja").unlink()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("changed")
    chats = [[{"role": "user", "content": str(n)}, {"role": "assistant", "content": str(n + 1)}] for n in range(20)]
    write_lines(root / "chats.jsonl", [{"messages": messages} for messages in chats])
    launch(1, launch_twice, root)
    return root / "run"


@pytest.mark.parametrize(("step", "stop_tokens"), [(1, [257]), (2, [258, 257])])
def test_an_export_has_the_settings_of_its_checkpoint_and_not_of_the_last_launch(
    run, capsys, tmp_path, step, stop_tokens
):
    end, theta, dropout = LAUNCHES[step]
    ask(capsys, "export", run, tmp_path, "--tag", f"global_step{step}")
    config = AutoConfig.from_pretrained(tmp_path)
    assert (config.rope_parameters["rope_theta"], config.attention_dropout) == (theta, dropout)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.eos_token, tokenizer.chat_template) == (end, TEMPLATE.replace("END", end))
    stops = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert (stops if isinstance(stops, list) else [stops]) == stop_tokens


def save_own_model(folder):
    """With a mask: healthy; then with NaN in a running mean; then with NaN in a frozen weight."""
    import deepspeed

    linear, norm = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)
    linear.register_buffer("mask", torch.tensor([0, -math.inf]))
    linear.bias.requires_grad_(False)
    module = deepspeed.PipelineModule([linear, norm], num_stages=1, loss_fn=torch.nn.MSELoss())
    optimizer = torch.optim.SGD([linear.weight], lr=0.1)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config={"train_batch_size": 2})[0]
    with dpd.wrap(torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4, 2)), engine) as data:
        data.save_checkpoint(folder, tag="healthy")
        for tag, tensor in [("running_mean", norm.running_mean), ("bias", linear.bias)]:
            tensor.data[0] = math.nan
            data.save_checkpoint(folder, tag=tag)
            tensor.data[0] = 0


@pytest.fixture(scope="module")
def own_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    launch(1, save_own_model, folder)
    return {checkpoint.tag: checkpoint for checkpoint in dpd.list_checkpoints(folder)}


@pytest.mark.parametrize("tag", ["running_mean", "bias"])
def test_nan_in_a_buffer_or_a_frozen_weight_isnt_exported(own_checkpoints, tmp_path, tag):
    saved = own_checkpoints[tag]
    flagged = dataclasses.replace(saved, manifest={**saved.manifest, "finite": False})
    for checkpoint in (as_released(saved), flagged):
        with pytest.raises(dpd.DataError, match=rf"aren't finite, in \d.{tag}"):
            export_named_weights(checkpoint, str(tmp_path), None)


def test_a_mask_is_exported_in_any_dtype(own_checkpoints, tmp_path):
    healthy = own_checkpoints["healthy"]
    for name, checkpoint in {"new": healthy, "released": as_released(healthy)}.items():
        export_named_weights(checkpoint, str(tmp_path / name), torch.float16)
        assert load_file(tmp_path / name / "model.safetensors")["0.mask"].tolist() == [0, -math.inf]
