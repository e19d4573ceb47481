"""Runs of 2c519e0 that trained another model than they asked for export as they were trained, and go on rightly.

`run` has adapters and an added token on a multimodal mixture of experts in nf4, whose experts were left whole, and
whose names were those of its text model. `rotary` has a `rope_theta` of 2, which was ignored for the base's 500.
"""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from commands import ask
from harness import launch
from stored_cases import STORED, read_json
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from yaml_runs import run_config

from ds_pipeline_data.migration.run_folder import assumed_launch
from ds_pipeline_data.train.config.schema import Config
from ds_pipeline_data.train.config.settings import settings_of

EXPECTED = read_json(STORED / "experts-2/expected.json")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "experts-2", tmp_path / "stored"))
    return tmp_path / "stored"


def loss_of_step(model, root, step):
    rows = [json.loads(line)["input_ids"] for line in (root / "rows.jsonl").read_text().splitlines()]
    tokens = torch.tensor(rows[2 * step - 2 : 2 * step])
    return model(input_ids=tokens, labels=tokens).loss.item()


def unpacking_as_recorded():
    """Have bitsandbytes unpack 4-bit weights as it does with AVX-512, on which the losses of `run` were recorded.

    That kernel takes each row to begin a block of 64. This model's rows are shorter, so other CPUs give other weights.
    """
    from bitsandbytes.functional import get_4bit_type

    def unpack(packed, scales, block_size, kind, shape, dtype):
        codes = torch.stack([packed.flatten() >> 4, packed.flatten() & 15], dim=1).long()
        values = get_4bit_type(kind, "cpu")[codes].view(-1, shape[-1])
        rows, width = values.shape
        blocks = torch.arange(rows)[:, None] * (width // block_size) + torch.arange(width) // block_size
        return (values * scales[blocks]).view(tuple(shape)).to(dtype)

    return mock.patch.object(torch.ops.bitsandbytes.dequantize_4bit, "default", unpack)


def resume_twice(root, name):
    os.chdir(root)
    with unpacking_as_recorded():
        return [run_config(f"{name}.yaml", name, f"train.steps={steps}") for steps in (3, 4)]


def test_the_multimodal_run_merges_into_its_bases_class_with_its_experts_whole(root, capsys):
    with unpacking_as_recorded():
        ask(capsys, "export", "run", "merged", "--merge")
    model, report = AutoModelForImageTextToText.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    assert loss_of_step(model, root, 3) == pytest.approx(EXPECTED["run"][2], abs=1e-4)


def test_its_experts_are_quantized_from_the_resume_on_which_is_said_once(root):
    first, second = launch(2, resume_twice, root, "run").results[0]
    assert (first.code, second.code) == (0, 0), first.log + second.log
    assert ["not its experts" in outcome.log for outcome in (first, second)] == [True, False]
    assert second.losses == pytest.approx(EXPECTED["run"], abs=0.05)
    assert second.losses[2] != pytest.approx(EXPECTED["run"][2], abs=1e-5)


def test_an_ignored_theta_stays_out_of_the_export_and_holds_from_the_resume_on(root, capsys):
    ask(capsys, "export", "rotary", "merged", "--merge")
    as_trained = AutoModelForCausalLM.from_pretrained("merged")
    assert loss_of_step(as_trained, root, 3) == pytest.approx(EXPECTED["rotary"][2], abs=1e-5)
    as_asked = AutoModelForCausalLM.from_pretrained(
        "merged", rope_parameters={"rope_type": "default", "rope_theta": 2.0}
    )
    first, second = launch(1, resume_twice, root, "rotary").results[0]
    assert first.losses[2] == pytest.approx(loss_of_step(as_asked, root, 3), abs=1e-5)
    assert ["rope_theta was unset, and is now 2.0" in outcome.log for outcome in (first, second)] == [True, False]
    ask(capsys, "export", "rotary", "later", "--merge")
    assert AutoModelForCausalLM.from_pretrained("later").config.rope_parameters["rope_theta"] == 2.0


def test_a_scaling_without_a_theta_is_recorded_with_the_default_that_it_had():
    settings = settings_of(Config())
    settings["model"] |= {"name": "base", "config": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}
    assert assumed_launch(settings)["settings"]["model"]["config"] == {
        **settings["model"]["config"],
        "rope_theta": None,
    }
