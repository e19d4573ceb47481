"""After `train_batch` has raised on every rank, loading a checkpoint gives the run that wasn't interrupted."""

import itertools

import pytest
import torch
from harness import launch
from torch.overrides import TorchFunctionMode
from toys import FIELDS, Block, Rows, error_of, losses, make_engine, squared_error, train

import ds_pipeline_data as dpd

ZERO_1 = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
BF16 = {"bf16": {"enabled": True}}
CONFIGS = {
    "fp32": {},
    "ZeRO-1": ZERO_1,
    "bf16": BF16,
    "bf16, ZeRO-1": {**BF16, **ZERO_1},
    "bf16, ZeRO-1, fp32 gradients": {**BF16, **ZERO_1, "data_types": {"grad_accum_dtype": "fp32"}},
}
# DeepSpeed itself fails with these timers on more than one stage.
TIMED = {"wall_clock_breakdown": True, "steps_per_print": 1000}
ONE_STAGE_CONFIGS = {
    **CONFIGS,
    "timed": TIMED,
    "timed, ZeRO-1": {**TIMED, **ZERO_1},
    "ZeRO-1, overlapped": {"zero_optimization": {**ZERO_1["zero_optimization"], "overlap_comm": True}},
    "ZeRO-1, offloaded": {
        "zero_optimization": {**ZERO_1["zero_optimization"], "offload_optimizer": {"device": "cpu"}},
        "zero_force_ds_cpu_optimizer": False,
    },
}


class InjectedError(Exception):
    pass


class Tripwire:
    """Raises when the armed place is reached for the n-th time."""

    def __init__(self):
        self._place = None
        self._passes_left = 0

    def arm(self, place, nth):
        self._place = place
        self._passes_left = nth

    def reach(self, place):
        if place != self._place:
            return
        self._passes_left -= 1
        if self._passes_left == 0:
            raise InjectedError(place)


def wired_engine(stages, config, tripwire, **options):
    """An engine whose every stage reaches the tripwire halfway through its forward and its backward passes."""

    def on_output(block, inputs, output):
        tripwire.reach("forward")
        output.register_hook(lambda gradient: tripwire.reach("backward"))

    def loss_fn(output, labels):
        tripwire.reach("loss")
        return squared_error(output, labels)

    layers = [Block(index, dropout=0.1) for index in range(4)]
    for block in layers[:: 4 // stages]:
        block.register_forward_hook(on_output)
    engine = make_engine(stages, per_step=4, layers=layers, loss_fn=loss_fn, config=config, **options)
    engine.basic_optimizer.register_step_pre_hook(lambda *_: tripwire.reach("optimizer"))
    return engine


def outcome(engine, data):
    found = losses(train(engine, data, max_steps=5))
    return found, [parameter.tolist() for parameter in engine.module.parameters()]


def fail_and_load(folder, stages, configs, failures):
    """The cases that end otherwise than the uninterrupted run. A failure is a (place, nth) for each stage."""
    differing = []
    for name, config in configs.items():
        tripwire = Tripwire()
        engine = wired_engine(stages, config, tripwire)
        data = dpd.wrap(Rows(64, noisy=True), engine, **FIELDS, seed=0)
        train(engine, data, max_steps=2)
        data.save_checkpoint(folder / name)
        expected = outcome(engine, data)
        data.load_checkpoint(folder / name)
        for failure in failures:
            tripwire.arm(*failure[engine.stage_id])
            with pytest.raises(InjectedError):
                train(engine, data, max_steps=5)
            data.load_checkpoint(folder / name)
            if outcome(engine, data) != expected:
                differing.append((name, failure))
            data.load_checkpoint(folder / name)
    return differing


@pytest.mark.parametrize("replicas", [1, 2])
def test_on_one_stage(tmp_path, replicas):
    failures = [[("forward", 3)], [("loss", 7)], [("backward", 2)], [("optimizer", 1)]]
    job = launch(replicas, fail_and_load, tmp_path, 1, ONE_STAGE_CONFIGS, failures)
    assert job.results == [[]] * replicas


@pytest.mark.parametrize("replicas", [1, 2])
def test_on_two_stages(tmp_path, replicas):
    # Both stages come out only if they fail between the same two transfers. The first is a micro-batch ahead.
    failures = [
        [("forward", 4), ("loss", 3)],
        [("backward", 2), ("backward", 3)],
        [("optimizer", 1), ("optimizer", 1)],
    ]
    job = launch(2 * replicas, fail_and_load, tmp_path, 2, CONFIGS, failures)
    assert job.results == [[]] * 2 * replicas


class FailingOperation(TorchFunctionMode):
    """Raises at the n-th torch operation after a step's backward passes, as running out of memory would."""

    def __init__(self, backward_passes, nth):
        super().__init__()
        self._backward_passes_left = backward_passes
        self._operations_left = nth

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.backward:
            self._backward_passes_left -= 1
        # Leaving no_grad counts as an operation, but can't fail.
        elif self._backward_passes_left == 0 and function is not torch._C._set_grad_enabled:
            self._operations_left -= 1
            if self._operations_left == 0:
                raise InjectedError(function)
        return function(*args, **(kwargs or {}))


def fail_throughout_the_update(folder, config):
    """For failures all through reducing the gradients and stepping: whether the run then ends as it should."""
    engine = make_engine(1, layers=[Block(0), Block(1)], config=config)
    data = dpd.wrap(Rows(64), engine, **FIELDS, seed=0)
    train(engine, data, max_steps=3)
    data.save_checkpoint(folder)
    expected = outcome(engine, data)
    as_expected = []
    for nth in itertools.count(1, 7):
        data.load_checkpoint(folder)
        try:
            with FailingOperation(engine.micro_batches, nth):
                engine.train_batch(data)
        except InjectedError:
            data.load_checkpoint(folder)
            as_expected.append(outcome(engine, data) == expected)
        else:
            break
    return as_expected


@pytest.mark.parametrize("name", [*CONFIGS, "ZeRO-1, offloaded"])
def test_anywhere_between_the_last_backward_pass_and_the_end_of_the_step(tmp_path, name):
    (as_expected,) = launch(1, fail_throughout_the_update, tmp_path, ONE_STAGE_CONFIGS[name]).results
    assert len(as_expected) > 10
    assert all(as_expected)


def two_groups(module):
    matrices = [parameter for parameter in module.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in module.parameters() if parameter.ndim == 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])


def fail_inside_the_optimizer(folder):
    tripwire = Tripwire()
    engine = wired_engine(1, ZERO_1, tripwire, optimizer=two_groups)
    data = dpd.wrap(Rows(64), engine, **FIELDS)
    data.save_checkpoint(folder)
    tripwire.arm("optimizer", 2)
    with pytest.raises(InjectedError):
        train(engine, data, max_steps=1)
    return error_of(data.load_checkpoint, folder)


def test_an_optimizer_that_has_lost_its_groups_is_refused(tmp_path):
    (error,) = launch(1, fail_inside_the_optimizer, tmp_path).results
    assert "ResumeError" in error
    assert "Start the job again" in error
