"""`plan` on models of real size, with no weights and no data. tests/models/test_planning.py holds it to the engine."""

import shlex

import pytest
from benchmarks.real_sizes import stand_in
from commands import QUICKSTART, ask
from harness import ROOT

from ds_pipeline_data.cli.main import main

GB = 10**9
# With the number of parameters that each model is published with.
RECIPES = {"full_8b": (8, "80GB", 8.19e9), "qlora_70b": (4, "24GB", 70.55e9), "experts_30b": (4, "48GB", 30.53e9)}


def recipe(name, folder):
    return ROOT / f"configs/{name}.yaml", stand_in(name, folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_the_cards_that_it_names_and_says_that_it_was_never_run(name, tmp_path, capsys):
    gpus, memory, parameters = RECIPES[name]
    path, model = recipe(name, tmp_path)
    assert "It has not been run on a GPU" in path.read_text()
    assert f"plan configs/{name}.yaml --gpus {gpus} --gpu-memory {memory}" in path.read_text()
    found = ask(capsys, "plan", path, model, "--gpus", gpus, "--gpu-memory", memory)
    assert found["fits"]
    assert max(stage["peak_memory"] for stage in found["stages"]) <= 0.9 * found["gpu_memory"]
    weights = sum(stage["weight_memory"] for stage in found["stages"])
    assert weights / parameters == pytest.approx(0.566 if "qlora" in name else 2, rel=0.015)
    assert "isn't given" in found["notes"][0]


@pytest.mark.slow
def test_the_mixture_fits_smaller_cards_when_it_is_quantized(tmp_path, capsys):
    arguments = ["plan", *recipe("experts_30b", tmp_path), "--gpus", 4, "--gpu-memory", "24GB"]
    assert ask(capsys, *arguments, "model.quantize=nf4")["fits"]


@pytest.mark.slow
def test_a_config_that_does_not_fit_gets_overrides_that_do(tmp_path, capsys):
    arguments = ["plan", *recipe("full_8b", tmp_path), "--gpus", 8, "--gpu-memory", "48GB"]
    arguments += ["model.activation_checkpointing=false", "train.micro_batch_size=2"]
    found = ask(capsys, *arguments, code=1)
    assert not found["fits"]
    # Weights in bf16; and a quarter of the masters and of Adam's two moments, in float32.
    for stage in found["stages"]:
        assert stage["optimizer_memory"] == pytest.approx(stage["weight_memory"] / 2 * 12 / 4)
        assert stage["host_memory"] == stage["weight_memory"] + stage["optimizer_memory"]
    times = [layout["relative_time"] for layout in found["layouts"]]
    assert len(times) > 1
    assert times == sorted(times)
    best = found["layouts"][0]
    pasted = ask(capsys, *arguments, *best["overrides"])
    assert max(stage["peak_memory"] for stage in pasted["stages"]) == best["peak_memory"] <= 0.9 * 48 * GB
    assert pasted["idle_share"] == pytest.approx(best["idle_share"])


@pytest.mark.slow
def test_no_layout_is_approved_that_bitsandbytes_cannot_step(tmp_path, capsys):
    arguments = ["plan", *recipe("full_8b", tmp_path), "--gpu-memory", "140GB", "train.optimizer=adamw_8bit"]
    found = ask(capsys, *arguments, "--gpus", 2, code=1)
    assert max(stage["peak_memory"] for stage in found["stages"]) < 0.9 * found["gpu_memory"]
    assert "don't fit adamw_8bit" in found["notes"][-1]
    assert found["layouts"] == []


def test_the_idle_share_of_even_stages_is_the_textbooks(capsys):
    # Beside layers this wide, the head hardly counts.
    even = ["model.config.hidden_size=1024", "model.config.intermediate_size=8192", "model.stages=4"]
    arguments = ["plan", QUICKSTART, *even, "train.global_batch_size=24", "--gpu-memory", "1GiB"]
    assert ask(capsys, *arguments)["idle_share"] == pytest.approx(3 / 11, abs=0.01)
    assert ask(capsys, *arguments, "train.pipeline_schedule=zero_bubble")["idle_share"] == pytest.approx(
        1 / 9, abs=0.01
    )


def test_check_has_the_same_count_and_the_overrides_can_be_pasted(tmp_path, capsys):
    overrides = [f"data.cache_dir={tmp_path}", f"output_dir={tmp_path / 'run'}", "deepspeed.bf16.enabled=true"]
    planned = ask(capsys, "plan", QUICKSTART, *overrides, "--gpu-memory", "1GB")
    assert ask(capsys, "check", QUICKSTART, *overrides, "--steps", 1)["stages"] == planned["stages"]
    assert main(["plan", str(QUICKSTART), *overrides, "--gpu-memory", "1GB"]) == 0
    assert f"\n  {shlex.join(planned['layouts'][0]['overrides'])}\n" in capsys.readouterr().out
    assert ask(capsys, "plan", QUICKSTART, *overrides, "--gpu-memory", "1MB", code=1)["layouts"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--gpu-memory 24GB"),
        (["--gpu-memory", "24"], "--gpu-memory is '24'. Give a size with its unit"),
        (["--gpu-memory", "24GB", "--gpus", "3"], "The job has 3 ranks"),
        (["--gpu-memory", "24GB", "--row-length", "9"], "data.sequence_length=9"),
        (["model.partition=[4]"], "model.stages is 2: give one value for each stage"),
        (["model.partition=even"], "or list each stage's number of decoder layers"),
        (["model.activation_checkpointing=[2,0]"], "a share from 0 to 1 for each stage"),
        (["model.gpu_memory=24GB"], "model.activation_checkpointing isn't auto"),
        (["model.activation_checkpointing=auto", "model.gpu_memory=24"], "such as 24GB"),
        (["model.compile=true", "train.pipeline_schedule=zero_bubble"], "With model.compile"),
        (["train.optimizer=lion"], "adamw, adamw_8bit, sgd, or module:Class"),
        (["train.optimizer_arguments.lr=1"], "Set train.lr instead"),
        (["train.trace_steps=[5,2]"], "Give [first, last]"),
    ],
)
def test_wrong_settings_are_refused_with_a_remedy(arguments, message, capsys):
    assert message in ask(capsys, "plan", QUICKSTART, *arguments, code=2)["error"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.partition=[1,2]"], "the model's 4 decoder layers, as in [2, 2]"),
        (["train.optimizer=sgd", "train.betas=[0.8,0.9]"], "which SGD doesn't have"),
        (["train.optimizer_arguments.epsilon=1"], "can't be built with"),
        (["train.optimizer=torch.optim:Muon", "deepspeed.bf16.enabled=true"], "only supports 2D"),
        (["train.optimizer=torch.optim:Lion"], "has no function Lion"),
    ],
)
def test_what_only_the_model_or_the_optimizer_can_tell_is_refused_before_a_launch(overrides, message, capsys):
    assert message in ask(capsys, "plan", QUICKSTART, "--gpu-memory", "1GB", *overrides, code=2)["error"]
