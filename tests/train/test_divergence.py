"""Runs that diverge, on the real engine, and the advice that they give."""

import contextlib
import math
import re
import threading

import pytest
import torch
from commands import QUICKSTART, ask
from harness import launch
from matrix import allow_fp16
from yaml_runs import after_recording, by_name, run_here

from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.run.divergence import advice


@contextlib.contextmanager
def poisoned(step, in_gradient=False):
    """The micro-batch that first comes at `step` gives NaN, then and whenever it comes again."""
    is_due = threading.Event()
    batches = []

    def spoil(module, inputs, output):
        if not isinstance(module, torch.nn.Embedding) or not output.requires_grad:
            return None
        if is_due.is_set() and not batches:
            batches.append(inputs[0].clone())
        if not batches or not torch.equal(batches[0], inputs[0]):
            return None
        if in_gradient:
            output.register_hook(lambda gradient: gradient * math.nan)
            return None
        return output * math.nan

    with after_recording(step - 1, is_due.set), torch.nn.modules.module.register_module_forward_hook(spoil):
        yield


@contextlib.contextmanager
def poisoned_evaluations(after_step):
    """Once that step is over, evaluations give NaN. Training is untouched."""
    is_due = threading.Event()

    def spoil(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and is_due.is_set() and not torch.is_grad_enabled():
            return output * math.nan
        return None

    with after_recording(after_step, is_due.set), torch.nn.modules.module.register_module_forward_hook(spoil):
        yield


def diverging_runs(root, cache):
    outcomes = {}

    def run(name, folder, *overrides):
        outcomes[name] = run_here(root / folder, cache, "checkpoint.every=1", "checkpoint.keep=1", *overrides)

    run("absurd rate", "absurd", "train.lr=1e30")

    with poisoned(6):
        run("bad loss", "data", "train.steps=8")
        skip, lower_rate = re.findall(r"'(\S+=\S+)'", outcomes["bad loss"].log)
        run("advice followed", "data", "train.steps=7", skip, lower_rate)
        run("requeued", "data", "train.steps=8", skip, lower_rate)
    with poisoned(5, in_gradient=True):
        run("bad gradient", "gradient", "checkpoint.every=2")
    evaluated = ["data.sources.docs.validation=0.1", "eval.every=2", "eval.max_samples=3", "train.steps=6"]
    with poisoned_evaluations(after_step=2):
        run("bad evaluation", "evaluation", *evaluated)

    allow_fp16()
    fp16 = "deepspeed.fp16={enabled: true, hysteresis: 1}"
    with poisoned(2), poisoned(3, in_gradient=True):
        run("some overflows", "fp16", fp16, "train.steps=4")
    stuck = ["deepspeed.zero_optimization.stage=1", "deepspeed.fp16={initial_scale_power: 22, min_loss_scale: 4194304}"]
    run("endless overflows", "stuck", fp16, *stuck, "train.steps=60", "checkpoint.every=15")
    return outcomes


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("divergence")


@pytest.fixture(scope="module")
def outcomes(root, cache):
    return by_name(launch(2, diverging_runs, root, cache))


def test_an_absurd_rate_fails_the_run_and_nothing_of_it_is_exported(outcomes, root, capsys):
    for outcome in outcomes["absurd rate"]:
        assert outcome.code == 1
        assert "Start again in another output_dir, with a lower train.lr" in outcome.log
        assert "Finished" not in outcome.log
        assert (outcome.steps, outcome.saved_steps) == ([1, 2], [1])
    assert "diverged" in ask(capsys, "export", root / "absurd", root / "new/model", code=1)["error"]
    assert not (root / "new").exists()
    assert ask(capsys, "status", root / "absurd")["diverged"]["last_sound_step"] == 1


def test_the_run_goes_back_to_a_checkpoint_that_a_good_step_followed_even_with_keep_1(outcomes):
    for outcome in outcomes["bad loss"]:
        assert outcome.code == 1
        assert "diverged at step 6: the loss is nan. Resume from the last good checkpoint, global_step4" in outcome.log
        assert (outcome.saved_steps, outcome.latest_step) == ([4, 5], 4)
        assert (outcome.steps[-1], outcome.metrics[-1]["loss"]) == (6, None)


def test_the_advice_works_and_may_stay_in_the_command(outcomes):
    followed = outcomes["advice followed"][0]
    requeued = outcomes["requeued"][0]
    assert (followed.code, requeued.code) == (0, 0)
    assert requeued.metrics[:7] == followed.metrics
    assert [line["lr"] for line in requeued.metrics[3:]] == pytest.approx([5e-3] + [2.5e-3] * 4)
    assert all(line["loss"] for line in requeued.metrics)
    assert requeued.saved_steps == [7, 8]


def test_weights_that_a_finite_loss_has_spoilt_are_noticed(outcomes):
    for outcome in outcomes["bad gradient"]:
        assert outcome.code == 1
        assert "step 5: the weights, buffers or optimizer state are no longer finite." in outcome.log
        assert "no longer finite. Resume from the last good checkpoint, global_step2" in outcome.log
        assert outcome.metrics[-1]["loss"] is not None
        assert (outcome.saved_steps, outcome.latest_step) == ([2, 4], 2)


def test_an_evaluations_loss_alone_ends_the_run(outcomes):
    for outcome in outcomes["bad evaluation"]:
        assert outcome.code == 1
        assert (
            "diverged at step 4: the loss on docs is nan. Resume from the last good checkpoint, global_step2"
            in outcome.log
        )
        assert (outcome.steps, outcome.saved_steps, outcome.latest_step) == ([1, 2, 3, 4], [2, 3], 2)
        assert all(math.isfinite(line["loss"]) for line in outcome.metrics)
        assert [outcome.metrics[index]["eval"]["docs"]["loss"] is None for index in (1, 3)] == [False, True]


def test_an_overflow_in_fp16_is_no_divergence(outcomes):
    assert [outcome.code for outcome in outcomes["some overflows"]] == [0, 0]
    metrics = outcomes["some overflows"][0].metrics
    assert [line.get("overflow", False) for line in metrics] == [False, True, True, False]
    assert [line["loss"] is None for line in metrics] == [False, True, False, False]


def test_a_run_that_overflows_for_ever_ends_and_deletes_nothing(outcomes):
    for outcome in outcomes["endless overflows"]:
        assert outcome.code == 1
        assert "50 steps in a row have overflowed" in outcome.log
        assert (outcome.steps[-1], outcome.saved_steps) == (50, [15, 30, 45])


def test_the_advice_keeps_earlier_skips_and_offers_no_rate_that_would_be_ignored():
    overrides = ["data.skip_steps=[[2,2],[5,6]]", "train.warmup_steps=0", "deepspeed.scheduler.type=WarmupLR"]
    text = advice(load_config(QUICKSTART, overrides), "global_step4", last_sound_step=5, step=6)
    assert "'data.skip_steps=[[2,2],[5,8]]'" in text
    assert "lr_scale" not in text
