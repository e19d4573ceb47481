"""Objectives as users write them, on the real engine."""

import os

import pytest
import torch
from commands import ask
from harness import launch
from manual import examples
from peft_oracle import base_model
from torch.nn import functional
from toy_corpora import sums, write_lines
from toy_pairs import DPO, SHORT, WHOLE, save_base, settings_in
from transformers import AutoTokenizer
from yaml_runs import Runs, by_name, run_config


@pytest.fixture(scope="module")
def run(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("own_objectives")
    return Runs(root, [*settings_in(root, cache), SHORT])


WRONG = {
    "Mean": "isn't a sum over the rows",
    "SharingLoss": "its loss failed: it communicates with other ranks, in c10d.allreduce_",
    "SharingTerms": "its loss_terms failed: it communicates with other ranks",
}


def wrong_objectives(run):
    return {name: run(name, DPO, f"objective.type=user_objectives:{name}") for name in WRONG}


def test_a_launch_refuses_a_mean_and_an_objective_that_would_wait_for_other_ranks_on_every_rank(run):
    for name, outcomes in by_name(launch(2, wrong_objectives, run)).items():
        assert [(one.code, one.steps, WRONG[name] in one.log) for one in outcomes] == [(1, [], True)] * 2, outcomes


def unusual_objectives(run):
    noisy = [DPO, "objective.type=user_objectives:Noisy", "train.steps=4"]
    whole = run("noisy", *noisy)
    run("noisy_resumed", *noisy, "train.steps=2")
    found = {"noisy": whole, "resumed": run("noisy_resumed", *noisy)}
    weighted = ["data.sources.pairs.path=ROOT/weighted.jsonl", "data.sources.pairs.packing=none", "eval=null"]
    weighted += ["data.shuffle=false", "data.regroup=false", "train.micro_batch_size=1"]
    for name in ("Weighted", "Guarded", "GuardedAfterwards"):
        found[name] = run(name, DPO, *weighted, f"objective.type=user_objectives:{name}")
    split_backward = [WHOLE, "train.steps=3", "train.pipeline_schedule=zero_bubble", "eval=null"]
    split_backward += ["model.name=ROOT/capped"]
    for name in ("Focal", "FocalFromLogits", "FocalCompiled"):
        found[name] = run(name, DPO, *split_backward, f"objective.type=user_objectives:{name}")
    for name in ("dpo", "user_objectives:AsDataclass"):
        found[name] = run(f"as_{name.rpartition(':')[2]}", DPO, f"objective.type={name}", "train.steps=3", "eval=null")
    singles = ["data.sources.pairs={path: null, factory: 'user_objectives:single_pairs'}"]
    singles += ["data.sharded=false", "train.micro_batch_size=2", "data.regroup=false"]
    found["singles"] = run("singles", DPO, "objective.type=user_objectives:SimPO", *singles)
    found["Overflowing"] = run("overflowing", DPO, "objective.type=user_objectives:Overflowing", "eval=null")
    for steps in (2, 4):
        found["OfStep"] = run(
            "step", DPO, "objective.type=user_objectives:OfStep", "eval.every=2", f"train.steps={steps}"
        )
    return found


@pytest.fixture(scope="module")
def unusual(run):
    records = [{"text": "abc" * (1 + number % 3), "weight": number % 2 / 64} for number in range(40)]
    write_lines(run.root / "weighted.jsonl", records)
    # Its logits are capped by the model's own forward, which must not count as a tensor that the function captured.
    save_base(run.root / "capped", "gemma3_text")
    return launch(2, unusual_objectives, run).results[0]


def test_a_loss_that_draws_from_any_global_generator_repeats_and_resumes_exactly(unusual):
    assert unusual["resumed"].steps == [1, 2, 3, 4]
    assert unusual["resumed"].losses == unusual["noisy"].losses


@pytest.mark.parametrize("name", ["Guarded", "GuardedAfterwards"])
def test_a_constant_zero_trains_like_a_computed_one_also_in_the_first_micro_batch(unusual, name):
    assert unusual[name].code == 0, unusual[name].log
    assert len(unusual[name].losses) > 1
    assert unusual[name].losses == unusual["Weighted"].losses


def test_a_fields_gradient_reaches_the_model_with_the_backward_pass_in_two_halves(unusual):
    found, expected = (
        [value for line in unusual[name].metrics for value in (line["loss"], line["grad_norm"])]
        for name in ("Focal", "FocalFromLogits")
    )
    assert len(found) == 6
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_compiled_function_is_still_compiled_after_its_trial(unusual):
    assert unusual["FocalCompiled"].losses == pytest.approx(unusual["Focal"].losses, rel=1e-5)
    assert unusual["FocalCompiled"].metrics[0]["graphs"] >= 1


def test_a_dataclass_can_subclass_dpo_and_report_numpys_numbers(unusual):
    assert unusual["user_objectives:AsDataclass"].losses == unusual["dpo"].losses
    assert [line["half"] for line in unusual["user_objectives:AsDataclass"].metrics] == [0.5] * 3


def test_a_loss_that_overflows_on_the_real_model_too_ends_the_run_with_nothing_saved(unusual):
    outcome = unusual["Overflowing"]
    assert (outcome.code != 0, outcome.saved_steps) == (True, [])
    assert "the loss is inf" in outcome.log


def test_single_samples_taken_for_micro_batches_arent_blamed_on_the_objective(unusual):
    assert unusual["singles"].code == 1
    assert "If your source gives single samples, set data.item=sample" in unusual["singles"].log


def test_an_objective_gets_the_steps_number_in_training_and_evaluation_across_a_resume(unusual):
    lines = unusual["OfStep"].metrics
    assert [line["seen_step"] for line in lines if "loss" in line] == [1, 2, 3, 4]
    assert [line["eval"]["held_out"]["seen_step"] for line in lines if "eval" in line] == [2, 4]


def test_an_objectives_own_terms_arent_called_tokens(unusual):
    first = unusual["Weighted"].metrics[0]
    assert 0 < first["terms"] < 1
    assert not {"tokens", "total_tokens", "tokens_per_second"} & set(first)


def distilling(folder, cache):
    os.chdir(folder)
    plain = ["data.shuffle=false", "data.sources.taught.packing=none", "data.regroup=true"]
    plain.append("deepspeed.gradient_clipping=1.0")
    return [
        run_config("distill.yaml", folder / name, cache, *more) for name, more in (("packed", []), ("plain", plain))
    ]


def test_the_guides_distillation_trains_as_plain_torch_does(tmp_path, cache, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    objective, storing = examples("objectives.md", "Write your own")
    assert len((objective + storing).splitlines()) < 60
    (tmp_path / "distill.py").write_text(objective)
    (tmp_path / "distill.yaml").write_text(*examples("objectives.md", "Write your own", "yaml"))
    student = base_model(save_base(tmp_path / "student"))
    teacher = base_model(save_base(tmp_path / "teacher", "qwen3"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "student")
    texts = [pair["answer"] for pair in sums(32)]
    exec(storing, {"texts": texts, "tokenizer": tokenizer, "teacher": teacher})
    assert ask(capsys, "check", "distill.yaml", cache, "--steps", 1)["objective"]["metrics"] == ["kl"]
    packed, plain = launch(2, distilling, tmp_path, cache).results[0]

    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0)
    for step, line in enumerate(plain.metrics):
        rows = [torch.tensor(tokenizer(text).input_ids) for text in texts[4 * step : 4 * step + 4]]
        ours, theirs = (torch.cat([model(row[None]).logits[0, :-1] for row in rows]) for model in (student, teacher))
        top = theirs.detach().topk(8)
        divergence = functional.kl_div(
            ours.log_softmax(-1).gather(-1, top.indices), top.values.softmax(-1), reduction="batchmean"
        )
        loss = 0.9 * divergence + 0.1 * functional.cross_entropy(ours, torch.cat([row[1:] for row in rows]))
        assert (line["loss"], line["kl"]) == pytest.approx((loss.item(), divergence.item()), abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert packed.steps == plain.steps == list(range(1, 9))
    assert packed.metrics[-1]["kl"] < packed.metrics[0]["kl"]
