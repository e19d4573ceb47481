"""Objectives on the real engine, with resumes, mixtures, adapters, samples, early stopping and exports."""

import json
import math
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from commands import ask
from harness import launch
from peft_oracle import base_model, with_adapter
from torch.nn import functional
from toy_corpora import sums, write_lines
from toy_families import save_family
from toy_pairs import DPO, LORA, REWARD, SHORT, WHOLE, answer_log_probs, as_conversations, pairs, settings_in
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from yaml_runs import Runs

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.train.run.folder import RunFolder
from ds_pipeline_data.train.run.reference_files import ReferenceFile

HALFWAY = "train.steps=3"
MIXED = "data.sources.chats={path: ROOT/chats.jsonl, weight: 0.5}"
STREAMED = "data.sources.pairs.streaming=true"
PROMPTS = ["3 and 3?", "A much longer prompt, of 40 and 5??", [{"role": "user", "content": "Hi"}]]
GENERATE = f"eval.generate={json.dumps({'prompts': PROMPTS, 'max_new_tokens': 12})}"
DROPOUT = ["model.lora.lora_dropout=0.2", "model.config.attention_dropout=0.1"]
HALF = ["deepspeed.bf16.enabled=true", "deepspeed.zero_optimization.stage=1"]
RATED = [
    "objective.type=user_objectives:Rating",
    "data.sources.pairs.path=ROOT/rated.jsonl",
    "eval.sets.held_out.path=ROOT/rated.jsonl",
]
# Each is run whole, and in two halves: once on the same layout, and once with the second half on another.
RESUMED = {
    "dpo": (DPO, WHOLE, MIXED),
    "dpo_lora": (DPO, LORA, MIXED, STREAMED, "model.activation_checkpointing=true"),
    "reward": (REWARD, MIXED),
    "reward_qlora": (REWARD, LORA, "model.quantize=nf4"),
    "rating": (REWARD, *RATED),
}
SINGLE = {
    "samples": (DPO, LORA, *DROPOUT, "eval.every=2", "train.lr=0.03", GENERATE),
    "no_samples": (DPO, LORA, *DROPOUT, "eval.every=2", "train.lr=0.03"),
    "dpo_qlora": (DPO, LORA, "model.quantize=nf4", "train.pipeline_schedule=zero_bubble", *HALF),
    "dpo_int8": (DPO, LORA, "model.quantize=int8"),
    "reward_lora": (REWARD, LORA),
    "tokens": (DPO, LORA, "data.added_tokens=[That]", "train.lr=0.01"),
    "carried": (DPO, LORA, "model.name=ROOT/gemma3n_text"),
    "experts": (DPO, LORA, "model.name=ROOT/qwen3_moe", "model.lora.target_parameters=[experts.down_proj]"),
    # Each answer is then scored at its end token, and no longer at the one before.
    "own_pad_token": (REWARD, "model.config.pad_token_id=0"),
    "multimodal_reward": (REWARD, "model.name=ROOT/gemma3"),
    "experts_reward": (REWARD, "model.name=ROOT/qwen3_moe"),
    "factory": (
        *(DPO, LORA, "data.regroup=false"),
        "data.sources.pairs={path: null, factory: 'user_objectives:pair_rows', arguments: {count: 4}}",
    ),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("objectives")
    write_lines(root / "chats.jsonl", as_conversations(pairs(10, start=50)[::2]))
    write_lines(
        root / "rated.jsonl", [{"text": pair["answer"], "rating": len(pair["answer"]) / 20} for pair in sums(9)]
    )
    for family in ("gemma3", "gemma3n_text", "qwen3_moe"):
        save_family(family, root / family)
        load_tokenizer("bytes").save_pretrained(root / family)
    return Runs(root, [*settings_in(root, cache), SHORT])


def train_all(run):
    outcomes = {name: run(name, *settings) for name, settings in {**RESUMED, **SINGLE}.items()}
    for name, settings in RESUMED.items():
        run(f"{name}_resumed", *settings, HALFWAY)
        run.on_rank_zero(lambda name=name: shutil.copytree(run.root / f"{name}_resumed", run.root / f"{name}_moved"))
        outcomes[f"{name}_resumed"] = run(f"{name}_resumed", *settings)
        outcomes[f"{name}_moved"] = run(f"{name}_moved", *settings, "model.stages=1")
    return outcomes


@pytest.fixture(scope="module")
def outcomes(run):
    found = launch(2, train_all, run, timeout=600).results[0]
    assert {name: outcome.log for name, outcome in found.items() if outcome.code} == {}
    return found


def last_evaluation(outcome):
    return outcome.metrics[-1]["eval"]["held_out"]


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_is_exact_and_on_another_layout_the_same_within_rounding(outcomes, name):
    whole, resumed, moved = (outcomes[name + ending] for ending in ("", "_resumed", "_moved"))
    assert whole.steps == list(range(1, 7))
    assert (resumed.losses, last_evaluation(resumed)) == (whole.losses, last_evaluation(whole))
    assert moved.losses == pytest.approx(whole.losses, abs=1e-5)
    assert last_evaluation(moved) == pytest.approx(last_evaluation(whole), abs=1e-4)
    assert last_evaluation(whole)["loss"] < whole.metrics[0]["eval_at_start"]["held_out"]["loss"]
    assert "The reference model scores" not in resumed.log + moved.log


def test_a_mixture_counts_each_sources_pairs(outcomes):
    counts = [{name: source["pairs"] for name, source in line["sources"].items()} for line in outcomes["dpo"].metrics]
    assert [sum(step.get(name, 0) for step in counts) for name in ("pairs", "chats")] == [16, 8]
    assert not {"tokens", "total_tokens"} & set(outcomes["dpo"].metrics[0])


def assert_has_rewards(evaluation, rewards):
    margins = rewards[:, 0] - rewards[:, 1]
    expected = {
        "loss": -functional.logsigmoid(margins).mean(),
        "accuracy": (margins > 0).float().mean(),
        "margin": margins.mean(),
        "chosen_reward": rewards[:, 0].mean(),
        "rejected_reward": rewards[:, 1].mean(),
    }
    assert abs(expected["margin"]) > 0.01
    expected = {name: value.item() for name, value in expected.items()}
    assert evaluation == pytest.approx({**expected, "perplexity": None, "samples": len(rewards)}, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "base"), [("dpo", "base"), ("samples", "base"), ("carried", "gemma3n_text"), ("experts", "qwen3_moe")]
)
def test_dpos_export_has_the_rewards_that_the_run_reports_against_its_base(run, outcomes, capsys, tmp_path, name, base):
    ask(capsys, "export", run.root / name, tmp_path)
    model = base_model(tmp_path) if name == "dpo" else with_adapter(base_model(run.root / base), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    policy, reference = (
        answer_log_probs(one, tokenizer, pairs(7, 100)) for one in (model, base_model(run.root / base))
    )
    assert_has_rewards(last_evaluation(outcomes[name]), 0.1 * (policy - reference))


def test_the_routers_loss_is_added_to_dpos(outcomes):
    first = outcomes["experts"].metrics[0]
    assert first["aux_loss"] > 0.1
    assert first["loss"] == pytest.approx(math.log(2) + first["aux_loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["dpo_qlora", "dpo_int8", "tokens", "factory"])
def test_dpo_begins_at_its_reference_and_learns(run, outcomes, name):
    losses = outcomes[name].losses
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[-1] < 0.68
    assert (run.root / name / "reference").exists() == (name == "tokens")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reward", []),
        ("experts_reward", []),
        ("multimodal_reward", []),
        ("own_pad_token", []),
        ("reward_lora", []),
        ("reward_lora", ["--merge"]),
        ("reward_qlora", ["--merge"]),
    ],
)
def test_a_reward_models_export_gives_its_scores_in_a_padded_batch(run, outcomes, capsys, tmp_path, name, options):
    from peft import AutoPeftModelForSequenceClassification

    ask(capsys, "export", run.root / name, tmp_path, *options)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    if (tmp_path / "adapter_config.json").exists():
        model = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1, pad_token_id=256)
    else:
        model, report = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
    assert not (tmp_path / "generation_config.json").exists()
    texts = [record["prompt"] + record[answer] for record in pairs(7, 100) for answer in ("chosen", "rejected")]
    if name == "own_pad_token":
        texts = [text + tokenizer.eos_token for text in texts]
        tokenizer.pad_token_id = 0
    with torch.no_grad():
        scores = model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
    assert_has_rewards(last_evaluation(outcomes[name]), scores)


def test_samples_are_transformers_greedy_ones_and_leave_training_as_it_was(run, outcomes, capsys, tmp_path):
    with_samples, without = outcomes["samples"], outcomes["no_samples"]
    assert (with_samples.losses, last_evaluation(with_samples)) == (without.losses, last_evaluation(without))
    assert [line["step"] for line in with_samples.metrics if "generated" in line] == [2, 4, 6]
    ask(capsys, "export", run.root / "samples", tmp_path, "--merge")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    at_start, at_end = with_samples.metrics[0]["generated_at_start"], with_samples.metrics[-1]["generated"]
    assert at_start != at_end
    for folder, answers in ((run.root / "base", at_start), (tmp_path, at_end)):
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            text = prompt
            if isinstance(prompt, list):
                text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            ids = tokenizer(text, return_tensors="pt").input_ids
            stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
            expected = base_model(folder).generate(ids, do_sample=False, max_new_tokens=12, eos_token_id=stops)
            assert (answer["prompt"], answer["token_ids"]) == (prompt, expected[0, ids.shape[1] :].tolist())
            assert repr(answer["text"]) in with_samples.log


def test_show_gives_both_answers_of_the_pairs_that_a_step_trained_on(run, outcomes, capsys):
    found = ask(capsys, "show", run.root / "dpo_moved", "--step", 5)
    assert found["verified"]
    shown = [row for row in found["rows"] if row["source"] == "pairs"]
    assert len(shown) > 1
    for row in shown:
        record = pairs(40)[row["row"]]
        for answer in ("chosen", "rejected"):
            assert row[answer]["text"] == record["prompt"] + row[answer]["trained_on"]
            assert row[answer]["trained_on"] == f"{record[answer]}<|end|>"


# The stored reference

LONG = [WHOLE, "eval.max_samples=3", "train.global_batch_size=2", "data.sources.pairs.path=ROOT/many.jsonl"]


def killed_while_scoring(run):
    write = ReferenceFile.write

    def write_and_die(file, entries):
        write(file, entries)
        if len(entries) > 32:
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(ReferenceFile, "write", write_and_die):
        run("killed", DPO, *LONG)


def after_the_kill(run):
    root = run.root
    found = {"unkilled": run("unkilled", DPO, *LONG), "killed": run("killed", DPO, *LONG, "model.stages=1")}

    def damage(name):
        for path in (root / name / "reference").iterdir():
            path.write_bytes(path.read_bytes()[:-1] + b"\0")

    run("damaged", DPO, *LONG, HALFWAY)
    run.on_rank_zero(lambda: damage("damaged"))
    found["damaged"] = run("damaged", DPO, *LONG)

    # Scores that an earlier launch left, of another model, before it had a checkpoint.
    run.on_rank_zero(lambda: shutil.copytree(root / "unkilled/reference", root / "other/reference"))
    run.on_rank_zero(lambda: shutil.copytree(root / "unkilled/reference", root / "half/reference"))
    found["half"] = run("half", DPO, *LONG, *HALF, "train.steps=1")
    found["other"] = run("other", DPO, *LONG, "model.config.rms_norm_eps=0.5", "train.steps=1")

    # The other run has trained, so the base would be the wrong reference; with adapters, the model without them too.
    started = [LORA, "checkpoint.start_from=ROOT/first"]
    new_set = "eval.sets.new.path=ROOT/many.jsonl"
    run("first", DPO, LORA, "train.lr=0.03", HALFWAY)
    found["started"] = run("started", DPO, *started)
    run("started_twice", DPO, *started, "train.steps=2")
    run("started_twice", DPO, LORA, "train.steps=4")
    run.on_rank_zero(lambda: (root / "first").rename(root / "away"))
    found["start_is_gone"] = run("started_twice", DPO, LORA, new_set)
    run.on_rank_zero(lambda: (root / "away").rename(root / "first"))
    found["with_the_set"] = run("with_the_set", DPO, *started, new_set)
    run("first", DPO, LORA, "train.lr=0.03")
    found["start_put_back"] = run("started_twice", DPO, LORA, new_set)
    found["other_objective"] = run("started", REWARD, *started, "train.steps=7")
    found["other_head"] = run("other_head", REWARD, *started)
    return found


@pytest.fixture(scope="module")
def references(run):
    write_lines(run.root / "many.jsonl", pairs(80))
    assert launch(2, killed_while_scoring, run, may_fail=True).exit_codes[0] == -signal.SIGKILL
    return launch(2, after_the_kill, run, timeout=400).results[0]


def test_the_references_scores_survive_a_kill_and_are_computed_again_after_damage(references):
    expected = references["unkilled"].losses
    assert "80 pairs of pairs, of which 64 are stored already" in references["killed"].log
    assert references["killed"].losses == pytest.approx(expected, abs=1e-5)
    assert last_evaluation(references["killed"])["loss"] < 0.69
    assert "is damaged" in references["damaged"].log
    assert references["damaged"].losses == expected


def test_the_reference_is_the_model_that_the_run_began_with_or_the_run_is_refused(references):
    for name in ("other", "started"):
        assert references[name].losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert "The reference model scores the 80 pairs of pairs." in references["half"].log
    refused = references["start_is_gone"]
    assert (refused.code, refused.steps) == (1, [1, 2, 3, 4])
    assert "lacks the reference's scores for the evaluation set new" in refused.log
    assert references["start_put_back"].losses == references["started"].losses
    assert references["start_put_back"].metrics[-1]["eval"] == references["with_the_set"].metrics[-1]["eval"]


def test_a_run_cant_go_on_or_start_with_another_head(references):
    assert "objective.type is 'reward', but the run was trained with 'dpo'" in references["other_objective"].log
    assert "one is a reward model and the other isn't" in references["other_head"].log


def stopping_while_scoring(run):
    """Each launch gets through 32 of the 112 pairs. Only the last rank gets the signal."""
    settings = [DPO, *LONG, "data.sources.pairs.path=ROOT/more.jsonl", "--detailed-exit-codes"]
    stop_file = run.root / "stopped/STOP"
    read = ReferenceFile.read
    found = [run("stopped", *settings, "stop.after_minutes=1e-9")]
    with mock.patch.object(ReferenceFile, "read", lambda file: (stop_file.touch(), read(file))[1]):
        found.append(run("stopped", *settings))
    evaluate = dpd.evaluate

    def signal_and_evaluate(*arguments, **options):
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments, **options)

    with mock.patch.object(dpd, "evaluate", signal_and_evaluate):
        found.append(run("stopped", *settings, "model.stages=1"))
    why = RunFolder(run.root / "stopped").why_no_run()
    dist.barrier()
    return why, *found, run("stopped", *settings), run("unstopped", *settings)


def test_the_time_limit_the_stop_file_and_a_signal_stop_the_reference_and_it_goes_on(run):
    write_lines(run.root / "more.jsonl", pairs(112))
    why, *stopped, finished, unstopped = launch(2, stopping_while_scoring, run).results[0]
    assert "only got as far as scoring pairs" in why
    assert [(one.code, one.steps) for one in stopped] == [(82, []), (80, []), (81, [])]
    for outcome, scored in zip(stopped, (32, 64, 96), strict=True):
        assert f"Stopping after {scored} of those pairs" in outcome.log
    assert "of which 96 are stored already" in finished.log
    assert (finished.code, finished.steps) == (0, list(range(1, 7)))
    assert finished.losses == pytest.approx(unstopped.losses, abs=1e-5)


# Early stopping


def stopping_early(run):
    # The loss falls, so by this measure the first evaluation stays the best.
    settings = [REWARD, "checkpoint={best: held_out.loss, best_mode: max}", "eval.every=1", "train.steps=20"]
    run("impatient", *settings, "stop.patience=3", "train.steps=2")
    return [run("impatient", *settings, f"stop.patience={patience}") for patience in (3, 3, 4)]


def test_a_run_ends_for_good_when_its_best_hasnt_improved_counting_across_resumes(run):
    ended, again, more_patient = launch(2, stopping_early, run).results[0]
    assert [(one.code, one.steps[-1], one.latest_step) for one in (ended, again, more_patient)] == [
        (0, 4, 4),
        (0, 4, 4),
        (0, 5, 5),
    ]
    for outcome in (ended, again):
        assert "held_out.loss hasn't improved in 3 evaluations" in outcome.log
        assert "Finished at step 4" in outcome.log
    assert RunFolder(run.root / "impatient").best()[0].step == 1
