"""The YAML run's keys for memory and time change no loss, alone or together, and may be switched at a resume."""

import json
from unittest import mock

import pytest
import torch
from commands import QUICKSTART, ask
from harness import launch
from torch._dynamo.utils import counters
from toy_corpora import write_lines
from yaml_runs import SMALL, run_here

from ds_pipeline_data.cli.main import main
from ds_pipeline_data.models.split.layers import DecoderLayer
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.optimizers import build_optimizer

FOUR_LAYERS = ["model.config.num_hidden_layers=4", "train.global_batch_size=12", "data.sequence_length=64"]
FOUR_LAYERS += ["model.config.intermediate_size=128"]
BF16 = "deepspeed.bf16.enabled=true"
ZERO_BUBBLE = "train.pipeline_schedule=zero_bubble"


def auto(memory):
    return ["model.partition=[3,1]", "model.activation_checkpointing=auto", f"model.gpu_memory={memory}B"]


def counting_forward_passes(folder, *overrides):
    """Return a run's outcome, and how often each of this rank's decoder layers has run for a micro-batch."""
    calls = {}
    forward = DecoderLayer.forward

    def counted(layer, inputs):
        if type(inputs[0]) is torch.Tensor and layer.training:
            calls[layer.index] = calls.get(layer.index, 0) + 1
        return forward(layer, inputs)

    with mock.patch.object(DecoderLayer, "forward", counted):
        outcome = run_here(folder, *overrides)
    return outcome, calls


def all_runs(root, cache, memory):
    def run(name, steps, *overrides):
        return counting_forward_passes(root / name, cache, *FOUR_LAYERS, f"train.steps={steps}", *overrides)

    runs = {"plain": run("plain", 4), "auto": run("auto", 4, *auto(memory)), "too small": run("small", 1, *auto(1000))}
    run("switched", 1, "train.optimizer_arguments.eps=1e-8", "model.partition=[1,3]")
    shares = ["model.partition=[2,2]", "model.activation_checkpointing=[0,0.5]"]
    runs["switched"] = run("switched", 4, ZERO_BUBBLE, *shares, "train.trace_steps=[2,3]")
    runs["another optimizer"] = run("switched", 5, "train.optimizer=sgd")
    for name, precision in (("8-bit", []), ("8-bit in bf16", [BF16, "deepspeed.zero_optimization.stage=1"])):
        optimizer = ["train.optimizer=adamw_8bit", "train.optimizer_arguments.min_8bit_size=64", *precision]
        runs[name] = run(name, 4, *optimizer)
        run(f"{name}, resumed", 2, *optimizer)
        runs[f"{name}, resumed"] = run(f"{name}, resumed", 4, *optimizer)
    runs["by reference"] = run("reference", 4, "train.optimizer=torch.optim:Adam")
    return runs


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("memory")


@pytest.fixture(scope="module")
def runs(root, cache):
    """Each run's outcome and calls on both ranks. `auto` gets just what the first stage needs with two recomputed."""
    from ds_pipeline_data.cli.plan import plan

    two_recomputed = ["model.partition=[3,1]", "model.activation_checkpointing=[0.6,0]"]
    stages = plan(str(QUICKSTART), [*SMALL, cache, *FOUR_LAYERS, *two_recomputed], 2, "1GB", None).facts["stages"]
    first, last = launch(2, all_runs, root, cache, round(stages[0]["peak_memory"] / 0.9) + 9, timeout=300).results
    return {name: (first[name][0], first[name][1] | last[name][1]) for name in first}


def test_auto_recomputes_only_what_does_not_fit(runs):
    outcome, calls = runs["auto"]
    assert outcome.losses == pytest.approx(runs["plain"][0].losses, rel=1e-6)
    assert "The stages recompute [2, 0] of their [3, 1] decoder layers" in outcome.log, outcome.log
    assert calls == {0: 32, 1: 32, 2: 16, 3: 16}
    outcome, calls = runs["too small"]
    assert "Stage 0 may not fit" in outcome.log
    assert set(calls.values()) == {8}


def test_the_partition_the_shares_and_the_schedule_may_change_at_a_resume(runs):
    outcome, calls = runs["switched"]
    assert outcome.losses == pytest.approx(runs["plain"][0].losses, rel=1e-5)
    assert calls == {0: 12, 1: 12, 2: 24, 3: 12}


def test_other_optimizers_train_and_resume_but_cannot_take_over_a_run(runs):
    plain = runs["plain"][0].losses
    # Without weight decay it is AdamW.
    assert runs["by reference"][0].losses == pytest.approx(plain, rel=1e-6)
    for name in ("8-bit", "8-bit in bf16"):
        assert runs[name][0].losses == pytest.approx(plain, rel=5e-3)
        assert runs[name][0].losses != plain
        assert runs[f"{name}, resumed"][0].losses == runs[name][0].losses
    assert "train.optimizer is 'sgd', but the run was trained with 'adamw'" in runs["another optimizer"][0].log


def test_the_metrics_status_and_the_trace_say_where_the_time_goes(runs, root, capsys):
    # For each token: 4 layers of 7 matrices and the head, in 3 passes; and attention to half of a row's 64 tokens.
    flops = 12 * 64 * 2 * 3 * (4 * (4 * 16 * 16 + 3 * 16 * 128) + 257 * 16 + 4 * 16 * 64)
    for metrics in runs["switched"][0].metrics:
        assert [0 < share < 1 for share in metrics["busy_shares"]] == [True, True]
        assert metrics["idle_share"] == pytest.approx(1 - sum(metrics["busy_shares"]) / 2, abs=1e-3)
        seconds = metrics["tokens"] / metrics["tokens_per_second"]
        assert metrics["flops_per_second"] * seconds == pytest.approx(flops, rel=1e-3)

    balance = ask(capsys, "status", root / "switched")["balance"]
    assert main(["status", str(root / "switched")]) == 0
    assert f"| {balance['busy_shares'][1]:4.0%}\nThe pipeline was idle" in capsys.readouterr().out

    events = json.loads((root / "switched/trace.json").read_text())["traceEvents"]
    forwards = [(event["args"]["stage"], event["args"]["step"]) for event in events if event["name"] == "forward"]
    assert sorted(forwards) == [(stage, step) for stage in (0, 1) for step in (2, 3) for _ in range(4)]
    assert not (root / "plain/trace.json").exists()


def compiled_runs(root, cache):
    records = [{"prompt": "Count.", "completion": "1 " * (1 + number % 19)} for number in range(60)]
    write_lines(root / f"{torch.distributed.get_rank()}.jsonl", records)
    torch.distributed.barrier()
    regrouped = [f"data.sources.docs={{path: {root}/0.jsonl, packing: none, validation: 0.1}}", "data.regroup=true"]
    lora = ["model.lora={r: 2, lora_dropout: 0.2}", "model.activation_checkpointing=[0.5,1]"]
    experts = (
        "model.config={model_type: mixtral, num_local_experts: 4, num_key_value_heads: 1, output_router_logits: true}"
    )
    found = {}
    for name, overrides in {"lora": [*regrouped, *lora], "experts": [experts]}.items():
        for compiles in (False, True):
            counters.clear()
            # Everything but the generation of kernels, which takes minutes. The benchmark has that.
            with torch.compiler.set_stance(force_backend="aot_eager"):
                settings = [cache, *FOUR_LAYERS, "train.steps=3", f"model.compile={compiles}", *overrides]
                outcome = run_here(root / f"{name}-{compiles}", *settings)
            found[name, compiles] = outcome, counters["stats"]["unique_graphs"], len(counters["graph_break"])
    return found


@pytest.mark.slow
def test_compiled_layers_share_unbroken_graphs_and_train_as_plain_ones(tmp_path, cache):
    for found in launch(2, compiled_runs, tmp_path, cache, timeout=400).results:
        for name in ("lora", "experts"):
            (plain, no_graphs, _), (compiled, graphs, breaks) = found[name, False], found[name, True]
            assert (compiled.code, no_graphs, breaks) == (0, 0, 0), compiled.log
            assert graphs == 1 if name == "experts" else graphs > 0
            for key in ["loss", "grad_norm", *(["aux_loss", "expert_balance"] if name == "experts" else [])]:
                assert [step[key] for step in compiled.metrics] == pytest.approx(
                    [step[key] for step in plain.metrics], rel=1e-4
                )


class Forwarding(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


class ForwardingSGD(torch.optim.SGD):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(("kind", "betas"), [(Forwarding, (0.9, 0.95)), (ForwardingSGD, None)])
def test_an_optimizer_that_forwards_its_arguments_gets_the_runs_defaults(kind, betas):
    config = load_config(str(QUICKSTART), [f"train.optimizer={__name__}:{kind.__name__}", "train.weight_decay=0"])
    defaults = build_optimizer([torch.nn.Parameter(torch.ones(2))], config).defaults
    assert (defaults.get("betas"), defaults["weight_decay"]) == (betas, 0)
