"""DPO with either kind of reference, and samples, against transformers."""

import devices
import pytest
from harness import launch
from peft_oracle import base_model
from toy_pairs import DPO, LORA, WHOLE, answer_log_probs, pairs, settings_in
from transformers import AutoTokenizer
from yaml_runs import run_config

from ds_pipeline_data.cli.export import export

pytestmark = [pytest.mark.accelerator, devices.needs_packages("peft")]


@pytest.mark.parametrize("trained", [WHOLE, LORA])
def test_dpos_margin_and_its_sample_are_those_of_the_export(tmp_path, trained):
    settings = [
        *settings_in(tmp_path, f"data.cache_dir={tmp_path / 'cache'}"),
        trained,
        f"model.stages={devices.STAGES}",
    ]
    settings += ["train={steps: 3, lr: 0.01}", "eval.generate={prompts: [Hi], max_new_tokens: 1}"]
    outcome = launch(devices.WORLD, run_config, DPO, tmp_path / "run", *settings).results[0]
    assert outcome.code == 0, outcome.log
    export(str(tmp_path / "run"), str(tmp_path / "export"), None, merge=trained == LORA)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    policy, reference = base_model(tmp_path / "export"), base_model(tmp_path / "base")
    ratios = answer_log_probs(policy, tokenizer, pairs(7, 100)) - answer_log_probs(reference, tokenizer, pairs(7, 100))
    last = outcome.metrics[-1]
    assert last["eval"]["held_out"]["margin"] == pytest.approx(
        0.1 * (ratios[:, 0] - ratios[:, 1]).mean().item(), abs=1e-3
    )
    likeliest = policy(**tokenizer("Hi", return_tensors="pt")).logits[0, -1].argmax().item()
    assert last["generated"][0]["token_ids"] == [likeliest]
