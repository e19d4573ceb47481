"""Weight passes change when a gradient is computed, and nothing else. test_matrix.py has them in each configuration."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from harness import launch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_engines import ReportingEngine, classifier, subclassed_engine
from toys import WIDTH, Block, Rows, error_of, make_engine
from transformers.pytorch_utils import Conv1D

import ds_pipeline_data as dpd
from ds_pipeline_data.engines.schedules import BACKWARD, FORWARD, WEIGHT_PASS, stage_instructions, step_duration
from ds_pipeline_data.engines.weight_gradients import WeightGradients, deferrable_layers

LAYOUTS = [(stages, micro_batches) for stages in (1, 2, 3, 4, 7) for micro_batches in (1, 2, 5, 8, 16)]


def test_weight_passes_follow_their_backward_passes_and_leave_deepspeeds_order_alone():
    for stages, micro_batches in LAYOUTS:
        for stage in range(stages):
            own = stage_instructions("zero_bubble", stage, stages, micro_batches)
            assert [name for name in own if name != WEIGHT_PASS] == list(
                stage_instructions("1f1b", stage, stages, micro_batches)
            )
            waiting = [own[:end].count(BACKWARD) - own[:end].count(WEIGHT_PASS) for end in range(len(own))]
            assert 0 <= min(waiting) <= max(waiting) <= stage + 1
            assert waiting[own.index("ReduceTiedGrads")] == 0


def test_the_idle_time_is_that_of_the_paper():
    """For passes of one unit each, 1F1B waits 3 units for each further stage, and ZB-H1 waits 1."""
    for stages, micro_batches in LAYOUTS:
        whole, split = {FORWARD: 1, BACKWARD: 2}, {FORWARD: 1, BACKWARD: 1, WEIGHT_PASS: 1}
        assert step_duration("1f1b", micro_batches, [whole] * stages) == 3 * (micro_batches + stages - 1)
        if micro_batches >= stages:
            assert step_duration("zero_bubble", micro_batches, [split] * stages) == 3 * micro_batches + stages - 1


class Scaled(nn.Linear):
    def forward(self, values):
        return 2 * super().forward(values) + self.weight.sum()


class Recomputed(nn.Sequential):
    is_reentrant = True

    def forward(self, values):
        return checkpoint(super().forward, values, use_reentrant=self.is_reentrant)


class RecomputedInPlace(Recomputed):
    is_reentrant = False


class Probing(nn.Sequential):
    """It takes a gradient of its own in the forward pass: to look at it, or to be penalised by it."""

    penalises = False

    def forward(self, values):
        outputs = super().forward(values)
        (gradient,) = torch.autograd.grad(outputs.sum(), values, retain_graph=True, create_graph=self.penalises)
        return outputs + gradient.square()


class Penalised(Probing):
    penalises = True


class Learning(nn.Sequential):
    """It runs a backward pass of its own in the forward pass."""

    def forward(self, values):
        super().forward(values.detach().requires_grad_()).float().sum().backward()
        return super().forward(values)


def twice():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer)


MODELS = {
    "changed in place": lambda: nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 6, bias=False)),
    "a subclass that uses its weight again": lambda: Scaled(6, 6),
    "GPT-2's layer": lambda: nn.Sequential(Conv1D(9, 6), Conv1D(6, 9)),
    "one layer twice": twice,
    "a probe of a gradient": lambda: Probing(nn.Linear(6, 9), nn.Tanh(), Conv1D(6, 9)),
    "a gradient penalty": lambda: Penalised(nn.Linear(6, 9), nn.Tanh(), Conv1D(6, 9)),
    "a backward pass of its own": lambda: Learning(nn.Linear(6, 6)),
    "reentrant checkpointing": lambda: Recomputed(nn.Linear(6, 6), nn.Dropout(0.5), nn.Linear(6, 6)),
    "other checkpointing": lambda: RecomputedInPlace(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_deferred_gradients_are_autograds(name, autocast):
    torch.manual_seed(0)
    plain = MODELS[name]()
    model = copy.deepcopy(plain)
    batches = torch.randn(3, 2, 5, 6)

    def backward(module, batch):
        torch.manual_seed(1)
        inputs = batch.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outputs = module(inputs)
        outputs.float().square().sum().backward()
        return inputs.grad

    tolerance = {"rtol": 2e-2, "atol": 2e-2} if autocast else {}
    gradients = WeightGradients()
    with gradients.deferring(model):
        for batch in batches:
            gradients.begin_backward()
            torch.testing.assert_close(backward(model, batch), backward(plain, batch), **tolerance)
        first, right = deferrable_layers(model)[0].weight, deferrable_layers(plain)[0].weight
        assert first.grad is None or not torch.allclose(first.grad, right.grad)
        for _ in batches:
            gradients.compute_oldest()
    for own, right in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(own.grad, right.grad, **tolerance)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_backward_pass_before_the_engines_first_is_kept():
    layer, gradients = Learning(nn.Linear(6, 6)), WeightGradients()
    with gradients.deferring(layer):
        layer(torch.ones(3, 6))
        gradients.begin_backward()
        gradients.compute_oldest()
    assert torch.equal(layer[0].weight.grad, torch.full((6, 6), 3.0))


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_weight_is_called_once_for_each_weight_pass(register):
    layer, gradients, calls = nn.Linear(3, 2), WeightGradients(), []
    getattr(layer.weight, register)(lambda _: calls.append(None))
    with gradients.deferring(layer):
        for done in range(3):
            gradients.begin_backward()
            layer(torch.ones(1, 3, requires_grad=True)).sum().backward()
            assert len(calls) == done
            gradients.compute_oldest()
    assert len(calls) == 3


def test_frozen_and_compiled_layers_are_left_alone():
    layers = [nn.Linear(2, 2) for _ in range(4)]
    layers[0].requires_grad_(False)
    layers[1].compile()
    assert deferrable_layers(nn.Sequential(*layers[:2], torch.compile(layers[2]), layers[3])) == [layers[3]]


def test_a_factor_that_is_changed_before_its_weight_pass_is_refused():
    layer, gradients = nn.Linear(3, 2), WeightGradients()
    with gradients.deferring(layer):
        inputs = torch.ones(1, 3, requires_grad=True).clone()
        gradients.begin_backward()
        layer(inputs).sum().backward()
        inputs.detach().zero_()
        with pytest.raises(dpd.DataError, match=r'shape \[2, 3\].*changed in place.*pipeline_schedule="1f1b"'):
            gradients.compute_oldest()


# On the engine


def linear_stages():
    """Each stage ends with a linear layer, whose output's gradient is the very buffer that it was received into."""
    torch.manual_seed(0)
    return [module for index in range(3) for module in (Block(index), nn.Linear(WIDTH, WIDTH))]


def train_by(schedules, **module_options):
    """Return the losses, this rank's weights, and the last step's measurement and trace."""
    engine = make_engine(3, per_step=5, layers=linear_stages(), **module_options)
    engine.module.count_flops = lambda inputs: 10 * len(inputs)
    losses, state = [], None
    for schedule in schedules:
        with dpd.wrap(Rows(64), engine, inputs="x", labels="y", seed=0, pipeline_schedule=schedule) as data:
            if state is not None:
                data.load_state_dict(state)
            meter = data.meter()
            losses += [engine.train_batch(data).item() for _ in data.steps(max_steps=engine.global_steps + 2)]
            measurement, trace, state = meter.read(), meter.trace_events(), data.state_dict()
            losses.append(dpd.evaluate(engine, Rows(7), inputs="x", labels="y").loss)
    return losses, [weight.detach() for weight in engine.module.parameters()], measurement, trace


def train_each_way():
    return {
        "plain": train_by(["1f1b", "1f1b"]),
        "switched on": train_by(["1f1b", "zero_bubble"]),
        "switched off": train_by(["zero_bubble", "1f1b"], dynamic_shape=True),
    }


@pytest.fixture(scope="module")
def by_rank():
    return launch(3, train_each_way).results


@pytest.mark.accelerator
def test_the_schedule_may_be_switched_between_steps_and_changes_no_result(by_rank):
    for runs in by_rank:
        for name in ("switched on", "switched off"):
            assert runs[name][0] == pytest.approx(runs["plain"][0], rel=1e-5)
            torch.testing.assert_close(runs[name][1], runs["plain"][1])


@pytest.mark.accelerator
def test_all_ranks_get_the_same_times_and_rank_zero_their_trace(by_rank):
    _, _, measurement, trace = by_rank[0]["switched on"]
    assert [runs["switched on"][2:] for runs in by_rank[1:]] == [(measurement, [])] * 2
    assert measurement.flops == 10 * 2 * 5

    slices = [event for event in json.loads(json.dumps(trace)) if event["ph"] == "X"]
    passes = [event for event in slices if event["name"] in ("forward", "backward", "weight gradients")]
    starts = {stage: min(event["ts"] for event in slices if event["args"]["stage"] == stage) for stage in range(3)}
    window = max(event["ts"] + event["dur"] - starts[event["args"]["stage"]] for event in passes)
    for stage, share in enumerate(measurement.busy_shares):
        own = [event for event in passes if event["args"]["stage"] == stage]
        assert share == pytest.approx(sum(event["dur"] for event in own) / window, abs=0.01)
        deferred = [event["args"] for event in own if event["name"] == "weight gradients"]
        assert deferred == [{"step": 4, "stage": stage, "micro_batch": number} for number in range(5 if stage else 0)]
    assert measurement.idle_share == pytest.approx(1 - sum(measurement.busy_shares) / 3)
    assert "weight gradients" not in {event["name"] for event in by_rank[0]["switched off"][3]}


def refusals():
    def wrap(engine, schedule="zero_bubble"):
        return error_of(dpd.wrap, Rows(64), engine, inputs="x", labels="y", pipeline_schedule=schedule)

    overlapping = {"zero_optimization": {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 100}}
    return [
        wrap(make_engine(2, per_step=4, dual=True)),
        wrap(subclassed_engine(ReportingEngine, 2, classifier())),
        wrap(make_engine(2, config=overlapping)),
        wrap(make_engine(2), "zero_bubble" if dist.get_rank() else "1f1b"),
        wrap(make_engine(2), "zbv"),
    ]


def test_what_it_cannot_do_is_refused_on_every_rank():
    reasons = [
        "DualPipeVModule",
        "ReportingEngine has its own",
        "overlap_comm",
        "different values",
        "'zbv' is not known",
    ]
    for errors in launch(2, refusals).results:
        assert [reason for reason, error in zip(reasons, errors, strict=True) if reason not in error] == []


def train_with_tensor_ranks():
    losses = {}
    for schedule in ("1f1b", "zero_bubble"):
        engine = make_engine(2, per_step=3, tensor_ranks=2)
        with dpd.wrap(Rows(64), engine, inputs="x", labels="y", seed=0, pipeline_schedule=schedule) as data:
            meter = data.meter()
            losses[schedule] = [engine.train_batch(data).item() for _ in data.steps(max_steps=3)]
            shares = meter.read().busy_shares
    return losses, shares


def test_tensor_ranks_train_alike_and_share_their_stages_time():
    for losses, shares in launch(4, train_with_tensor_ranks).results:
        assert losses["zero_bubble"] == pytest.approx(losses["1f1b"], rel=1e-5)
        assert [0 < share < 1 for share in shares] == [True, True]
