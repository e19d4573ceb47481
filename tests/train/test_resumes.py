"""A resume does what the file says, and the metrics are true: against transformers' model in one plain process."""

import shutil

import pytest
import torch
import torch.distributed as dist
import yaml
from commands import ask
from harness import launch
from torch.utils.data import default_collate
from toy_corpora import numbered, write_lines
from toy_models import saved_model
from transformers import AutoModelForCausalLM
from user_factories import token_rows
from yaml_runs import by_name, run_config, run_here

import ds_pipeline_data as dpd
from ds_pipeline_data.train.run.folder import RunFolder

CONFIG = """
output_dir: unused
model: {name: BASE, stages: 2}
data:
  sources: {rows: {factory: 'user_factories:token_dataset'}}
  shuffle: false
train: {steps: 3, global_batch_size: 4, micro_batch_size: 1, lr: 0.01}
deepspeed: {gradient_clipping: 0}
"""
CHANGED = ["train.lr=0.003", "train.betas=[0.5,0.8]", "train.weight_decay=0.3", "deepspeed.gradient_clipping=0.5"]
ZERO = "deepspeed.zero_optimization.stage=1"
LINEAR = ["train.decay=linear", "train.final_lr_ratio=0"]
ONE_EPOCH = ["train.steps=null", "train.epochs=1", *LINEAR]
OWN_OPTIMIZER = (
    "deepspeed.optimizer={type: AdamW, params: {lr: %g, betas: [0.9, 0.95], weight_decay: 0, torch_adam: true}}"
)
BEST = [
    "eval.sets.other={factory: 'user_factories:token_dataset', arguments: {count: 4, seed: 7}}",
    "eval.every=1",
    "checkpoint={best: other.loss, every: 1, keep: 2}",
    "train.lr=0.03",
]
MIXTURE = "data.sources.low={factory: 'user_factories:token_dataset', arguments: {seed: 3, below: 5}}"
REFUSALS = {
    "seed": ("seed=1", "seed is 1, but the run was trained with 0"),
    "model": ("model.name={root}/other", "model.name is"),
    "config": ("model.config.rms_norm_eps=0.1", "model.config.rms_norm_eps is 0.1"),
    "lora": ("model.lora.r=2", "model.lora is"),
    "freeze": ("model.freeze=[norm]", "model.freeze is"),
    "optimizer": ("deepspeed.optimizer={{type: SGD, params: {{lr: 0.01}}}}", "deepspeed.optimizer.type is 'SGD'"),
    "start": ("checkpoint.start_from={root}/best", "checkpoint.start_from is"),
}


def all_runs(root, cache):
    def run(folder, *overrides):
        return run_config(root / "run.yaml", root / folder, *overrides)

    def copy(source, target):
        if dist.get_rank() == 0:
            shutil.copytree(root / source, root / target)
        dist.barrier()

    outcomes = {"first": run("first")}
    for name, (override, _) in REFUSALS.items():
        outcomes[name] = run("first", "train.steps=6", override.format(root=root))
    for folder in ("changed", "changed_zero", "moved_base", "other_rows"):
        copy("first", folder)
    other_rows = ["other_rows", "train.steps=4", "data.sources.rows.arguments={seed: 1}"]
    outcomes["other_rows"] = run(*other_rows)
    outcomes["other_rows_accepted"] = run(*other_rows, "checkpoint.on_mismatch=continue")
    outcomes["changed"] = run("changed", "train.steps=6", *CHANGED)
    outcomes["changed_zero"] = run("changed_zero", "train.steps=6", "model.stages=1", ZERO, *CHANGED)
    outcomes["moved_base"] = run("moved_base", "train.steps=4", f"model.name={root}/copy")
    run("own_optimizer", OWN_OPTIMIZER % 0.01, "train.lr=null", ZERO)
    outcomes["own_optimizer"] = run("own_optimizer", "train.steps=6", OWN_OPTIMIZER % 0.003, "train.lr=null", ZERO)

    run("longer", *LINEAR)
    outcomes["longer"] = run("longer", "train.steps=6", *LINEAR)
    run("doubled", *ONE_EPOCH, "checkpoint={every: 6, keep: null}")
    if dist.get_rank() == 0:
        (root / "doubled/checkpoints/latest").write_text("global_step6")
    outcomes["doubled"] = run("doubled", *ONE_EPOCH, "train.global_batch_size=8")
    outcomes["fraction"] = run("fraction", "train.steps=null", "train.epochs=0.3")

    start = f"checkpoint.start_from={root}/first"
    outcomes["started"] = run("started", start, "model.stages=1")
    outcomes["with_optimizer"] = run("with_optimizer", start, "checkpoint.start_with_optimizer=true", "train.lr=0.003")
    run("best", *BEST, "train.steps=6")
    outcomes["best"] = run("best", *BEST, "train.steps=8", "model.stages=1")
    outcomes["mixture"] = run("mixture", MIXTURE, "model.stages=1", "train.steps=1", "train.global_batch_size=8")

    as_list = "data.sources.rows.factory=user_factories:token_rows"
    outcomes["declared samples"] = run("declared samples", as_list, "data={item: sample, sharded: false}")
    text = [cache, f"data.sources.docs.path={root}/text.jsonl"]
    outcomes["text"] = run_here(root / "text", *text, "train.steps=40")
    return outcomes


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("resumes")
    model = saved_model("llama", root / "base")
    shutil.copytree(root / "base", root / "copy")
    model.model.norm.weight += 1
    model.save_pretrained(root / "other")
    (root / "run.yaml").write_text(CONFIG.replace("BASE", str(root / "base")))
    write_lines(root / "text.jsonl", numbered(400, 1000))
    return root


@pytest.fixture(scope="module")
def outcomes(root, cache):
    return by_name(launch(2, all_runs, root, cache, timeout=300))


class PlainRun:
    def __init__(self, root):
        self.model = AutoModelForCausalLM.from_pretrained(root / "base")
        self.rows = token_rows()
        self.losses = []
        self.norms = []
        self.tokens = []
        self.new_optimizer()

    def new_optimizer(self):
        parameters = list(self.model.parameters())
        groups = [[parameter for parameter in parameters if parameter.ndim == ndim] for ndim in (2, 1)]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups])

    def train(self, rates, rows=4, betas=(0.9, 0.95), weight_decay=0.0, clip=1e9):
        for rate in rates:
            for group, decay in zip(self.optimizer.param_groups, (weight_decay, 0.0), strict=True):
                group.update(lr=rate, betas=betas, weight_decay=decay)
            batch = default_collate([self.rows.pop(0) for _ in range(rows)])
            loss = self.model(**batch).loss
            self.optimizer.zero_grad()
            loss.backward()
            self.norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip).item())
            self.optimizer.step()
            self.losses.append(loss.item())
            self.tokens.append(int((batch["labels"] != -100).sum()))
        return self


@pytest.mark.parametrize("name", ["changed", "changed_zero"])
def test_changed_settings_are_applied_logged_and_written_down(outcomes, root, name):
    plain = PlainRun(root).train([0.01] * 3).train([0.003] * 3, betas=(0.5, 0.8), weight_decay=0.3, clip=0.5)
    run = outcomes[name][0]
    assert run.losses == pytest.approx(plain.losses, abs=1e-5), run.log
    assert "From step 4 on: train.lr was 0.01, and is now 0.003." in run.log
    assert yaml.safe_load((root / name / "config.yaml").read_text())["train"]["lr"] == 0.003
    assert [line["grad_norm"] for line in run.metrics] == pytest.approx(plain.norms, rel=1e-4)
    assert [line["total_tokens"] for line in run.metrics] == torch.tensor(plain.tokens).cumsum(0).tolist()
    assert all(10**8 < line["peak_memory"] < 10**10 for line in run.metrics)


def test_the_rate_of_deepspeeds_optimizer_is_applied_too(outcomes, root):
    plain = PlainRun(root).train([0.01] * 3 + [0.003] * 3)
    assert outcomes["own_optimizer"][0].losses == pytest.approx(plain.losses, abs=1e-5)


@pytest.mark.parametrize("name", REFUSALS)
def test_a_setting_that_cant_be_applied_is_refused_by_name_and_by_check(outcomes, root, name, capsys):
    override, words = REFUSALS[name]
    for outcome in outcomes[name]:
        assert (outcome.code, outcome.steps) == (1, [1, 2, 3])
        assert words in outcome.log
    assert RunFolder(root / "first").launches()[-1].settings["train"]["steps"] == 3
    arguments = [root / "run.yaml", f"output_dir={root}/first", override.format(root=root)]
    assert words in ask(capsys, "check", *arguments, code=1)["error"]


def test_changed_data_is_refused_until_on_mismatch_accepts_it(outcomes):
    for outcome in outcomes["other_rows"]:
        assert (outcome.code, outcome.steps) == (1, [1, 2, 3])
        for words in ("the data has changed", "checkpoint.on_mismatch", "data.sources.rows.arguments"):
            assert words in outcome.log
    assert [(outcome.code, outcome.steps) for outcome in outcomes["other_rows_accepted"]] == [(0, [1, 2, 3, 4])] * 2


def test_a_list_whose_items_are_declared_to_be_samples_is_batched(outcomes, root):
    run = outcomes["declared samples"][0]
    assert run.losses == pytest.approx(PlainRun(root).train([0.01] * 3).losses, abs=1e-5), run.log


def test_a_base_that_has_only_moved_is_accepted(outcomes):
    assert outcomes["moved_base"][0].steps == [1, 2, 3, 4]


def test_a_finished_run_that_is_made_longer_is_on_the_new_curve_at_once(outcomes, root):
    rates = [0.01 * share for share in (2 / 3, 1 / 3, 0, 2 / 6, 1 / 6, 0)]
    run = outcomes["longer"][0]
    assert [line["lr"] for line in run.metrics] == pytest.approx(rates)
    assert run.losses == pytest.approx(PlainRun(root).train(rates).losses, abs=1e-5)


def test_the_schedule_follows_the_rows_when_the_batch_is_doubled(outcomes, root):
    rates = [0.01 * (1 - rows / 48) for rows in (4, 8, 12, 16, 20, 24, 32, 40, 48)]
    plain = PlainRun(root).train(rates[:6]).train(rates[6:], rows=8)
    run = outcomes["doubled"][0]
    assert [line["lr"] for line in run.metrics] == pytest.approx(rates)
    assert run.losses == pytest.approx(plain.losses, abs=1e-5)


def test_a_fraction_of_an_epoch_ends_with_the_step_that_completes_it(outcomes):
    run = outcomes["fraction"][0]
    assert (run.steps, run.latest_step) == ([1, 2, 3, 4], 4)
    assert "Finished" in run.log


@pytest.mark.parametrize(("name", "rate"), [("started", 0.01), ("with_optimizer", 0.003)])
def test_a_new_run_starts_from_anothers_checkpoint(outcomes, root, name, rate):
    plain = PlainRun(root).train([0.01] * 3)
    plain.rows = token_rows()
    if name == "started":
        plain.new_optimizer()
    run = outcomes[name][0]
    assert run.steps == [1, 2, 3], run.log
    assert run.losses == pytest.approx(plain.train([rate] * 3).losses[3:], abs=1e-5)


def test_the_best_checkpoint_outlives_keep_and_a_resume(outcomes, root, capsys, tmp_path):
    run = outcomes["best"][0]
    best = min(run.metrics, key=lambda line: line["eval"]["other"]["loss"])
    assert best["step"] <= 6
    assert run.saved_steps == [best["step"], 7, 8]
    assert ask(capsys, "status", root / "best")["best"]["step"] == best["step"]
    ask(capsys, "export", root / "best", tmp_path / "out", "--tag", "best")
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**default_collate(token_rows(4, seed=7))).loss
    assert loss.item() == pytest.approx(best["eval"]["other"]["loss"], abs=1e-5)


def test_each_sources_loss_is_that_of_its_own_rows(outcomes, root):
    model = AutoModelForCausalLM.from_pretrained(root / "base")
    state = dpd.find_checkpoint(root / "mixture/checkpoints").data_state()
    tables = {"rows": token_rows(), "low": token_rows(seed=3, below=5)}
    expected = {}
    for name, table in tables.items():
        batch = default_collate([table[row.row] for row in dpd.rows_of_step(state, 1) if row.source == name])
        loss = pytest.approx(model(**batch).loss.item(), abs=1e-5)
        expected[name] = {"loss": loss, "tokens": int((batch["labels"] != -100).sum())}
    assert outcomes["mixture"][0].metrics[0]["sources"] == expected


def test_output_that_goes_to_a_file_is_plain_lines_with_many_losses(outcomes):
    log = outcomes["text"][0].log
    assert not {"\r", "\x1b"} & set(log)
    assert len([line for line in log.splitlines() if line.startswith("step ") and "loss" in line]) >= 20


def test_show_refuses_a_step_whose_text_was_edited_in_place(outcomes, root, capsys):
    assert ask(capsys, "show", root / "text", "--step", 2)["verified"]
    write_lines(root / "text.jsonl", numbered(400, 2000))
    assert "step 2 can't be shown" in ask(capsys, "show", root / "text", "--step", 2, code=1)["error"]
