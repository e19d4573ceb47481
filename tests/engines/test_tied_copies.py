"""Tied copies that aren't equal: when a run is wrapped, when it saves, and in checkpoints from before the mends.

tests/stored/unmended-1 has step 3 of three cases of `matrix` on two stages, saved by a release that mended nothing.
"""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from harness import launch
from matrix import TABLE, Case, Warnings, build, take_steps, wrap
from toys import rank

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint.reshard.weights import read_weights

STORED = Path(__file__).parent.parent / "stored" / "unmended-1"
ACCUMULATING = Case("fp16", 1, fp32_accumulation=True)
STORED_CASES = {"drifted": ACCUMULATING, "equal": Case("fp16", 1), "unscaled": Case("fp16")}


def table_of(engine):
    return engine.module.get_parameter(TABLE)


def nudge_last_copy(engine):
    """By the lowest bit of one element."""
    if engine.is_last_stage():
        table_of(engine).data.view(torch.int16)[3, 4] += 1


def changed_before_wrap():
    engine = build(Case("bf16"))
    nudge_last_copy(engine)
    with Warnings() as warnings, wrap(engine) as data:
        take_steps(engine, data, 1)
    return {"warnings": warnings, "table": table_of(engine).tolist()}


def changed_before_save(folder, wait):
    engine = build(Case("bf16"))
    with Warnings() as warnings, wrap(engine) as data:
        take_steps(engine, data, 1)
        nudge_last_copy(engine)
        saved = table_of(engine).tolist()
        data.save_checkpoint(folder, wait=wait)
        whole = take_steps(engine, data, 2)
        data.load_checkpoint(folder)
        loaded = table_of(engine).tolist()
        resumed = take_steps(engine, data, 2)
    return {"warnings": warnings, "saved": saved, "loaded": loaded, "whole": whole, "resumed": resumed}


def overflow_in_one_copy(case, stage):
    """Nothing overflows but one stage's share of the table's gradient, and only in the first step."""
    engine = build(case)
    start = table_of(engine).tolist()
    with wrap(engine) as data:
        hook = table_of(engine).register_hook(lambda gradient: gradient * math.inf if rank() == stage else gradient)
        (first,) = take_steps(engine, data, 1)
        hook.remove()
        (second,) = take_steps(engine, data, 2)
    return [(step["skipped"], step["weights"][TABLE] == start) for step in (first, second)]


def frozen_after_its_masters_drifted():
    engine = build(Case("fp32", 1))
    with wrap(engine) as data:
        take_steps(engine, data, 1)
        table = table_of(engine)
        if engine.is_last_stage():
            safe_set_full_fp32_param(table, safe_get_full_fp32_param(table) + 1e-3)
        table.requires_grad_(False)
        before = table.tolist()
        take_steps(engine, data, 3)
    return before, table.tolist()


def wrapped_twice():
    """The first step isn't clipped, so its moments would show a loss scale that is applied twice."""
    moments = []
    for times in (1, 2):
        engine = build(Case("fp16"))
        for _ in range(times - 1):
            wrap(engine).close()
        with wrap(engine) as data:
            take_steps(engine, data, 1)
        moments.append([state["exp_avg"].tolist() for state in engine.basic_optimizer.state.values()])
    return moments


def subclass_with_its_own_instruction(case, name):
    from deepspeed.runtime.pipe import schedule

    engine = build(case)
    instruction = getattr(schedule, name)
    calls = []
    stock = engine._INSTRUCTION_MAP[instruction]

    def own(self, **arguments):
        calls.append(name)
        stock(self, **arguments)

    engine.__class__ = type("Own", (type(engine),), {"_INSTRUCTION_MAP": {**engine._INSTRUCTION_MAP, instruction: own}})
    with Warnings() as warnings, wrap(engine) as data:
        take_steps(engine, data, 1)
    return {"warnings": warnings, "calls": len(calls)}


def go_on(folder, case, save_to=None):
    engine = build(case)
    with Warnings() as warnings, wrap(engine) as data:
        data.load_checkpoint(folder)
        tables = [table_of(engine).tolist()]
        tables += [step["weights"][TABLE] for step in take_steps(engine, data, engine.global_steps + 3)]
        if save_to:
            data.save_checkpoint(save_to)
    return {"warnings": warnings, "tables": tables}


def scenarios(root):
    found = {name: go_on(STORED / name, case, root / name) for name, case in STORED_CASES.items()}
    return {
        **found,
        "saved again": go_on(root / "drifted", ACCUMULATING),
        "moved to fp32": go_on(root / "drifted", Case("fp32")),
        "before wrap": changed_before_wrap(),
        "before save": changed_before_save(root / "plain", wait=True),
        "before background save": changed_before_save(root / "background", wait=False),
        "overflows": [overflow_in_one_copy(ACCUMULATING, 0), overflow_in_one_copy(Case("fp16"), 1)],
        "frozen": frozen_after_its_masters_drifted(),
        "wrapped twice": wrapped_twice(),
        "own sum": subclass_with_its_own_instruction(ACCUMULATING, "ReduceTiedGrads"),
        "own backward": subclass_with_its_own_instruction(Case("fp16"), "BackwardPass"),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("tied")


@pytest.fixture(scope="module")
def stages(root):
    """By scenario, the first stage's result and the last's."""
    first, last = launch(2, scenarios, root).results
    return {name: (first[name], last[name]) for name in first}


def test_wrap_says_that_copies_differ_and_a_step_makes_them_equal(stages):
    first, last = stages["before wrap"]
    (warning,) = first["warnings"] + last["warnings"]
    assert f"{TABLE} aren't equal: stage 1's differs" in warning
    assert first["table"] == last["table"]


@pytest.mark.parametrize(("scenario", "folder"), [("before save", "plain"), ("before background save", "background")])
def test_a_save_notices_one_bit_and_keeps_both_copies(stages, root, scenario, folder):
    first, last = stages[scenario]
    (warning,) = first["warnings"] + last["warnings"]
    assert f"{TABLE} aren't equal: stage 1's differs" in warning
    assert first["saved"] != last["saved"]
    for stage in (first, last):
        assert stage["loaded"] == stage["saved"]
        assert stage["resumed"] == stage["whole"]
    assert dict(read_weights(dpd.find_checkpoint(root / folder)))[TABLE].tolist() == first["saved"]


def test_an_overflow_in_one_copys_gradient_skips_that_step_on_all_stages(stages):
    assert stages["overflows"] == ([[(1, True), (1, False)]] * 2,) * 2


def test_the_copies_of_a_weight_that_is_frozen_in_mid_run_stay_as_they_are(stages):
    (first_before, first), (_, last) = stages["frozen"]
    assert first == last == first_before


def test_an_engine_is_patched_once(stages):
    for once, twice in stages["wrapped twice"]:
        assert once == twice


def test_a_subclass_keeps_its_own_instructions_and_is_warned(stages):
    own_sum, _ = stages["own sum"]
    own_backward, _ = stages["own backward"]
    assert (own_sum["calls"], own_backward["calls"]) == (1, 6)
    assert "Own sums tied gradients in its own way" in own_sum["warnings"][0]
    assert "Own has a backward pass of its own" in own_backward["warnings"][0]


def stored_distance():
    """From DeepSpeed's files alone. The table is the first tensor of the last stage's first group."""
    folder = STORED / "drifted/global_step3"
    original = torch.load(folder / "layer_00-model_states.pt")["weight"].flatten().float()
    optimizer = torch.load(folder / "zero_pp_rank_0_mp_rank_01_optim_states.pt", weights_only=False)
    copy = optimizer["optimizer_state_dict"]["single_partition_of_fp32_groups"][0][: len(original)]
    return ((copy - original).norm() / original.norm()).item()


def test_a_checkpoint_whose_copies_had_drifted_loads_with_a_warning_and_they_are_equal_from_then_on(stages):
    first, last = stages["drifted"]
    (warning,) = first["warnings"] + last["warnings"]
    percent = re.search(rf"{TABLE} have drifted apart: stage 1's differs from stage 0's by (\S+)%", warning)[1]
    assert float(percent) == pytest.approx(100 * stored_distance(), rel=0.05)
    assert first["tables"] == last["tables"]
    assert first["tables"][0] != first["tables"][-1]


@pytest.mark.parametrize("scenario", ["equal", "saved again", "moved to fp32"])
def test_other_checkpoints_load_with_equal_copies_and_no_warning(stages, scenario):
    first, last = stages[scenario]
    assert first["warnings"] + last["warnings"] == []
    assert first["tables"] == last["tables"]


def test_a_checkpoint_of_unscaled_fp16_loads_with_a_warning(stages):
    first, last = stages["unscaled"]
    (warning,) = first["warnings"] + last["warnings"]
    assert "a loss scale that it had never applied" in warning


def test_reading_the_weights_warns_too_and_needs_no_optimizer_files(tmp_path):
    checkpoint = dpd.find_checkpoint(shutil.copytree(STORED / "drifted", tmp_path / "run"))
    with Warnings() as warnings:
        weights = dict(read_weights(checkpoint))
    assert ["have drifted apart" in text for text in warnings] == [True]
    for file in checkpoint.path.glob("*_optim_states.pt"):
        file.unlink()
    assert torch.equal(dict(read_weights(checkpoint))[TABLE], weights[TABLE])
