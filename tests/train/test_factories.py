"""The YAML run with the user's own model and loaders, against plain torch; and the commands on such a run."""

import contextlib
import io
import json
import shutil
import sys

import pytest
import torch
import user_factories
from commands import QUICKSTART, ask
from harness import ROOT, launch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate
from yaml_runs import by_name, run_config

from ds_pipeline_data.cli.main import main as command

CONFIG = """
output_dir: unused
model: {factory: 'my_code:classifier', stages: 2, arguments: {width: 8}}
data:
  sources:
    points: {factory: 'my_code:points', arguments: {seed_file: SEED_FILE}}
  inputs: x
  labels: y
train: {epochs: 2, global_batch_size: 4, micro_batch_size: 2, lr: 0.05, decay: linear, final_lr_ratio: 0}
eval:
  every: 6
  metrics: my_code:accuracy
  sets:
    held_out: {factory: 'my_code:points', arguments: {count: 11, seed: 5, batch_size: 3}}
checkpoint: {every: 3, keep: null}
deepspeed: {gradient_clipping: 0}
"""
STEPS = 12
MIXED = [
    "data.sources.more={factory: 'my_code:points', arguments: {seed: 9, shuffle: true, num_workers: 1}, weight: 2}",
    "train.epochs=null",
    "train.steps=6",
]
ONLY_MODEL = """
output_dir: unused
model: {factory: 'my_code:bigrams', stages: 2}
data:
  tokenizer: bytes
  sequence_length: 32
  sources: {docs: {path: 'builtin:python-docs', validation: 0.1}}
train: {steps: 5, global_batch_size: 4, micro_batch_size: 2, lr: 0.1}
eval: {max_samples: 4}
"""
FAILURES = {
    "missing_module": (["model.factory=nowhere:build"], "model.factory is nowhere:build, but there is no module"),
    "missing_function": (["data.sources.points.factory=my_code:pints"], "has no function pints"),
    "wrong_argument": (["model.arguments.depth=3"], "unexpected keyword argument 'depth'"),
    "model_raises": (["model.arguments.fails_on_rank=1"], "raised RuntimeError: no licence for this host"),
    "loader_raises": (
        ["data.sources.more.factory=my_code:unreadable", *MIXED[1:]],
        "data.sources.more.factory (my_code:unreadable) raised FileNotFoundError: points.h5",
    ),
    "set_raises": (
        ["eval.sets.more.factory=my_code:unreadable"],
        "eval.sets.more.factory (my_code:unreadable) raised FileNotFoundError: points.h5",
    ),
    "no_such_field": (["data.labels=label"], "'label'"),
}


def on_two_ranks(root, cache):
    def run(folder, *overrides, config="run.yaml"):
        return run_config(root / config, root / folder, *overrides)

    outcomes = {"whole": run("whole"), "mixed": run("mixed", *MIXED), "drawn": run("drawn", config="drawn.yaml")}
    outcomes["drawn_whole"] = run("drawn_whole", "model.stages=1", config="drawn.yaml")
    if torch.distributed.get_rank() == 0:
        (root / "moved").mkdir()
        (root / "moved/STOP").touch()
    outcomes["stopped"] = run("moved")
    run("mixed_moved", *MIXED, "train.steps=3", "train.decay_steps=6")
    run("stream", "train.steps=4", config="stream.yaml")
    outcomes["stream"] = run("stream", "train.steps=8", "model.stages=1", config="stream.yaml")
    outcomes["frozen"] = run("frozen", "model.freeze=['0', '2']", "deepspeed.zero_optimization.stage=1")
    outcomes["only_model"] = run("only_model", cache, config="only_model.yaml")
    return outcomes | {name: run(name, *overrides) for name, (overrides, _) in FAILURES.items()}


def on_four_ranks(root):
    return {
        "moved": run_config(root / "run.yaml", root / "moved", "deepspeed.zero_optimization.stage=1"),
        "mixed_moved": run_config(root / "run.yaml", root / "mixed_moved", *MIXED),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("factories")
    shutil.copy(ROOT / "tests/helpers/user_factories.py", root / "my_code.py")
    (root / "seed").write_text("0")
    config = CONFIG.replace("SEED_FILE", str(root / "seed"))
    (root / "run.yaml").write_text(config)
    (root / "drawn.yaml").write_text(
        config.replace("classifier', stages: 2, arguments: {width: 8}", "drawn_classifier', stages: 2")
    )
    stream = CONFIG.replace("points', arguments: {seed_file: SEED_FILE}", "point_stream'")
    (root / "stream.yaml").write_text(
        stream.replace("epochs: 2", "decay_steps: 12").replace("inputs:", "sharded: false\n  inputs:")
    )
    (root / "only_model.yaml").write_text(ONLY_MODEL)
    return root


@pytest.fixture(scope="module")
def outcomes(root, cache):
    found = by_name(launch(2, on_two_ranks, root, cache, timeout=240))
    return found | by_name(launch(4, on_four_ranks, root))


def train_plainly(frozen=()):
    """The losses and the model, in one process."""
    model = nn.Sequential(*user_factories.classifier_layers())
    for layer in frozen:
        model[layer].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    rows = 2 * user_factories.point_rows(24)
    losses = []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - (step + 1) / STEPS)
        batch = default_collate(rows[4 * step : 4 * step + 4])
        loss = nn.functional.cross_entropy(model(batch["x"]), batch["y"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def test_an_own_model_and_loader_train_and_evaluate_as_in_plain_torch(outcomes):
    losses, model = train_plainly()
    whole = outcomes["whole"][0]
    assert whole.losses == pytest.approx(losses, abs=1e-5), whole.log
    held_out = default_collate(user_factories.point_rows(11, seed=5))
    logits = model(held_out["x"])
    assert whole.metrics[-1]["eval"]["held_out"] == {
        "loss": pytest.approx(nn.functional.cross_entropy(logits, held_out["y"]).item(), abs=1e-5),
        "accuracy": pytest.approx((logits.argmax(-1) == held_out["y"]).float().mean().item()),
        "perplexity": None,
        "samples": 11,
    }
    assert [line["epoch"] for line in whole.metrics] == [0] * 6 + [1] * 6


def test_such_a_run_stops_and_resumes_on_another_layout(outcomes):
    assert outcomes["stopped"][0].steps == [1]
    losses, _ = train_plainly()
    assert outcomes["moved"][0].losses == pytest.approx(losses, abs=1e-5)
    assert outcomes["stream"][0].losses == pytest.approx(losses[:8], abs=1e-5)


def test_a_mixture_of_factories_resumes_on_another_layout(outcomes):
    mixed = outcomes["mixed"][0]
    assert len(mixed.losses) == 6
    assert outcomes["mixed_moved"][0].losses == pytest.approx(mixed.losses, abs=1e-5)
    assert {name for line in mixed.metrics for name in line["sources"]} == {"points", "more"}


def test_freezing_works_on_an_own_model_and_may_leave_a_stage_nothing_to_train(outcomes, root, capsys, tmp_path):
    losses, _ = train_plainly(frozen=[0, 2])
    assert outcomes["frozen"][0].losses == pytest.approx(losses, abs=1e-5)
    assert command(["export", str(root / "frozen"), str(tmp_path / "out"), "--dtype", "float16"]) == 0
    assert "strict=False" in capsys.readouterr().out
    weights = load_file(tmp_path / "out/model.safetensors")
    assert {name: weight.dtype for name, weight in weights.items()} == dict.fromkeys(["4.weight", "4.bias"], torch.half)


def test_layers_that_each_stage_draws_for_itself_start_the_same_on_any_layout(outcomes):
    assert len(outcomes["drawn"][0].losses) == STEPS
    assert outcomes["drawn"][0].losses == pytest.approx(outcomes["drawn_whole"][0].losses, abs=1e-5)


def test_an_own_model_takes_a_corpus(outcomes):
    run = outcomes["only_model"][0]
    assert run.losses[-1] < run.losses[0] - 0.5, run.log
    assert run.metrics[-1]["eval"]["docs"]["perplexity"] < 257
    assert run.metrics[-1]["total_tokens"] == 5 * 4 * 31


@pytest.mark.parametrize("name", FAILURES)
def test_every_rank_names_a_factory_that_is_missing_or_raises(outcomes, name):
    for outcome in outcomes[name]:
        assert outcome.code == 1
        assert FAILURES[name][1] in outcome.log
        assert outcome.steps == []


def test_export_gives_the_own_models_weights(outcomes, root, capsys, tmp_path):
    _, expected = train_plainly()
    ask(capsys, "export", root / "moved", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected.state_dict(), atol=1e-4, rtol=0)
    assert "no adapters" in ask(capsys, "export", root / "moved", tmp_path / "b", "--merge", code=1)["error"]


def test_status_imports_none_of_the_runs_code(outcomes, root, capsys):
    sys.modules.pop("my_code", None)
    assert command(["status", str(root / "whole")]) == 0
    assert "accuracy" in capsys.readouterr().out
    assert "my_code" not in sys.modules


def test_show_gives_rows_and_shapes_and_refuses_data_that_has_changed(outcomes, root, capsys):
    shown = ask(capsys, "show", root / "moved", "--step", 8)
    assert shown["verified"]
    assert [row["row"] for row in shown["rows"]] == [4, 5, 6, 7]
    assert [batch["inputs"] for batch in shown["micro_batches"]] == [{"field": "x", "value": "float32[2, 6]"}] * 2
    assert ask(capsys, "show", root / "stream", "--step", 6)["verified"]
    assert ask(capsys, "show", root / "mixed_moved", "--step", 5)["verified"]
    (root / "seed").write_text("1")
    try:
        assert "step 8 can't be shown" in ask(capsys, "show", root / "moved", "--step", 8, code=1)["error"]
    finally:
        (root / "seed").write_text("0")


def checks(config, all_overrides):
    found = []
    for overrides in all_overrides:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            code = command(["check", str(config), *overrides, "--json"])
        found.append((code, json.loads(output.getvalue())))
    return found


def test_check_tries_the_model_on_the_data_and_fails_where_a_launch_does(root):
    failures = {name: case for name, case in FAILURES.items() if name != "model_raises"}
    failures["wrong_shape"] = (["data.inputs=y"], "given the data, the model of my_code:classifier raised")
    failures["stages"] = (["model.stages=6"], "the model has 5 layers")
    all_overrides = [[], *(overrides for overrides, _ in failures.values())]
    (passed, *failed) = launch(1, checks, root / "run.yaml", all_overrides).results[0]
    assert passed[0] == 0
    assert (passed[1]["steps_per_epoch"], passed[1]["resume"]["exact"]) == (6, True)
    assert passed[1]["model"]["trained_parameters"] == 155
    for (code, found), (_, words) in zip(failed, failures.values(), strict=True):
        assert code == 1
        assert words in found["error"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.factory=build", "Write it as module:function"),
        ("model.lora.r=4", "would do nothing: model.factory builds the model"),
        ("model.arguments.stages=2", "the factory gets model.stages"),
        ("data.sources.points.packing=none", "it is for a corpus"),
        ("data.sequence_length=8", "it shapes only a corpus's rows"),
        ("data.pad=[x]", "Map fields to numbers"),
        ("data.on_error=ignore", "Use one of raise, skip"),
        ("eval.sets.held_out.options.seed=1", "options.seed isn't a key. Leave it out. The keys there are inputs"),
    ],
)
def test_keys_that_are_malformed_or_would_do_nothing_are_refused(root, capsys, override, words):
    assert words in ask(capsys, "check", root / "run.yaml", override, code=2)["error"]


def test_check_refuses_batches_that_the_language_model_cant_take(cache, capsys):
    source = "data.sources.docs={path: null, factory: 'user_factories:token_dataset', arguments: {below: %d}}"
    common = ["check", QUICKSTART, cache, "data.sequence_length=1024"]
    assert ask(capsys, *common, source % 257)["resume"]["exact"]
    assert "the model only 257" in ask(capsys, *common, source % 999, code=1)["error"]
    assert "no mask" in ask(capsys, *common, "data.inputs=[input_ids,attention_mask]", code=2)["error"]
