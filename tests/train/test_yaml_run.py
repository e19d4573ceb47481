"""The YAML run on the real engine, and the commands that read its folder."""

import json
import math
import os
import shutil
import signal

import pytest
import torch
from commands import QUICKSTART, ask
from harness import ROOT, launch
from toy_corpora import megatron_files, sums, write_lines
from toy_models import saved_model
from toys import rank
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.main import main as command
from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.config.settings import settings_of
from ds_pipeline_data.train.job.job import Job
from ds_pipeline_data.train.run.folder import RunFolder
from ds_pipeline_data.train.run.launches import Launch
from ds_pipeline_data.train.run.stored_job import job_of
from ds_pipeline_data.train.schedule import BatchSizes


def on_rank(config, overrides, killed_after=None):
    from ds_pipeline_data.train.main import main

    if killed_after and rank() == 0:
        record = RunFolder.record

        def record_then_die(folder, line, **options):
            record(folder, line, **options)
            if line["step"] == killed_after:
                os.kill(os.getpid(), signal.SIGKILL)

        RunFolder.record = record_then_die
    return main(["--local_rank=0", str(config), *overrides])


@pytest.fixture(scope="module")
def run(cache):
    def run(world, folder, *overrides, config=QUICKSTART, code=0, **options):
        killed = "killed_after" in options
        job = launch(world, on_rank, config, [cache, f"output_dir={folder}", *overrides], may_fail=killed, **options)
        assert killed or job.results == [code] * world, job.log
        job.metrics = (
            [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()] if not code else None
        )
        job.losses = [line["loss"] for line in job.metrics or ()]
        return job

    return run


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, run(2, folder)


def test_the_quickstart_learns_and_reports(whole):
    folder, job = whole
    assert [line["step"] for line in job.metrics] == list(range(1, 31))
    assert job.losses[-1] < job.losses[0] - 2
    assert all(0 < line["data_wait_share"] < 1 and line["tokens"] == 12 * 63 for line in job.metrics)
    assert [checkpoint.step for checkpoint in dpd.list_checkpoints(folder / "checkpoints")] == [10, 20, 30]
    assert all(word in job.logs[0] for word in ("step 30/30", "left, epoch 0, loss", "tokens/s"))
    assert "step 30/30" not in job.logs[1]


def test_a_killed_run_resumes_bit_for_bit_and_then_on_other_layouts(run, whole, tmp_path):
    assert len(run(2, tmp_path, killed_after=13).losses) == 13
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "lo')
    assert run(2, tmp_path, "train.steps=18").losses == whole[1].losses[:18]
    run(2, tmp_path, "train.steps=24", "model.stages=1", "deepspeed.zero_optimization.stage=1")
    for _ in range(2):
        assert run(4, tmp_path, "model.stages=4", "deepspeed.zero_optimization.stage=1").losses == pytest.approx(
            whole[1].losses, abs=1e-4
        )


def test_bf16_zero_activation_checkpointing_and_monitors_are_set_from_yaml(run, whole, tmp_path):
    assert (
        run(2, tmp_path / "a", "train.steps=4", "model.activation_checkpointing=true", "model.partition=layers").losses
        == whole[1].losses[:4]
    )
    monitors = [
        f"deepspeed.{name}={{enabled: true, output_path: {tmp_path}, job_name: {name}}}"
        for name in ("csv_monitor", "tensorboard")
    ]
    settings = [
        "deepspeed.bf16.enabled=true",
        "deepspeed.zero_optimization.stage=1",
        "data.sources.docs.validation=0.2",
        "eval.max_samples=5",
    ]
    job = run(
        4,
        tmp_path / "b",
        "train.steps=4",
        "train.decay=linear",
        "train.warmup_steps=2",
        "eval.every=3",
        *settings,
        *monitors,
    )
    assert [line["lr"] / job.metrics[1]["lr"] for line in job.metrics] == pytest.approx([0.5, 1, 0.55, 0.1])
    assert [line["step"] for line in job.metrics if "eval" in line] == [3, 4]
    assert job.metrics[-1]["eval"]["docs"]["samples"] == 5
    assert len(list((tmp_path / "csv_monitor").glob("*loss.csv"))) == 2
    assert list((tmp_path / "tensorboard").glob("events.*"))
    assert command(["export", str(tmp_path / "b"), str(tmp_path / "exported")]) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "exported").dtype == torch.bfloat16


def test_deepspeeds_own_optimizer_and_scheduler_pass_through(run, tmp_path):
    own = [
        "train={warmup_steps: 0, lr: null}",
        "deepspeed.optimizer={type: AdamW, params: {lr: 0.01, torch_adam: true}}",
    ]
    own.append(
        "deepspeed.scheduler={type: WarmupLR, params: {warmup_max_lr: 0.01, warmup_num_steps: 8, warmup_type: linear}}"
    )
    expected = run(1, tmp_path / "a", "train.steps=5", "model.stages=1", *own)
    run(2, tmp_path / "b", "train.steps=3", *own)
    assert run(1, tmp_path / "b", "train.steps=5", "model.stages=1", *own).losses == pytest.approx(
        expected.losses, abs=1e-4
    )
    assert expected.metrics[-1]["lr"] < 0.005


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_fine_tune_packed_kill_move_export_and_transformers_gives_the_same_loss(run, cache, tmp_path, capsys, family):
    saved_model(family, tmp_path / "base")
    load_tokenizer("bytes").save_pretrained(tmp_path / "base")
    held_out = write_lines(tmp_path / "held_out.jsonl", sums(7, 500))
    settings = [
        f"model.name={tmp_path / 'base'}",
        f"data.sources.pairs.path={write_lines(tmp_path / 'pairs.jsonl', sums(200))}",
        f'eval.sets.more={{path: {held_out}, prompt: question, completion: answer, separator: "\\n", packing: none}}',
        "data.sequence_length=96",
        "train.lr=0.01",
    ]
    options = {"config": ROOT / "configs/finetune_answers.yaml"}
    run(2, tmp_path / "run", *settings, killed_after=6, **options)
    job = run(2, tmp_path / "run", *settings, "model.stages=1", **options)
    before, after = job.metrics[0]["eval_at_start"], job.metrics[-1]["eval"]
    assert [line["step"] for line in job.metrics] == list(range(1, 13))
    assert all(after[name]["loss"] < before[name]["loss"] - 1 for name in ("pairs", "more"))
    assert after["more"]["perplexity"] == pytest.approx(math.exp(after["more"]["loss"]))

    assert ask(capsys, "export", tmp_path / "run", tmp_path / "out")["step"] == 12
    assert "isn't empty" in ask(capsys, "export", tmp_path / "run", tmp_path / "out", code=1)["error"]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    total = count = 0
    for pair in sums(7, 500):
        prompt, answer = tokenizer(pair["question"] + "\n").input_ids, [*tokenizer(pair["answer"]).input_ids, 256]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    assert after["more"]["loss"] == pytest.approx(total / count, abs=1e-5)
    shown = ask(capsys, "show", tmp_path / "run", "--step", 12)["rows"]
    assert sum(len(tokenizer(row["trained_on"]).input_ids) for row in shown) == job.metrics[-1]["tokens"]
    assert all("?" in row["text"] and "?" not in row["trained_on"] for row in shown)


def test_a_mixture_with_a_stream_stops_on_a_file_and_resumes_on_another_dp(run, tmp_path):
    for file in range(2):
        write_lines(tmp_path / f"{file}.jsonl", [{"text": f"line {n} of file {file}. " * 9} for n in range(40)])
    settings = [
        f"data.sources.own.path={tmp_path}/*.jsonl",
        "data.shards=2",
        "train.steps=5",
        "train.global_batch_size=8",
        "model.stages=1",
    ]
    options = {"config": ROOT / "configs/mixture.yaml"}
    expected = run(1, tmp_path / "whole", *settings, "eval.max_samples=2", **options)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/STOP").touch()
    assert len(run(1, tmp_path / "run", *settings, **options).losses) == 1
    assert len(run(2, tmp_path / "run", *settings, "stop.after_minutes=1e-9", **options).losses) == 2
    assert run(2, tmp_path / "run", *settings, "eval.max_samples=2", **options).losses == pytest.approx(
        expected.losses, abs=1e-4
    )


def test_a_data_error_saves_what_was_trained_and_its_step_can_be_skipped(run, tmp_path, capsys):
    tokens = [1 + position % 200 for position in range(64 * 120)]
    prefix = megatron_files(tmp_path / "tokens", [tokens], [0, 1])
    settings = [f"data.sources.docs.path={prefix}", "train.steps=5"]
    run(1, tmp_path / "clean", *settings, "model.stages=1")
    planned = [
        [row["row"] for row in ask(capsys, "show", tmp_path / "clean", "--step", step)["rows"]] for step in (3, 4)
    ]
    tokens[64 * planned[0][5]] = 999
    megatron_files(prefix, [tokens], [0, 1])
    job = run(2, tmp_path / "run", *settings, code=1)
    assert all("step 3" in log and "vocabulary has 257" in log for log in job.logs)
    assert dpd.find_checkpoint(tmp_path / "run/checkpoints").step == 2
    assert len(run(2, tmp_path / "run", *settings, "data.skip_steps=[[3,3]]").losses) == 5
    assert [row["row"] for row in ask(capsys, "show", tmp_path / "run", "--step", 3)["rows"]] == planned[1]


def test_a_step_whose_evaluation_fails_keeps_its_line(run, tmp_path):
    spoilt = megatron_files(tmp_path / "spoilt", [[999] * 64], [0, 1])
    run(2, tmp_path / "run", "train.steps=3", "eval.every=2", f"eval.sets.spoilt.path={spoilt}", code=1)
    assert dpd.find_checkpoint(tmp_path / "run/checkpoints").step == 2
    assert [line["step"] for line in run(2, tmp_path / "run", "train.steps=3").metrics] == [1, 2, 3]


def test_a_runs_paths_hold_from_anywhere_and_its_names_stay_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bytes.txt", "tokens.idx"):
        (tmp_path / name).touch()
    config = load_config(QUICKSTART, ["data.sources.docs.path=[bytes.txt, '**/*.txt', tokens, some/set]"])
    past = Launch(0, settings_of(config), str(tmp_path), replicas=1, batch_sizes=BatchSizes(()))
    monkeypatch.chdir(ROOT)
    data = job_of(past, past, reads_data=True).config.data
    local = [str(tmp_path / name) for name in ("bytes.txt", "**/*.txt", "tokens")]
    assert (data.tokenizer, data.sources["docs"].path) == ("bytes", [*local, "some/set"])


def test_other_data_in_the_same_folder_is_refused_and_the_run_is_left_as_it_was(run, whole, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    assert "ResumeError" in run(2, folder, "data.sequence_length=32", "train.steps=40", code=1).logs[1]
    assert all(
        (folder / name).read_bytes() == (whole[0] / name).read_bytes() for name in ("metrics.jsonl", "config.yaml")
    )


def test_status_lists_checkpoints_and_draws_the_loss(whole, tmp_path, capsys):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    assert command(["status", str(folder)]) == 0
    assert "global_step30" in capsys.readouterr().out
    os.truncate(folder / "checkpoints/global_step20/layer_00-model_states.pt", 9)
    found = ask(capsys, "status", folder, code=1)
    assert [(c["step"], c["complete"]) for c in found["checkpoints"]] == [(10, True), (20, False), (30, True)]
    assert found["checkpoints"][-1]["position"].startswith("sample 360")
    assert [loss for _, loss in found["losses"]] == whole[1].losses
    command(["status", str(folder)])
    assert f"{whole[1].losses[0]:.3f} |██" in capsys.readouterr().out
    assert "no checkpoints" in ask(capsys, "status", tmp_path, code=1)["error"]


def test_show_gives_the_rows_of_any_step(whole, cache, capsys):
    job = Job(load_config(QUICKSTART, [cache]))
    *_, (_, batches) = dpd.Rehearsal(job.source(), micro_batch_size=12, **job.training_options()).steps(max_steps=7)
    found = ask(capsys, "show", whole[0], "--step", 7)
    assert [row["text"] for row in found["rows"]] == job.tokenizer.batch_decode(batches[0][0][0])
    assert found["loss"] == whole[1].losses[6]
    assert ask(capsys, "show", whole[0], "--step", 10**12)["rows"][0]["position"] == 12 * (10**12 - 1)
    assert command(["show", str(whole[0]), "--step", "7"]) == 0
    assert f"docs, row {found['rows'][0]['row']}" in capsys.readouterr().out
