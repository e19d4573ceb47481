"""Each configuration trains like one plain process, keeps tied copies equal and resumes exactly, or is refused.

By default each row of the table in docs/reference/configurations.md runs once. With MATRIX=full, all its cases do.
They run on 2 stages and 2 replicas, or on as much of that as there are devices for.
"""

import dataclasses
import functools
import importlib.util
import itertools
import os
import random
import re
from pathlib import Path
from unittest import mock

import devices
import pytest
import torch
from harness import ROOT, launch
from matrix import (
    MAX_NORM,
    SAVED_AFTER,
    TABLE,
    Case,
    build,
    distances,
    run_cases,
    take_steps,
    train_plainly,
    whole_product,
    wrap,
)
from toys import error_of

PAGE = (ROOT / "docs/reference/configurations.md").read_text()
IS_FULL = os.environ.get("MATRIX") == "full"
# As shares. Adam's update hides a wrong scale of the gradients, and its moments don't. An update has the sign of a
# gradient however small, so rounding shows most there.
TOLERANCES = {
    "fp32": {"loss": 1e-5, "moments": 1e-5, "update": 1e-4},
    "fp16": {"loss": 1e-3, "moments": 1e-2, "update": 2e-2},
    "bf16": {"loss": 5e-3, "moments": 3e-2, "update": 1.5e-1},
}
# A process keeps the threads and sockets of each engine that it has had, and gets slower with each.
CASES_IN_A_LAUNCH = 5
# The whole product may have to compile two optimizers first.
TIMEOUT = 900 if IS_FULL else 400


def covering_subset():
    """One case for each row of the table, such that any two settings' values meet. None needs a compiler."""
    cases = [case for case in whole_product() if case.optimizer != "compiled"]
    trainable = [case for case in cases if case.zero or not case.fp32_accumulation]

    def pairs(among):
        return {pair for case in among for pair in itertools.combinations(enumerate(dataclasses.astuple(case)[:8]), 2)}

    wanted = pairs(trainable)
    rows = [list(row) for _, row in itertools.groupby(cases, lambda case: case.row)]
    generator = random.Random(0)
    while True:
        chosen = [generator.choice(row) for row in rows]
        if pairs(case for case in chosen if case in trainable) == wanted:
            return chosen


# With the number of ranks for each.
WORLD = max(world for world in (1, 2, 4) if world <= devices.COUNT)
PRODUCT = [
    (WORLD, dataclasses.replace(case, stages=min(WORLD, 2), zero_bubble=case.zero_bubble and WORLD > 1))
    for case in (whole_product() if IS_FULL else covering_subset())
]
BESIDES = [
    # Three replicas' gradients are added in an order that differs between the stages.
    (6, Case("fp32")),
    (2, Case("fp16", 1, fp32_accumulation=True)),
    (2, Case("bf16", 1, fp32_accumulation=True, offload=True)),
    (2, Case("bf16", 1, fp32_accumulation=True, frozen_embedding=True)),
    (2, Case("bf16", zero_bubble=True, more_config={"bf16": {"immediate_grad_update": True}})),
    (2, Case("bf16", 1, zero_bubble=True, checkpointing=True, more_config={"pipeline": {"use_reentrant": False}})),
    (2, Case("fp16", dual=True, checkpointing=True)),
    (2, Case("fp32", stages=1, checkpointing=True)),
]
if IS_FULL:
    BESIDES += [
        (6, Case("bf16", 1, fp32_accumulation=True)),
        (6, Case("bf16")),
        (6, Case("fp16")),
        (6, Case("fp32", stages=3)),
        (6, Case("bf16", stages=3, zero_bubble=True)),
        (2, Case("fp16", 1, fp32_accumulation=True, dual=True)),
        (2, Case("fp16", 1, fp32_accumulation=True, frozen_embedding=True)),
        (4, Case("bf16", 1, fp32_accumulation=True, more_config={"bf16": {"immediate_grad_update": True}})),
        (4, Case("fp16", 1, fp32_accumulation=True, more_config={"zero_optimization": {"reduce_bucket_size": 100}})),
        (4, Case("bf16", 1, more_config={"zero_optimization": {"contiguous_gradients": False}})),
        (4, Case("bf16", 1, checkpointing=True, more_config={"pipeline": {"use_reentrant": False}})),
    ]
if not Path(importlib.util.find_spec("deepspeed").origin).with_name("runtime").joinpath("pipe/dualpipev.py").exists():
    # The oldest releases that we accept have no DualPipeV.
    BESIDES = [(world, case) for world, case in BESIDES if not case.dual]


def table():
    """By a case's `row`: the wrappers that the page names, and what it says of a CPU and of a GPU."""
    rows = {}
    for line in re.findall(r"^\| ((?:fp|bf)\d\d \| [01] \|.*) \|$", PAGE, re.MULTILINE):
        precision, zero, accumulation, offload, wrappers, on_cpu, on_gpu = line.split(" | ")
        row = (precision, int(zero), accumulation == "yes", offload == "yes")
        rows[row] = re.findall(r"\w+", wrappers), on_cpu, on_gpu
    return rows


@pytest.fixture(scope="module")
def ranks_of(tmp_path_factory):
    """Each rank's result for a case. It is launched when first asked for, along with its neighbours."""

    @functools.cache
    def results(world, cases):
        try:
            return launch(world, run_cases, cases, tmp_path_factory.mktemp("matrix"), timeout=TIMEOUT).results
        except AssertionError as error:
            # Kept too, or each of the cases would launch them all again.
            return error

    def find(world, case):
        devices.require(world)
        cases = [other for ranks, other in PRODUCT + BESIDES if ranks == world]
        batch, place = divmod(cases.index(case), CASES_IN_A_LAUNCH)
        neighbours = tuple(cases[batch * CASES_IN_A_LAUNCH :][:CASES_IN_A_LAUNCH])
        ranks = results(world, neighbours)
        if isinstance(ranks, AssertionError):
            raise ranks
        return [rank[place] for rank in ranks]

    return find


def beyond_tolerance(case, ranks):
    limits = TOLERANCES[case.precision]
    return {kind: distance for kind, distance in distances(case, ranks).items() if not distance < limits[kind]}


def copies_are_equal(ranks):
    copies = [[step["weights"][TABLE] for step in rank["whole"]] for rank in ranks if TABLE in rank["state"]]
    return all(copy == copies[0] for copy in copies)


@pytest.mark.accelerator
@pytest.mark.parametrize(("world", "case"), PRODUCT + BESIDES, ids=str)
def test_a_configuration_does_what_the_table_says(world, case, ranks_of):
    wrappers, on_cpu, _ = table()[case.row]
    ranks = ranks_of(world, case)
    if on_cpu == "refused":
        assert all("grad_accum_dtype" in rank["refusal"] for rank in ranks)
        return
    assert on_cpu == ("passes, without offloading" if case.offload and not case.zero else "passes")

    assert beyond_tolerance(case, ranks) == {}
    assert copies_are_equal(ranks)
    for rank in ranks:
        assert rank["resumed"] == rank["whole"][SAVED_AFTER:]
        assert rank["resumed state"] == rank["state"]
        assert rank["wrapper"] in wrappers
        assert rank["devices"] == {devices.KIND}
        compiled = "DeepSpeedCPUAdam" if case.offload else "FusedAdam"
        assert rank["optimizer"] == (compiled if case.optimizer == "compiled" else "AdamW")
        if case.precision == "fp16":
            assert [step["skipped"] for step in rank["whole"]] == [0, 0, 0, 1, 2, 2, 2, 2]
            # It has grown, and then fallen for the overflows.
            assert rank["whole"][0]["scale"] < rank["whole"][2]["scale"] > rank["whole"][4]["scale"]
        else:
            assert rank["whole"][-1]["skipped"] == 0
    warnings = {text.partition(".")[0] for rank in ranks for text in rank["warnings"]}
    assert warnings == ({"offload_optimizer does nothing without ZeRO"} if "without" in on_cpu else set())


def test_the_table_has_each_row_once_and_claims_nothing_of_a_gpu():
    assert list(table()) == list(dict.fromkeys(case.row for case in whole_product()))
    assert {case.row for _, case in PRODUCT} == set(table())
    assert {on_gpu for _, _, on_gpu in table().values()} == {"not run"}
    assert f"{len(whole_product())} combinations" in PAGE
    for precision, limits in TOLERANCES.items():
        assert f"| {precision} | " + " | ".join(f"{100 * limit:g}%" for limit in limits.values()) in PAGE


def test_some_steps_are_clipped_and_some_are_not():
    norms = train_plainly(tied=True, frozen_embedding=False, skipped_steps=[])["norms"]
    assert [step for step, norm in norms.items() if norm < MAX_NORM / 2] == [1, 3, 6, 8]
    assert [step for step, norm in norms.items() if norm > MAX_NORM * 2] == [2, 4, 5, 7]


FAULTS = {
    "tied gradients aren't summed": Case("bf16", 1, fp32_accumulation=True, offload=True),
    "the loss isn't scaled": Case("fp16"),
    "the scale grows too early": Case("fp16", 1),
    "the norm is the first stage's": Case("fp32"),
    "the embedding gets no gradient": Case("fp32", stages=1, checkpointing=True),
}


def run_unpatched(cases, root):
    with mock.patch("ds_pipeline_data.engines.adapter.apply_patches"):
        return run_cases(cases, root)


@pytest.mark.accelerator
def test_deepspeed_alone_has_the_faults_and_the_tolerances_catch_them(tmp_path):
    """If a release of DeepSpeed makes this fail, a patch in engines/ can go once that release is the floor."""
    by_case = zip(*launch(2, run_unpatched, list(FAULTS.values()), tmp_path).results, strict=True)
    results = dict(zip(FAULTS, by_case, strict=True))
    assert [fault for fault, case in FAULTS.items() if "moments" not in beyond_tolerance(case, results[fault])] == []
    drifted = results["tied gradients aren't summed"]
    assert not copies_are_equal(drifted)
    assert "aren't equal: stage 1's differs" in drifted[1]["warnings"][0]


def wrap_uneven_groups():
    """On three stages the last has only the head, and so no group of biases."""
    cases = [Case("fp32", 1), Case("fp16"), Case("fp32"), Case("bf16", tied=False)]
    engines = [build(dataclasses.replace(case, stages=3)) for case in cases]
    errors = [error_of(lambda engine=engine: engine.train_batch(wrap(engine))) for engine in engines]
    return errors, [engine.global_steps for engine in engines]


@pytest.mark.accelerator
def test_stages_with_different_numbers_of_groups_are_refused_only_where_they_would_hang():
    for errors, steps in launch(3, wrap_uneven_groups).results:
        assert steps == [0, 0, 1, 1]
        for error in errors[:2]:
            assert "different numbers of parameter groups ({0: 2, 1: 2, 2: 1}, by stage" in error
            assert "Use one group" in error


def load_moments_before_wrap():
    trained, fresh = (build(Case("fp16", stages=min(WORLD, 2))) for _ in range(2))
    take_steps(trained, wrap(trained), 2)
    state = trained.optimizer.optimizer.state_dict()
    fresh.optimizer.optimizer.load_state_dict(state)
    wrap(fresh)
    assert state["state"]
    torch.testing.assert_close(fresh.optimizer.optimizer.state_dict()["state"], state["state"])


@pytest.mark.accelerator
def test_undoing_the_empty_step_of_fp16_spares_a_state_that_the_program_has_loaded():
    launch(min(WORLD, 2), load_moments_before_wrap)
