"""Keys that other trainers have, and keys and values that DeepSpeed would pass over or fail on later."""

import dataclasses
import re

import pytest
from commands import QUICKSTART, ask
from transformers import TrainingArguments

from ds_pipeline_data import DataError
from ds_pipeline_data.train.config import schema
from ds_pipeline_data.train.config.keys import key_paths
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.config.other_trainers import advice_for
from ds_pipeline_data.train.engine import engine_settings
from ds_pipeline_data.train.job.job import Job


def settings_with(override):
    return engine_settings(
        Job(load_config(QUICKSTART, ["train={warmup_steps: 0, lr: null}", override])), micro_batches=1
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("train.learning_rate", "train.lr"),
        ("gradient_accumulation_steps", "train.global_batch_size"),
        ("train.num_train_epochs", "train.epochs"),
        ("model.load_in_4bit", "model.quantize"),
        ("max_grad_norm", "deepspeed.gradient_clipping"),
    ],
)
def test_another_trainers_name_leads_to_ours(theirs, ours):
    with pytest.raises(DataError, match=re.escape(f"Here it is {ours}")):
        load_config(QUICKSTART, [f"{theirs}=1"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.num_generations=8", "Reinforcement learning, such as PPO"),
        ("model.tensor_parallel_size=2", "parallelism isn't supported"),
        ("train.neftune_noise_alpha=5", "NEFTune isn't supported"),
        ("data.sources.docs.row_version=2", "Leave it out: there is one set of rules"),
        ("train.curriculum=x", "Leave it out. The keys there are steps, epochs"),
    ],
)
def test_a_feature_that_is_lacking_is_named_as_such_and_not_as_the_nearest_key(override, words):
    with pytest.raises(DataError, match=re.escape(words)) as refusal:
        load_config(QUICKSTART, [override])
    assert "nearest" not in str(refusal.value)


def test_the_advice_for_transformers_arguments_names_keys_that_exist():
    advice = [advice_for(field.name) or "" for field in dataclasses.fields(TrainingArguments)]
    named = [found[1] for text in advice if (found := re.match(r"Here it is ([\w.]*\w)", text))]
    keys = [*key_paths(schema.Config), *key_paths(schema.SourceConfig, "data.sources.NAME.")]
    assert len(named) > 25
    assert [key for key in named if key not in keys and not key.startswith("deepspeed.")] == []


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("deepspeed.gradient_cliping=1", "The nearest valid key is deepspeed.gradient_clipping"),
        ("deepspeed.bf16.enable=true", "deepspeed.bf16.enabled"),
        ("deepspeed.zero_optimization={stage: 1, offload_optimizer: {devise: cpu}}", "offload_optimizer.device"),
        ("deepspeed.tensorboard.outputpath=x", "deepspeed.tensorboard.output_path"),
        ("deepspeed.pipeline.use_rentrant=false", "deepspeed.pipeline.use_reentrant"),
        ("deepspeed.gradient_clipping=auto", "Only transformers' Trainer fills in"),
        ("deepspeed.optimizer={type: AdamX}", "The nearest is Adam"),
        ("deepspeed.optimizer={type: SGD, params: {learning_rate: 1}}", "The nearest is lr"),
        ("deepspeed.optimizer={type: SGD, params: {lr: -1}}", "Invalid learning rate"),
        ("deepspeed.optimizer={type: SGD, parms: {lr: 1}}", "deepspeed.optimizer.params"),
        ("deepspeed={optimizer: {type: SGD}, zero_optimization: {stage: 1}}", "zero_allow_untested_optimizer"),
        ("deepspeed.scheduler={type: WarmupDecayLR}", "total_num_steps"),
        ("deepspeed.wandb.project=mine", "is off without deepspeed.wandb.enabled"),
        ("deepspeed.wandb.enabled=true", "pip install wandb"),
        ("deepspeed.activation_checkpointing.cpu_checkpointing=true", "a pipeline engine never reads that"),
    ],
)
def test_what_deepspeed_would_ignore_or_fail_on_is_refused(override, words):
    with pytest.raises(DataError, match=re.escape(words)):
        settings_with(override)


def test_a_scheduler_may_come_without_params():
    assert settings_with("deepspeed.scheduler.type=WarmupLR")["scheduler"]["params"] == {}


def test_a_folder_that_a_run_has_left_isnt_taken_for_a_monitors_package(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DataError, match="pip install wandb"):
        settings_with("deepspeed.wandb.enabled=true")


@pytest.mark.parametrize(
    "override",
    [
        "deepspeed={steps_per_print: 10, wall_clock_breakdown: true, prescale_gradients: false, dump_state: false}",
        "deepspeed.fp16={enabled: false, loss_scale: 0, initial_scale_power: 12, hysteresis: 2, min_loss_scale: 1}",
        "deepspeed.zero_optimization={stage: 1, reduce_bucket_size: 5e7, overlap_comm: true}",
        "deepspeed.activation_checkpointing={partition_activations: false, cpu_checkpointing: false}",
        "deepspeed={flops_profiler: {enabled: false, profile_step: 1}, comms_logger: {enabled: false, verbose: true}}",
        "deepspeed={pipeline: {pipe_partitioned: false}, communication_data_type: fp32}",
        "deepspeed.optimizer={type: Adam, params: {lr: 0.001, betas: [0.8, 0.999], eps: 1e-8, weight_decay: 3e-7}}",
    ],
)
def test_settings_that_deepspeed_documents_pass(override):
    assert settings_with(override)["gradient_accumulation_steps"] == 1


def test_check_refuses_a_misspelt_key_and_a_folder_that_cant_be_made(cache, capsys, tmp_path):
    assert (
        "gradient_clipping" in ask(capsys, "check", QUICKSTART, cache, "deepspeed.gradient_cliping=1", code=2)["error"]
    )
    (tmp_path / "file").touch()
    error = ask(capsys, "check", QUICKSTART, cache, f"output_dir={tmp_path}/file/run", code=1)["error"]
    assert "isn't a folder" in error
